"""The arguments of `train`, checked: a module, its data, and the rows of each step."""

import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import Array, as_count, as_targets, as_tensor, make_generator
from .._core.distributed import gather
from .._core.memory import row_blocks
from ..theory.sphere import Seed
from ._forward import inherited, is_matrix
from ._modes import evaluating, statistics
from .modules import ShallowNetwork


def recorded_steps(record: int | Iterable[int] | None, steps: int, most: int) -> list[int]:
    """The steps at which losses are recorded: always the first and the last."""
    if isinstance(record, Iterable):
        chosen = {as_count(step, "a step in record") for step in record}
    else:
        every = max(1, math.ceil(steps / most)) if record is None else as_count(record, "record", 1)
        chosen = set(range(0, steps, every))
    return sorted({0, steps} | {step for step in chosen if step < steps})


def _pair(net: nn.Module, X: Array, y: Array, of: str = "") -> tuple[Tensor, Tensor]:
    """Inputs as the module takes them, and responses in the shape of its predictions."""
    if isinstance(net, ShallowNetwork) and inherited(net, "forward"):
        inputs = net.as_inputs(X, f"X{of}").detach()
        return inputs, as_targets(y, f"y{of}", inputs, tuple(net.a.shape[1:])).detach()
    like = next(p for p in net.parameters() if p.requires_grad)
    inputs, targets = as_tensor(X, f"X{of}", like).detach(), as_tensor(y, f"y{of}", like).detach()
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in net.modules()):
        given = torch.as_tensor(X, device=like.device)
        inputs = inputs if given.is_floating_point() else given
    if inputs.ndim == 0 or len(inputs) == 0:
        raise ValueError(f"X{of} has no rows")
    if targets.shape[:1] != inputs.shape[:1]:
        raise ValueError(f"y{of} has shape {tuple(targets.shape)}, but X has {len(inputs)} rows")
    with evaluating(net):
        out = net(inputs[:2])
    if not isinstance(out, Tensor) or out.shape[:1] != inputs[:2].shape[:1]:
        raise TypeError("net must return a tensor with one prediction per row of X")
    shape = (len(inputs), *out.shape[1:])
    if targets.shape != shape and not targets.numel() == math.prod(shape) == len(inputs):
        raise ValueError(
            f"y{of} must have shape {shape}, as the predictions do; got {tuple(targets.shape)}"
        )
    return inputs, targets.reshape(shape)


class Problem:
    """One call of `train`. ``n`` and ``per_step`` count the rows of all processes."""

    def __init__(
        self,
        net: nn.Module,
        data: tuple[Array, Array],
        eval_data: Any,
        batch_size: int | None,
        frozen: bool,
        seed: Seed,
        sharded: bool,
    ) -> None:
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module; got {type(net).__name__}")
        if frozen and not isinstance(net, ShallowNetwork):
            raise ValueError(
                "freeze_first_layer is for this package's networks; in another module, call "
                "requires_grad_(False) on the layers to freeze"
            )
        candidates = [net.get_parameter("a")] if frozen else net.parameters()
        self.trained = [p for p in candidates if p.requires_grad]
        if not self.trained:
            raise ValueError("net has no trainable layer")
        if not (eval_data is None or (isinstance(eval_data, tuple | list) and len(eval_data) == 2)):
            raise TypeError("eval_data must be a pair (X, y)")
        self.net, self.sharded, (self.X, self.y) = net, sharded, _pair(net, *data)
        self.held_out = eval_data and _pair(net, eval_data[0], eval_data[1], " of eval_data")
        size = len(self.X) if batch_size is None else as_count(batch_size, "batch_size", 1)
        self.size = min(size, len(self.X))
        self.n, self.per_step = (sum(gather(count, sharded)) for count in (len(self.X), self.size))
        self.stochastic = self.per_step < self.n
        self.order = int(
            torch.randint(2**31, (), generator=make_generator(seed, "train"), device="cpu")
        )
        self._start = [(t, t.detach().clone()) for t in (*self.trained, *statistics(net))]

    def restore(self) -> None:
        """Put the weights and any running statistics back as they were before the call."""
        for tensor, value in self._start:
            tensor.copy_(value)

    def sets(self) -> list[tuple[Tensor, Tensor]]:
        """The training data, and the evaluation data if there are any."""
        return [(self.X, self.y), *([self.held_out] if self.held_out else [])]

    def batches(self) -> Iterator[slice | Tensor]:
        """The rows of each step, the same on every call."""
        if self.size == len(self.X):
            yield from repeat(slice(None))
        generator = make_generator(self.order, "batches")
        while True:
            order = torch.randperm(len(self.X), generator=generator, device="cpu")
            order = order.to(self.X.device, non_blocking=self.X.is_cuda)
            yield from order[: len(order) - len(order) % self.size].split(self.size)

    def pieces(self, X: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows in parts that fit in memory; a step's stay together if they may interact."""
        net, most = self.net, max(self.size, 1024)
        known = isinstance(net, ShallowNetwork) and inherited(net, "forward", "features")
        if known and is_matrix(net.attention):
            row_bytes = len(net.get_parameter("a")) * X.element_size()
            most = row_blocks(len(X), row_bytes, X.device)[0].stop
        count = math.ceil(len(X) / most)
        return zip(X.tensor_split(count), y.tensor_split(count))
