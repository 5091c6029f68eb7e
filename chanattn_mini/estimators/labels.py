"""Class labels, among which −1 marks an unlabelled row."""

from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets


def unlabelled(y: np.ndarray) -> np.ndarray:
    """Where y is −1. NumPy turns that into text if the other labels are text."""
    if y.dtype.kind in "OSUT":
        return (y == "-1") | (y == "-1.0") | (y == b"-1") | (y == -1)
    return y == -1


def refuse_gaps(y: Any) -> None:
    """An empty cell is how a table marks a missing label, and must not become a class."""
    if y is None or getattr(getattr(y, "dtype", None), "kind", "") in ("b", "i", "u"):
        return
    texts = np.char.strip(np.asarray(y, dtype=object).astype(str))
    if (gaps := np.isin(texts, ("", "nan", "None", "<NA>")).sum()) and texts.ndim:
        raise ValueError(
            f"y has {gaps} labels that are empty, NaN or None; mark an unlabelled row with -1"
        )


def encode(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each row's index among them, or −1."""
    if y.dtype.kind == "u" and (top := np.iinfo(y.dtype).max) in y and top - 1 not in y:
        raise ValueError(f"y holds {top}, which is what -1 becomes in {y.dtype}; use a signed type")
    known = ~unlabelled(y)
    if y.dtype.kind in "ifO" and known.any() and (y[known] == 1).all():
        known[:] = True  # the usual two classes, −1 and +1
    labels = y[known]
    if labels.dtype == object:
        texts = {isinstance(label, str) for label in labels}
        if len(texts) > 1:
            raise ValueError("y must be all text or all numbers, with -1 for an unlabelled row")
        labels = labels if True in texts else np.array(labels.tolist())
    classes, index = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(
            f"y has {len(classes)} class(es) besides -1, which marks unlabelled rows; "
            "label at least one row of each of two classes"
        )
    if classes.dtype.kind not in "biu":
        check_classification_targets(classes.repeat(3))  # or it warns that y looks continuous
    codes = np.full(len(y), -1)
    codes[known] = index
    return classes, codes
