"""The book's experiments, one function each, and their recorded runs."""

from . import (
    baselines,
    kernel_error,
    minimax,
    powers,
    rates,
    readings,
    recovery,
    regime,
    spectra,
    synthetic,
)
from .runner import STUDIES, load_record, run_study
