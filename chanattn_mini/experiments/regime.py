"""Where the kernel regime ends: both-layer training against the frozen-layer closed form."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..networks.modules import XCANetwork
from ..networks.spectral import log_steps, spectral_path
from ..networks.training import train
from ..theory.stopping import stopping_time
from .common import attention_power
from .runner import study
from .synthetic import first_layer, linear_task


@study(
    paper={
        "seed": range(5),
        "model": ["vanilla", "attention"],
        "width": [250, 500, 1000, 2000],
        "n": 1000,
        "d": 50,
        "N": 2000,
        "steps": 2000,
    },
    quick={"seed": range(2), "width": [100, 400], "n": 300, "steps": 1000},
)
@torch.no_grad()
def regime(
    seed: int, model: str, width: int, *, n: int, d: int, N: int, steps: int, device: torch.device
) -> dict[str, Any]:
    """Weight movement, and the gap to the closed form, against width and ηt on §E.1's task.

    The path uses η = 1 for the vanilla network and 200 for attention, both below the stable
    limit. ``gap_at_stop`` comes from a run of its own, at η = 0.9 up to eq. (14)'s T̂.
    """
    power = attention_power(model)
    X, y, X_test, f_test = linear_task(seed, n, d, 1.0, device)
    W0, Q = first_layer(seed, width, N, d, device)
    lr = 200.0 if power else 1.0

    def gap(real: Tensor, frozen: Tensor) -> Tensor:
        return (real - frozen).norm() / frozen.norm()

    net = XCANetwork(W0, Q, power=power)
    slow = spectral_path(net, X, y, lr=0.9)
    stop = stopping_time(slow.eigenvalues, n=n, noise=1.0, lr=0.9)
    train(net, X, y, steps=stop, lr=0.9, progress=False)
    gap_at_stop = gap(net(X_test), slow.predict(X_test, stop))

    net, marks = XCANetwork(W0, Q, power=power), log_steps(steps, 5)
    closed = spectral_path(net, X, y, lr=lr).predict(X_test, marks[1:])
    rows = []
    for (before, now), frozen in zip(pairwise(marks), closed):
        train(net, X, y, steps=now - before, lr=lr, progress=False)
        real = net(X_test)
        risks = [(f - f_test).square().mean() for f in (real, frozen)]
        rows.append(torch.stack([gap(net.W, W0), gap(real, frozen), *risks]))
    return {
        "time": [lr * t for t in marks[1:]],
        **dict(zip(("movement", "gap", "risk", "frozen_risk"), torch.stack(rows).T)),
        "gap_at_stop": gap_at_stop,
        "zero": f_test.square().mean(),
    }
