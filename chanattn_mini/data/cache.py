"""What is slow to make, on disk: checksummed array files, any of which may be deleted."""

import hashlib
import os
import struct
import sys
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._core.files import atomic_write
from .samples import NamedImageSet

VERSION = 1  # raise it whenever the same source would give other arrays, or the file changes form
MAPPED = 2**28  # bytes from which an array is mapped into memory, and not copied there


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


def content_key(array: np.ndarray, *settings: object) -> str:
    """A file name for whatever follows from this array and these settings alone."""
    digest = hashlib.sha256(repr((array.shape, array.dtype.str, *settings)).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:24]


def _read_array(file: BinaryIO, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    info = archive.getinfo(f"{name}.npy")
    with archive.open(info) as member:
        if info.file_size < MAPPED or os.name != "posix":  # Windows cannot replace a mapped file
            return np.lib.format.read_array(member, allow_pickle=False)
        np.lib.format.read_magic(member)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(member)
        header = member.tell()
    file.seek(info.header_offset + 26)  # the lengths of the two fields that precede the data
    start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    raw = np.asarray(np.memmap(file, np.uint8, "c", start, info.file_size))  # writes stay private
    if zlib.crc32(raw.data) != info.CRC:
        raise ValueError("the checksum does not match")
    return raw[header:].view(dtype).reshape(shape, order="F" if fortran else "C")


def read_arrays(path: Path, *names: str) -> list[np.ndarray] | None:
    """The named arrays, if the file has them whole."""
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            return [_read_array(file, archive, name) for name in names]
    except Exception:  # damage shows up as many kinds of error, and all mean "make it again"
        return None


def write_arrays(path: Path, what: str, **arrays: Any) -> None:
    """Store the arrays. A cache that cannot be written costs time, not the result."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as scratch, open(scratch, "wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        advice = "set CHANATTN_CACHE to a writable folder"
        warnings.warn(f"cannot cache the {what} in {path.parent} ({error}); {advice}", stacklevel=5)


def read_entry(path: Path, stamp: str, need_names: bool) -> NamedImageSet | None:
    """A stored image set, if it is whole and comes from a source with this ``stamp``."""
    stored = read_arrays(path, "stamp", "images", "labels", "classes")
    if stored is None or stored[0].tolist() != stamp:
        return None
    names = read_arrays(path, "names")  # the first release stored none
    if names is None and (need_names or not stored[1].any((1, 2, 3)).all()):
        return None  # it also stored faint 16-bit images as black
    return stored[1], stored[2], stored[3].tolist(), names[0].tolist() if names else []


def write_entry(path: Path, stamp: str, loaded: NamedImageSet) -> None:
    """Store an image set."""
    arrays = dict(zip(("images", "labels", "classes", "names"), loaded))
    write_arrays(path, "images", stamp=stamp, **arrays)
