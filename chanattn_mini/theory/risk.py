"""Risks from the spectrum alone: a target's average, a ball's worst case, and a lower bound."""

import math

import numpy as np
import torch
from torch import Tensor

from .._core.checks import Array, as_count, as_real, as_tensor
from .._core.devices import cast
from .harmonics import harmonic_dims
from .spectra import relu_eigenvalues
from .stopping import as_steps, checked_spectrum, critical_radius, stopping_time


def _ridges(t: float) -> tuple[np.ndarray, np.ndarray]:
    """Complex ridges z and weights c with (1 − x)^t = Σ c z/(z + x) for 0 ≤ x < 2.

    This is Cauchy's integral of u^t, with u = 1 + z, by the midpoint rule: on a circle for small
    t, and otherwise on Talbot's contour for log u, with its mirror image for x > 1.
    """
    if t <= 16:
        u = 1.5 * np.exp(2j * np.pi * (np.arange(64) + 0.5) / 64)
        return u - 1, u ** (t + 1) / (64 * (u - 1))
    angle = np.pi * (np.arange(-12, 12) + 0.5) / 12
    # The contour's constants are from Trefethen, Weideman and Schmelzer (2006).
    s = 24 * (0.5017 * angle / np.tan(0.6407 * angle) - 0.6122 + 0.2645j * angle)
    slope = 0.5017 * (1 / np.tan(0.6407 * angle) - 0.6407 * angle / np.sin(0.6407 * angle) ** 2)
    weight = np.exp(s + s / t) * (slope + 0.2645j) / (1j * t)
    z = np.concatenate([np.expm1(s / t), -np.exp(s / t) - 1])
    return z, np.concatenate([weight, weight if t % 2 else -weight]) / z


def _effective_ridges(z: np.ndarray, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The κ on z's side of the real axis with κ = z + Σ_j shares_j λ_j κ/(λ_j + κ)."""
    kappa = z + shares @ values
    for step in range(10_000):
        learnt = values / (values + kappa[:, None])
        image = z + kappa * (learnt @ shares)
        if (abs(image - kappa) <= 1e-13 * abs(kappa)).all():
            break
        slope = learnt**2 @ shares
        newton = (z + kappa * ((learnt * (1 - learnt)) @ shares)) / (1 - slope + 1e-300)
        # Iterating always converges, if slowly. Newton's step is fast, but may change sides.
        kappa = np.where((newton.imag * z.imag > 0) & (step % 2 == 1), newton, image)
    return kappa


def predicted_risk(
    eigenvalues: Array,
    energies: Array,
    *,
    n: int,
    noise: float,
    steps: Array,
    lr: float,
    multiplicities: Array | None = None,
) -> Tensor:
    r"""The risk of gradient descent from zero, averaged over samples and noise, without training.

    On n random points, ridge regression with penalty z acts on the population's modes like a
    larger penalty κ, where κ − z = κ Σ_j λ_j/(λ_j + κ)/n. Its risk is then

    .. math:: \frac{\sum_j E_j\, \kappa^2/(\lambda_j + \kappa)^2 + \sigma_0^2 \gamma}{1 - \gamma},

    where γ = Σ_j λ_j²/(λ_j + κ)²/n.

    Step t of gradient descent is a weighted sum of such fits with complex penalties, so the same
    formula, taken over pairs of them, gives its risk. The formula treats eigenfunctions as
    independent Gaussians and n as large. It is for a kernel, or a frozen first layer.

    Args:
        eigenvalues: The population's, such as `relu_eigenvalues`, and not a Gram matrix's. Pass
            enough of the tail that the rest is small beside n/(ηt).
        energies: The target's mean square in each eigenvalue's whole eigenspace. Put what the
            kernel cannot express under an eigenvalue of 0. Several targets go in columns, which
            then come last in the result's shape.
        n: The sample size.
        noise: σ₀, the noise's standard deviation.
        steps: One step or a list, which gives the result its shape. ``math.inf`` is the limit.
        lr: η, below 2/λ_max.
        multiplicities: How often each eigenvalue occurs; once if omitted.

    Least squares on 20 features has a risk of σ₀² 20/(n − 20):

    >>> predicted_risk([1], [3], multiplicities=[20], n=100, noise=1, steps=[0, math.inf], lr=1)
    tensor([3.0000, 0.2500], dtype=torch.float64)
    """
    given, spectrum, counts = checked_spectrum(eigenvalues, multiplicities)
    values, shares = spectrum.detach().cpu().numpy(), counts.cpu().numpy() / as_count(n, "n", 1)
    energy = as_tensor(energies, "energies").detach().cpu().double().numpy()
    if energy.shape[:1] != values.shape or energy.ndim > 2 or (energy < 0).any():
        raise ValueError(f"energies must be {len(values)} non-negative numbers, one per eigenvalue")
    variance, values = as_real(noise, "noise", zero=True) ** 2, as_real(lr, "lr") * values
    if values.max() >= 2:
        raise ValueError(
            f"gradient descent diverges at lr = {lr:.4g}; it must be below "
            f"{2 * lr / values.max():.4g}"
        )
    times = as_steps(steps, spectrum).cpu().numpy()
    converged = min(1e6 * n / values[values > 1e-100].min(initial=1), 1e120)

    def at(step: float) -> np.ndarray:
        t = min(step, math.ceil(converged))
        if t == 0:
            return energy.sum(0)
        z, c = _ridges(float(t))
        kappa = _effective_ridges(z, values, shares)[:, None]
        missed, learnt = kappa / (values + kappa), values / (values + kappa)
        gamma = (learnt * shares) @ learnt.T
        pairs = np.outer(c, c) / (1 - gamma)
        bias = (missed * (pairs @ missed)).sum(0) @ energy
        return np.maximum(0, (bias + variance * (pairs * gamma).sum()).real)

    risks = torch.from_numpy(np.array([at(step) for step in times.flat]))
    return cast(risks.reshape(times.shape + energy.shape[1:]), given)


def worst_case_risks(d: int, noise: float, sizes: Array) -> dict[str, np.ndarray]:
    """The largest risk over the unit ball of [H_K]³, for each method and each n in ``sizes``.

    This is the sequence model, in which each harmonic's coefficient is seen under noise σ₀/√n. A
    method that keeps the share g_ℓ of degree ℓ has the worst case
    max_ℓ (1 − g_ℓ)² μ_ℓ³ + σ₀² Σ_ℓ N(d, ℓ) g_ℓ²/n. Descent uses η = 0.9. Under ``"radius2"`` is the
    attention kernel's ε_n².

    >>> risks = worst_case_risks(5, 0.1, [1e3, 1e12])
    >>> (risks["attention"] < risks["radius2"]).tolist()
    [True, True]
    """
    mu, dims, lr = relu_eigenvalues(d, 2000), harmonic_dims(d, 2000), 0.9
    mu, dims = mu[mu > 0], dims[mu > 0]
    times = torch.logspace(0, 30, 601, dtype=torch.float64, device="cpu")[:, None]

    def descent(values: Tensor, t: Tensor | float) -> Tensor:
        return -torch.expm1(t * torch.log1p(-lr * values))

    def worst(kept: Tensor, n: int) -> float:
        """The least over the rows of ``kept``, which are a method's settings."""
        bias = ((1 - kept) ** 2 * mu**3).amax(-1)
        return float((bias + noise**2 * (kept**2 @ dims) / float(n)).min())

    def stopped(values: Tensor, n: int) -> float:
        stop = stopping_time(values, n=n, noise=noise, lr=lr, multiplicities=dims)
        return worst(descent(values, float(stop)), n)

    every_step, every_ridge = descent(mu, times.round()), mu / (mu + 1 / times)
    methods = {
        "attention": lambda n: stopped(mu**3, n),
        "vanilla": lambda n: stopped(mu, n),
        "vanilla_best": lambda n: worst(every_step, n),
        "ridge": lambda n: worst(every_ridge, n),
        "quadratic": lambda n: worst((mu >= mu[2]).double(), n),
        "radius2": lambda n: (
            float(critical_radius(mu**3, n=n, noise=noise, multiplicities=dims)) ** 2
        ),
    }
    counts = [round(n) for n in np.asarray(sizes, float).tolist()]
    return {name: np.array([risk(n) for n in counts]) for name, risk in methods.items()}


def bayes_bound(energies: Array, multiplicities: Array, *, n: Array, noise: float) -> np.ndarray:
    """A floor under every estimator's mean risk, for each of the sample sizes ``n``.

    It is for a target whose coefficients are independent Gaussians, with the given mean energy in
    each eigenspace. The posterior's covariance is convex in the design's Gram matrix, so by
    Jensen's inequality a coefficient of variance v keeps at least 1/(1/v + n/σ₀²).

    >>> bayes_bound([1.0], [1], n=[0, 3], noise=1.0).tolist()
    [1.0, 0.25]
    """
    energy, counts = np.asarray(energies, float), np.asarray(multiplicities, float)
    return (energy / (1 + np.asarray(n, float)[..., None] * energy / counts / noise**2)).sum(-1)
