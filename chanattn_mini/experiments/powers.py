"""Beyond paper A: which power of the attention matrix suits which target."""

from typing import Any

import torch

from ..networks.spectral import log_steps, spectral_path
from ..theory.kernels import relu_kernel
from ..theory.targets import interpolation_target
from .common import Draws
from .runner import study


@study(
    paper={
        "seed": range(20),
        "n": [32 * 2**k for k in range(6)],
        "d": 5,
        "noise": 0.1,
        "powers": (0, 0.25, 0.5, 1, 2),
        "smoothness": (0, 0.5, 1, 2, 3),
    },
    quick={"seed": range(3), "n": [32, 128, 512]},
)
def powers(
    seed: int,
    n: int,
    *,
    d: int,
    noise: float,
    powers: list[float],
    smoothness: list[float],
    device: torch.device,
) -> dict[str, Any]:
    """The risk at the best step for A^p, by power and the target's smoothness; Q is the inputs."""
    shared, own = Draws(seed, "powers", device=device), Draws(seed, "powers", n, device=device)
    targets = [interpolation_target(d, s, min_degree=1, seed=shared.generator) for s in smoothness]
    X, X_test = own.sphere(n, d), shared.sphere(2000, d)
    clean, f_test = (torch.stack([f(x) for f in targets], 1) for x in (X, X_test))
    vanilla = spectral_path(relu_kernel, X, clean + noise * own.normal(n, len(targets)))
    risk, step = [], []
    for power in powers:
        steps = log_steps(1e9 ** (1 + 2 * power), 6)  # to the same mode, whatever the power
        best = (vanilla.attend(power).predict(X_test, steps) - f_test).square().mean(1).min(0)
        risk.append(best.values)
        step.append([float(steps[i]) for i in best.indices.tolist()])
    return {"risk": risk, "step": step}
