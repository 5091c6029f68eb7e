"""The book's experiments, one function each, and their recorded runs."""

from . import (  # noqa: F401  (importing a study registers it)
    baselines,
    images,
    kernel_error,
    minimax,
    powers,
    rates,
    readings,
    recovery,
    regime,
    relief,
    selection,
    spectra,
    synthetic,
    tables,
)
from .runner import STUDIES, load_record, run_study

__all__ = ["STUDIES", "load_record", "run_study"]
