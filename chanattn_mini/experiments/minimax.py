"""Paper B's stage two: the risk with the right channels, at convergence and stopped early."""

import math
from typing import Any

import torch

from ..networks.modules import HarmonicNetwork
from ..networks.spectral import spectral_path
from ..theory.harmonics import harmonic_dims
from ..theory.targets import harmonic_target
from .common import Draws
from .runner import study


@study(
    paper={
        "seed": range(10),
        "d": [3, 5, 10],
        "top": [1, 2, 3],
        "n": [125 * 2**k for k in range(6)],
        "noise": 0.5,
        "width": 600,
        "constants": (1, 3, 10, 30, 100),
    },
    quick={"seed": range(3), "d": [3, 5], "top": [1, 2], "n": [125, 500, 2000], "width": 200},
)
def minimax(
    seed: int,
    d: int,
    top: int,
    n: int,
    *,
    noise: float,
    width: int,
    constants: list[float],
    device: torch.device,
) -> dict[str, Any]:
    """Paper B, Theorem 2: the risk at T = c n/d^ℓ₀ for each constant c, and at convergence.

    ``risk`` has one row per constant, then one for convergence. Its columns are a target with
    unit energy in each degree up to ``top``, and the same target scaled to γ₀ = 1.
    """
    draws, dims = Draws(seed, "minimax", d, top, n, device=device), harmonic_dims(d, top)
    f = harmonic_target(d, [1.0] * (top + 1), seed=draws.generator)
    X, X_test = draws.sphere(n, d), draws.sphere(2000, d)
    scales = X.new_tensor([1.0, float(dims.sum()) ** -0.5])
    y = f(X)[:, None] * scales + noise * draws.normal(n, 1)
    net = HarmonicNetwork(draws.sphere(width, d), dims.sqrt(), outputs=2)
    path = spectral_path(net, X, y, lr=0.9 / (top + 1))
    steps = [math.ceil(c * n / d**top) for c in constants] + [math.inf]
    risk = (path.predict(X_test, steps) - f(X_test)[:, None] * scales).square().mean(1)
    return {"risk": risk, "minimax": noise**2 * dims.sum() / n}
