"""The one training loop: paper A's eq. (11)–(12), and paper B's eq. (13)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from .._core.checks import Array, as_count, as_real, as_targets, make_generator
from .._core.devices import full_precision
from .._core.distributed import gather, sum_shards
from .._core.linalg import top_eigenvalue
from .._core.memory import budget
from .._core.progress import track
from ..theory.sphere import Seed
from .gradients import both_layers, second_layer
from .modules import Features, ShallowNetwork, VanillaNetwork, read_out

_CHECK_EVERY = 50  # steps between looks at the loss, each of which makes the host wait for a GPU


class DivergenceError(ValueError):
    """The learning rate is too large. The message gives one that is stable."""


@dataclass(frozen=True)
class History:
    """The losses of a run: mean squared errors, summed over outputs, without the factor ½.

    Attributes:
        steps: The recorded steps, from 0 (before any update) to the last.
        train_loss: The loss on all training rows at each of them.
        eval_loss: The same on the evaluation data, or ``None`` without any.
        lr: The learning rate that was used.
    """

    steps: Tensor
    train_loss: Tensor
    eval_loss: Tensor | None
    lr: float


def _recorded(record: int | Iterable[int] | None, steps: int, most: int) -> list[int]:
    if isinstance(record, Iterable):
        chosen = {as_count(step, "a step in record") for step in record}
    else:
        every = max(1, math.ceil(steps / most)) if record is None else as_count(record, "record", 1)
        chosen = set(range(0, steps, every))
    return sorted({0, steps} | {step for step in chosen if step < steps})


class _Run:
    """One call of `train`: its checked data, and the passes over it."""

    def __init__(
        self, net: ShallowNetwork, X: Tensor, y: Tensor, steps: int, frozen: bool, sharded: bool
    ) -> None:
        self.net, self.X, self.y, self.sharded = net, X, y.reshape(len(y), -1), sharded
        self.n, self.m = sum(gather(len(X), sharded)), len(net.a)
        self.owed = net.a.new_zeros(self.m, self.y.shape[1])  # gradients not yet applied to a
        self.W = None
        if isinstance(net, VanillaNetwork) and net.W.requires_grad and not frozen:
            self.W = net.W
        if self.W is None and not net.a.requires_grad:
            raise ValueError("net has no trainable layer")
        self.attention = net.attention.for_training(steps)
        self.first_layer = net.feature_map(Tensor.detach)  # it follows W as that is updated
        self.features: Features = self.first_layer
        if self.W is None and len(X) * self.m * X.element_size() <= budget(X.device) / 4:
            self.X, self.features = net.features(X), lambda H: H  # computed once

    def loss(self, v: Tensor) -> Tensor:
        error = read_out(self.features, self.X, v) - self.y
        return sum_shards(error.square().sum(), self.sharded) / self.n

    def curvature(self, batch: int | None) -> float:
        """The top eigenvalue of the loss's Hessian in ``a``, plus what mini-batches add to it."""
        zeros = self.y.new_zeros(len(self.y), 1)

        def hessian(u: Tensor) -> Tensor:
            g = second_layer(self.features, self.X, zeros, self.attention(u))[1]
            return self.attention(sum_shards(g, self.sharded)) / (self.n * self.m)

        start = torch.rand(self.m, generator=make_generator(0, "curvature"), device="cpu")
        top = top_eigenvalue(hessian, start.to(self.y))
        if batch is not None:
            rows = self.attention(self.features(self.X[:256]).T)
            top += max(gather(float(rows.square().sum(0).max()), self.sharded)) / self.m / batch
        return top

    def batches(self, size: int | None, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        if size is None or size >= len(self.X):
            yield from repeat((self.X, self.y))
        else:
            generator = make_generator(seed, "batches")
            while True:
                order = torch.randperm(len(self.X), generator=generator, device="cpu")
                order = order.to(self.X.device, non_blocking=self.X.is_cuda)
                for rows in order[: len(order) - len(order) % size].split(size):
                    yield self.X[rows], self.y[rows]

    def step(self, X: Tensor, y: Tensor, v: Tensor, rate: float) -> Tensor:
        """Update W and v = A a/√m in place, and return the summed loss before the update."""
        if self.W is None:
            loss, grad_v, grad_W = second_layer(self.features, X, y, v)
        else:
            loss, grad_v, grad_W = both_layers(self.W, X, y, v)
        if self.W is not None and grad_W is not None:
            self.W.sub_(sum_shards(grad_W, self.sharded), alpha=rate)  # eq. (11)
        if self.net.a.requires_grad:
            grad_v = sum_shards(grad_v, self.sharded)
            v.sub_(self.attention.twice(grad_v), alpha=rate / self.m)
            self.owed.add_(grad_v, alpha=rate)
        return sum_shards(loss, self.sharded)

    def settle(self) -> None:
        """Eq. (12) for all the steps since the last call: it is linear, so one product does."""
        if self.net.a.requires_grad:
            move = self.attention.back(self.owed).reshape_as(self.net.a)
            self.net.a.sub_(move, alpha=self.m**-0.5)
        self.owed.zero_()


@torch.no_grad()
def train(
    net: ShallowNetwork,
    X: Array,
    y: Array,
    *,
    steps: int,
    lr: float | None = None,
    batch_size: int | None = None,
    freeze_first_layer: bool = False,
    eval_data: tuple[Array, Array] | None = None,
    record: int | Iterable[int] | None = None,
    seed: Seed = None,
    sharded: bool = False,
    progress: bool | None = None,
) -> History:
    """Gradient descent on half the mean squared error, in place, from the current weights.

    Args:
        net: One of the package's networks. Every parameter that requires a gradient is trained.
        X: Inputs, shape (n, d).
        y: Responses, shape (n,), or (n, outputs) if the network was made with ``outputs``.
        steps: The number of updates.
        lr: η. If omitted, 1/λ_max of the network's kernel, half the limit for a frozen first
            layer. Should a moving first layer make that unstable, the run starts again slower.
        batch_size: Use shuffled mini-batches of this many rows (SGD).
        freeze_first_layer: Train ``a`` alone, which is what `spectral_path` solves.
        eval_data: ``(X, y)`` on which to record the loss too.
        record: Record every this many steps, or at these steps. By default, at up to 1,000 steps
            (100 with mini-batches).
        seed: For the order of the mini-batches.
        sharded: Under ``torchrun``: ``X`` and ``y`` are this process's rows (see `shard`), and
            ``batch_size`` is per process. All processes must start from the same network.
        progress: Show a bar. By default one appears after two seconds.

    Raises:
        DivergenceError: If the loss blows up. The weights are then put back as they were.

    >>> X = torch.eye(3)
    >>> history = train(VanillaNetwork(X), X, [1.0, 2.0, 3.0], steps=50, lr=0.5)
    >>> bool(history.train_loss[-1] < 1e-3 * history.train_loss[0])
    True
    """
    if not isinstance(net, ShallowNetwork) or type(net).forward is not ShallowNetwork.forward:
        raise TypeError(
            "net must be a VanillaNetwork, XCANetwork or HarmonicNetwork with its own forward "
            f"pass; got {type(net).__name__}"
        )
    steps, shape = as_count(steps, "steps"), tuple(net.a.shape[1:])
    given_lr = None if lr is None else as_real(lr, "lr")
    inputs = net.as_inputs(X)
    targets = as_targets(y, "y", inputs, shape)
    held_out = None
    if eval_data is not None:
        if not isinstance(eval_data, tuple | list) or len(eval_data) != 2:
            raise TypeError("eval_data must be a pair (X, y)")
        X_eval = net.as_inputs(eval_data[0], "X of eval_data")
        y_eval = as_targets(eval_data[1], "y of eval_data", X_eval, shape)
        held_out = X_eval, y_eval.reshape(len(y_eval), -1)
    size = None if batch_size is None else as_count(batch_size, "batch_size", 1)
    per_step = sum(gather(min(size or len(inputs), len(inputs)), sharded))
    marks = _recorded(record, steps, 1000 if size is None else 100)
    order = int(torch.randint(2**31, (), generator=make_generator(seed, "train"), device="cpu"))
    start = [parameter.clone() for parameter in net.parameters()]

    def descend(rate: float, tolerance: float) -> History | None:
        """The history, or nothing if the loss rises ``tolerance`` times above where it began."""
        v = net.mixed_weights()
        ceiling = max(float(run.loss(v)), float(run.loss(torch.zeros_like(v))))
        if not math.isfinite(ceiling):
            raise ValueError(f"the loss overflows {v.dtype} before any step; rescale X and y")
        losses, peak, mark = v.new_zeros(2, len(marks)), v.new_zeros(()), 0
        batches = run.batches(size, order)
        for t in track(range(steps + 1), "training", progress):
            recording = t == marks[mark]
            if recording and held_out is not None:
                error = read_out(run.first_layer, held_out[0], v) - held_out[1]
                losses[1, mark] = error.square().sum() / len(error)
            full = run.loss(v) if recording and (t == steps or stochastic) else None
            if t < steps:
                loss = run.step(*next(batches), v, rate / per_step) / per_step
                peak = torch.maximum(peak, loss * (per_step / run.n))
            if recording:
                losses[0, mark] = loss if full is None else full
                mark += 1
            if t % _CHECK_EVERY == _CHECK_EVERY - 1 and not float(peak) <= tolerance * ceiling:
                return None
        if not (
            peak <= tolerance * ceiling and losses[0, -1] <= (10 if stochastic else 2) * ceiling
        ):
            return None
        return History(torch.tensor(marks), losses[0], losses[1] if held_out else None, rate)

    with full_precision():
        run = _Run(net, inputs, targets, steps, freeze_first_layer, sharded)
        stochastic = per_step < run.n
        batch = per_step if stochastic else None
        rate = given_lr or 1 / (run.curvature(batch) or 1)
        for _ in range(1 if given_lr else 20):
            try:
                history = descend(rate, 100 if given_lr or stochastic else 2)
            finally:  # an interrupted run keeps its progress in both layers
                run.settle()
            if history:
                return history
            for parameter, saved in zip(net.parameters(), start):
                parameter.copy_(saved)
            tried, rate = rate, rate / 4
        limit = 2 / (run.curvature(batch) or 1)
    advice = f"The stable learning rate is below about {limit:.4g}"
    if tried < limit:
        advice += " at the start, and falls as the first layer moves (large y makes it move fast)"
    raise DivergenceError(
        f"training diverged at lr = {tried:.4g}, and the weights are as they were before it. "
        f"{advice}; lr=None chooses one."
    )
