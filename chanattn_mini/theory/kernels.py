"""Paper A's kernels. They are computed in float64, whatever the dtype that goes in and out."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import Array, as_points, as_real
from .._core.devices import cast, double
from .._core.linalg import EIGH_COPIES, nonzero_eigh
from .._core.memory import require, row_blocks
from .harmonics import cosine_blocks, series
from .spectra import power_series


class _ReluProfile(torch.autograd.Function):
    """Eq. (2) as a function of t = ⟨x, y⟩. Its slope is finite at ±1, though arccos's is not."""

    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.save_for_backward(t)
        t = t.clamp(-1, 1)
        return (t * (math.pi - t.acos()) + ((1 - t) * (1 + t)).sqrt()) / (2 * math.pi)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (t,) = ctx.saved_tensors
        return grads[0] * (math.pi - t.clamp(-1, 1).acos()) / (2 * math.pi)


def _pair(X: Array, Y: Array | None) -> tuple[Tensor, Tensor]:
    left = as_points(X, "X")
    right = left if Y is None else as_points(Y, "Y", left)
    what = f"a {len(left):,} x {len(right):,} kernel matrix"
    remedy = "Pass fewer rows at a time, or use a network of finite width"
    require(len(left) * len(right) * left.element_size(), left.device, what, remedy)
    return left, right


def _zonal(X: Tensor, Y: Tensor, profile: Callable[[Tensor], Tensor]) -> Tensor:
    out = X.new_empty(len(X), len(Y))
    for rows, t in cosine_blocks(double(X), double(Y)):
        out[rows] = cast(profile(t), X)
    return out


def relu_kernel(X: Array, Y: Array | None = None) -> Tensor:
    """Paper A's eq. (2): K(t) = (t (π − arccos t) + √(1 − t²)) / 2π, with t = ⟨x, y⟩.

    Args:
        X: Unit vectors, shape (n, d).
        Y: Unit vectors, shape (n', d); ``X`` if omitted.

    >>> relu_kernel(torch.eye(2))
    tensor([[0.5000, 0.1592],
            [0.1592, 0.5000]])
    """
    return _zonal(*_pair(X, Y), _ReluProfile.apply)


def sample_spectrum(Q: Tensor) -> tuple[Tensor, Tensor]:
    """Λ and V/√N, where K(Q, Q)/N = V Λ Vᵀ.

    For p > 0, A^p induces the kernel K(X, Q) R Rᵀ K(Q, Y) with R = V Λ^(p − ½)/√N.
    """
    what = f"the spectrum of Q's {len(Q):,} rows"
    require(EIGH_COPIES * 8 * len(Q) ** 2, Q.device, what, "Use fewer rows in Q, or a finite width")
    values, vectors = nonzero_eigh(relu_kernel(Q) / len(Q))
    return values, vectors / math.sqrt(len(Q))


def attention_kernel(
    X: Array, Y: Array | None = None, *, Q: Array | None = None, power: float = 1
) -> Tensor:
    """The kernel that the attention matrix A^p induces: the operator power K^(1 + 2p).

    Args:
        X: Unit vectors, shape (n, d).
        Y: Unit vectors, shape (n', d); ``X`` if omitted.
        Q: The attention sample, shape (N, d), for paper A's eq. (5). Without it the result is
            eq. (4) for the uniform distribution, Σ_ℓ μ_ℓ^(1 + 2p) N(d, ℓ) P_ℓ(t). Gradients
            reach ``Q`` only at p = 1.
        power: p ≥ 0. The paper has 1, and 0 gives `relu_kernel`.

    >>> attention_kernel(torch.eye(3))[0]
    tensor([0.0083, 0.0066, 0.0066])
    """
    left, right = _pair(X, Y)
    power = as_real(power, "power", zero=True)
    sample = None if Q is None else double(as_points(Q, "Q", left))
    if power == 0:
        return _zonal(left, right, _ReluProfile.apply)
    if sample is None:
        d = left.shape[1]
        coefficients = power_series(d, 1 + 2 * power)
        return _zonal(left, right, lambda t: series(t.clamp(-1, 1), d, coefficients))
    if power != 1:
        sample = sample.detach()
    N = len(sample)
    K_left = relu_kernel(double(left), sample)
    K_right = K_left if Y is None else relu_kernel(double(right), sample)
    if power != 1:
        values, vectors = sample_spectrum(sample)
        root = vectors * values ** (power - 0.5)
        return cast((K_left @ root) @ (K_right @ root).T, left)
    swap = len(left) < len(right)  # K(Q, Q) meets the side with fewer rows
    many, few = (K_right, K_left) if swap else (K_left, K_right)
    blocks = row_blocks(N, 8 * N, sample.device)
    out = many @ torch.cat([relu_kernel(sample[rows], sample) @ few.T for rows in blocks]) / N**2
    return cast(out.T if swap else out, left)
