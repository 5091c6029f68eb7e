"""What the studies share: seeded draws, grids of steps, and the stopping rules."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_choice, make_generator
from ..networks.spectral import SpectralPath
from ..theory.sphere import sample_sphere, sample_weights
from ..theory.stopping import stopping_time

MODELS = ("vanilla", "attention")


def attention_power(model: str) -> int:
    """The power of A in the model of this name."""
    check_choice(model, "model", MODELS)
    return MODELS.index(model)


class Draws:
    """A stream of random tensors, fixed by a seed and by labels that keep streams apart."""

    def __init__(
        self, seed: int, *labels: Any, device: torch.device, dtype: torch.dtype = torch.float64
    ) -> None:
        self.generator = make_generator(seed, repr(labels))
        self.device, self.dtype = device, dtype

    def sphere(self, n: int, d: int) -> Tensor:
        """Uniform points."""
        return sample_sphere(n, d, seed=self.generator, dtype=self.dtype, device=self.device)

    def weights(self, m: int, d: int) -> Tensor:
        """A first layer."""
        return sample_weights(m, d, seed=self.generator, dtype=self.dtype, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal numbers."""
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return values.to(self.dtype).to(self.device)


def whole_numbers(text: str, name: str, example: str, count: int | None = None) -> list[int]:
    """Read an option such as ``"5, 500"``, which keeps several numbers on one axis of a grid."""
    parts = str(text).split(",")
    if not all(part.strip().isdecimal() for part in parts) or count not in (None, len(parts)):
        raise ValueError(f"{name} must be text of the form {example!r}; got {text!r}")
    return [int(part) for part in parts]


def rule_steps(path: SpectralPath, noise: float, norm: float) -> dict[str, int]:
    """Eq. (14) as printed, and its variant for a target of the given RKHS norm."""
    return {
        rule: stopping_time(path.eigenvalues, n=path.n, noise=level, lr=path.lr)
        for rule, level in (("printed", noise), ("norm_aware", noise / norm))
    }
