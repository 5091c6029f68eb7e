"""From pixels to points on the unit sphere."""

import warnings

import numpy as np
import torch
from torch import Tensor

from .._core.checks import Array, as_tensor, check_plain
from ..theory.sphere import directions


def images_to_sphere(images: Array, *, center: Array | None = None) -> Tensor:
    """Flatten uint8 images, shape (n, ...), to float32 unit rows, shape (n, d).

    Each row is (image − center) / 255, divided by its length. ``center`` is a mean image in the
    images' own units, 0 to 255: compute it on training images only. An image with no direction
    (black, or equal to ``center``) becomes the unit vector with equal entries.

    >>> images_to_sphere(np.array([[[3, 0], [0, 4]], [[0, 0], [0, 0]]], dtype=np.uint8))
    tensor([[0.6000, 0.0000, 0.0000, 0.8000],
            [0.5000, 0.5000, 0.5000, 0.5000]])
    """
    check_plain(images, "images")
    pixels = images if isinstance(images, Tensor) else np.asarray(images)
    if pixels.dtype not in (torch.uint8, np.uint8):
        raise TypeError(f"images must be uint8, from 0 to 255; got {pixels.dtype}")
    shape = tuple(pixels.shape)
    if len(shape) < 2 or 0 in shape[1:]:
        raise ValueError(f"images must have shape (n, height, width, 3); got {shape}")
    rows = (pixels if isinstance(pixels, Tensor) else torch.from_numpy(pixels.copy())).flatten(1)
    mean = rows.new_zeros(rows.shape[1], dtype=torch.float32)
    if center is not None:
        mean = as_tensor(center, "center", mean).detach()
        if mean.shape not in (shape[1:], (1, *shape[1:]), rows.shape[1:]):
            raise ValueError(
                f"center must have the shape of one image, {shape[1:]}; got {tuple(mean.shape)}"
            )
        if 0 < mean.max() <= 1 and rows[:100].float().mean() > 10:
            warnings.warn("center looks scaled to 0 to 1; its units are 0 to 255", stacklevel=2)
    return directions(rows, mean.flatten())
