"""Gradient descent on weighted rows, in closed form or for real, for kernel(x, basis) · weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.linalg import EIGH_COPIES
from .._core.memory import budget, row_blocks
from ..networks.features import relu_features
from ..networks.modules import XCANetwork
from ..networks.spectral import SpectralPath, log_steps, solve_path, spectral_path
from ..networks.training import train
from ..theory.attention import AttentionSpectrum, feature_spectrum, kernel_spectrum
from ..theory.kernels import Kernel
from .rows import Rows, choose

SPECTRUM_ROWS = 1000  # real training estimates the spectrum from at most this many


class Layer(NamedTuple):
    """The features kernel(x, basis) · root. A ``root`` that is a vector stands for a diagonal."""

    kernel: Kernel
    basis: Tensor
    root: Tensor

    def __call__(self, X: Tensor) -> Tensor:
        values = self.kernel(X, self.basis)
        return values @ self.root if self.root.ndim == 2 else values * self.root

    def mix(self, weights: Tensor) -> Tensor:
        """From weights of the features to weights of kernel(x, basis)."""
        return self.root @ weights if self.root.ndim == 2 else self.root[:, None] * weights


def neurons(activation: Kernel, W: Tensor) -> Layer:
    """A network's first layer, over √m."""
    return Layer(activation, W, W.new_full((len(W),), len(W) ** -0.5))


class Curve:
    """A `SpectralPath`, and the layer that its weights belong to."""

    def __init__(self, path: SpectralPath, layer: Layer) -> None:
        self.path, self.layer = path, layer
        self.eigenvalues, self.lr = path.eigenvalues, path.lr

    def solve(self, steps: Sequence[float]) -> tuple[Tensor, Tensor]:
        """The basis and its weights, with each output at its own one of ``steps``."""
        columns = {t: self.path.weights(t) for t in set(steps)}
        weights = torch.stack([columns[t][:, k] for k, t in enumerate(steps)], 1)
        return self.layer.basis, self.layer.mix(weights)

    def losses(self, steps: Sequence[float], rows: Rows) -> Tensor:
        """The weighted mean squared error on ``rows``, shape (steps, outputs)."""
        blocks = row_blocks(len(steps), 8 * rows.y.numel(), rows.y.device)
        errors = (self.path.predict(rows.X, steps[some]) - rows.y for some in blocks)
        return torch.cat([rows.average(each.square()) for each in errors])

    def cross_validated(self, rows: Rows) -> list[float]:
        """Each output's step by generalised cross-validation on the training ``rows``."""
        steps = [math.inf, *log_steps(1e12)]  # convergence wins a tie
        losses = self.losses(steps, rows) / rows.spread.square().clamp(min=1e-300)
        used = self.path.learnt(steps).sum(1) / self.path.n
        scores = losses.clamp(min=1e-20) / (1 - used[:, None]) ** 2
        if used[0] > 1 - 1 / self.path.n:  # the score is 0/0 as the model starts to interpolate
            scores[used > 0.9] = math.inf
        return [steps[row] for row in choose(scores)[1]]


def descend(model: Layer | Kernel, rows: Rows, lr: float | None = None) -> Curve:
    """Descent on the weights of a finite layer, or with an exact kernel."""
    if isinstance(model, Layer):
        start = rows.y.new_zeros(model.root.shape[-1], rows.y.shape[1])
        return Curve(solve_path(model.__call__, start, rows, lr), model)
    path = spectral_path(model, rows.X, rows.y, lr=lr, sample_weight=rows.w)
    return Curve(path, Layer(model, rows.X, torch.ones_like(rows.w)))


@dataclass
class Problem:
    """Rows less their ``offset``, any unlabelled rows, and a layer or an exact kernel to fit."""

    rows: Rows
    offset: Tensor
    unlabelled: Tensor
    model: Any
    center: bool
    lr: float | None

    @cached_property
    def Q(self) -> Rows:
        """The attention sample: the inputs, and the unlabelled rows at weight 1."""
        X = torch.cat([self.rows.X, self.unlabelled])
        return Rows(X, X[:, :0], torch.cat([self.rows.w, X.new_ones(len(self.unlabelled))]))

    @cached_property
    def vanilla(self) -> Curve:
        return descend(self.model, self.rows)

    @cached_property
    def attention(self) -> AttentionSpectrum:
        if self.center and (self.Q.X == self.Q.X[0]).all():
            raise ValueError("center=True needs at least two different rows in X and Q")
        spectrum: Any = feature_spectrum if isinstance(self.model, Layer) else kernel_spectrum
        return spectrum(self.model, self.Q.X, self.Q.w, self.center)

    def closed_form(self, power: float) -> Curve:
        """A frozen first layer, or infinite width: every step from one eigendecomposition."""
        rows, model, lr = self.rows, self.model, self.lr
        if power == 0 or not (len(self.unlabelled) or self.center):  # one spectrum for all powers
            return Curve(self.vanilla.path.attend(power, lr=lr), self.vanilla.layer)
        if power == 1 and not self.center and getattr(model, "kernel", None) is relu_features:
            path = spectral_path(self.network(1), rows.X, rows.y, lr=lr, sample_weight=rows.w)
            return Curve(path, model._replace(root=torch.ones_like(model.root)))
        root = self.attention.times_power(power, normalize=self.center)
        if isinstance(model, Layer):
            return descend(model._replace(root=model.mix(root)), rows, lr)
        return descend(Layer(model, self.Q.X, root), rows, lr)

    def network(self, power: float) -> XCANetwork:
        """ReLU is homogeneous, so a weight w on a row is a factor √w on the row itself."""
        Q, outputs = self.Q.X * self.Q.root, self.rows.y.shape[1]
        return XCANetwork(self.model.basis, Q, power=power, center=self.center, outputs=outputs)

    def subsample(self) -> "Problem":
        """The same with as many rows as have a cheap spectrum that fits in memory."""
        X, entries = self.rows.X, budget(self.rows.X.device) // 16
        fits = min(math.isqrt(entries // EIGH_COPIES), entries // (2 * len(self.model.basis)))
        order = np.random.default_rng(0).permutation(len(X))
        return replace(self, rows=self.rows.take(order[: max(2, min(SPECTRUM_ROWS, fits))]))

    def noise(self) -> float:
        """σ₀, from the residuals of the vanilla closed form."""
        path, steps = self.vanilla.path, self.vanilla.cross_validated(self.rows)
        free = (1 - path.learnt(max(steps))).square().sum() + path.n - len(path.eigenvalues)
        variance = float(path.train_loss(max(steps)) * path.n / free.clamp(min=1)) / len(steps)
        return max(math.sqrt(variance), 1e-12 * (float(self.rows.y.abs().max()) or 1))


@dataclass
class Training:
    """Both layers, by `train`, on y over ``unit``. It answers like a `Curve`.

    The runs of one fit share ``rates``, in which the first run at each power leaves the rate that
    it settled on. So a number of steps means the same in validation and in the refit.
    """

    problem: Problem
    power: float
    unit: Tensor
    rates: dict[float, float | None]
    batch_size: int | None
    seed: int

    def _pair(self, rows: Rows) -> tuple[Tensor, Tensor]:
        return rows.X * rows.root, rows.y * rows.root / self.unit

    def _train(self, **options: Any) -> tuple[XCANetwork, Any]:
        net, lr = self.problem.network(self.power), self.rates.get(self.power, self.problem.lr)
        X, y = self._pair(self.problem.rows)
        self.rates[self.power] = None if lr is None else lr / 4  # which stays if the run diverges
        history = train(net, X, y, lr=lr, batch_size=self.batch_size, seed=self.seed, **options)
        self.rates[self.power] = history.lr
        return net, history

    @property
    def eigenvalues(self) -> Tensor:
        few = self._pair(self.problem.subsample().rows)
        return spectral_path(self.problem.network(self.power), *few).eigenvalues

    @property
    def lr(self) -> float:
        return self.rates.get(self.power) or self._train(steps=0)[1].lr

    def losses(self, steps: Sequence[int], rows: Rows) -> Tensor:
        """The outputs share a first layer, so all get their common loss."""
        _, run = self._train(steps=steps[-1], eval_data=self._pair(rows), record=steps)
        return run.eval_loss[-len(steps) :, None] * self.unit.square() / len(self.unit)

    def solve(self, steps: Sequence[int]) -> tuple[Tensor, Tensor]:
        net, _ = self._train(steps=max(steps), record=())
        return net.W.detach(), net.mixed_weights().detach() * self.unit
