"""An `XCANetwork`'s own attention layer, which derives from W(0) and Q and follows them."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._core.checks import Array, as_matrix, as_real
from .._core.devices import cast, double, double_device
from .._core.linalg import EIGH_COPIES, compact_gram, compact_power
from .._core.memory import PRODUCT, THIN, budget, require, row_blocks
from ._modes import exact_products, ordinary, outside_training, unwrapped
from ._state import (
    Activation,
    AttentionState,
    NetworkState,
    State,
    as_activation,
    follow,
    is_relu,
    read_settings,
    write_settings,
)
from .layers import ChannelAttention

AT_ONCE = 2**34  # a small A that takes fewer operations than this is built with its network


def _blocks(W0: Tensor, Q: Tensor, activation: Activation, cap: int = PRODUCT) -> Iterator[Tensor]:
    """Yield the rows of F/√(N m), a few at a time: A is the sum of their Gram matrices."""
    scale = 1 / math.sqrt(len(Q) * len(W0))
    for rows in row_blocks(len(Q), len(W0) * W0.element_size(), W0.device, cap):
        if is_relu(activation):
            yield ((Q[rows] * scale) @ W0.T).relu_()
        else:
            yield activation(Q[rows] @ W0.T) * scale


class _Streamed(torch.autograd.Function):
    """H A with F rebuilt in blocks. A is symmetric, so each derivative is the same product."""

    generate_vmap_rule = True

    @staticmethod
    def forward(H: Tensor, W0: Tensor, Q: Tensor, activation: Activation) -> Tensor:
        out, add = H.new_zeros(H.shape), Tensor.addmm_ if ordinary(H, W0) else Tensor.addmm
        for block in _blocks(W0, Q, activation, min(PRODUCT, THIN * (1 + len(H) // 64))):
            out = add(out, H @ block.T, block)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.save_for_forward(*inputs[1:3])
        ctx.activation = inputs[3]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Streamed.jvp(ctx, *grads), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _Streamed.apply(tangents[0], *ctx.saved_tensors, ctx.activation)


def _frozen(activation: Activation) -> Activation:
    """A copy that training does not reach: its parameters, if it has any, become buffers."""
    if not isinstance(activation, nn.Module):
        return activation
    twin = copy.deepcopy(activation).eval()
    for module in twin.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
    return twin


class TiedAttention(ChannelAttention):
    """The `ChannelAttention` of F = σ(Q W(0)ᵀ), which never holds F whole and saves nothing.

    At p = 1 without centring, a large A is rebuilt in blocks on each use, until storing it pays.
    """

    W0: Tensor
    Q: Tensor

    @outside_training
    def __init__(
        self, W0: Tensor, Q: Tensor, activation: Activation, power: float, center: bool
    ) -> None:
        AttentionState.__init__(self, power, center, center)
        buffers = {"W0": W0.clone(), "Q": Q.clone(), "mean": W0.new_zeros(len(W0)), "stored": None}
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)
        self.activation = _frozen(activation)
        self._build()

    def forward(self, H: Tensor) -> Tensor:
        """H A^p."""
        return self.mix(H)

    def mix(self, H: Tensor) -> Tensor:
        if self.stored is not None or not self.power or H.shape[-1] != len(self.mean):
            return super().mix(H)
        if ordinary(self.W0):
            self.expect(1, H.numel() // len(self.mean))  # for the next product
        W0, Q = follow(self.W0, H), follow(self.Q, H)
        if torch.compiler.is_compiling():
            F = self.activation(Q @ W0.T)
            return H @ F.T @ F / F.numel()
        return _Streamed.apply(H.reshape(-1, H.shape[-1]), W0, Q, self.activation).reshape(H.shape)

    def update(self, features: Array) -> Self:
        raise TypeError(
            "this layer follows its network's W0 and Q. Assign to net.Q, or replace it with "
            "net.attention = ChannelAttention(features)"
        )

    def expect(self, products: int, rows: int) -> None:
        """Store A once these products, with those before them, would have paid for it."""
        (m, d), N = self.W0.shape, len(self.Q)
        self._owed += products * 2 * m * (N * (d + 16) + max(0, 2 * N - m) * rows * (N >= m))
        cost = m * N * (m if N >= m else d)
        fits = m * min(m, N) * self.W0.element_size() <= budget(self.W0.device) / 2
        if self.stored is None and self.power and fits and cost <= self._owed:
            self._store()

    @outside_training
    def _store(self) -> None:
        with exact_products(self.W0):
            blocks = _blocks(self.W0, self.Q, self.activation)
            self.stored = compact_gram(blocks, len(self.Q), self.mean)

    @outside_training
    def _build(self) -> None:
        """Other powers come from a spectrum in float64, which is kept for the closed form."""
        self.stored, self._exact, self._owed = None, None, 0  # type: ignore[assignment]
        if self.power == 0 or not ordinary(self.W0):
            return
        if self.power == 1 and not self.center:
            if len(self.W0) * min(len(self.W0), len(self.Q)) <= 2**24:
                self._owed = AT_ONCE
            return self.expect(0, 0)
        W0, Q, activation = double(self.W0), double(self.Q), _frozen(self.activation)
        m, N, activation = len(W0), len(Q), as_activation(activation, W0)
        what = f"the spectrum of the attention matrix at width {m:,} with {N:,} rows in Q"
        size = 8 * (EIGH_COPIES * min(m, N) ** 2 + (2 * m * N if N < m else 0))
        require(size, W0.device, what, "Use a smaller width or Q, or power=1 without centring")
        mean = W0.new_zeros(m)
        if self.center:
            mean = sum((block.sum(0) for block in _blocks(W0, Q, activation)), mean) / N
        A = compact_gram((block.sub_(mean) for block in _blocks(W0, Q, activation)), N, mean)
        if self.center and (A.square().sum() if N < m else A.trace()) <= 1e-24 * N * mean @ mean:
            raise ValueError("Q must hold at least two different points for center=True")
        self._exact = compact_power(A, self.power, self.center)
        self.stored = cast(self._exact, self.W0)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """A wider dtype gets an A that is exact in it, and not the rounded one."""
        if fn(self.mean).element_size() <= self.mean.element_size():
            return super()._apply(fn, *args, **kwargs)
        self.stored = None  # type: ignore[assignment]
        super()._apply(fn, *args, **kwargs)
        if self._exact is None:
            self._owed = 0
        else:
            self.stored = cast(self._exact.to(double_device(self.W0.device)), self.W0)
        return self

    def _load_from_state_dict(self, state: State, prefix: str, *args: Any) -> None:  # type: ignore[override]
        start = f"{prefix}activation."
        if saved := {key.removeprefix(start): state[key] for key in state if key.startswith(start)}:
            self.activation.load_state_dict(saved)  # type: ignore[attr-defined]
            self._build()
        super()._load_from_state_dict(state, prefix, *args)


def _same(x: Tensor, y: Tensor) -> bool:
    return x.device == y.device and x.dtype == y.dtype and (x.is_meta or x.equal(y))


def _stamp(*tensors: Tensor) -> list[Any]:
    """What changes when one of them does, and costs less than comparing them all.

    An edit through ``.data`` leaves the version alone. On the CPU, the sum of one column sees such
    an edit of any whole row; on a GPU, it would make the host wait in every forward pass.
    """
    if any(tensor.is_inference() or tensor.is_meta for tensor in tensors):
        return []
    sums = [float(tensor.select(-1, 0).sum()) for tensor in tensors[:2] if tensor.is_cpu]
    return [*sums, *((tensor.data_ptr(), tensor._version) for tensor in tensors)]


class TiedToSample(NetworkState):
    """Keeps a `TiedAttention` in step with the network, unless another layer was assigned."""

    W0: Tensor
    Q: Tensor
    power: float
    center: bool
    _seen: list[Any] | None = None

    def build_attention(self, **changes: Any) -> None:
        """Build A with these settings changed. If that fails, nothing has changed."""
        names = ("W0", "Q", "activation", "power", "center")
        new = {name: changes[name] if name in changes else getattr(self, name) for name in names}
        if self._tied and "activation" not in changes:
            new["activation"] = self.layer.activation  # as it was before any training
        new["power"], new["center"] = as_real(new["power"], "power", zero=True), bool(new["center"])
        new["W0"], new["Q"] = unwrapped(new["W0"]), unwrapped(new["Q"])
        self.layer = TiedAttention(**new)
        self.__dict__.update(power=new["power"], center=new["center"], _tied=True)

    def _current_layer(self) -> nn.Module:
        if not self._tied:
            return self.layer
        layer: Any = self.layer
        if torch.compiler.is_compiling():
            same = (self.Q == layer.Q).all() & (self.W0 == layer.W0).all()
            torch._assert_async(same, "Q or W0 changed in place: read net.attention once, eagerly")
            return layer
        W0, Q, *copies = map(unwrapped, (self.W0, self.Q, layer.W0, layer.Q))
        seen = _stamp(W0, Q, *copies)
        if (seen and seen == self._seen) or all(map(_same, (W0, Q), copies)):
            self._seen = seen
            return layer
        if (W0.ndim, Q.ndim) != (2, 2):
            raise ValueError("vmap over W0 or Q needs all the buffers: use stack_module_state")
        as_matrix(Q, "Q", as_matrix(W0, "W0"))
        self.build_attention()
        return self.layer

    def __setattr__(self, name: str, value: Any) -> None:
        if self._tied and name in ("power", "center"):
            self.build_attention(**{name: value})
        elif self._tied and name == "activation":
            self.build_attention(activation=as_activation(value, self.W0))
            super().__setattr__(name, value)
        elif self._tied and name in ("W0", "Q") and value is not getattr(self, name):
            if isinstance(value, nn.Parameter):
                raise TypeError(f"{name} cannot be a parameter: A is fixed, and passes no gradient")
            value = as_matrix(value, name, self.W0).detach()
            if name == "W0" and len(value) != len(self.W0):
                raise ValueError(f"W0 has {len(value)} rows, but the width is {len(self.W0)}")
            self.build_attention(**{name: value})
            super().__setattr__(name, value)
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, state: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        write_settings(state, prefix, self.power, self.center)

    def _load_from_state_dict(self, state: State, prefix: str, *args: Any) -> None:  # type: ignore[override]
        power, center = read_settings(state, prefix) or (self.power, self.center)
        super()._load_from_state_dict(state, prefix, *args)
        if self._tied and (power, bool(center)) != (self.power, self.center):
            self.build_attention(power=power, center=center)
        self._current_layer()

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if "_built" in state:  # from the first release
            del self._built
            self.build_attention()
