"""Which of PyTorch's modes a call is in, and how to step out of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.compiler import set_stance
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._core.devices import full_precision

P = ParamSpec("P")
T = TypeVar("T")


def ordinary(*tensors: Tensor) -> bool:
    """Whether their values can be read: no compiler or ``torch.func`` transform stands between."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and all(
        type(tensor) in (Tensor, nn.Parameter)
        and not (tensor.is_meta or _functorch.is_functorch_wrapped_tensor(tensor))
        for tensor in tensors
    )


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor under the wrappers of ``torch.func``, with any dimensions that vmap hides."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def hooked(module: nn.Module) -> bool:
    """Whether calling it may do more than its class's ``forward``."""
    for kind in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"):
        if getattr(module, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}"):
            return True
    return "forward" in module.__dict__


def exact_already() -> bool:
    """Whether float32 products are exact. PyTorch raises if a newer switch says otherwise."""
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:
        return False


@contextmanager
def exact_products(like: Tensor) -> Iterator[None]:
    """No TF32 and no autocast, on the device of ``like``."""
    with full_precision(), torch.autocast(like.device.type, enabled=False):
        yield


def outside_training(build: Callable[P, T]) -> Callable[P, T]:
    """Make constants: without a graph, and usable after the caller's modes have ended."""

    @wraps(build)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
            return build(*args, **kwargs)

    return run


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Evaluation mode inside, and each submodule's own mode afterwards."""
    modes = {module: module.training for module in net.modules()}
    try:
        net.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def statistics(net: nn.Module) -> list[Tensor]:
    """The buffers that a forward pass may change. Those of this package's modules are constant."""
    others = (m for m in net.modules() if not type(m).__module__.startswith(__package__))
    return [buffer for module in others for buffer in module.buffers(recurse=False)]


@contextmanager
def buffers_kept(net: nn.Module) -> Iterator[None]:
    """Let a pass that only measures leave running statistics as they were."""
    saved = [(buffer, buffer.clone()) for buffer in statistics(net)]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.copy_(value)


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Gradients on, with kernels that have a second derivative."""
    cudnn, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), set_stance("force_eager"):
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn
