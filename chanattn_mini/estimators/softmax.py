"""Channel attention over softmax units, which spreads a few labels along unlabelled rows.

Unit j belongs to a row q_j, its key. The units' outputs are h(x) = softmax(β_j (⟨x, q_j⟩ − 1)), and
H holds h for every row. The attention matrix is A = D⁻¹ Hᵀ H, where the diagonal D makes each row
sum to 1. As in paper A, a step of gradient descent from zero meets A^p twice, so the first step
gives f(x) = h(x)ᵀ A^2p D⁻¹ Hᵀ y.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

NEAR = 0.2  # the share of a class whose distance sets a unit's temperature
FAINT = 0.01  # a unit that gets this share of the usual amount of label counts half


def distances(points: Tensor, keys: Tensor) -> Tensor:
    """1 − ⟨x, q⟩, but 2 where x is q: a row that attended to itself would see nothing else."""
    gaps = (points @ keys.T).neg_().add_(1)
    return gaps.masked_fill_(gaps < 1e-10, 2)


def inverse_temperatures(among_keys: Tensor, classes: int, sharpness: float) -> Tensor:
    """β_j = sharpness / √(r_j · mean r), with r_j the distance from key j to its k-th nearest.

    So a key in a crowd reaches less far, and does not become everybody's neighbour.
    """
    k = max(1, round(NEAR * len(among_keys) / classes))
    reach = among_keys.topk(k, largest=False, sorted=False).values.amax(1)
    return sharpness / (reach * reach.mean()).sqrt()


def softmax_units(gaps: Tensor, betas: Tensor) -> Tensor:
    """h(x) from the `distances`, which it overwrites. No output is small enough to underflow."""
    logits = gaps.mul_(-betas)
    H = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-60).exp_()
    return H.div_(H.sum(1, keepdim=True))


def spread(sums: Tensor, gram: Callable[[Tensor], Tensor], mass: Tensor, power: float) -> Tensor:
    """The read-out A^2p D⁻¹ Hᵀ y, as each unit's shares of the classes, centred and scaled.

    Args:
        sums: The sum of h(x) over each class's labelled rows, shape (units, classes).
        gram: Multiplies by Hᵀ H.
        mass: The diagonal of D, which is the sum of h(x) over all rows, as a column.
        power: p. Between whole values of 2p, the last product is taken in part.
    """
    weights = sums / sums.sum(0) / mass  # every class starts with the same amount
    for done in range(math.ceil(2 * power)):
        weights = weights.lerp(gram(weights) / mass, min(1.0, 2 * power - done))
    total, classes = weights.sum(1, keepdim=True), sums.shape[1]
    weights = (weights - total / classes) / (total + FAINT * classes / mass.sum())
    size = ((mass * weights.square()).sum() / mass.sum() / (1 - 1 / classes)).sqrt()
    return weights / size.clamp(min=1e-9)  # as large as one-hot labels, unless it is only rounding


def most_confident(scores: Tensor, count: int) -> Tensor:
    """One-hot guesses for the ``count`` rows that each class wins by the most; zeros elsewhere."""
    best, winner = scores.topk(2)
    margins = torch.zeros_like(scores).scatter_(1, winner[:, :1], best[:, :1] - best[:, 1:])
    kept, rows = margins.topk(min(count, len(scores)), dim=0)
    return torch.zeros_like(scores).scatter_(0, rows, (kept > 0).to(scores.dtype))
