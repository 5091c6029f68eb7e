"""Summaries over seeds, shared by the figures and the verdicts."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from .checks import check_plain


class Estimate(NamedTuple):
    """A mean over seeds, and the half-width of its 95% Student interval."""

    mean: np.ndarray
    error: np.ndarray

    @property
    def low(self) -> np.ndarray:
        """The interval's lower end."""
        return self.mean - self.error

    @property
    def high(self) -> np.ndarray:
        """The interval's upper end."""
        return self.mean + self.error

    def __format__(self, spec: str) -> str:
        """``mean ± error``; without a format, the error gets two digits and the mean follows."""
        mean, error = float(self.mean), float(self.error)
        if spec:
            return f"{mean:{spec}} ± {error:{spec}}"
        if error <= 1e-9 * abs(mean):
            return f"{mean:.3g}"
        power = int(np.floor(np.log10(max(abs(mean), error))))
        power = 0 if -3 <= power <= 3 else power
        digits = max(0, 1 - int(np.floor(np.log10(error))) + power)
        text = f"{mean / 10.0**power:.{digits}f} ± {error / 10.0**power:.{digits}f}"
        return f"({text})e{power}" if power else text


def over_seeds(values: np.ndarray) -> Estimate:
    """The mean along the first axis with its 95% interval, which has no width for one seed."""
    check_plain(values, "values")
    values = np.asarray(values, float)
    count, mean = len(values), values.mean(0)
    if count < 2:
        return Estimate(mean, np.zeros_like(mean))
    return Estimate(mean, stats.t.ppf(0.975, count - 1) * values.std(0, ddof=1) / count**0.5)


def log_slope(x: np.ndarray, values: np.ndarray) -> Estimate:
    """The log-log slope of (seeds, len(x)) values: one straight line per seed, then their mean."""
    check_plain([x, values], "x or values")
    return over_seeds(np.polyfit(np.log(x), np.log(values).T, 1)[0])


def exact_recovery(scores: np.ndarray, epsilon0: float = 1 / 3, top: int = 2) -> np.ndarray:
    """Whether Algorithm 1 keeps degrees 0 to ``top`` and no other; degrees are the last axis."""
    return ((scores >= 2 * epsilon0) == (np.arange(scores.shape[-1]) <= top)).all(-1)


def rows_needed(n: np.ndarray, risks: np.ndarray, target: float) -> np.ndarray:
    """The n from which the median of (seeds, cases, len(n)) risks stays under ``target``, by case.

    It is interpolated on log scales, and NaN if no run got there. A NaN risk is a run not made.
    """
    needed = []
    for curve in np.median(risks, 0):
        sizes, curve = np.log(n[np.isfinite(curve)]), np.log(curve[np.isfinite(curve)] / target)
        last = max(np.flatnonzero(curve > 0), default=0)
        if last + 1 >= len(curve):
            needed.append(np.nan)
        else:
            needed.append(np.interp(0, curve[[last + 1, last]], sizes[[last + 1, last]]))
    return np.exp(needed)
