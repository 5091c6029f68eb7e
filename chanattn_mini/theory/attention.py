"""The attention matrix A = Σ_q w_q φ(q) φ(q)ᵀ of a sample Q, and its powers.

The layers, the kernels and the regressors all get A^p from here. For paper A's network the
features are φ(q) = σ(W(0) q)/√m, and every point has the weight w_q = 1/N.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.linalg import EIGH_COPIES, gram, nonzero_eigh
from .._core.memory import PRODUCT, THIN, require, row_blocks

Features = Callable[[Tensor], Tensor]


class AttentionSpectrum(NamedTuple):
    """A = V Λ Vᵀ, without its null space.

    For a kernel K, whose features cannot be written down, V holds coefficients: the coordinates of
    x along the eigenvectors are K(x, Q) V.
    """

    values: Tensor
    vectors: Tensor

    def times_power(self, power: float, normalize: bool = False) -> Tensor:
        """V Λ^p; with ``normalize``, for A scaled to unit spectral norm."""
        if normalize and len(self.values) == 0:
            raise ValueError("A is zero and cannot be normalised: Q's features do not differ")
        values = self.values / self.values[0] if normalize else self.values
        return self.vectors * values**power


def _shares(Q: Tensor, weights: Tensor | None) -> Tensor:
    return Q.new_full((len(Q),), 1 / len(Q)) if weights is None else weights / weights.sum()


def _factor(
    features: Features, Q: Tensor, shares: Tensor, center: bool, cap: int = PRODUCT
) -> Iterator[Tensor]:
    """Yield the rows √w_q φ(q), ``cap`` bytes at a time. Stacked as B, they give A = BᵀB."""
    first = features(Q[:1])
    blocks = row_blocks(len(Q), first.nbytes, Q.device, cap)
    if center:  # measured from the first row, so that equal rows centre to exactly zero
        total = sum(shares[rows] @ (features(Q[rows]) - first) for rows in blocks)
        mean = first + total / shares.sum()
    for rows in blocks:
        F = features(Q[rows]) - mean if center else features(Q[rows])
        yield F * shares[rows, None].sqrt()


def _require_spectrum(size: int, other_numbers: int, Q: Tensor) -> None:
    what = f"the spectrum of {len(Q):,} rows, which are the attention sample Q or landmarks,"
    remedy = "Use fewer rows in Q, fewer landmarks, or a smaller finite width"
    require(8 * (EIGH_COPIES * size**2 + other_numbers), Q.device, what, remedy)


def feature_spectrum(
    features: Features, Q: Tensor, weights: Tensor | None = None, center: bool = False
) -> AttentionSpectrum:
    """The spectrum of A in float64, from BᵀB or from B Bᵀ, whichever is smaller."""
    N, m = len(Q), features(Q[:1]).shape[1]
    _require_spectrum(min(N, m), 2 * N * m if N < m else 0, Q)
    blocks = _factor(features, Q, _shares(Q, weights), center)
    if N >= m:
        return AttentionSpectrum(*nonzero_eigh(gram(blocks, m, Q)))
    B = torch.cat(list(blocks))
    values, vectors = nonzero_eigh(B @ B.T)
    return AttentionSpectrum(values, B.T @ (vectors / values.sqrt()))


def kernel_spectrum(
    kernel: Callable[[Tensor, Tensor], Tensor],
    Q: Tensor,
    weights: Tensor | None = None,
    center: bool = False,
) -> AttentionSpectrum:
    """The same at infinite width, where B Bᵀ is the kernel's matrix on Q with the weights."""
    _require_spectrum(len(Q), 0, Q)
    shares = _shares(Q, weights)
    root = shares.sqrt()[:, None]
    K = kernel(Q, Q)
    if center:
        K = K - shares @ K
        K = K - K @ shares[:, None]
    K = (K * root).mul_(root.T)
    values, vectors = nonzero_eigh(K, "the kernel's matrix")
    coefficients = vectors * root / values.sqrt()
    if center:
        coefficients -= shares[:, None] * coefficients.sum(0)
    return AttentionSpectrum(values, coefficients)


def attention_matrix(
    features: Features, Q: Tensor, power: float, center: bool, normalize: bool, rows: int
) -> Tensor:
    """A^p for A = FᵀF/(N m) and F = features(Q), in a form that `times_matrix` takes.

    With m ``rows`` it is the matrix itself. With any other number, which must be at least N, it is
    a factor B with A^p = BᵀB, whose spare rows are zero.
    """
    m = features(Q[:1]).shape[1]
    if power == 1 and not normalize:  # the paper's A needs no spectrum
        blocks = _factor(features, Q, _shares(Q, None) / m, center, PRODUCT if rows == m else THIN)
    else:
        values, vectors = feature_spectrum(features, Q, center=center)
        blocks = iter([AttentionSpectrum(values / m, vectors).times_power(power / 2, normalize).T])
    if rows == m:
        return gram(blocks, m, Q)
    B = Q.new_empty(rows, m)
    filled = 0
    for block in blocks:
        B[filled : filled + len(block)] = block
        filled += len(block)
    B[filled:] = 0
    return B


def times_matrix(H: Tensor, stored: Tensor) -> Tensor:
    """H A^p, for either form of `attention_matrix`. A matrix without rows stands for A⁰ = I."""
    rows, m = stored.shape
    if rows == 0:
        return H
    return H @ stored if rows == m else H @ stored.T @ stored
