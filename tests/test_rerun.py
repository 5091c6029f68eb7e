"""The tool that reruns chapters finds each fault that it is there for."""

import json
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOL = runpy.run_path(str(ROOT / "tools" / "rerun_chapters.py"))
FIGURE = """
from chanattn_mini import plots
def draw():
    figure, ax = plots.subplots()
    ax.plot(values)
    return figure
plots.show(draw(), "A line.")
"""


def faults(*sources, **other_values):
    cells = [{"source": [source], "metadata": {}} for source in sources]
    cells[0]["metadata"]["other_values"] = other_values
    return "\n".join(TOOL["faults"](cells))


def test_a_sound_chapter_has_no_faults():
    assert not faults("n, d = 3, 4", "values = [n, 1 / (d - 4)]", FIGURE, "print('Recorded')", d=5)


def test_each_fault_is_found():
    assert "cell 1 shows something else" in faults("d = 5", "print(d)", "d = 5000")
    assert "cell 1 shows something else" in faults("values = [1]", FIGURE, "values.append(2)")
    assert "ZeroDivisionError" in faults("n, d = 3, 4", "1 / (d - 5)", d=5)
    assert "live setting into a record" in faults("d = 4", "print('Recorded at', d)", d=5)
    with pytest.raises(KeyError, match="names n"):
        faults("d = 4", n=5)


@pytest.mark.parametrize("file", sorted(ROOT.glob("book/*.ipynb")), ids=lambda file: file.stem)
def test_chapter_offers_other_values_and_has_no_bare_assertion(file):
    cells = [c for c in json.loads(file.read_text("utf-8"))["cells"] if c["cell_type"] == "code"]
    assert any(cell["metadata"].get("other_values") for cell in cells)
    assert not [line for c in cells for line in c["source"] if line.lstrip().startswith("assert ")]
