"""`load_images`: work out which form a source has, and read it once."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, overload

import numpy as np
from PIL import ImageFile

from .._core.checks import as_count, check_choice
from .._core.files import PathLike
from . import cache
from .archives import open_source
from .decode import assemble
from .folders import UnknownForm, folder_samples
from .hub import download
from .parquet import find_shards, shard_samples
from .pickles import find_pickles, pickle_samples
from .samples import SPLITS, ImageSet, NamedImageSet, Sample
from .tables import find_tables, table_samples
from .tree import Tree, fingerprint

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".avif"),
    *(".heic", ".heif", ".jxl", ".jp2"),  # to be refused by name, not passed over
)
FORMS = """These forms work, as a folder, a zip or a tar:
  - images/ with train.csv, val.csv and test.csv (header filename,label)
  - class folders, with or without a train/val/test level
  - one flat folder of unlabelled images
  - parquet shards data/{train,validation,test}-*.parquet (columns image and label)
  - pickles mini-imagenet-cache-{train,val,test}.pkl or miniImageNet_category_split_*.pickle
So do the names "digits" and "mini-imagenet" (a download)."""


@overload
def load_images(
    source: PathLike,
    *,
    size: int = 32,
    split: str | None = None,
    return_names: Literal[False] = False,
) -> ImageSet: ...
@overload
def load_images(
    source: PathLike, *, size: int = 32, split: str | None = None, return_names: Literal[True]
) -> NamedImageSet: ...
def load_images(
    source: PathLike, *, size: int = 32, split: str | None = None, return_names: bool = False
) -> ImageSet | NamedImageSet:
    """An image set as ``(images, labels, classes)``, sorted by class and then by file name.

    Args:
        source: The path of a folder, zip, tar, pickle or parquet file; ``"digits"`` for
            scikit-learn's handwritten digits; or ``"mini-imagenet"``, a download of about 7 GB.
        size: The side of the result. The shorter side is resized to it, and the centre cropped.
        split: ``"train"``, ``"val"`` (or ``"validation"``), ``"test"``, or None for the whole set.
        return_names: Also return each row's file name, which is empty where the form has none.

    Returns:
        uint8 images of shape (n, size, size, 3); int64 labels of shape (n,); and the sorted names
        of the classes that were loaded, which the labels index. A flat folder of images has no
        classes, and every label is −1.

    The decoded arrays are cached in ``CHANATTN_CACHE``, or else in the user's cache folder.

    >>> images, labels, classes = load_images("digits", size=8)
    >>> images.shape, classes[labels[-1]]
    ((1797, 8, 8, 3), '9')
    """
    size = as_count(size, "size", 1)
    check_choice(split, "split", (None, *SPLITS))
    loaded = _load(source, size, SPLITS[split] if split else None, return_names)
    return loaded if return_names else loaded[:3]


def _load(source: PathLike, size: int, split: str | None, need_names: bool) -> NamedImageSet:
    if source == "digits":
        return assemble(_digits(split), size)
    path = download(split) if source == "mini-imagenet" else Path(source).expanduser()
    if source == "" or not path.exists():
        raise FileNotFoundError(f"there is no file or folder '{source}'. {FORMS}")
    entry, stamp = cache.entry_path(path, size, split), fingerprint(path)
    if loaded := cache.read_entry(entry, stamp, need_names):
        return loaded
    with open_source(path) as tree:
        try:
            loaded = assemble(_samples(tree, split), size)
        except UnknownForm as error:
            raise ValueError(f"{path} is not a known image set: {error}. {FORMS}") from None
    # With that switch on, Pillow pads truncated files, and the result must not outlive it.
    if not ImageFile.LOAD_TRUNCATED_IMAGES:
        cache.write_entry(entry, stamp, loaded)
    return loaded


def _samples(tree: Tree, split: str | None) -> Iterable[Sample]:
    """Hand the listing to the reader of its form."""
    images = tree.ending(*IMAGE_SUFFIXES)
    if images and find_tables(tree):
        return table_samples(tree, images, split)
    packed = (find_shards(tree), shard_samples), (find_pickles(tree), pickle_samples)
    for files, read in packed:
        if named := {name: part for name, part in files.items() if part}:
            return read(tree, dict(named), split)
    if images:
        return folder_samples(tree, images, split)
    for files, read in packed:
        if files:
            return read(tree, files, split)
    if tables := find_tables(tree):
        raise UnknownForm(f"it has {min(tables)}, but the images are missing")
    raise UnknownForm("it is a file of another kind" if tree.lone else "it holds no images")


def _digits(split: str | None) -> list[Sample]:
    from sklearn.datasets import load_digits  # slow to import

    if split is not None:
        raise ValueError(f"digits has no split {split!r}: it has no splits, so leave split=None")
    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None].repeat(3, axis=3)
    return [Sample(str(label), "", "digits", image) for image, label in zip(pixels, digits.target)]
