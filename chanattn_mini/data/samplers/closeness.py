"""How close a sampler's draws come to real data."""

import torch
from torch import Tensor

from ..._core.checks import Array, as_count, as_matrix
from ..._core.devices import double, eigh


def mode_distance(K: Array, reference: Array, modes: int = 20) -> float:
    """The root mean square of log ρ, where ρ are K's eigenvalues relative to the reference's.

    It looks at the reference's top ``modes`` eigenvectors and weighs them equally, where a norm
    would see only the strongest. At 0.7, a typical one is off by a factor of 2.

    Args:
        K: A kernel matrix on some points.
        reference: Another on the same points.
        modes: How many to compare. Both matrices must have at least this rank.

    >>> round(mode_distance(2 * torch.eye(3), torch.eye(3), 3), 3)  # log 2
    0.693
    """
    R = double(as_matrix(reference, "reference"))
    K, modes = as_matrix(K, "K", R), as_count(modes, "modes", 1)
    if not len(K) == len(R) == R.shape[1] >= modes:
        raise ValueError(
            f"K and reference must be square, of one size, with at least {modes} rows; got "
            f"{tuple(K.shape)} and {tuple(R.shape)}"
        )
    values, vectors = eigh(R)
    if not values[modes - 1] > 1e-15 * len(R) * values[0]:
        raise ValueError(f"reference has fewer than {modes} positive eigenvalues: lower modes")
    whiten = vectors[:, :modes] / values[:modes].sqrt()
    ratios = eigh(whiten.T @ K @ whiten)[0]
    if not ratios[-1] > 0:
        raise ValueError(f"K lacks one of the reference's top {modes} modes: lower modes")
    return float(ratios.log().square().mean().sqrt())


def frechet_distance(rows: Array, reference: Array) -> float:
    """The squared Fréchet distance between the Gaussians fitted to two sets of rows.

    On `image_features` it measures whether images look alike, as FID does with another network.
    It grows as the sets shrink, so compare it with that of real rows, at the same sizes.

    >>> round(frechet_distance([[0, 0], [2, 0]], [[0, 3], [2, 3]]), 6)
    9.0
    """
    B = double(as_matrix(reference, "reference"))
    A = as_matrix(rows, "rows", B)
    if min(len(A), len(B)) < 2:
        raise ValueError("rows and reference each need at least 2 rows to have a covariance")

    def root(M: Tensor) -> Tensor:
        return torch.linalg.qr((M - M.mean(0)) / (len(M) - 1) ** 0.5, mode="r").R

    a, b = root(A), root(B)
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return float((A.mean(0) - B.mean(0)).square().sum() + spread.clamp(min=0))
