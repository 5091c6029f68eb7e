"""Where attention wins: predicted from the spectrum, and measured on Gram matrices."""

from functools import partial
from typing import Any

import torch

from ..networks.spectral import spectral_path
from ..theory.advantage import LR, path_steps, smooth_target
from ..theory.kernels import attention_kernel
from .common import Draws, attention_power, rule_steps
from .runner import study


@study(
    paper={
        "seed": range(50),
        "model": ["vanilla", "attention"],
        "n": [60, 250, 1000],
        "d": 5,
        "noise": 0.3,
        "smoothness": (0.5, 1, 2, 3),
        "repeats": 50,
    },
    quick={"seed": range(3), "n": [60, 250], "repeats": 10},
)
def advantage(
    seed: int,
    model: str,
    n: int,
    *,
    d: int,
    noise: float,
    smoothness: list[float],
    repeats: int,
    device: torch.device,
) -> dict[str, Any]:
    """The risk along the path and under the two rules, for targets of each smoothness.

    The targets have unit L² norm, in degrees 1 to 4. ``curve`` is by target, then step, and
    ``rules`` by target, then eq. (14) as printed and its norm-aware variant. The variance
    averages ``repeats`` draws of the noise.
    """
    power, draws = attention_power(model), Draws(seed, "advantage", n, device=device)
    targets = [smooth_target(d, s, draws.generator) for s in smoothness]
    X, X_test, count = draws.sphere(n, d), draws.sphere(2000, d), len(targets)
    clean, f_test = (torch.stack([f(x) for f in targets], 1) for x in (X, X_test))
    labels = torch.cat([clean, noise * draws.normal(n, repeats)], 1)
    path = spectral_path(partial(attention_kernel, power=power), X, labels, lr=LR)
    steps = path_steps(power)
    stops = [t for f in targets for t in rule_steps(path, noise, f.norm(1 + 2 * power)).values()]
    fits = path.predict(X_test, steps + stops)
    bias = (fits[..., :count] - f_test).square().mean(1)
    risk = (bias + fits[..., count:].square().mean((1, 2))[:, None]).T
    rules = risk[:, len(steps) :].unflatten(1, (count, 2)).diagonal().T
    return {"steps": steps, "curve": risk[:, : len(steps)], "rules": rules}
