"""The exact eigenvalues beside those of Gram matrices and of real networks."""

from typing import Any

import torch

from ..networks.modules import VanillaNetwork, XCANetwork
from ..networks.spectral import log_steps, spectral_path
from ..theory.kernels import attention_kernel, relu_kernel
from ..theory.targets import harmonic_target
from .common import Draws
from .runner import study


@study(
    paper={"seed": range(5), "d": 5, "n": 1500, "width": 4000, "N": 4000},
    quick={"seed": range(2), "n": 600, "width": 1500, "N": 1500},
)
def spectra(
    seed: int, *, d: int, n: int, width: int, N: int, device: torch.device
) -> dict[str, Any]:
    """The top eigenvalues of four Gram matrices, and how much of each degree K can learn."""
    draws = Draws(seed, "spectra", device=device)
    X, X_test = draws.sphere(n, d), draws.sphere(1000, d)
    W0, Q = draws.weights(width, d), draws.sphere(N, d)
    targets = [harmonic_target(d, {degree: 1}, seed=draws.generator) for degree in (1, 2, 3, 4)]
    y, f_test = (torch.stack([f(points) for f in targets], 1) for points in (X, X_test))
    path = spectral_path(relu_kernel, X, y)
    risk = (path.predict(X_test, log_steps(1e10, 4)) - f_test).square().mean(1)
    others = {
        "attention_gram": attention_kernel(X),
        "vanilla_network": VanillaNetwork(W0).kernel(X),
        "attention_network": XCANetwork(W0, Q).kernel(X),
    }
    return {
        "vanilla_gram": path.eigenvalues[:300],
        **{name: torch.linalg.eigvalsh(K / n).flip(0)[:300] for name, K in others.items()},
        "learnt": 1 - risk.min(0).values / risk[0],
    }
