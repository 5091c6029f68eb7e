"""How fast finite networks, and a finite Q, approach their limiting kernels."""

from typing import Any

import torch
from torch import Tensor

from ..networks.modules import HarmonicNetwork, ShallowNetwork, VanillaNetwork, XCANetwork
from ..theory.harmonics import gegenbauer, harmonic_dims
from ..theory.kernels import attention_kernel, relu_kernel
from .common import Draws
from .rates import draw_inputs
from .runner import study


def _error(estimate: Tensor, limit: Tensor) -> Tensor:
    return (estimate - limit).abs().max() / limit.abs().max()


@study(
    paper={"seed": range(20), "size": [50 * 2**k for k in range(8)], "d": 5, "N": 200},
    quick={"seed": range(5), "size": [50, 200, 800]},
)
def kernel_error(seed: int, size: int, *, d: int, N: int, device: torch.device) -> dict[str, Any]:
    """The largest relative error of each kernel, when the width m or the sample N is `size`.

    The controls have the same limits: a first layer of uniform signs in place of Gaussians, a Q
    from the skewed distribution, and channels of weight 1.
    """
    draws = Draws(seed, "kernel error", size, device=device)
    X, W0 = draws.sphere(200, d), draws.weights(size, d)
    Q, fixed = draws.sphere(size, d), draws.sphere(N, d)
    networks: dict[str, tuple[ShallowNetwork, Tensor]] = {
        "vanilla": (VanillaNetwork(W0), relu_kernel(X)),
        "attention": (XCANetwork(W0, fixed), attention_kernel(X, Q=fixed)),
        "harmonic": (
            HarmonicNetwork(Q, harmonic_dims(d, 2).sqrt()),
            gegenbauer(X @ X.T, d, 2).sum(0),
        ),
    }
    networks |= {
        "signs": (VanillaNetwork(W0.sign()), networks["vanilla"][1]),
        "unit_weights": (HarmonicNetwork(Q, torch.ones(3)), networks["harmonic"][1]),
    }
    errors = {name: _error(net.kernel(X), limit) for name, (net, limit) in networks.items()}
    samples, exact = (
        {"sample": Q, "skewed": draw_inputs(draws, "skewed", size, d)},
        attention_kernel(X),
    )
    return errors | {k: _error(attention_kernel(X, Q=q), exact) for k, q in samples.items()}
