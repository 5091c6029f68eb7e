"""The book's experiments, one function each, and their recorded runs."""

from . import synthetic
from .runner import STUDIES, load_record, run_study
