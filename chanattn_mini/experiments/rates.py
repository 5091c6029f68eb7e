"""Risk against n at infinite width, under four stopping rules."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_choice
from .._core.linalg import psd_eigh
from ..networks.spectral import log_steps, spectral_path
from ..theory.kernels import attention_kernel, relu_kernel
from ..theory.stopping import critical_radius
from ..theory.targets import interpolation_target
from .common import Draws, attention_power, rule_steps
from .runner import study

# name: the smoothness s, and the lowest degree. Each target has unit L² norm.
TARGETS = {"smooth": (3, 0), "no constant": (3, 1), "rough": (1, 2)}
INPUTS = ("uniform", "skewed")
RULES = ("printed", "norm_aware", "validation", "oracle")
STEPS = log_steps(1e16, 6)

Target = tuple[Callable[[Tensor], Tensor], Callable[[float], float]]  # f, and s ↦ its norm


def draw_inputs(draws: Draws, inputs: str, n: int, d: int) -> Tensor:
    """Uniform points, or "skewed": a shifted and stretched Gaussian, normalised."""
    check_choice(inputs, "inputs", INPUTS)
    if inputs == "uniform":
        return draws.sphere(n, d)
    points = draws.normal(n, d)
    points[:, 0] += 1.5
    points[:, 1] *= 2
    return points / points.norm(dim=1, keepdim=True)


@lru_cache(maxsize=1)
def _skewed_modes(d: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """K's top eigenfunctions under the skewed law, by Nyström's method on 1,500 fixed points."""
    points = draw_inputs(Draws(0, "reference", device=device), "skewed", 1500, d)
    values, vectors = psd_eigh(relu_kernel(points) / len(points))
    values, vectors = values[:200], vectors[:, :200]
    vectors = vectors * vectors[0].sign()  # eigh's signs differ between libraries
    return points, values, vectors / (values * len(points) ** 0.5)


def _target(draws: Draws, inputs: str, d: int, smoothness: float, lowest: int) -> Target:
    if inputs == "uniform":
        f = interpolation_target(d, smoothness, min_degree=lowest, seed=draws.generator)
        return f, f.norm
    points, values, modes = _skewed_modes(d, draws.device)
    index = torch.arange(1, len(values) + 1, device=draws.device)
    beta = draws.normal(len(values)).sign() * values ** (smoothness / 2) * index.double() ** -0.55
    beta[: (0, 1, d + 1)[lowest]] = 0  # as many modes as the lower degrees would hold
    beta /= beta.norm()
    return (
        lambda X: relu_kernel(X, points) @ (modes @ beta),
        lambda s: float((beta**2 / values**s).sum().sqrt()),
    )


@study(
    paper={
        "seed": range(10),
        "inputs": ["uniform", "skewed"],
        "model": ["vanilla", "attention"],
        "n": [64 * 2**k for k in range(6)],
        "d": 5,
        "noise": 0.1,
        "lr": 0.9,
        "N": 3000,
        "repeats": 5,
    },
    quick={"seed": range(3), "inputs": ["uniform"], "n": [64, 128, 256, 512]},
)
def rates(
    seed: int,
    inputs: str,
    model: str,
    n: int,
    *,
    d: int,
    noise: float,
    lr: float,
    N: int,
    repeats: int,
    device: torch.device,
) -> dict[str, Any]:
    """Paper A, Theorems 3.1 and 3.2: risk against n, for three targets and four stopping rules.

    ``risk`` and ``step`` are indexed by target, then rule, and average ``repeats`` draws of the
    noise. Uniform inputs use eq. (4); skewed ones use eq. (5) with N fresh points.
    """
    power = attention_power(model)
    check_choice(inputs, "inputs", INPUTS)
    shared = Draws(seed, "rates", inputs, device=device)
    own = Draws(seed, "rates", inputs, n, device=device)
    targets = [_target(shared, inputs, d, *spec) for spec in TARGETS.values()]
    X_test, X = draw_inputs(shared, inputs, 2000, d), draw_inputs(own, inputs, n, d)
    Q = None if inputs == "uniform" else draw_inputs(shared, inputs, N, d)
    kernel = partial(attention_kernel, Q=Q, power=power)
    clean, f_test = (torch.stack([f(x) for f, _ in targets], 1)[..., None] for x in (X, X_test))
    y = (clean + noise * own.normal(n, len(targets), repeats)).flatten(1)

    cut = n - n // 5  # the validation stop is chosen on the last fifth, then used on all rows
    held = spectral_path(kernel, X[:cut], y[:cut], lr=lr).predict(X[cut:], STEPS)
    chosen = (held - y[cut:]).square().mean(1).argmin(0).view(-1, repeats)
    path = spectral_path(kernel, X, y, lr=lr)
    rules = [rule_steps(path, noise, norm(1 + 2 * power)) for _, norm in targets]
    steps = STEPS + [t for rule in rules for t in rule.values()]
    errors = path.predict(X_test, steps).unflatten(2, (-1, repeats)) - f_test
    curves = errors.square().mean(1)  # (steps, targets, repeats)
    fixed = torch.arange(len(STEPS), len(steps), device=device).view(-1, 2).T
    index = torch.cat(
        [fixed[..., None].expand(-1, -1, repeats), chosen[None], curves.argmin(0)[None]]
    )
    taken = torch.tensor([float(t) for t in steps], dtype=torch.float64, device=device)[index]
    return {
        "risk": curves.gather(0, index).mean(2).T,
        "step": taken.median(2).values.T,
        "radius2": critical_radius(path.eigenvalues, n=n, noise=noise) ** 2,
        "norm": [norm(1 + 2 * power) for _, norm in targets],
    }
