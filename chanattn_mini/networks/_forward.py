"""Behind a network's ``forward``: arrays in, blocks of rows, and H (A a) in place of (H A) a."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import UNIT_TOLERANCE, Array, as_points, as_tensor
from .._core.devices import cast, double, full_precision
from .._core.memory import row_blocks
from ..theory.harmonics import harmonic_sum
from ._modes import exact_already, hooked, ordinary, outside_training
from ._state import is_relu
from ._tied import TiedAttention
from .layers import ChannelAttention, HarmonicFeatures

Features = Callable[[Tensor], Tensor]


def relu_features(X: Tensor, W: Tensor) -> Tensor:
    """σ(W x) for each row of ``X``, shape (n, m)."""
    return (X @ W.T).relu_()


def read_out(features: Features, X: Tensor, weights: Tensor, cap: int = 2**23) -> Tensor:
    """``features(X) @ weights``, without holding the features of all rows at once."""
    blocks = row_blocks(len(X), len(weights) * weights.element_size(), X.device, cap)
    if len(blocks) <= 1:
        return features(cast(X, weights)) @ weights
    first = features(cast(X[blocks[0]], weights)) @ weights
    out = first.new_empty(len(X), *first.shape[1:])  # pieces kept apart would fragment the heap
    out[blocks[0]] = first
    for rows in blocks[1:]:
        out[rows] = features(cast(X[rows], weights)) @ weights
    return out


def is_matrix(layer: Any) -> bool:
    """Whether the layer is known to be H ↦ H A for some matrix A."""
    if type(layer) is nn.Linear:
        return layer.bias is None
    if type(layer) is ChannelAttention:
        return not layer.center
    return type(layer) is TiedAttention or type(layer) is nn.Identity


def times(layer: Any, v: Tensor) -> Tensor:
    """A v, where ``v`` has shape (m, k). Autocast stays out: A's entries underflow in float16."""
    if not is_matrix(layer):
        raise TypeError(f"the attention layer is not a matrix: {layer!r}")
    kind = v.device.type
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        return layer.weight.T @ v if type(layer) is nn.Linear else layer.forward(v.T).T


def inherited(net: nn.Module, *methods: str) -> bool:
    """Whether these methods are still the package's own."""
    return all(
        name not in net.__dict__ and getattr(type(net), name).__module__.startswith(__package__)
        for name in methods
    )


def fast_features(net: Any) -> Features | None:
    """``net.features`` with less memory traffic, where it is known to be the paper's."""
    if not inherited(net, "features"):
        return None
    if isinstance(net, HarmonicFeatures):
        fixed = not net.tau.requires_grad and ordinary(net.tau, net.Q)
        return partial(harmonic_sum, Y=net.Q, coefficients=net.tau.tolist()) if fixed else None
    plain = not (isinstance(net.activation, nn.Module) and hooked(net.activation))
    return partial(relu_features, W=net.W) if is_relu(net.activation) and plain else None


def _check_lengths(X: Tensor) -> None:
    """Off the sphere the polynomials mean nothing. NaN passes, as it does through any module."""
    rows = X.detach().reshape(-1, X.shape[-1])
    if ((rows.norm(dim=1) - 1).abs() > UNIT_TOLERANCE).any():
        as_points(rows, "X")


def predicts(equation: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Array], Tensor]:
    """Make a ``forward`` from its equation. It takes arrays too, and answers in their dtype."""

    def evaluate(net: Any, X: Tensor) -> Tensor:
        if not is_matrix(net.layer) or hooked(net.layer):
            return equation(net, X)
        v = net.mixed_weights() if net.a.ndim == 2 else net.mixed_weights().squeeze(1)
        if not (X.ndim > 1 and ordinary(X, v) and inherited(net, "features")):
            return net.features(X) @ v
        features, rows = fast_features(net) or net.features, X.flatten(0, -2)
        # Autograd keeps the features of every row, so blocks would save nothing there.
        out = features(rows) @ v if v.requires_grad else read_out(features, rows, v)
        return out if X.ndim == 2 else out.unflatten(0, X.shape[:-1])

    @wraps(equation)
    def forward(net: Any, X: Array) -> Tensor:
        given = X if isinstance(X, Tensor) and X.is_floating_point() else as_tensor(X, "X")
        harmonic = isinstance(net, HarmonicFeatures)
        if inherited(net, "features"):
            d = (net.Q if harmonic else net.W).shape[1]
            if given.shape[-1:] != (d,):
                raise ValueError(f"X has shape {tuple(given.shape)}, but d = {d} columns here")
        if harmonic and ordinary(given) and given.is_cpu and given.element_size() >= 4:
            _check_lengths(given)
        as_it_is = torch.compiler.is_compiling() or exact_already()
        with nullcontext() if as_it_is else full_precision():
            return cast(evaluate(net, cast(given, net.a)), given)

    return forward


@outside_training
def exact_twin(net: Any) -> Any:
    """A frozen copy in float64. It shares the stored A, which nothing writes to."""
    layer = net.attention
    shared = (layer.stored, layer._exact) if isinstance(layer, TiedAttention) else ()
    twin = copy.deepcopy(net, {id(tensor): tensor for tensor in shared if tensor is not None})
    return twin._apply(double).requires_grad_(False).eval()


def _checked_features(net: Any, attended: bool, X: Tensor) -> Tensor:
    H = (fast_features(net) or net.features)(net.as_inputs(X))
    return net.attention(H) if attended else H


def linear_parts(net: Any, X: Tensor) -> tuple[Features, nn.Module]:
    """Features and a symmetric A with f = features · A a/√m, frozen and in float64.

    Any other attention counts as part of the features. The formula is tried on the rows ``X``.
    """
    twin = exact_twin(net)
    layer = twin.attention
    attended = not is_matrix(layer) or type(layer) is nn.Linear or hooked(layer)
    features, A = partial(_checked_features, twin, attended), nn.Identity() if attended else layer
    if not inherited(twin, "forward", "mixed_weights") or hooked(twin):
        X = cast(X, twin.a)
        twin.a.copy_(torch.arange(twin.a.numel()).to(X).cos().view_as(twin.a))
        expected, found = A(features(X)) @ twin.a / len(twin.a) ** 0.5, twin(X)
        if found.shape != expected.shape or (found - expected).norm() > 1e-9 * expected.norm():
            raise TypeError(
                f"this {type(net).__name__}'s forward is not attention(features(X)) @ a / √m, so "
                "it has no closed form here; override features() alone, or use train"
            )
    return features, A
