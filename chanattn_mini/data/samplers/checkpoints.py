"""A generator on disk: one safetensors file, with a format version and no pickle.

Its tensors are ``model.*``, ``average.*``, ``adam.<parameter>.*``, ``mean``, ``scale`` and
``losses``, one per step. Its metadata holds ``format``, ``format_version`` and a JSON
``description``: the sampler's name, its settings, and the SHA-256 of its data.
"""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from ..._core.files import PathLike, atomic_write, check_version

FORMAT, VERSION = "chanattn_mini.generator", 1


def write(path: PathLike, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    """Replace the file at ``path``, all at once."""
    metadata = {"format": FORMAT, "format_version": str(VERSION), "description": json.dumps(about)}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the description, or an error that says what the file is."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    try:
        with safetensors.safe_open(str(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a generator's checkpoint")
            check_version(path, metadata.get("format_version"), VERSION)
            names, about = file.keys(), json.loads(metadata["description"])
            return {name: file.get_tensor(name).clone() for name in names}, about
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a checkpoint: {error}") from None
