"""The verdicts, and helpers for reaching them."""

from typing import Any, NamedTuple

import numpy as np

from ..._core.records import Record
from ..._core.stats import log_slope

HOLDS, CONDITIONAL = "holds", "holds under a condition"
NOT_REPRODUCED, OUT_OF_REACH, INCORRECT = "not reproduced", "out of reach", "incorrect as stated"
VERDICTS = HOLDS, CONDITIONAL, NOT_REPRODUCED, OUT_OF_REACH, INCORRECT
# What a question gets in their place, when no paper raised it.
ANSWERS = {HOLDS: "yes", CONDITIONAL: "yes, under a condition", NOT_REPRODUCED: "no"}
PASSING = HOLDS, CONDITIONAL, ANSWERS[HOLDS], ANSWERS[CONDITIONAL]


class Finding(NamedTuple):
    """A verdict, the figure behind it, and the condition if it has one."""

    verdict: str
    measured: str
    condition: str = ""


def finding(measured: str, holds: Any, conditions: dict[str, Any] | None = None) -> Finding:
    """Holds outright, or under those of ``conditions`` that are met, or not at all."""
    if holds:
        return Finding(HOLDS, measured)
    met = "; ".join(name for name, true in (conditions or {}).items() if true)
    return Finding(CONDITIONAL if met else NOT_REPRODUCED, measured, met)


def exact_finding(measured: str, true: Any) -> Finding:
    """For a statement that a formula proves or refutes."""
    return Finding(HOLDS if true else INCORRECT, measured)


def size_finding(measured: str, too_large: Any) -> Finding:
    """For a theorem's size requirement, which a run can meet or not, but never refute."""
    return Finding(OUT_OF_REACH if too_large else HOLDS, measured)


def span(values: np.ndarray) -> str:
    """The least and the greatest."""
    return f"{values.min():.3g} to {values.max():.3g}"


def within(ratio: np.ndarray, factor: float) -> bool:
    """Whether every ratio is within ``factor`` of 1, either way."""
    return bool((ratio >= 1 / factor).all() and (ratio <= factor).all())


def square_root_law(record: Record, field: str, tolerance: float) -> Finding:
    """Whether an error of the ``kernel_error`` study falls like one over the root of the size."""
    slope = log_slope(record.axis("size"), record.array(field))
    return finding(f"slope {slope}", abs(slope.mean + 0.5) <= tolerance)
