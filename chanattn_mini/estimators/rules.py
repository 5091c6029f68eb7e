"""The few rules by which the estimators judge their data. Each looks at the numbers alone."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.metrics import euclidean_distances
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

from .._core.repeats import TOLERANCE, alike, renumber
from .solvers import Rows

Matrix = Any  # a NumPy array or a CSR matrix
warn = partial(warnings.warn, stacklevel=5)  # at the user's line, from a step of `_fit`

_NINES = [10.0**k - last for k in range(3, 10) for last in (1, 0.1, 0.01)]
_SIZES = [*_NINES, 8888, 2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 1e20, 1e30]
FILL_CODES = np.array([-99, -99.9, -99.99, *_SIZES, *np.negative(_SIZES)], np.float32)
AMBIGUOUS = (-1, "-1", "-1.0", "", "nan", "<NA>")  # what other tools write for "no label"


def dense(table: Matrix) -> np.ndarray:
    """A sparse matrix as an array; an array as it is."""
    return table.toarray() if sparse.issparse(table) else table


def column_limits(table: Matrix) -> np.ndarray:
    """Each column's least and greatest value, shape (2, d)."""
    return np.vstack([dense(table.min(0)), dense(table.max(0))]).astype(np.float64)


def refuse_fill_values(name: str, table: Matrix, limits: np.ndarray | None = None) -> None:
    """Refuse a usual code for missing data that lies outside its column by half the column's range.

    That range is the training ``limits``, or else that of the column's other values. Anything from
    1e30 up is a code. 999 is none in a column of ten values or fewer, such as a price list.
    """
    table = table.reshape(table.shape[0], -1)
    for k in np.flatnonzero(abs(column_limits(table)).max(0) >= 99):
        values = np.unique(dense(table[:, [k]])).astype(np.float64)
        is_code = np.isin(np.float32(values.clip(-1e30, 1e30)), FILL_CODES)
        if limits is None and len(values) <= 10:
            is_code[values == 999] = False
        rest = values[~is_code] if limits is None else limits[:, k]
        for code in values[is_code] if len(rest) else ():
            if abs(code - code.clip(rest[0], rest[-1])) > np.ptp(rest) / 2:
                raise ValueError(
                    f"column {k} of {name} holds {code:g}, far from its other values. If it marks "
                    "missing data, drop or impute those rows; if not, set allow_outliers=True"
                )


def without_extremes(table: np.ndarray) -> np.ndarray:
    """NaN for what would swamp a column's scale: values 20 times its 5–95% range outside that."""
    low, high = np.quantile(table, [0.05, 0.95], axis=0, method="nearest")
    outside = np.maximum(low - table, table - high)
    return np.where((outside > 20 * (high - low)) & (high > low), np.nan, table)


def is_usable(Q: Matrix, X: Matrix) -> bool:
    """False, with a warning, if Q cannot be a sample like X, as when it has skipped X's scaler.

    Then either no row of Q is as near to the mean of X as a row of X is to the mean of the others,
    or a quarter more of X's values lie outside the range of Q's columns than chance would explain.
    """
    n, N = X.shape[0], Q.shape[0]
    mean = np.asarray(X.mean(0), X.dtype).reshape(1, -1)
    radius = euclidean_distances(X, mean).max() * n / max(n - 1, 1)
    low, high = column_limits(Q)
    outside = 0 if sparse.issparse(X) else ((X < low) | (X > high)).mean()
    if apart := euclidean_distances(Q, mean).min() > radius or outside > 1 / 4 + 4 / N:
        warn(
            "Q is left out, since its rows lie apart from those of X, as in other units. A "
            "Pipeline transforms X but not Q, unless you give it transform_input=['Q']"
        )
    return not apart


def first_copies(X: Matrix) -> np.ndarray:
    """For each row, the index of the first row that equals it."""
    if sparse.issparse(X):
        X = X.tolil()
        rows: Any = zip(map(tuple, X.rows), map(tuple, X.data))
    else:
        rows = (row.tobytes() for row in X)
    first: dict[Any, int] = {}
    return np.array([first.setdefault(row, index) for index, row in enumerate(rows)])


def subjects(X: np.ndarray, exact: bool) -> np.ndarray:
    """A number for each row, shared by rows that are equal, up to rounding unless ``exact``.

    They are readings of one subject, except in a table of categories: one whose columns have so
    few values that one pair of rows in 50 is equal by chance.
    """
    Z = StandardScaler().fit(without_extremes(X)).transform(X)
    same = renumber(first_copies(X)) if exact else alike(torch.from_numpy(Z))
    shares = (np.unique(column.round(6), return_counts=True)[1] / len(Z) for column in Z.T)
    by_chance = same.max() + 1 < len(Z) and np.prod([share @ share for share in shares]) > 1 / 50
    return np.arange(len(Z)) if by_chance else same


def near_copies(rows: Rows) -> np.ndarray:
    """A number for each row, shared by rows with one response and nearly one input.

    Augmented data have such rows. A response with 20 values or fewer is shared by chance.
    """
    answers = alike((rows.y - rows.mean) / (100 * rows.spread).clamp(min=1e-300))
    if not 20 < answers.max() + 1 < len(answers):
        return np.arange(len(answers))
    near = 0.1 * rows._replace(y=rows.X).spread.square().mean().sqrt()  # on each column
    return alike(torch.column_stack([rows.X * (TOLERANCE / near), rows.X.new_tensor(answers)]))


def shuffled_folds(units: np.ndarray, count: int, seed: int) -> list:
    """The rows to fit and to hold out, in folds that never split one of the ``units``."""
    units = renumber(units)
    if not units.any():  # one observation, which is its own best prediction
        return [(np.arange(len(units)), np.arange(len(units)))]
    splitter = GroupKFold(min(count, units.max() + 1), shuffle=True, random_state=seed)
    return list(splitter.split(units, groups=units))


def refuse_ambiguous(classes: np.ndarray) -> None:
    """Refuse a label that may be a class or may mean "no label", since a guess would go unseen."""
    names = [name.strip() if isinstance(name, str) else name for name in classes.tolist()]
    marks = [name for name in names if name in AMBIGUOUS and names != [-1, 1]]
    if classes.dtype.kind == "u":
        top = np.iinfo(classes.dtype).max  # what −1 becomes in this type
        marks += [top] if top in names and top - 1 not in names else []
    if marks:
        raise ValueError(
            f"y holds the label {marks[0]!r}. If it marks unlabelled rows, write None or NaN in "
            "its place, or pass those rows as Q. If it is a class, set check_labels=False"
        )


def refuse_reordered(X: Any, **others: Any) -> None:
    """scikit-learn pairs rows by position, and pandas by index. Refuse where the two disagree."""
    for name, other in others.items():
        indexed = hasattr(X, "iloc") and hasattr(other, "iloc") and len(X) == len(other)
        if indexed and not X.index.equals(other.index) and set(X.index) == set(other.index):
            raise ValueError(
                f"X and {name} have the same index in different orders. If their rows are already "
                f"in the same order, as after reset_index on one of them, pass {name}.to_numpy(). "
                f"If only one of them was sorted or shuffled, pass {name}.loc[X.index]"
            )
