"""What every reader hands over, and the names of the splits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

ImageSet = tuple[np.ndarray, np.ndarray, list[str]]  # images, labels, classes
NamedImageSet = tuple[np.ndarray, np.ndarray, list[str], list[str]]  # and each row's file name

SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


class Sample(NamedTuple):
    """One image that is not decoded yet."""

    label: str | int | None  # a number where the form has no class names; None for no class
    name: str  # orders the images of a class; empty where the form has no file names
    where: str  # for error messages
    data: Callable[[], bytes] | bytes | np.ndarray


def select(splits: Mapping[str, str | None], split: str | None, where: str) -> list[str]:
    """The keys of ``splits`` that belong to ``split``, or all, in the order train, val, test."""
    order = ["train", "val", "test", None]
    chosen = [name for name in splits if split in (None, splits[name])]
    if not chosen:
        present = ", ".join(repr(name) for name in order if name and name in splits.values())
        advice = f"it has {present}" if present else "it has no splits, so leave split=None"
        raise ValueError(f"{where} has no split {split!r}: {advice}")
    return sorted(chosen, key=lambda name: (order.index(splits[name]), name))
