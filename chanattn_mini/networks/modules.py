"""The three networks. Each is f(x) = features(x)ᵀ A a / √m, with a = 0 at the start."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._core.checks import Array, as_count, as_matrix, as_points, as_real, as_tensor
from .._core.devices import cast, double, full_precision
from .._core.memory import require, row_blocks
from ..theory.harmonics import harmonic_sum
from .attention import Attend, Attention, build_attention

Features = Callable[[Tensor], Tensor]


def relu_features(X: Tensor, W: Tensor) -> Tensor:
    """σ(W x) for each row of ``X``, shape (n, m)."""
    return (X @ W.T).relu_()


def read_out(features: Features, X: Tensor, weights: Tensor, cap: int = 2**23) -> Tensor:
    """``features(X) @ weights``, without holding the features of all rows at once."""
    out = weights.new_empty(len(X), *weights.shape[1:])
    for rows in row_blocks(len(X), len(weights) * weights.element_size(), X.device, cap):
        out[rows] = features(cast(X[rows], weights)) @ weights
    return out


def _same(x: Tensor, y: Tensor) -> bool:
    return x.device == y.device and x.dtype == y.dtype and x.equal(y)


class ShallowNetwork(nn.Module):
    """What `train` and `spectral_path` need of a network."""

    def __init__(self, first_layer: Tensor, outputs: int | None) -> None:
        super().__init__()
        shape = () if outputs is None else (as_count(outputs, "outputs", 1),)
        self.a = nn.Parameter(first_layer.new_zeros(len(first_layer), *shape))

    @property
    def attention(self) -> Attention:
        """The matrix A, as an operator on (m, k) tensors."""
        return Attention()

    def as_inputs(self, X: Array, name: str = "X") -> Tensor:
        """``X`` checked, in the network's dtype and on its device."""
        raise NotImplementedError

    def feature_map(self, place: Callable[[Tensor], Tensor]) -> Features:
        """The first layer as a plain function, which uses ``place`` of its weights."""
        raise NotImplementedError

    def features(self, X: Tensor) -> Tensor:
        """The first layer's output, shape (n, m), in the dtype of ``X``."""
        return self.feature_map(partial(cast, like=X))(X)

    def mixed_weights(self) -> Tensor:
        """A a / √m, with one column per output: what multiplies the features."""
        m = len(self.a)
        return Attend.apply(self.a.reshape(m, -1), self.attention) / math.sqrt(m)

    @torch.no_grad()
    def kernel(self, X: Array, Y: Array | None = None) -> Tensor:
        """The empirical kernel ⟨∂f(x)/∂a, ∂f(y)/∂a⟩ at the current first layer."""
        left = self.as_inputs(X)
        right = left if Y is None else self.as_inputs(Y, "Y")
        size = 8 * (len(left) * len(right) + 2 * (len(left) + len(right)) * len(self.a))
        require(size, left.device, "this empirical kernel", "Pass fewer rows at a time")
        first = self.attention(self.features(double(left)).T)
        second = first if Y is None else self.attention(self.features(double(right)).T)
        return cast(first.T @ second / len(self.a), as_tensor(X, "X"))

    def forward(self, X: Array) -> Tensor:
        """Predictions of shape (n,), or (n, outputs)."""
        given = as_tensor(X, "X")
        with full_precision():
            out = read_out(self.features, self.as_inputs(given), self.mixed_weights())
        return cast(out.reshape(len(out), *self.a.shape[1:]), given)


class VanillaNetwork(ShallowNetwork):
    """The ReLU network without attention: f(x) = σ(W x)ᵀ a / √m.

    Args:
        W0: The first layer at the start, shape (m, d). The parameter ``W`` is a copy of it, and
            it sets the network's dtype and device.
        outputs: The number of outputs; if omitted, one, and predictions have shape (n,).

    >>> VanillaNetwork(torch.eye(3), outputs=2)(torch.eye(3)).shape
    torch.Size([3, 2])
    """

    def __init__(self, W0: Array, *, outputs: int | None = None) -> None:
        start = as_matrix(W0, "W0").detach()
        super().__init__(start, outputs)
        self.W = nn.Parameter(start.clone(memory_format=torch.contiguous_format))

    def as_inputs(self, X: Array, name: str = "X") -> Tensor:
        return as_matrix(X, name, self.W)

    def feature_map(self, place: Callable[[Tensor], Tensor]) -> Features:
        return partial(relu_features, W=place(self.W))


class XCANetwork(VanillaNetwork):
    """Paper A's eq. (1): f(x) = σ(W x)ᵀ A a / √m, with A = F Fᵀ/(N m) and F = σ(W(0) Qᵀ).

    A is fixed: it is built from ``W0`` and ``Q``, which the state dict holds in its place.

    Args:
        W0: The first layer at the start, shape (m, d).
        Q: The attention sample, shape (N, d), from the inputs' distribution.
        power: Use A^p, for p ≥ 0. The paper has 1, and 0 is the vanilla network.
        center: Centre F over ``Q`` and scale A to unit spectral norm. This is the book's variant,
            not the paper's. It learns a constant badly, so subtract the mean of y.
        outputs: The number of outputs; if omitted, one, and predictions have shape (n,).

    >>> XCANetwork(torch.eye(3), torch.eye(3))(torch.eye(3)).tolist()
    [0.0, 0.0, 0.0]
    """

    W0: Tensor
    Q: Tensor

    def __init__(
        self,
        W0: Array,
        Q: Array,
        *,
        power: float = 1,
        center: bool = False,
        outputs: int | None = None,
    ) -> None:
        super().__init__(W0, outputs=outputs)
        self.register_buffer("W0", self.W.detach().clone())
        self.register_buffer("Q", as_matrix(Q, "Q", self.W).detach().clone())
        self.power, self.center = as_real(power, "power", zero=True), bool(center)
        self._built: tuple[tuple[float, bool], Attention] | None = None

    @property
    def attention(self) -> Attention:
        settings = self.power, self.center
        if self._built is None or self._built[0] != settings:
            self._built = settings, build_attention(self.W0.clone(), self.Q.clone(), *settings)
        return self._built[1]

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._built = None  # the dtype or the device is changing
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        before = self.W0.clone(), self.Q.clone()
        super()._load_from_state_dict(state, prefix, *args)
        if not all(map(_same, (self.W0, self.Q), before)):
            self._built = None


class HarmonicNetwork(ShallowNetwork):
    """Paper B's eq. (1): f(x) = Σ_r a_r σ_τ(x, q_r) / √m, with σ_τ = Σ_ℓ τ_ℓ P_ℓ(⟨x, q⟩).

    Args:
        Q: The fixed first layer, unit vectors of shape (m, d).
        tau: The channel weights τ_0, …, τ_L, such as those from `select_channels`.
        outputs: The number of outputs; if omitted, one, and predictions have shape (n,).

    >>> HarmonicNetwork(torch.eye(3), [1.0, 0.0]).features(torch.eye(3))[0]
    tensor([1., 1., 1.])
    """

    Q: Tensor
    tau: Tensor

    def __init__(self, Q: Array, tau: Array, *, outputs: int | None = None) -> None:
        points = as_points(Q, "Q").detach()
        weights = as_tensor(tau, "tau", points).detach()
        if weights.ndim != 1 or len(weights) == 0:
            raise ValueError(f"tau must hold one weight per degree; got {tuple(weights.shape)}")
        super().__init__(points, outputs)
        self.register_buffer("Q", points.clone())
        self.register_buffer("tau", weights.clone())

    def as_inputs(self, X: Array, name: str = "X") -> Tensor:
        return as_points(X, name, self.Q)

    def feature_map(self, place: Callable[[Tensor], Tensor]) -> Features:
        return partial(harmonic_sum, Y=place(self.Q), coefficients=self.tau.tolist())
