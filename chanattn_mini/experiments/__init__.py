"""The book's experiments, one function each, and their recorded runs."""

from pathlib import Path

from .._core.checks import check_choice
from .._core.files import PathLike
from .._core.records import Record
from . import (  # noqa: F401  (importing a study registers it)
    advantage,
    baselines,
    end_to_end,
    few,
    images,
    kernel_error,
    minimax,
    powers,
    proof,
    rates,
    readings,
    recovery,
    regime,
    relief,
    selection,
    spectra,
    synthetic,
    tables,
    worst_case,
)
from .runner import SCALES, STUDIES, load_record, run_study

__all__ = ["STUDIES", "load_record", "results", "run_study"]


def results(name: str, scale: str, out: PathLike) -> Record:
    """A study at full size, for a chapter: the shipped record, or at ``"paper"`` your own run.

    That run is kept in the folder ``out``. It resumes if it was cut short, and is read back if it
    has finished.
    """
    check_choice(scale, "scale", SCALES)
    shipped, file = load_record(name), Path(out) / f"{name}.json"
    if scale == "quick":
        return shipped
    if not file.exists():
        return run_study(name, "paper", out=out)
    own = load_record(file)
    if any(own[key] != shipped[key] for key in ("study", "grid", "settings")):
        raise ValueError(f"{file} holds a run with other settings; move it, or use another folder")
    return own
