"""Gradient descent on weighted rows, in closed form or for real, for kernel(x, basis) · weights."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.linalg import EIGH_COPIES
from .._core.memory import budget, row_blocks
from .._core.repeats import merge
from ..networks.features import read_out, relu_features
from ..networks.modules import XCANetwork
from ..networks.spectral import SpectralPath, log_steps, solve_path, spectral_path
from ..networks.training import train
from ..theory.attention import AttentionSpectrum, feature_spectrum, kernel_spectrum
from ..theory.kernels import Kernel

SPECTRUM_ROWS = 1000  # real training estimates the spectrum from at most this many


class Rows(NamedTuple):
    """Inputs (n, d), responses (n, outputs) and positive weights (n,), in float64."""

    X: Tensor
    y: Tensor
    w: Tensor

    def take(self, index: Any) -> "Rows":
        return Rows(self.X[index], self.y[index], self.w[index])

    def merged(self, labels: np.ndarray) -> "Rows":
        """One row for each label, with their summed weight: the same least-squares problem."""
        return Rows(*merge(labels, *self))

    def less(self, offset: Tensor) -> "Rows":
        return self._replace(y=self.y - offset)

    def average(self, values: Tensor) -> Tensor:
        """The weighted mean of ``values``, which have a row for each row here."""
        return self.w @ values / self.w.sum()

    @property
    def mean(self) -> Tensor:
        """Of each output; exact for a constant one."""
        return self.y[0] + self.average(self.y - self.y[0])

    @property
    def spread(self) -> Tensor:
        """Each output's standard deviation."""
        return self.average((self.y - self.mean).square()).sqrt()

    @property
    def root(self) -> Tensor:
        """A column of √w, scaled so that plain means of squares become weighted ones."""
        return (self.w / self.w.mean()).sqrt()[:, None]


def choose(losses: Tensor) -> tuple[int, list[int]]:
    """The best row of ``losses`` (candidates, outputs) for all outputs, and the row for each.

    An output leaves the common choice only if that costs it over a tenth more than its own best,
    so that alike outputs, such as one-hot labels, pool their evidence. Ties go to the first row.
    """
    table = torch.column_stack([losses.sum(1), losses])
    best = (table <= table.amin(0) * (1 + 1e-9)).int().argmax(0)
    suffers = losses[best[0]] > 1.1 * losses.amin(0)
    return int(best[0]), torch.where(suffers, best[1:], best[0]).tolist()


class Layer(NamedTuple):
    """The features kernel(x, basis) · root. The root is a matrix, or a number such as 1/√m."""

    kernel: Kernel
    basis: Tensor
    root: Tensor | float

    def __call__(self, X: Tensor) -> Tensor:
        values = self.kernel(X, self.basis)
        return values @ self.root if isinstance(self.root, Tensor) else values * self.root

    def mix(self, weights: Tensor) -> Tensor:
        """From weights of the features to weights of kernel(x, basis)."""
        return self.root @ weights if isinstance(self.root, Tensor) else self.root * weights


class Curve(NamedTuple):
    """A `SpectralPath`, and the layer that its weights belong to."""

    path: SpectralPath
    layer: Layer

    def solve(self, steps: list) -> tuple[Tensor, Tensor]:
        """The basis and its weights, with each output at its own one of ``steps``."""
        columns = {t: self.path.weights(t) for t in set(steps)}
        weights = torch.stack([columns[t][:, k] for k, t in enumerate(steps)], 1)
        return self.layer.basis, self.layer.mix(weights)

    def losses(self, steps: list, rows: Rows) -> Tensor:
        """The weighted mean squared error on ``rows``, shape (steps, outputs)."""
        kernel, basis, _ = self.layer
        n, k = rows.y.shape
        parts = []
        for some in row_blocks(len(steps), 8 * k * max(n, len(basis)), basis.device):
            weights = self.path.weights(steps[some]).transpose(0, 1).flatten(1)
            out = read_out(lambda x: kernel(x, basis), rows.X, self.layer.mix(weights), 2**25)
            parts.append(rows.average(out.view(n, -1, k).transpose(0, 1).sub_(rows.y).square_()))
        return torch.cat(parts)

    def cross_validated(self, rows: Rows) -> list[float]:
        """Each output's step by generalised cross-validation on the training ``rows``."""
        steps = [math.inf, *log_steps(1e12)]  # convergence wins a tie
        single = rows.y.shape[1] == 1  # then the spectrum gives the loss, without a pass over X
        losses = self.path.train_loss(steps)[:, None] if single else self.losses(steps, rows)
        used = self.path.learnt(steps).sum(1) / self.path.n
        scores = losses / rows.spread.square().clamp(min=1e-300) / (1 - used[:, None]) ** 2
        if used[0] > 1 - 1 / self.path.n:  # the score is 0/0 as the model starts to interpolate
            scores[used > 0.9] = math.inf
        return [steps[row] for row in choose(scores)[1]]


def descend(model: Layer | Kernel, rows: Rows, lr: float | None = None) -> Curve:
    """Descent on the weights of a finite layer, or with an exact kernel."""
    if isinstance(model, Layer):
        start = rows.y.new_zeros(model(rows.X[:1]).shape[1], rows.y.shape[1])
        return Curve(solve_path(model.__call__, start, rows, lr), model)
    path = spectral_path(model, rows.X, rows.y, lr=lr, sample_weight=rows.w)
    return Curve(path, Layer(model, rows.X, 1.0))


@dataclass
class Problem:
    """Rows less their ``offset``, the attention sample Q, and a layer or an exact kernel to fit."""

    rows: Rows
    offset: Tensor
    Q: Rows
    model: Any
    center: bool
    lr: float | None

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
        if power == 0 or (len(self.Q.X) == len(rows.X) and not self.center):  # Q is X: λ → λ^(1+2p)
            return Curve(self.vanilla.path.attend(power, lr=lr), self.vanilla.layer)
        if power == 1 and not self.center and getattr(model, "kernel", None) is relu_features:
            path = spectral_path(self.network(1), rows.X, rows.y, lr=lr, sample_weight=rows.w)
            return Curve(path, model._replace(root=1.0))
        root = self.attention.times_power(power, normalize=self.center)
        layer = model if isinstance(model, Layer) else Layer(model, self.Q.X, 1.0)
        return descend(layer._replace(root=layer.mix(root)), rows, lr)

    def network(self, power: float) -> XCANetwork:
        """ReLU is homogeneous, so a weight w on a row is a factor √w on the row itself."""
        Q, outputs = self.Q.X * self.Q.root, self.rows.y.shape[1]
        return XCANetwork(self.model.basis, Q, power=power, center=self.center, outputs=outputs)

    def subsample(self) -> "Problem":
        """The same Q and model, at the default rate, on rows whose spectrum is cheap and fits."""
        X, entries = self.rows.X, budget(self.rows.X.device) // 16
        fits = min(math.isqrt(entries // EIGH_COPIES), entries // (2 * len(self.model.basis)))
        order = np.random.default_rng(0).permutation(len(X))
        return replace(self, rows=self.rows.take(order[: np.clip(fits, 2, SPECTRUM_ROWS)]), lr=None)

    def noise(self) -> float:
        """σ₀, from the residuals of the vanilla closed form."""
        path, steps = self.vanilla.path, self.vanilla.cross_validated(self.rows)
        free = (1 - path.learnt(max(steps))).square().sum() + path.n - len(path.eigenvalues)
        variance = float(path.train_loss(max(steps)) * path.n / free.clamp(min=1)) / len(steps)
        return max(math.sqrt(variance), 1e-12 * (float(self.rows.y.abs().max()) or 1))


@dataclass
class Training:
    """Both layers, by `train`, on y over ``unit``. It answers like a `Curve`.

    The runs of one fit share ``rates``, so that a step means the same in validation and the refit.
    A run leaves there the rate that it settled on, or a quarter of the rate at which it diverged.
    """

    problem: Problem
    power: float
    unit: Tensor
    rates: dict[float, float | None]
    batches: dict[str, Any]  # their size and seed

    def _pair(self, rows: Rows) -> tuple[Tensor, Tensor]:
        return rows.X * rows.root, rows.y * rows.root / self.unit

    def _train(self, **options: Any) -> tuple[XCANetwork, Any]:
        net, lr = self.problem.network(self.power), self.rates.get(self.power, self.problem.lr)
        X, y = self._pair(self.problem.rows)
        self.rates[self.power] = None if lr is None else lr / 4  # which stays if the run diverges
        history = train(net, X, y, lr=lr, **self.batches, **options)
        self.rates[self.power] = history.lr
        return net, history

    @property
    def path(self) -> SpectralPath:
        """The closed form on a subsample, which estimates the spectrum, at this run's rate."""
        lr = self.rates.get(self.power) or self._train(steps=0)[1].lr
        return replace(self.problem.subsample().closed_form(self.power).path, lr=lr)

    def losses(self, steps: list, rows: Rows) -> Tensor:
        """The outputs share a first layer, so all get their common loss."""
        _, run = self._train(steps=steps[-1], eval_data=self._pair(rows), record=steps)
        return run.eval_loss[-len(steps) :, None] * self.unit.square() / len(self.unit)

    def solve(self, steps: list) -> tuple[Tensor, Tensor]:
        net, _ = self._train(steps=max(steps), record=())
        return net.W.detach(), net.mixed_weights().detach() * self.unit
