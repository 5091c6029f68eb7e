"""Decoded image sets on disk: one checksummed file for each source, size and split."""

import hashlib
import os
import sys
import warnings
from pathlib import Path

import numpy as np

from .._core.files import atomic_write
from .samples import ImageSet

VERSION = 1  # raise it whenever the same source would give other arrays, or the file changes form


def cache_folder() -> Path:
    """``CHANATTN_CACHE``, or else the package's folder in the platform's user cache."""
    if chosen := os.environ.get("CHANATTN_CACHE"):
        return Path(chosen).expanduser()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser() / "chanattn_mini"


def entry_path(source: Path, size: int, split: str | None) -> Path:
    """Where a load is kept. A changed source takes the place of its earlier self."""
    key = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:24]
    return cache_folder() / f"images-v{VERSION}" / f"{key}-{size}-{split or 'all'}.npz"


def read_entry(path: Path, stamp: str) -> ImageSet | None:
    """The stored arrays, if they are whole and come from a source with this ``stamp``."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["stamp"].item() != stamp:
                return None
            return stored["images"], stored["labels"], stored["classes"].tolist()
    except Exception:  # damage shows up as many kinds of error, and all mean "decode again"
        return None


def write_entry(path: Path, stamp: str, loaded: ImageSet) -> None:
    """Store the arrays. A cache that cannot be written costs time, not the result."""
    images, labels, classes = loaded
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as scratch, open(scratch, "wb") as file:
            np.savez(file, stamp=stamp, images=images, labels=labels, classes=classes)
    except OSError as error:
        advice = "set CHANATTN_CACHE to a writable folder"
        warnings.warn(f"cannot cache the images in {path.parent} ({error}); {advice}", stacklevel=3)
