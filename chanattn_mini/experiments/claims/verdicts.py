"""The four verdicts, and helpers for reaching them."""

from typing import Any, NamedTuple

from ..._core.records import Record
from ..._core.stats import log_slope

HOLDS, CONDITIONAL = "holds", "holds under a condition"
NOT_REPRODUCED, OUT_OF_REACH = "not reproduced", "out of reach"
VERDICTS = HOLDS, CONDITIONAL, NOT_REPRODUCED, OUT_OF_REACH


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


def size_finding(measured: str, too_large: Any) -> Finding:
    """For a theorem's size requirement, which a run can meet or not, but never refute."""
    return Finding(OUT_OF_REACH if too_large else HOLDS, measured)


def square_root_law(record: Record, field: str, or_covers: bool = False) -> Finding:
    """Whether an error of the ``kernel_error`` study falls like one over the root of the size."""
    slope = log_slope(record.axis("size"), record.array(field))
    return finding(f"slope {slope}", abs(slope.mean + 0.5) <= max(0.1, or_covers * slope.error))
