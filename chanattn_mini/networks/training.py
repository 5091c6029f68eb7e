"""The one training loop: paper A's eq. (11)–(12), and paper B's eq. (13)."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .._core.checks import Array, as_count, as_real
from .._core.distributed import sum_shards
from .._core.progress import track
from ..theory.sphere import Seed
from ._curvature import curvature
from ._fused import Fused, fusable
from ._modes import buffers_kept, evaluating, exact_products
from ._problem import Problem, recorded_steps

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


class Autograd:
    """Gradient descent on any module. Errors are sums of squares over this process's rows."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.net = problem, problem.net
        self.curvature, self.restore = partial(curvature, problem), problem.restore

    def step(self, rows: slice | Tensor, rate: float) -> Tensor:
        """Move the weights against the gradient of the loss, and return the error before that."""
        problem = self.problem
        total, moves = problem.y.new_zeros(()), [torch.zeros_like(p) for p in problem.trained]
        for X, y in problem.pieces(problem.X[rows], problem.y[rows]):
            with torch.enable_grad():
                error = (self.net(X) - y).square().sum()
                loss = error / (2 * problem.per_step)
                gradients = torch.autograd.grad(loss, problem.trained, materialize_grads=True)
            total += error
            for move, gradient in zip(moves, gradients):
                move += gradient
        for weights, move in zip(problem.trained, moves):
            weights.sub_(sum_shards(move, problem.sharded), alpha=rate)
        return total

    def _error(self, X: Tensor, y: Tensor) -> Tensor:
        parts = [(self.net(X) - y).square().sum() for X, y in self.problem.pieces(X, y)]
        return torch.stack(parts).sum()

    def train_error(self) -> Tensor:
        with buffers_kept(self.net):
            return self._error(self.problem.X, self.problem.y)

    def error(self, X: Tensor, y: Tensor) -> Tensor:
        with evaluating(self.net):
            return self._error(X, y)

    def run(self, loop: Callable[[], History | None], steps: int, rate: float) -> History | None:
        return loop()


def _descend(
    method: Autograd | Fused, marks: list[int], rate: float, tolerance: float, progress: bool | None
) -> History | None:
    """Step and record; give up if the loss rises ``tolerance`` times above where it began."""
    problem, steps = method.problem, marks[-1]

    def mean(error: Tensor, rows: int = problem.n) -> Tensor:
        return sum_shards(error, problem.sharded) / rows

    ceiling = max(float(mean(method.train_error())), float(mean(problem.y.square().sum())))
    if not math.isfinite(ceiling):
        raise ValueError(f"the loss overflows {problem.y.dtype} before any step; rescale X and y")
    losses, peak, mark = problem.y.new_zeros(2, len(marks)), problem.y.new_zeros(()), 0
    batches, held_out = problem.batches(), problem.held_out
    for t in track(range(steps + 1), "training", progress):
        recording, whole_batch = t == marks[mark], t < steps and not problem.stochastic
        if recording and held_out:
            losses[1, mark] = method.error(*held_out) / len(held_out[0])
        if recording and not whole_batch:
            losses[0, mark] = mean(method.train_error())
        if t < steps:
            loss = mean(method.step(next(batches), rate))
            peak = torch.maximum(peak, loss)
        if recording and whole_batch:
            losses[0, mark] = loss
        mark += recording
        if t % _CHECK_EVERY == _CHECK_EVERY - 1 and not float(peak) <= tolerance * ceiling:
            return None
    if peak <= tolerance * ceiling and losses[0, -1] <= (10 if problem.stochastic else 2) * ceiling:
        return History(torch.tensor(marks), losses[0], losses[1] if held_out else None, rate)
    return None


def _warn_if_stuck(history: History, problem: Problem) -> None:
    first, last = history.train_loss[[0, -1]].tolist()
    zero = float(sum_shards(problem.y.square().sum(), problem.sharded)) / problem.n
    unchanged = abs(first - last) <= 4 * torch.finfo(problem.y.dtype).eps * first
    if history.steps[-1] > 0 and unchanged and first > zero / 2 > 0:
        warnings.warn(
            f"training did not move: {int(history.steps[-1]):,} steps at lr = {history.lr:.3g} "
            f"left the loss at {last:.6g}, so the network is untrained. The gradient is zero, or "
            f"lost to rounding in {problem.y.dtype}. Try a larger lr, float64, or a lower power.",
            RuntimeWarning,
            stacklevel=3,
        )


def train(
    net: nn.Module,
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

    It warns if the loss of an untrained network could not move.

    Args:
        net: Any module. Every parameter that requires a gradient is trained, by autograd; the
            package's own ReLU and harmonic networks get the same result from a faster step.
        X: Inputs, one per row: shape (n, d) for the package's networks.
        y: Responses, in the shape of the predictions: (n,), or (n, outputs).
        steps: The number of updates.
        lr: η. If omitted, 1/λ_max of the network's kernel, half the limit for a frozen first
            layer. Should moving features make that unstable, the run starts again slower.
        batch_size: Use shuffled mini-batches of this many rows (SGD).
        freeze_first_layer: Train ``a`` alone, which is what `spectral_path` solves.
        eval_data: ``(X, y)`` on which to record the loss too, in evaluation mode.
        record: Record every this many steps, or at these steps. By default, at up to 1,000 steps
            (100 with mini-batches).
        seed: For the order of the mini-batches.
        sharded: Under ``torchrun``: ``X`` and ``y`` are this process's rows (see `shard`), and
            ``batch_size`` is per process. All processes must start from the same network.
        progress: Show a bar. By default one appears after two seconds.

    Raises:
        DivergenceError: If the loss blows up. The weights are then put back as they were.

    >>> history = train(nn.Linear(3, 1), torch.eye(3), [1.0, 2.0, 3.0], steps=50)
    >>> bool(history.train_loss[-1] < 1e-3 * history.train_loss[0])
    True
    """
    steps, given = as_count(steps, "steps"), None if lr is None else as_real(lr, "lr")
    with torch.no_grad():
        problem = Problem(net, (X, y), eval_data, batch_size, freeze_first_layer, seed, sharded)
    marks = recorded_steps(record, steps, 1000 if batch_size is None else 100)
    tolerance, kind = 100 if given or problem.stochastic else 2, torch.finfo(problem.y.dtype)
    with torch.no_grad(), exact_products(problem.y):
        method = Fused(problem) if fusable(problem) else Autograd(problem)
        rate = given or (1 / top if (top := method.curvature()) > kind.tiny / kind.eps else 1.0)
        for _ in range(1 if given else 60):
            loop = partial(_descend, method, marks, rate, tolerance, progress)
            if history := method.run(loop, steps, rate):
                _warn_if_stuck(history, problem)
                return history
            method.restore()
            tried, rate = rate, rate / 4
        limit = 2 / (method.curvature() or 1)
    advice = f"The stable learning rate is below about {limit:.4g}"
    if tried < limit:
        advice += " at the start, and falls as the first layer moves (large y makes it move fast)"
    raise DivergenceError(
        f"training diverged at lr = {tried:.4g}, and the weights are as they were before it. "
        f"{advice}; lr=None chooses one."
    )
