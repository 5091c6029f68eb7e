"""Run a study over its grid: with progress, resumably, and shared out under ``torchrun``."""

import hashlib
import itertools
import json
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from .._core.checks import check_choice
from .._core.devices import Device, double_device, resolve_device
from .._core.distributed import gather, rank_and_size, shard
from .._core.files import PathLike
from .._core.progress import track
from .._core.records import FORMAT, VERSION, Record, read_record, write_json
from .._core.version import __version__
from ..data.tree import fingerprint

T = TypeVar("T")
Cell = Callable[..., dict[str, Any]]
RECORDS = Path(__file__).with_name("records")
SCALES = ("quick", "paper")


@dataclass(frozen=True)
class Study:
    """One experiment: a function of one cell, and its arguments at each scale.

    An argument given as a list or a range is an axis of the grid; the others are settings.
    """

    cell: Cell
    scales: dict[str, dict[str, Any]]
    data: str | None  # the environment variable that names its data, if it needs any
    stand_in: str | None = None  # for a study of images: the set that a quick run falls back on

    @property
    def summary(self) -> str:
        """The first line of the function's docstring."""
        return (self.cell.__doc__ or "").split("\n")[0]


STUDIES: dict[str, Study] = {}


def study(
    *,
    paper: dict[str, Any],
    quick: dict[str, Any],
    data: str | None = None,
    stand_in: str | None = None,
) -> Callable[[Cell], Cell]:
    """Register a function as a study. ``quick`` gives what differs from ``paper``."""

    def register(cell: Cell) -> Cell:
        STUDIES[cell.__name__] = Study(cell, scales, data, stand_in)
        return cell

    scales = {"quick": paper | quick, "paper": paper}
    return register


_KEPT: list[Any] = []


def kept(function: Callable[..., T]) -> Callable[..., T]:
    """Keep a function's latest result from cell to cell, and drop it when the run ends."""
    _KEPT.append(lru_cache(maxsize=1)(function))
    return _KEPT[-1]


@contextmanager
def _keeping() -> Iterator[None]:
    try:
        yield
    finally:
        for function in _KEPT:
            function.cache_clear()


def plain(value: Any) -> Any:
    """Results as JSON values, rounded to six digits."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def hardware(device: torch.device) -> str:
    """The card, or the processor and the threads in use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
    return f"{name}, {torch.get_num_threads()} thread(s)"


def _commit() -> str | None:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None


def _resumed(file: Path | None) -> Record | None:
    try:
        return read_record(file) if file else None
    except (OSError, ValueError):  # not done yet, or damaged: either way, run it
        return None


def _store(part: dict[str, Any], file: Path) -> None:
    """Write a finished cell. Another run that ends just now may remove the empty folder."""
    for attempts_left in (2, 1, 0):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            return write_json(part, file)
        except FileNotFoundError:
            if not attempts_left:
                raise


def _merged(default: Any, value: Any) -> Any:
    """``value``; a group of settings keeps the defaults that it does not name."""
    if not isinstance(default, dict):
        return value
    if not isinstance(value, dict):
        raise TypeError(f"a group of settings must be a dict such as {default}; got {value!r}")
    if any(isinstance(item, dict) for item in default.values()):  # a plain group may gain keys
        for key in value:
            check_choice(key, "a setting of this group", tuple(default))
    return default | {key: _merged(default.get(key), item) for key, item in value.items()}


def _arguments(name: str, scale: str, changes: dict[str, Any]) -> tuple[dict, dict]:
    """The grid and the settings."""
    defaults, grid, settings = STUDIES[name].scales[scale], {}, {}
    for key, value in (defaults | changes).items():
        check_choice(key, f"a setting of {name}", tuple(defaults))
        value = np.asarray(value).tolist()
        if isinstance(defaults[key], list | range):
            grid[key] = value if isinstance(value, list) else [value]
            if not grid[key]:
                raise ValueError(f"{key} must have at least one value")
            if any(grid[key].count(item) > 1 for item in grid[key]):  # it would narrow intervals
                raise ValueError(f"{key} has the same value twice: {grid[key]}")
        else:
            settings[key] = _merged(defaults[key], value)
    return grid, settings


def _data_argument(name: str, scale: str, data: PathLike | None) -> Path | str | None:
    """A path, or the name of an image set."""
    variable, stand_in = STUDIES[name].data, STUDIES[name].stand_in
    if variable is None:
        if data is not None:
            raise ValueError(f"the study {name} makes its own data, and takes no data file")
        return None
    data = data or os.environ.get(variable) or (stand_in if scale == "quick" else None)
    if not data:
        raise ValueError(f"the study {name} needs data: pass --data, or set {variable}")
    if stand_in and data in (stand_in, "mini-imagenet"):
        return str(data)
    path = Path(data).expanduser()
    if not (path.is_file() or stand_in and path.is_dir()):
        raise FileNotFoundError(f"there is no data file {'or folder ' if stand_in else ''}{data}")
    return path


def _digest(data: Path | str) -> str:
    """What changes when the data do, so that a resumed run never mixes two data sets."""
    if isinstance(data, str):
        return data
    if data.is_dir():
        return fingerprint(data)
    with open(data, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@_keeping()
def run_study(
    name: str,
    scale: str = "quick",
    *,
    out: PathLike | None = None,
    data: PathLike | None = None,
    device: Device = "auto",
    progress: bool | None = None,
    **changes: Any,
) -> Record:
    """Run one of the book's experiments, and return its `Record`.

    Args:
        name: The study; ``python -m chanattn_mini list`` names them all.
        scale: ``"quick"`` is small, and ``"paper"`` is the size of the recorded run.
        out: A folder for ``<name>.json``. Finished cells are kept there until the end, so that
            the same call resumes after an interruption. By default it is ``CHANATTN_RUNS``, if
            that is set, and the cells then stay, so that a repeated call only reads them.
        data: For a study that needs data: a file or, for images, any source of `load_images`.
            Its path never enters the record.
        device: Where to compute.
        progress: Show a bar. By default one appears after two seconds.
        **changes: Other values for the study's axes and settings, such as ``seed=[0, 1]``.

    >>> run_study("kernel_error", seed=[0], size=[50, 100]).array("vanilla").shape
    (1, 2)
    """
    check_choice(name, "study", tuple(sorted(STUDIES)))
    check_choice(scale, "scale", SCALES)
    grid, settings = _arguments(name, scale, changes)
    source = _data_argument(name, scale, data)
    files = {} if source is None else {"data": source}
    place = double_device(resolve_device(device))
    command = f"python -m chanattn_mini run {name} --scale {scale}"
    if files:
        command += f" --data {source if isinstance(source, str) else f'${STUDIES[name].data}'}"
    if changes:
        command = (
            f"run_study({name!r}, {scale!r}, **{ {k: (grid | settings)[k] for k in changes} })"
        )
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {"numpy": np.__version__, "chanattn_mini": __version__}
    run = {"command": command, "commit": _commit(), "hardware": hardware(place)}
    about = {"format": FORMAT, "format_version": VERSION, "study": name, "scale": scale}
    about |= {"settings": settings, "axes": list(grid), "grid": grid}
    shelf = None if out is not None else os.environ.get("CHANATTN_RUNS")
    out = Path(shelf).expanduser() if shelf else out
    folder = None if out is None else Path(out) / f".{name}-{scale}.cells"
    if folder:
        folder.mkdir(parents=True, exist_ok=True)

    keys = [dict(zip(grid, values)) for values in itertools.product(*grid.values())]
    mine = [(i, key) for i, key in enumerate(keys) if key["seed"] in shard(grid["seed"])]
    digests = [_digest(source)] if source and folder else []
    first = rank_and_size()[0] == 0
    done: dict[int, dict[str, Any]] = {}
    identities = [json.dumps([k, settings, __version__, *digests], sort_keys=True) for k in keys]
    stems = [hashlib.sha256(identity.encode()).hexdigest()[:20] for identity in identities]
    for index, key in track(mine, name, progress if first else False):
        file = folder and folder / f"{stems[index]}.json"
        part: dict[str, Any] | None = _resumed(file)
        if part is None:
            began = time.perf_counter()
            cell = key | plain(STUDIES[name].cell(**key, **settings, **files, device=place))
            part = about | {"cells": [cell], "run": run | {"seconds": time.perf_counter() - began}}
            if file:
                _store(part, file)
        done[index] = part
    done = {index: part for share in gather(done) for index, part in share.items()}
    parts = [done[index] for index in range(len(keys))]
    for field in ("commit", "hardware"):  # a resumed run may have met more than one
        run[field] = "; ".join(dict.fromkeys(part["run"][field] or "unknown" for part in parts))
    seconds = round(sum(part["run"]["seconds"] for part in parts), 1)
    details = run | {"versions": versions, "date": date.today().isoformat(), "seconds": seconds}
    record = Record(about, run=details, cells=[part["cells"][0] for part in parts])
    if folder and first:
        write_json(record, folder.parent / f"{name}.json")
        for stem in () if shelf else stems:  # its own cells alone: another run may share the folder
            (folder / f"{stem}.json").unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
    return record


def load_record(name: PathLike) -> Record:
    """A recorded run that ships with the package, by its study's name; or any record, by path.

    >>> load_record("synthetic")["settings"]["width"]
    10000
    """
    shipped = sorted(file.stem for file in RECORDS.glob("*.json"))
    if name in shipped:
        return read_record(RECORDS / f"{name}.json")
    if not Path(name).is_file():
        raise FileNotFoundError(f"{name} is neither a file nor one of {', '.join(shipped)}")
    return read_record(name)
