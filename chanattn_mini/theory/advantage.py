"""`predicted_risk` for the two ReLU networks, on uniform inputs and targets of degrees 1 to 4."""

from collections.abc import Sequence

import numpy as np
import torch

from .harmonics import harmonic_dims
from .risk import predicted_risk
from .spectra import relu_eigenvalues
from .sphere import Seed
from .stopping import stopping_time
from .targets import HarmonicTarget, interpolation_target

LR = 0.9
TOP_DEGREE = 4  # the attention kernel's next eigenvalue is near float64's rounding error


def smooth_target(d: int, smoothness: float, seed: Seed) -> HarmonicTarget:
    """A target of unit L² norm with no constant part."""
    return interpolation_target(d, smoothness, min_degree=1, max_degree=TOP_DEGREE, seed=seed)


def path_steps(power: int) -> list[int]:
    """Steps that reach past the best one, for the network with A^power."""
    return sorted({round(t) for t in np.geomspace(1, 1e15 if power else 1e6, 46).tolist()})


def predicted_paths(
    d: int, smoothness: Sequence[float], power: int, n: int, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """By target: the risk at `path_steps`, and that under eq. (14) and its norm-aware variant."""
    values, dims = relu_eigenvalues(d, 60) ** (1 + 2 * power), harmonic_dims(d, 60)
    targets = [smooth_target(d, s, 0) for s in smoothness]
    energies = torch.stack([f.energies for f in targets], 1)
    energies = torch.nn.functional.pad(energies, (0, 0, 0, 60 - TOP_DEGREE))
    levels = [noise] + [noise / f.norm(1 + 2 * power) for f in targets]
    stops = [stopping_time(values, n=n, noise=s, lr=LR, multiplicities=dims) for s in levels]
    steps = stops + path_steps(power)
    risk = predicted_risk(
        values, energies, n=n, noise=noise, steps=steps, lr=LR, multiplicities=dims
    ).numpy()
    return risk[len(stops) :].T, np.stack([risk[0], risk[1 : len(stops)].diagonal()], 1)
