"""Parquet shards with the columns ``image`` and ``label``, as Hugging Face stores image sets."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from .._core.extras import import_extra
from .samples import SPLITS, Sample, select
from .tree import Tree, compose

SHARD = re.compile(r"(.*-)\d{5}-of-(\d{5})")


def find_shards(tree: Tree) -> dict[str, str | None]:
    """The parquet files, each with the split that begins its name or names its folder."""
    shards = {}
    for name in tree.ending(".parquet"):
        folder, base = posixpath.split(name.lower())
        word = re.split(r"[-_.]", base)[0]
        shards[name] = SPLITS.get(word) or SPLITS.get(posixpath.basename(folder))
    return shards


def _check_complete(tree: Tree, chosen: list[str]) -> None:
    """Refuse an unfinished download: shards say in their names how many there are."""
    present = {match[0]: match.groups() for match in map(SHARD.match, chosen) if match}
    for prefix, total in sorted(set(present.values())):
        for name in (f"{prefix}{number:05}-of-{total}" for number in range(int(total))):
            if name not in present and not tree.lone:
                raise ValueError(f"the shard {tree.where(name)}.parquet is missing")


def _class_names(schema: Any) -> list[str]:
    """The names behind integer labels, which the ``datasets`` library writes into each shard."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return notes.get("info", {}).get("features", {}).get("label", {}).get("names", [])


def _rows(shard: Any, where: str) -> Iterator[Sample]:
    if not {"image", "label"} <= set(columns := shard.schema_arrow.names):
        raise ValueError(f"it needs the columns image and label, but has {', '.join(columns)}")
    if not shard.metadata.num_rows:
        raise ValueError("it has no rows")
    names = _class_names(shard.schema_arrow)
    batches = shard.iter_batches(batch_size=64, columns=["image", "label"])
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        image = row["image"] if isinstance(row["image"], dict) else {"bytes": row["image"]}
        label, path = row["label"], image.get("path") or ""
        if not isinstance(image.get("bytes"), bytes):
            raise ValueError(f"row {number} has no image data")
        if isinstance(label, int) and label >= 0 and (not names or label < len(names)):
            label = names[label] if names else label
        elif not isinstance(label, str) or not label:
            raise ValueError(f"row {number} has the label {label!r}, which is no class")
        place = f"{where}, row {number}" + (f" ({path})" if path else "")
        label = compose(label) if isinstance(label, str) else label
        yield Sample(label, compose(posixpath.basename(path)), place, image["bytes"])


def shard_samples(tree: Tree, files: dict[str, str | None], split: str | None) -> Iterator[Sample]:
    """The images of the shards, with one shard in memory at a time."""
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    chosen = select(files, split, str(tree.source))
    if split is None:  # train and validation are the 60,000; the test shards are further images
        chosen = [name for name in chosen if files[name] != "test"] or chosen
    _check_complete(tree, chosen)
    for name in chosen:
        data, where = tree.read(name), tree.where(name)
        try:
            yield from _rows(parquet.ParquetFile(arrow.BufferReader(data)), where)
        except (arrow.ArrowException, OSError, ValueError) as error:
            raise ValueError(f"cannot read the parquet file {where}: {error}") from error
