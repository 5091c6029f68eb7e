"""The settings of the layers and networks: how they are checked, saved and loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.devices import cast

VERSION = 1  # the first entry of "settings"
State = dict[str, Any]
Activation = Callable[[Tensor], Tensor]


def write_settings(state: State, prefix: str, *values: float) -> None:
    """Add them as one tensor, so that every format for weights can hold them."""
    state[f"{prefix}settings"] = torch.tensor([VERSION, *values], dtype=torch.float64, device="cpu")


def read_settings(state: State, prefix: str) -> list[float] | None:
    """Take them out. The first release's dictionaries have none."""
    if f"{prefix}settings" not in state:
        return None
    version, *values = state.pop(f"{prefix}settings").tolist()
    if round(version) != VERSION:
        raise ValueError(f"the state dict has format {version:g}; upgrade chanattn_mini to load it")
    return values


def is_relu(activation: Any) -> bool:
    """Whether it is one of PyTorch's spellings of ReLU."""
    return activation in (torch.relu, nn.functional.relu) or type(activation) is nn.ReLU


def as_activation(activation: Any, W: Tensor) -> Activation:
    """A function from tensors to tensors; a module moves to the dtype and device of ``W``."""
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(
            "activation must be a function or a module, such as torch.tanh or nn.GELU(); "
            f"got {activation!r}"
        )
    if isinstance(activation, nn.Module):
        activation.to(W.device).to(W.dtype)
    with torch.no_grad(), torch.random.fork_rng([]):
        out = activation(W.T[:2].clone())
    if not isinstance(out, Tensor) or out.shape != (2, len(W)) or out.isnan().any():
        raise ValueError("activation must map a tensor to one of the same shape, without NaN")
    return activation


def _fingerprint(activation: Activation) -> Tensor | None:
    """A function cannot be saved, but a few values identify it. One with weights saves those."""
    if isinstance(activation, nn.Module) and activation.state_dict():
        return None
    probe = torch.tensor([[-8, -2, -0.5, 0, 0.5, 2, 8]], dtype=torch.float32, device="cpu")
    with torch.random.fork_rng([]):
        first, second = (activation(probe.clone())[0] for _ in range(2))
    return first if first.equal(second) else None  # a random one, or one with NaN, has none


def follow(weights: Tensor, X: Tensor) -> Tensor:
    """The weights in the dtype of the inputs, which must have one that can hold them."""
    if not X.is_floating_point():
        raise TypeError(f"the input must be a floating-point tensor; got {X.dtype}")
    return cast(weights, X) if X.element_size() >= 4 else weights  # autocast narrows them itself


def narrowed(stored: Tensor, like: Tensor) -> Tensor:
    """A^p or its factor in the dtype of ``like``, if that can hold it."""
    size = float(stored.abs().max()) ** (2 if len(stored) < stored.shape[1] else 1)
    if not torch.finfo(like.dtype).tiny <= size <= torch.finfo(like.dtype).max:
        raise ValueError(
            f"A^p has entries of size {size:.1g}, beyond the range of {like.dtype}; "
            "use normalize=True"
        )
    return cast(stored, like)


class AttentionState(nn.Module):
    """The settings of a `ChannelAttention`. They are read-only, since its matrix embodies them."""

    mean: Tensor
    stored: Tensor

    def __init__(self, power: float, center: bool, normalize: bool) -> None:
        super().__init__()
        self._settings = power, center, normalize

    @property
    def power(self) -> float:
        return self._settings[0]

    @property
    def center(self) -> bool:
        return self._settings[1]

    @property
    def normalize(self) -> bool:
        return self._settings[2]

    def extra_repr(self) -> str:
        power, center, normalize = self._settings
        return f"m={len(self.mean)}, power={power:g}, center={center}, normalize={normalize}"

    def _save_to_state_dict(self, state: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if f"{prefix}stored" in state:
            write_settings(state, prefix, *self._settings)

    def _load_from_state_dict(self, state: State, prefix: str, *args: Any) -> None:  # type: ignore[override]
        saved, stored = read_settings(state, prefix), state.get(f"{prefix}stored")
        if stored is not None and stored.shape[1:] == self.mean.shape:
            if saved is None:
                raise ValueError(f"the state dict has {prefix}stored, but not {prefix}settings")
            self._settings = saved[0], bool(saved[1]), bool(saved[2])
            if stored.shape != self.stored.shape:  # it was estimated from another number of rows
                self.stored = self.stored.new_empty(stored.shape)
        super()._load_from_state_dict(state, prefix, *args)


class NetworkState(nn.Module):
    """A network's attention layer, and the check that saved weights meet their own activation."""

    activation: Activation
    layer: nn.Module
    _tied = False  # whether the layer derives from the network's own buffers

    @property
    def attention(self) -> Any:
        """The layer that stands between the features and ``a``."""
        return self._current_layer()

    @attention.setter
    def attention(self, layer: nn.Module) -> None:
        if not isinstance(layer, nn.Module):
            raise TypeError(f"attention must be a torch.nn.Module; got {type(layer).__name__}")
        self.layer, self._tied = layer, False

    def _current_layer(self) -> nn.Module:
        return self.layer

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "attention":  # nn.Module would register the layer, and pass the setter by
            return object.__setattr__(self, name, value)
        if name == "activation":
            self._modules.pop(name, None)  # a function may replace a module
        super().__setattr__(name, value)

    def _save_to_state_dict(self, state: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        activation = getattr(self, "activation", torch.relu)
        if not is_relu(activation) and (values := _fingerprint(activation)) is not None:
            state[f"{prefix}activation_values"] = values

    def _load_from_state_dict(self, state: State, prefix: str, *args: Any) -> None:  # type: ignore[override]
        saved = state.pop(f"{prefix}activation_values", _fingerprint(torch.relu))
        own = _fingerprint(getattr(self, "activation", torch.relu))
        close = own is None or own.allclose(cast(saved, own), rtol=1e-2, atol=1e-4)
        if f"{prefix}a" in state and not close:
            raise ValueError(
                "the state dict is from a network with another activation; build this one with "
                "that activation, or copy W and a by hand if you mean to change it"
            )
        super()._load_from_state_dict(state, prefix, *args)

    def __setstate__(self, state: State) -> None:
        """The first release pickled its networks with no activation and no layer."""
        super().__setstate__(state)
        if "layer" not in self._modules:
            self._modules["layer"] = nn.Identity()
            self.__dict__.setdefault("activation", torch.relu)
