"""Stage one of paper B, as written: score the harmonic channels, then cut at a threshold."""

import torch
from torch import Tensor

from .._core.checks import Array, as_count, as_points, as_real, as_targets, as_tensor
from .._core.devices import cast, double
from ..theory.harmonics import cosine_blocks, harmonic_dims, recurrence


@torch.no_grad()
def channel_scores(X: Array, y: Array, Q: Array, max_degree: int) -> Tensor:
    """τ(1) of paper B's eq. (9), which estimates the target's energy in each degree.

    With c_ℓ(q) = N(d, ℓ) · mean_i y_i P_ℓ(⟨x_i, q⟩), it is τ_ℓ(1) = mean_r c_ℓ(q_r) Σ_k c_k(q_r).
    It is too high by about N(d, ℓ) E[y²]/n; `degree_energies` is not.

    Args:
        X: Unit vectors, shape (n, d).
        y: Responses, shape (n,). For (n, outputs), the scores are summed over outputs.
        Q: The first layer, unit vectors of shape (m, d).
        max_degree: L. The result has shape (L + 1,).

    >>> channel_scores(torch.eye(3), [2.0, 2.0, 2.0], torch.eye(3), 0)
    tensor([4.])
    """
    given = as_points(X, "X")
    inputs, L = double(given), as_count(max_degree, "max_degree")
    targets = as_targets(y, "y", inputs).reshape(len(inputs), -1)
    layer, d = as_points(Q, "Q", inputs), given.shape[1]
    c = inputs.new_empty(L + 1, len(layer), targets.shape[1])
    c[0] = targets.sum(0)
    for rows, t in cosine_blocks(layer, inputs):
        for degree, P in enumerate(recurrence(t, d, L)):
            if degree:
                torch.mm(P, targets, out=c[degree, rows])
    c *= harmonic_dims(d, L).to(c.device)[:, None, None] / len(inputs)
    scores = cast((c * c.sum(0)).sum(2).mean(1), given)
    if not scores.isfinite().all():
        raise ValueError(f"the scores overflow {given.dtype}; lower max_degree or rescale y")
    return scores


def select_channels(scores: Array, d: int, epsilon0: float) -> Tensor:
    """Paper B's Algorithm 1: τ_ℓ = √N(d, ℓ) where the score is at least 2ε₀, and 0 elsewhere.

    >>> select_channels([0.1, 0.9, 0.2], 4, epsilon0=1 / 3)
    tensor([0., 2., 0.], dtype=torch.float64)
    """
    values = as_tensor(scores, "scores")
    if values.ndim != 1 or len(values) == 0:
        raise ValueError(f"scores must hold one number per degree; got {tuple(values.shape)}")
    weights = cast(harmonic_dims(d, len(values) - 1).sqrt(), values)
    return weights.where(values >= 2 * as_real(epsilon0, "epsilon0"), 0)
