"""Two ways to apply A Aᵀ at every step of a run: through its top channels, or whole.

Let P project on some directions in the space of ``a``. Using A P Aᵀ for A Aᵀ lowers the Gram matrix
over n by a positive semi-definite Δ = H A (I − P) Aᵀ Hᵀ/(n m). Stable steps on fixed features do
not grow the residual, so after t of them the predictions differ by at most η t ‖Δ‖ ≤ η t tr Δ of
the first residual. That trace is estimated from random probes. The features may move, so the caller
checks at the end what was really left out.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.checks import make_generator
from .._core.memory import THIN, row_blocks
from ._forward import Features, times
from ._problem import Problem
from ._tied import TiedAttention

FIRST_RANK, PROBES = 64, 32
ROUNDINGS = 64  # the bound that is accepted, in units of the dtype's ε
SAFETY = 4  # 32 probes fall this far below a trace with probability under 1e-5


class Channels(NamedTuple):
    """An orthonormal basis U of the directions kept, and A U."""

    basis: Tensor
    image: Tensor
    tolerance: float

    def square(self, g: Tensor) -> Tensor:
        """A P Aᵀ g."""
        return self.image @ (g.T @ self.image).T

    def outside(self, u: Tensor) -> Tensor:
        """(I − P) u."""
        return _outside(self.basis, u)


def _outside(basis: Tensor, u: Tensor) -> Tensor:
    for _ in range(2):  # once more, for what rounding left
        u = u - basis @ (basis.T @ u)
    return u


def fine_enough(like: Tensor) -> bool:
    """Whether `ROUNDINGS` roundings are negligible. In 16 bits they are 6% or more."""
    return like.element_size() >= 4


def top_channels(
    layer: Any, features: Features, problem: Problem, steps: int, rate: float
) -> Channels | None:
    """The fewest channels that meet the bound, if finding them costs less than it saves."""
    identity = isinstance(layer, nn.Identity) or getattr(layer, "power", 1) == 0
    if identity or not fine_enough(problem.y):
        return None
    a, generator = problem.net.get_parameter("a"), make_generator(0, "channels")
    m, tolerance = len(a), ROUNDINGS * torch.finfo(a.dtype).eps
    most = min(min(m, len(getattr(layer, "Q", a))) // 16, steps * max(a[0].numel(), 8) // 2)

    def sketch(count: int) -> Tensor:
        """Columns Aᵀ Hᵀ ω/√(n m) for Gaussian ω, summed over the training and evaluation rows."""
        total = a.new_zeros(count, m)
        for X, _ in problem.sets():
            for rows in row_blocks(len(X), m * a.element_size(), X.device):
                omega = torch.randn(count, len(X[rows]), generator=generator, device="cpu")
                total.addmm_(omega.to(a), features(X[rows]), alpha=1 / math.sqrt(len(X) * m))
        return layer(total).T

    rank, seen = FIRST_RANK, a.new_empty(m, 0)
    while rank <= most:
        seen = torch.cat([seen, sketch(rank + PROBES - seen.shape[1])], dim=1)
        basis = torch.linalg.qr(seen[:, :rank]).Q
        trace = float(_outside(basis, seen[:, rank:]).cpu().double().square().sum()) / PROBES
        excess = SAFETY * rate * steps * trace / tolerance
        if excess <= 1:
            return Channels(basis, times(layer, basis).contiguous(), tolerance)
        if not excess <= (most / rank) ** 5:  # the tails met here fall no faster
            break
        rank *= 2
    return None


def exact_square(layer: Any, products: int, outputs: int) -> Callable[[Tensor], Tensor]:
    """g ↦ A Aᵀ g. For a large stored A on the CPU, that takes one pass over memory and not two."""
    if isinstance(layer, TiedAttention):
        layer.expect(products, outputs)
    A = getattr(layer, "stored", None)
    if A is None or not (A.is_cpu and layer.power and len(A) == A.shape[1] >= 1024):
        return lambda g: times(layer, layer(g.T).T)
    m, lanes = len(A), torch.get_num_threads()
    rest = A[m - m % lanes :]
    shares = A[: m - len(rest)].reshape(lanes, -1, m)  # one unbroken stretch of memory per thread
    bands = [shares[:, rows] for rows in row_blocks(m // lanes, A[0].nbytes, A.device, THIN // 2)]

    def square(g: Tensor) -> Tensor:
        """A band B of rows adds Bᵀ (B g) while it is still in the cache."""
        rows = g.T.flatten().view(outputs, m).expand(lanes, -1, -1)  # plain strides are faster
        both = g.new_zeros(lanes, outputs, m)
        for band in bands:
            both.baddbmm_(torch.bmm(rows, band.mT), band)
        return both.sum(0).T + rest.T @ (rest @ g)

    return square
