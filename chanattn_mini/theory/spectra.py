"""The exact spectrum of the ReLU kernel under the uniform distribution."""

import math

import torch
from torch import Tensor

from .._core.checks import as_count
from .harmonics import harmonic_dim


def log_relu_eigenvalue(d: int, degree: int) -> float:
    """log μ_ℓ, or −∞ where μ_ℓ = 0.

    K(x, x') = E σ(w·x) σ(w·x') and E‖w‖² = d, so μ_ℓ = d·c_ℓ², where c_ℓ = E[σ(t) P_ℓ(t)] is the
    ReLU's own coefficient. Rodrigues' formula and two integrations by parts give, for even ℓ,
    |c_ℓ| = Γ(d/2) |Γ((ℓ−1)/2)| / (4π Γ((d+ℓ+1)/2)).
    """
    if degree == 1:
        return -math.log(4 * d)
    if degree % 2:
        return -math.inf
    log_c = math.lgamma(d / 2) + math.lgamma((degree - 1) / 2) - math.lgamma((d + degree + 1) / 2)
    return math.log(d) + 2 * (log_c - math.log(4 * math.pi))


def relu_eigenvalues(d: int, max_degree: int) -> Tensor:
    """The eigenvalues μ_0, …, μ_L of `relu_kernel`, one per degree, in float64.

    μ_ℓ occurs N(d, ℓ) times, and is zero for odd ℓ ≥ 3. The attention kernel's are μ_ℓ³.

    >>> relu_eigenvalues(3, 3)
    tensor([0.1875, 0.0833, 0.0117, 0.0000], dtype=torch.float64)
    """
    d, max_degree = as_count(d, "d", 2), as_count(max_degree, "max_degree")
    logs = [log_relu_eigenvalue(d, degree) for degree in range(max_degree + 1)]
    return torch.tensor(logs, dtype=torch.float64).exp()


def power_series(d: int, exponent: float) -> list[float]:
    """The Gegenbauer coefficients μ_ℓ^s N(d, ℓ) of K^s, up to where the rest is rounding error.

    For s ≥ 1 they fall at least like ℓ⁻⁴, so that ℓ times a term bounds all that follow. The
    series is cut at degree 4096, which leaves at most 1e-11 of the sum, and only for s near 1.
    """
    terms: list[float] = []
    for degree in range(4097):
        log_term = exponent * log_relu_eigenvalue(d, degree) + math.log(harmonic_dim(d, degree))
        terms.append(math.exp(log_term))
        if degree >= 2 and degree % 2 == 0 and degree * terms[-1] <= 1e-16 * terms[0]:
            break
    return terms
