"""The curvature of any module's loss, which sets the default learning rate."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from .._core.checks import make_generator
from .._core.distributed import gather, sum_shards
from .._core.linalg import top_eigenvalue
from ._modes import buffers_kept, twice_differentiable
from ._problem import Problem
from .modules import ShallowNetwork


def _gauss_newton(out: Tensor, weights: Sequence[Tensor], u: Tensor) -> Tensor:
    """JᵀJ u, where J is the Jacobian of ``out``. Jᵀ r is linear in r, so its gradient gives J u."""
    r = torch.zeros_like(out, requires_grad=True)
    pulled = torch.autograd.grad(out, weights, r, create_graph=True, materialize_grads=True)
    flat = torch.cat([part.to_dense().flatten() for part in pulled])
    (pushed,) = torch.autograd.grad(flat, r, u.flatten(), retain_graph=True)
    back = torch.autograd.grad(out, weights, pushed, materialize_grads=True)
    return torch.cat([part.to_dense().flatten() for part in back])[:, None]


def curvature(problem: Problem) -> float:
    """The top eigenvalue of JᵀJ/n; with mini-batches, the largest over several of them.

    For the package's networks J is taken in ``a`` alone, which makes it their kernel's.
    """
    net, sharded, weights = problem.net, problem.sharded, problem.trained
    if isinstance(net, ShallowNetwork) and net.a.requires_grad:
        weights = [net.a]
    size, like = sum(p.numel() for p in weights), weights[0]
    start = torch.rand(size, generator=make_generator(0, "curvature"), device="cpu").to(like)

    def top(rows: slice | Tensor) -> float:
        def apply(u: Tensor) -> Tensor:
            with twice_differentiable(like):
                pieces = problem.pieces(problem.X[rows], problem.y[rows])
                parts = (_gauss_newton(net(X), weights, u) for X, _ in pieces)
                return sum_shards(sum(parts, torch.zeros_like(u)), sharded) / problem.per_step

        return top_eigenvalue(apply, start, most=16 if size > 10**6 else 64)

    with buffers_kept(net):
        tops = map(top, islice(problem.batches(), 8 if problem.stochastic else 1))
        return max(gather(max(tops), sharded))
