"""The three networks. Each is f(x) = features(x)ᵀ A a / √m, with a = 0 at the start."""

import math

import torch
from torch import Tensor, nn

from .._core.checks import Array, as_count, as_matrix, as_points, as_tensor
from .._core.devices import cast, double
from .._core.memory import require
from ._forward import exact_twin, predicts, times
from ._forward import read_out as read_out  # released programs import these two from here
from ._forward import relu_features as relu_features
from ._state import Activation, NetworkState, as_activation, follow
from ._tied import TiedToSample
from .layers import HarmonicFeatures


def _second_layer(first: Tensor, outputs: int | None) -> nn.Parameter:
    shape = () if outputs is None else (as_count(outputs, "outputs", 1),)
    return nn.Parameter(first.new_zeros(len(first), *shape))


class ShallowNetwork(NetworkState):
    """What the networks share. Assign any module to ``attention`` to put it in the place of A."""

    a: nn.Parameter

    def features(self, X: Tensor) -> Tensor:
        """The first layer's output, shape (..., m), in the dtype of ``X``."""
        raise NotImplementedError

    def as_inputs(self, X: Array, name: str = "X") -> Tensor:
        """``X`` checked, in the network's dtype and on its device."""
        raise NotImplementedError

    @predicts
    def forward(self, X: Tensor) -> Tensor:
        """Predictions at ``X`` of shape (..., d), with shape (...) or (..., outputs)."""
        return self.attention(self.features(X)) @ self.a / math.sqrt(len(self.a))

    def mixed_weights(self) -> Tensor:
        """A a / √m, with one column per output: what multiplies the features."""
        m = len(self.a)
        return times(self.attention, self.a.reshape(m, -1)) / math.sqrt(m)

    @torch.no_grad()
    def kernel(self, X: Array, Y: Array | None = None) -> Tensor:
        """The empirical kernel ⟨∂f(x)/∂a, ∂f(y)/∂a⟩ at the current first layer."""
        left = self.as_inputs(X)
        right = left if Y is None else self.as_inputs(Y, "Y")
        size = 8 * (len(left) * len(right) + 2 * (len(left) + len(right)) * len(self.a))
        require(size, left.device, "this empirical kernel", "Pass fewer rows at a time")
        net = exact_twin(self)
        first = net.attention(net.features(double(left)))
        second = first if Y is None else net.attention(net.features(double(right)))
        return cast(first @ second.T / len(self.a), as_tensor(X, "X"))


class VanillaNetwork(ShallowNetwork):
    """The network without attention: f(x) = σ(W x)ᵀ a / √m.

    Args:
        W0: The first layer at the start, shape (m, d). The parameter ``W`` is a copy of it, and
            it sets the network's dtype and device.
        outputs: The number of outputs; if omitted, one, and predictions have shape (n,).
        activation: σ, a function or module that acts entry by entry. The papers have ReLU.

    >>> VanillaNetwork(torch.eye(3), outputs=2, activation=torch.tanh)(torch.eye(3)).shape
    torch.Size([3, 2])
    """

    def __init__(
        self, W0: Array, *, outputs: int | None = None, activation: Activation = torch.relu
    ) -> None:
        super().__init__()
        W = as_matrix(W0, "W0").detach().clone(memory_format=torch.contiguous_format)
        self.a, self.W = _second_layer(W, outputs), nn.Parameter(W)
        self.activation = as_activation(activation, W)
        self.attention = nn.Identity()

    def features(self, X: Tensor) -> Tensor:
        return self.activation(X @ follow(self.W, X).T)

    def as_inputs(self, X: Array, name: str = "X") -> Tensor:
        return as_matrix(X, name, self.W)


class XCANetwork(TiedToSample, VanillaNetwork):
    """Paper A's eq. (1): f(x) = σ(W x)ᵀ A a / √m, with A = FᵀF/(N m) and F = σ(Q W(0)ᵀ).

    Training leaves A fixed. ``attention`` is the `ChannelAttention` of F, and follows any change
    that you make to ``W0``, ``Q``, ``power``, ``center`` or ``activation``; as with autograd, an
    edit through ``.data`` may escape it. The state dict holds those in the place of A.

    Args:
        W0: The first layer at the start, shape (m, d).
        Q: The attention sample, shape (N, d), from the inputs' distribution.
        power: Use A^p, for p ≥ 0. The paper has 1, and 0 is the vanilla network.
        center: Centre F over ``Q`` and scale A to unit spectral norm; σ(W x) stays as it is. This
            is the book's variant, not the paper's. It learns a constant badly, so subtract the
            mean of y.
        outputs: The number of outputs; if omitted, one, and predictions have shape (n,).
        activation: σ, a function or module that acts entry by entry. The paper has ReLU.

    >>> XCANetwork(torch.eye(3), torch.eye(3)).attention.matrix[0]
    tensor([0.1111, 0.0000, 0.0000])
    """

    def __init__(
        self,
        W0: Array,
        Q: Array,
        *,
        power: float = 1,
        center: bool = False,
        outputs: int | None = None,
        activation: Activation = torch.relu,
    ) -> None:
        super().__init__(W0, outputs=outputs, activation=activation)
        self.register_buffer("W0", self.W.detach().clone())
        self.register_buffer("Q", as_matrix(Q, "Q", self.W).detach().clone())
        self.build_attention(power=power, center=center)


class HarmonicNetwork(ShallowNetwork, HarmonicFeatures):
    """Paper B's eq. (1): f(x) = Σ_r a_r σ_τ(x, q_r) / √m, with σ_τ = Σ_ℓ τ_ℓ P_ℓ(⟨x, q⟩).

    Args:
        Q: The fixed first layer, unit vectors of shape (m, d).
        tau: The channel weights τ_0, …, τ_L, such as those from `select_channels`.
        outputs: The number of outputs; if omitted, one, and predictions have shape (n,).
        learnable: Make ``tau`` a parameter, which `train` then moves too.

    >>> HarmonicNetwork(torch.eye(3), [1.0, 0.0]).features(torch.eye(3))[0]
    tensor([1., 1., 1.])
    """

    def __init__(
        self, Q: Array, tau: Array, *, outputs: int | None = None, learnable: bool = False
    ) -> None:
        super().__init__(Q, tau, learnable=learnable)
        self.a = _second_layer(self.Q, outputs)
        self.attention = nn.Identity()

    def features(self, X: Tensor) -> Tensor:
        return HarmonicFeatures.forward(self, X)

    def as_inputs(self, X: Array, name: str = "X") -> Tensor:
        return as_points(X, name, self.Q)
