"""The fixed attention matrix A of paper A's eq. (1), in whichever form is cheapest to apply."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.devices import cast, double, full_precision
from .._core.linalg import EIGH_COPIES, add_gram, mirror, nonzero_eigh
from .._core.memory import THIN, budget, require, row_blocks


class Attention:
    """A symmetric m×m matrix that acts on (m, k) tensors. This base is the identity."""

    def __call__(self, v: Tensor) -> Tensor:
        return v

    def back(self, g: Tensor) -> Tensor:
        """Aᵀ g: how a gradient in the mixed weights A a moves the weights ``a``."""
        return self(g)

    def twice(self, g: Tensor) -> Tensor:
        """A Aᵀ g: how it moves the mixed weights themselves."""
        return self(self.back(g))

    def for_training(self, steps: int) -> "Attention":
        """The same matrix, in the form that is fastest for this many steps."""
        return self


class Factored(Attention):
    """A = B Bᵀ. The factor is kept in its own precision, and in any that is asked for."""

    def __init__(self, factor: Tensor) -> None:
        self.copies = {factor.dtype: factor}
        self.factor = factor

    def __call__(self, v: Tensor) -> Tensor:
        if v.dtype not in self.copies:
            self.copies[v.dtype] = cast(self.factor, v)
        B = self.copies[v.dtype]
        return B @ (B.T @ v)


class Dense(Attention):
    """A, stored whole. Reading it from memory is the whole cost of a product."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.steps_served = matrix, 0
        self.square: Tensor | None = None

    def __call__(self, v: Tensor) -> Tensor:
        return self.matrix @ v

    def for_training(self, steps: int) -> Attention:
        """Store A² too, once enough steps have been asked for to repay its m³ operations."""
        A, self.steps_served = self.matrix, self.steps_served + steps
        worth = A.is_cpu and 16 * self.steps_served >= len(A) >= 1024
        if self.square is None and worth and 4 * A.nbytes <= budget(A.device):
            square = torch.zeros_like(A)
            add_gram(square, A)
            self.square = mirror(square)
        return self

    def twice(self, g: Tensor) -> Tensor:
        """A² g in one pass over memory, in which each thread takes its own bands of rows.

        Without A², a band B of A adds Bᵀ (B g) while it is still in the cache.
        """
        A, (m, k) = self.matrix if self.square is None else self.square, g.shape
        if not A.is_cpu or m < 1024:
            return super().twice(g)
        lanes = torch.get_num_threads()
        rest = slice(m - m % lanes, m)
        shares = A[: rest.start].view(lanes, -1, m)  # one unbroken stretch of memory per thread
        rows = g.T.flatten().view(k, m).expand(lanes, k, m)  # plain row strides: BLAS is faster
        if self.square is not None:
            return torch.cat([torch.bmm(rows, shares.mT).mT.flatten(0, 1), A[rest] @ g])
        both = g.new_zeros(lanes, k, m)
        for block in row_blocks(m // lanes, m * A.element_size(), A.device, THIN):
            both.baddbmm_(torch.bmm(rows, shares[:, block].mT), shares[:, block])
        return both.sum(0).T + A[rest].T @ (A[rest] @ g)


def channel_blocks(W0: Tensor, Q: Tensor) -> Iterator[Tensor]:
    """Yield the rows of Fᵀ/√(N m), a few at a time: A is the sum of their Gram matrices."""
    scaled = W0 / math.sqrt(len(Q) * len(W0))
    for rows in row_blocks(len(Q), len(W0) * W0.element_size(), W0.device):
        yield (Q[rows] @ scaled.T).relu_()


def _whole_matrix(W0: Tensor, Q: Tensor, mean: Tensor | None = None) -> Tensor:
    """A, after taking ``mean`` from each row of the `channel_blocks`."""
    matrix = W0.new_zeros(len(W0), len(W0))
    for block in channel_blocks(W0, Q):
        add_gram(matrix, block if mean is None else block.sub_(mean))
    return mirror(matrix)


class Streamed(Attention):
    """The paper's A = F Fᵀ/(N m), with F rebuilt in blocks on each use: exact in any dtype."""

    def __init__(self, W0: Tensor, Q: Tensor) -> None:
        self.W0, self.Q = W0, Q
        self.stored: Attention | None = None

    def __call__(self, v: Tensor) -> Tensor:
        if self.stored is not None and v.dtype == self.W0.dtype:
            return self.stored(v)
        out = v.new_zeros(v.shape)
        for block in channel_blocks(cast(self.W0, v), cast(self.Q, v)):
            out.addmm_(block.T, block @ v)
        return out

    def for_training(self, steps: int) -> Attention:
        (m, d), N = self.W0.shape, len(self.Q)
        thin = 3 * N <= m  # four passes over the factor then cost about as much as one over A
        fits = m * (N if thin else m) * self.W0.element_size() <= budget(self.W0.device) / 2
        if self.stored is None and fits:
            if thin:
                self.stored = Factored(torch.cat(list(channel_blocks(self.W0, self.Q))).T)
            elif 8 * d * steps >= m:  # building A takes m² N operations, a streamed step m N d
                self.stored = Dense(_whole_matrix(self.W0, self.Q))
        return self if self.stored is None else self.stored.for_training(steps)


def build_attention(W0: Tensor, Q: Tensor, power: float, center: bool) -> Attention:
    """A^p. With ``center``, F is centred over Q and A scaled to unit spectral norm first."""
    if power == 0:
        return Attention()
    if power == 1 and not center:
        return Streamed(W0, Q)
    W0, Q = double(W0), double(Q)
    m, N = len(W0), len(Q)
    what = f"the spectrum of the attention matrix at width {m:,} with {N:,} rows in Q"
    size = 8 * (EIGH_COPIES * min(m, N) ** 2 + (2 * m * N if N < m else 0))
    require(size, W0.device, what, "Use a smaller width or Q, or power=1 without centring")
    mean = W0.new_zeros(m)
    if center:
        for block in channel_blocks(W0, Q):
            mean += block.sum(0) / N
    if N < m:
        F = (torch.cat(list(channel_blocks(W0, Q))) - mean).T
        values, vectors = nonzero_eigh(F.T @ F)
        vectors = F @ vectors / values.sqrt()
    else:
        values, vectors = nonzero_eigh(_whole_matrix(W0, Q, mean))
    if center:
        if len(values) == 0 or values[0] <= 1e-24 * N * mean.square().sum():
            raise ValueError("Q must hold at least two different points for center=True")
        values = values / values[0]
    return Factored(vectors * values ** (power / 2))


class Attend(torch.autograd.Function):
    """A v for autograd. A is symmetric, so the backward pass is the same product."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, attention: Attention) -> Tensor:
        ctx.attention = attention
        with full_precision():
            return attention(v).clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return Attend.apply(grads[0], ctx.attention), None
