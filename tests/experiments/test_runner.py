import io
import json

import numpy as np
import pytest
from scipy import stats

import chanattn_mini as ca
from chanattn_mini.__main__ import main
from chanattn_mini.experiments.runner import STUDIES, Study


@pytest.fixture
def toy(monkeypatch):
    calls, stop = [], []

    def cell(seed, n, *, shift, device):
        if (seed, n) in stop:
            raise KeyboardInterrupt
        calls.append((seed, n))
        return {"value": 10 * seed + n + shift}

    scale = {"seed": range(2), "n": [1, 2], "shift": 0}
    monkeypatch.setitem(STUDIES, "toy", Study(cell, {"quick": scale}, None))
    return calls, stop


def test_resumes_after_an_interruption(tmp_path, toy):
    calls, stop = toy
    stop.append((1, 2))
    with pytest.raises(KeyboardInterrupt):
        ca.run_study("toy", out=tmp_path)
    assert not (tmp_path / "toy.json").exists()
    next(tmp_path.glob(".*/*.json")).write_text("{")  # one finished cell is damaged
    stop.clear()
    record = ca.run_study("toy", out=tmp_path)
    assert len(calls) == 5
    assert record.array("value").tolist() == [[1, 2], [11, 12]]
    assert record.array("value", n=2).tolist() == [2, 12]
    assert [file.name for file in tmp_path.iterdir()] == ["toy.json"]
    stored = ca.load_record(tmp_path / "toy.json")
    assert stored == record
    assert record.label.startswith("Live") and stored.label.startswith("Recorded")


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        ({"pixel": {}}, ValueError),
        ({"pixels": {"side": 8}}, ValueError),
        ({"pixels": 8}, TypeError),
    ],
)
def test_a_mistake_in_a_group_of_settings_is_refused(sizes, error):
    with pytest.raises(error, match="group"):
        ca.run_study("whole_pool", data="digits", sizes=sizes)


def test_two_runs_share_a_folder(tmp_path, monkeypatch):
    calls = []

    def cell(seed, *, outer, device):
        calls.append((seed, outer))
        if outer:
            ca.run_study("toy", out=tmp_path, outer=False)  # starts and ends meanwhile
        if outer and seed and calls.count((1, True)) == 1:
            raise KeyboardInterrupt
        return {"value": seed}

    monkeypatch.setitem(STUDIES, "toy", Study(cell, {"quick": {"seed": [0, 1], "outer": 1}}, None))
    with pytest.raises(KeyboardInterrupt):
        ca.run_study("toy", out=tmp_path)
    assert ca.run_study("toy", out=tmp_path).array("value").tolist() == [0, 1]
    assert calls.count((0, True)) == 1


def test_a_folder_from_the_environment_keeps_finished_runs(tmp_path, toy, monkeypatch):
    monkeypatch.setenv("CHANATTN_RUNS", str(tmp_path / "drive"))
    first, _, again = ca.run_study("toy"), ca.run_study("toy", shift=1), ca.run_study("toy")
    assert len(toy[0]) == 8 and again["cells"] == first["cells"]


def test_command_line_changes_settings(tmp_path):
    line = "run kernel_error --set size=[20,40] --set seed=[3,4] --out"
    assert main([*line.split(), str(tmp_path)]) == 0
    expected = ca.run_study("kernel_error", size=[20, 40], seed=[3, 4])
    assert ca.load_record(tmp_path / "kernel_error.json")["cells"] == expected["cells"]


def test_other_settings_do_not_reuse_cells(tmp_path, toy):
    toy[1].append((1, 2))
    with pytest.raises(KeyboardInterrupt):
        ca.run_study("toy", out=tmp_path)
    assert ca.run_study("toy", out=tmp_path, seed=0, shift=5).array("value").tolist() == [[6, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "chanattn', "cut short"),
        ("[1]", "not a chanattn_mini record"),
        ('{"format": "chanattn_mini.record", "format_version": 2}', "version 2.*upgrade"),
        ('{"format": "chanattn_mini.record", "format_version": 1}', "damaged"),
    ],
)
def test_bad_records(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        ca.load_record(tmp_path / "r.json")


def test_a_record_of_format_1_still_opens(request):
    """The file stands for what users have stored: never write it again."""
    file = request.path.with_name("v1-record.json")
    record = ca.load_record(file)
    assert record == json.loads(file.read_text())
    assert record.array("vanilla").shape == (2, 2)


def test_sorting_the_keys_does_not_transpose_a_record(tmp_path, toy):
    record = ca.run_study("toy")
    (tmp_path / "r.json").write_text(json.dumps(record, sort_keys=True), "utf-8-sig")
    assert ca.load_record(tmp_path / "r.json").array("value").tolist() == [[1, 2], [11, 12]]


def test_intervals_and_slopes():
    values = np.random.default_rng(0).normal(size=8)
    estimate, expected = ca.over_seeds(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))
    x = np.array([1.0, 10, 50])
    assert ca.log_slope(x, np.stack([3 * x**-0.7, x**-0.5])).mean == pytest.approx(-0.6)
    assert f"{ca.over_seeds(np.array([1.0, 1.01, 1.02]) * 1e-6)}" == "(1.010 ± 0.025)e-6"


def test_command_line_writes_a_record_and_figures(tmp_path, capsys):
    assert main(["run", "kernel_error", "--out", str(tmp_path / "new")]) == 0
    record, figure = capsys.readouterr().out.splitlines()
    assert ca.load_record(record)["run"]["command"].endswith("run kernel_error --scale quick")
    with open(figure, "rb") as file:
        assert file.read(4) == b"\x89PNG"


@pytest.mark.parametrize("argv", [["--help"], ["run", "--help"], ["list"]])
def test_command_line_lists_its_studies_in_any_encoding(argv, monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit) as stopped:
        raise SystemExit(main(argv))
    stream.seek(0)
    text = stream.read()
    assert stopped.value.code == 0 and all(name in text for name in STUDIES)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("run ratse", "invalid choice"),
        ("run rates --scale huge", "invalid choice"),
        ("run rates --device abacus", "device must be"),
        ("run rates --data x", "takes no data file"),
        ("run relief", "pass --data"),
        ("run relief --data absent.npz", "no data file"),
        ("run relief --data file", "must be an .npz file"),
        ("run relief --data .", "no data file"),
        ("run mini_imagenet --scale paper", "pass --data"),
        ("run mini_imagenet --data absent", "no data file or folder"),
        ("run rates --out file", "file"),
        ("run rates --set n", "NAME=VALUE"),
        ("run rates --set n=[100,", "NAME=VALUE"),
        ("run rates --set out=1", "name must be one of"),
        ("run rates --set seed=[0,0]", "same value twice"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CHANATTN_RELIEF", raising=False)
    monkeypatch.delenv("CHANATTN_MINI_IMAGENET", raising=False)
    (tmp_path / "file").write_text("text")
    with pytest.raises(SystemExit) as stopped:
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and message in error
