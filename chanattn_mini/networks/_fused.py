"""Gradient descent by hand, for the built-in networks. The tests hold it equal to autograd.

Only v = A a/√m enters a step, and it moves by A Aᵀ times its own gradient. So the run works on v,
and brings ``a`` up to date with one product at its end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import make_generator
from .._core.distributed import gather, sum_shards
from .._core.linalg import top_eigenvalue
from .._core.memory import THIN, budget, row_blocks
from ._channels import Channels, exact_square, top_channels
from ._forward import Features, fast_features, inherited, is_matrix, read_out, relu_features, times
from ._lazy import Lazy, may_wait
from ._modes import hooked
from ._problem import Problem
from .modules import HarmonicNetwork, VanillaNetwork, XCANetwork

T = TypeVar("T")
_AS_GIVEN: Features = nn.Identity().forward


def fusable(problem: Problem) -> bool:
    """Whether nothing about the network differs from what `Fused` assumes."""
    net: Any = problem.net
    return (
        type(net) in (VanillaNetwork, XCANetwork, HarmonicNetwork)
        and inherited(net, "features", "mixed_weights")
        and fast_features(net) is not None
        and is_matrix(net.attention)
        and not any(map(hooked, net.modules()))
        and all(p is net.a or p is getattr(net, "W", None) for p in problem.trained)
        and not any(p._backward_hooks for p in problem.trained)
        and problem.X.ndim == 2
    )


def second_layer(features: Features, X: Tensor, y: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The residual f − y, and the gradient of ½ Σ (f − y)² in v."""
    residual, grad_v = torch.empty_like(y), v.new_zeros(v.shape)
    for rows in row_blocks(len(X), len(v) * v.element_size(), X.device, 4 * THIN):
        H = features(X[rows])
        residual[rows] = H @ v - y[rows]
        grad_v.addmm_(H.T, residual[rows])
    return residual, grad_v


def _cached(X: Tensor) -> int:
    """Bytes of activations at a time. The more columns, the less the cache matters."""
    return THIN * (1 + X.shape[1] // 64)


def both_layers(W: Tensor, X: Tensor, y: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same and the gradient in W, in blocks of rows whose ReLUs never leave the cache."""
    (m, d), single = W.shape, v.shape[1] == 1
    blocks = row_blocks(len(X), m * W.element_size(), X.device, _cached(X))
    residual, grad_v, G = torch.empty_like(y), v.new_zeros(v.T.shape), W.new_empty(d, m)
    space = W.new_empty(blocks[0].stop, m)
    for rows in blocks:
        x = X[rows]
        H = torch.mm(x, W.T, out=space[: len(x)]).relu_()
        r = torch.addmm(y[rows], H, v, beta=-1, out=residual[rows])
        earlier = int(rows.start > 0)  # at 0, what G held is ignored
        if single:
            G.addmm_((x * r).T, H.sign_(), beta=earlier)
        else:
            grad_v.addmm_(r.T, H)
            G.addmm_(x.T, H.sign_().mul_(r @ v.T), beta=earlier)
    if single:  # σ(w·x) = 1{w·x > 0} w·x, so v's gradient needs no pass of its own
        grad_v = (G * W.T).sum(0, keepdim=True)
        G *= v.T
    return residual, grad_v.T, G.T


class Fused:
    """The same methods as `training.Autograd`."""

    def __init__(self, problem: Problem) -> None:
        net: Any = problem.net
        self.problem, self.net, self.layer, self.m = problem, net, net.attention, len(net.a)
        self.X, self.y = problem.X, problem.y.reshape(len(problem.y), -1)
        self.W: Tensor | None = None
        self.lazy: Lazy | None = None
        self.first_layer: Features = fast_features(net) or net.features
        if any(p is not net.a for p in problem.trained):  # work on a copy, stored by columns
            self.W = net.W.new_empty(net.W.T.shape).T.copy_(net.W)
            self.first_layer = partial(relu_features, W=self.W)
        self.features = self.first_layer
        if self.W is None and self.X[:, 0].nbytes * self.m <= budget(self.X.device) / 4:
            self.X, self.features = self.first_layer(self.X), _AS_GIVEN  # computed once

    def train_error(self) -> Tensor:
        return (read_out(self.features, self.X, self.v) - self.y).square().sum()

    def error(self, X: Tensor, y: Tensor) -> Tensor:
        out = read_out(self.first_layer, X, self.v, _cached(X))
        return (out - y.reshape(len(y), -1)).square().sum()

    def curvature(self) -> float:
        """The top eigenvalue of the loss's Hessian in ``a``, plus what mini-batches add to it."""
        problem, zeros = self.problem, self.y.new_zeros(len(self.y), 1)

        def hessian(u: Tensor) -> Tensor:
            g = second_layer(self.features, self.X, zeros, times(self.layer, u))[1]
            return self.layer(sum_shards(g, problem.sharded).T).T / (problem.n * self.m)

        start = torch.rand(self.m, generator=make_generator(0, "curvature"), device="cpu")
        top = top_eigenvalue(hessian, start.to(self.y))
        if problem.stochastic:
            longest = float(self.layer(self.features(self.X[:256])).square().sum(1).max())
            top += max(gather(longest, problem.sharded)) / self.m / problem.per_step
        return top

    def step(self, rows: slice | Tensor, rate: float) -> Tensor:
        X, y, sharded = self.X[rows], self.y[rows], self.problem.sharded
        rate /= self.problem.per_step
        if self.W is None:
            residual, grad_v = second_layer(self.features, X, y, self.v)
        elif self.lazy:
            residual, grad_v = second_layer(_AS_GIVEN, self.lazy.H, y, self.v)
            if not self.lazy.defer(residual, rate * self.v):
                self.lazy = None
        else:
            residual, grad_v, grad_W = both_layers(self.W, X, y, self.v)
            self.W.sub_(sum_shards(grad_W.T, sharded).T, alpha=rate)  # eq. (11)
        if self.net.a.requires_grad:
            grad_v = sum_shards(grad_v, sharded)
            self.v.sub_(self.square(grad_v), alpha=rate / self.m)
            self.owed.add_(grad_v, alpha=rate)
        return residual.square().sum()

    def run(self, loop: Callable[[], T], steps: int, rate: float) -> T:
        """Use the top channels of A where they are enough, and otherwise all of it."""
        channels = None
        if self.net.a.requires_grad and not self.problem.sharded:
            channels = top_channels(self.layer, self.first_layer, self.problem, steps, rate)
        if channels is not None:
            result, moved = self._run(loop, channels.square, steps)
            if result is None or self._held(channels, moved):
                return result
            self.restore()
        products = 2 * steps * self.net.a.requires_grad
        return self._run(loop, exact_square(self.layer, products, self.y.shape[1]), steps)[0]

    def restore(self) -> None:
        self.problem.restore()
        if self.W is not None:
            self.W.copy_(self.net.W)

    def _run(self, loop: Callable[[], T], square: Features, steps: int) -> tuple[T, Tensor]:
        a = self.net.a
        self.owed, self.square = a.new_zeros(self.m, self.y.shape[1]), square
        self.v = self.net.mixed_weights() if a.any() else self.owed.clone()
        if self.W is not None and may_wait(self.problem, self.m, steps):
            self.lazy = Lazy(self.W, self.X, self.y)
        try:
            result = loop()
        finally:  # eq. (12) for all the steps. An interrupted run keeps its progress too.
            if self.lazy:
                self.lazy.catch_up()
                self.lazy = None
            moved = self.layer(self.owed.T).T if self.owed.any() else self.owed
            a.sub_(moved.reshape_as(a), alpha=self.m**-0.5)
            if self.W is not None:
                self.net.W.copy_(self.W)
        return result, moved

    def _held(self, channels: Channels, moved: Tensor) -> bool:
        """Whether the channels left out changed no prediction by more than rounding."""
        missed = times(self.layer, channels.outside(moved)) / self.m
        return all(
            read_out(self.first_layer, X, missed).norm()
            <= channels.tolerance * (y.norm() + read_out(self.first_layer, X, self.v).norm())
            for X, y in self.problem.sets()
        )
