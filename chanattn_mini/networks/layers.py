"""The two papers' layers, for any PyTorch model."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from .._core.checks import Array, as_matrix, as_points, as_real, as_tensor
from .._core.devices import double
from .._core.linalg import compact_gram, compact_power
from ..theory.harmonics import recurrence
from ._modes import outside_training
from ._state import AttentionState, follow, narrowed


class ChannelAttention(AttentionState):
    """Paper A's fixed attention: maps H, of shape (..., m), to H A^p, where A = FᵀF/(N m).

    The layer has no parameters, and no gradient reaches F. Its settings are in its state dict,
    and cannot be changed otherwise. In a model of your own, set both ``center`` and ``normalize``:
    without them one channel, the mean, drowns the others.

    Args:
        features: F, shape (N, m): the activations that the layer will meet, on unlabelled points.
            They set its dtype and device.
        power: p ≥ 0. The paper has 1.
        center: Subtract the mean row of F, from F and from H.
        normalize: Scale A to unit spectral norm.

    >>> layer = ChannelAttention(torch.tensor([[2.0, 0.0], [0.0, 1.0]]), normalize=True)
    >>> layer(torch.ones(2))
    tensor([1.0000, 0.2500])
    """

    def __init__(
        self, features: Array, *, power: float = 1, center: bool = False, normalize: bool = False
    ) -> None:
        super().__init__(as_real(power, "power", zero=True), bool(center), bool(normalize))
        self.register_buffer("mean", torch.zeros_like(as_matrix(features, "features")[0]))
        self.register_buffer("stored", None)  # A^p; or, when N < m, a factor B with A^p = BᵀB
        self.update(features)

    def forward(self, H: Tensor) -> Tensor:
        """H A^p."""
        return self.mix(H - follow(self.mean, H) if self.center else H)

    def mix(self, H: Tensor) -> Tensor:
        """H A^p, without the centring."""
        if H.shape[-1] != (m := len(self.mean)):
            raise ValueError(f"H must have shape (..., {m}); got {tuple(H.shape)}")
        if self.power == 0:
            return H
        B = follow(self.stored, H)
        return H @ B.T @ B if len(B) < m else H @ B

    @property
    def matrix(self) -> Tensor:
        """A^p, shape (m, m)."""
        return self.mix(torch.ones_like(self.mean).diag())

    @outside_training
    def update(self, features: Array) -> Self:
        """Estimate A again from new ``features``, as when the layers before it have moved."""
        F = double(as_matrix(features, "features", self.mean[None]))
        N, m = F.shape
        if self.power and not (F != F[0] if self.center else F).any():
            kind = "the same in every row" if self.center else "all zero"
            raise ValueError(f"features are {kind}, so A is zero and the layer would pass nothing")
        mean = F.mean(0) * self.center
        A = compact_gram([(F - mean) / math.sqrt(N * m)], N, mean)
        self.stored = narrowed(compact_power(A, self.power, self.normalize), self.mean)
        self.mean = mean.to(self.mean)
        return self


class HarmonicFeatures(nn.Module):
    """Paper B's first layer: maps unit vectors x, of shape (..., d), to σ_τ(x, q_r), r = 1, …, m.

    Here σ_τ(x, q) = Σ_ℓ τ_ℓ P_ℓ(⟨x, q⟩). Divide the inputs by their lengths first.

    Args:
        Q: The directions, unit vectors of shape (m, d). They set the layer's dtype and device.
        tau: The channel weights τ_0, …, τ_L, such as those from `select_channels`.
        learnable: Make ``tau`` a parameter.

    >>> HarmonicFeatures(torch.eye(3), [1.0, 2.0])(torch.eye(3)[0])
    tensor([3., 1., 1.])
    """

    Q: Tensor
    tau: Tensor

    def __init__(self, Q: Array, tau: Array, *, learnable: bool = False) -> None:
        super().__init__()
        self.register_buffer("Q", as_points(Q, "Q").detach().clone())
        weights = as_tensor(tau, "tau", self.Q).detach().clone()
        if weights.ndim != 1 or len(weights) == 0:
            raise ValueError(f"tau must hold one weight per degree; got {tuple(weights.shape)}")
        if learnable:
            self.tau = nn.Parameter(weights)
        else:
            self.register_buffer("tau", weights)

    def forward(self, X: Tensor) -> Tensor:
        """σ_τ(x, q_r), shape (..., m)."""
        polynomials = recurrence(X @ follow(self.Q, X).T, self.Q.shape[1], len(self.tau) - 1)
        total = self.tau[0] * next(polynomials)
        for degree, P in enumerate(polynomials, 1):
            total = total + self.tau[degree] * P
        return total

    def extra_repr(self) -> str:
        (m, d), learnable = self.Q.shape, isinstance(self.tau, nn.Parameter)
        return f"d={d}, m={m}, max_degree={len(self.tau) - 1}, learnable={learnable}"
