"""A generator on disk: one safetensors file, with a format version and no pickle.

Its tensors are ``model.*``, ``average.*``, ``adam.<parameter>.*``, ``mean``, ``scale`` and
``losses``, one per step. Its metadata holds ``format``, ``format_version`` and a JSON
``description``: the sampler's name, its settings, and the SHA-256 of its data.
"""

import json
from typing import Any

import safetensors.torch
from torch import Tensor

from ..._core.files import PathLike, atomic_write, read_tensors

FORMAT, VERSION = "chanattn_mini.generator", 1


def write(path: PathLike, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    """Replace the file at ``path``, all at once."""
    metadata = {"format": FORMAT, "format_version": str(VERSION), "description": json.dumps(about)}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the description, or an error that says what the file is."""
    tensors, metadata = read_tensors(path, "pt", FORMAT, VERSION, "checkpoint")
    try:
        about = json.loads(metadata["description"])
    except (json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"{path} is damaged: its description cannot be read: {error}") from None
    return {name: tensor.clone() for name, tensor in tensors.items()}, about
