"""Paper B's two stages as one estimator."""

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from .._core.checks import as_count, as_real, check_choice, make_generator
from .._core.devices import Device
from ..networks.channels import channel_scores, select_channels
from ..networks.modules import HarmonicNetwork, read_out
from ..networks.selection import DegreeSelector, exact_features
from ..networks.spectral import feature_path, spectral_path
from ..theory.harmonics import harmonic_dim, harmonic_dims, harmonic_sum
from ..theory.sphere import sample_sphere
from .base import RandomState, SphereRegressor, cross_validated_step, unit_rows, untensor


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=5)


def _far_from_uniform(X: np.ndarray) -> bool:
    """Whether the inputs' own density has clear, and sizeable, energy in degree 1 or 2."""
    n, d = X.shape
    spread = np.square(X.T @ X / n - np.eye(d) / d).sum()
    energies = {1: d * np.square(X.mean(0)).sum(), 2: d * (d + 2) / 2 * spread}
    return any(
        n * (energy - 0.25) > stats.chi2.isf(1e-4, harmonic_dim(d, degree))
        for degree, energy in energies.items()
    )


class HarmonicRegressor(SphereRegressor):
    """Find the harmonic degrees that a target has, then fit in those alone.

    Rows are projected onto the unit sphere, with a warning if that changes them. An all-zero row
    has no direction: it is left out of the fit, and predicted as the model's mean. y is never
    centred, since degree 0 is an ordinary channel. With several outputs, a degree is kept if any
    of them needs it.

    Args:
        max_degree: The highest degree to consider, L.
        selection: ``"auto"`` needs no threshold and no noise level. ``"paper"`` is Algorithm 1,
            which keeps the degrees whose score reaches 2·``epsilon0``.
        epsilon0: ε₀, for ``selection="paper"`` only.
        width: The number of neurons m, or ``None`` for the exact kernel Σ_ℓ P_ℓ. Algorithm 1
            then scores with m = n.
        steps: Stage two's number of steps, at the rate 1/λ_max. ``"auto"`` chooses it by
            generalised cross-validation.
        false_alarm: Roughly how often ``"auto"`` may keep a degree when y is pure noise.
        random_state: Seeds the first layer. The defaults use no randomness.
        device: Where to compute.

    Attributes:
        degrees_: The kept degrees, in order.
        energies_: Each degree's estimated energy, shape (L + 1,) or (L + 1, outputs). It is
            unbiased rather than positive, and is the same under either selection.
        energy_errors_: The standard errors of ``energies_``.
        scores_: Algorithm 1's scores τ(1), under ``selection="paper"``.
        eigenvalues_: The spectrum of stage two's Gram matrix over n.
        steps_: Stage two's number of steps; ``inf`` is convergence.

    >>> from chanattn_mini import harmonic_target
    >>> X = sample_sphere(300, 3, seed=0)
    >>> HarmonicRegressor().fit(X, harmonic_target(3, {0: 1, 3: 1}, seed=0)(X)).degrees_
    [0, 3]
    """

    def __init__(
        self,
        max_degree: int = 6,
        *,
        selection: str = "auto",
        epsilon0: float | None = None,
        width: int | None = None,
        steps: int | str = "auto",
        false_alarm: float = 0.01,
        random_state: RandomState = None,
        device: Device = "auto",
    ) -> None:
        self.max_degree, self.selection, self.epsilon0 = max_degree, selection, epsilon0
        self.width, self.steps, self.false_alarm = width, steps, false_alarm
        self.random_state, self.device = random_state, device

    def fit(self, X: Any, y: Any) -> Self:
        """Run both stages on inputs of shape (n, d) and responses (n,) or (n, outputs)."""
        return self._fit_copy(X, y)

    def _directions(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.hypot.reduce(X, axis=1)
        live = lengths > 0
        if not unit_rows(X):
            zeros = "" if live.all() else f"; {(~live).sum()} all-zero row(s) have no direction"
            _warn(f"the rows of X were projected onto the unit sphere, losing their length{zeros}")
        return X[live] / lengths[live, None], live

    def _fit(self, X: Any, y: Any, **extra: Any) -> None:
        X, y = self._read_regression(X, y, columns=2)
        L = as_count(self.max_degree, "max_degree")
        check_choice(self.selection, "selection", ("auto", "paper"))
        if self.selection == "paper" and self.epsilon0 is None:
            raise ValueError("selection='paper' needs epsilon0; selection='auto' does not")
        if as_real(self.false_alarm, "false_alarm") >= 1:
            raise ValueError(f"false_alarm must lie between 0 and 1; got {self.false_alarm}")
        steps = None if self.steps == "auto" else as_count(self.steps, "steps (or 'auto')")
        width = None if self.width is None else as_count(self.width, "width", 1)
        X, live = self._directions(X)
        inputs, targets, d = self._tensor(X), self._tensor(y[live]), X.shape[1]
        self._estimate_energies(inputs, targets, L)
        if _far_from_uniform(X):
            _warn(
                "the inputs are far from uniform on the sphere, so the degrees are not orthogonal "
                "on them: the selection and the energies may mislead"
            )
        stream = make_generator(self._seed(), "first layer")
        Q = sample_sphere(width or len(X), d, seed=stream, dtype=inputs.dtype, device=inputs.device)
        if self.selection == "paper" and self.epsilon0 is not None:
            self.scores_ = untensor(channel_scores(inputs, targets, Q, L))
            self.degrees_ = select_channels(self.scores_, d, self.epsilon0).nonzero()[:, 0].tolist()
        if not self.degrees_:
            _warn("no degree was kept, so the model predicts zero")
        elif self.degrees_[-1] == L:
            _warn(f"degree {L} was kept and is max_degree: there may be more, so try a higher one")
        self._stage_two(inputs, targets, None if width is None else Q, steps)

    def _estimate_energies(self, X: Tensor, y: Tensor, L: int) -> None:
        # A repeated row would pass for signal in every degree, so repeats are averaged.
        points, group, counts = X.unique(dim=0, return_inverse=True, return_counts=True)
        if len(points) < 2:
            raise ValueError("X must hold at least 2 different directions")
        columns = y.reshape(len(y), -1)
        means = columns.new_zeros(len(points), columns.shape[1]).index_add_(0, group, columns)
        selector, level = DegreeSelector(points, L), self.false_alarm / columns.shape[1]
        found = [selector.select(column / counts, level) for column in means.T]
        self.degrees_ = sorted({degree for one in found for degree in one.degrees})
        shape = L + 1, *y.shape[1:]
        self.energies_ = untensor(torch.stack([one.energy for one in found], 1)).reshape(shape)
        self.energy_errors_ = untensor(torch.stack([one.error for one in found], 1)).reshape(shape)

    def _stage_two(self, X: Tensor, y: Tensor, Q: Tensor | None, steps: int | None) -> None:
        d, top = X.shape[1], max(self.degrees_, default=0)
        tau = [float(degree in self.degrees_) for degree in range(top + 1)]
        rank, root = sum(harmonic_dim(d, degree) for degree in self.degrees_), None
        if Q is not None or not rank:
            Q = X[:1] if Q is None else Q
            if len(Q) < rank:
                _warn(f"width = {len(Q)} cannot express all {rank:,} harmonics that were kept")
            tau = (harmonic_dims(d, top).sqrt() * torch.tensor(tau)).tolist()
            net = HarmonicNetwork(Q, tau, outputs=y.shape[1] if y.ndim == 2 else None)
            path = spectral_path(net, X, y)
        elif 1.25 * rank < len(X):
            Q, root = exact_features(d, tau, X)
            start = y.new_zeros(rank, y[0].numel())
            kernel = partial(harmonic_sum, Y=Q, coefficients=tau)
            path = feature_path(lambda x: kernel(x) @ root, X, y, start)
        else:
            Q, path = X, spectral_path(partial(harmonic_sum, coefficients=tau), X, y)
        self.steps_ = cross_validated_step(path) if steps is None else steps
        weights = path.weights(self.steps_)
        self.weights_ = untensor(weights if root is None else root @ weights)
        self.basis_, self.tau_ = untensor(Q), np.array(tau)
        self.eigenvalues_ = untensor(path.eigenvalues)

    def predict(self, X: Any) -> np.ndarray:
        """Predictions of shape (n,) or (n, outputs), in float64."""
        X, live = self._directions(self._read_fitted(X))
        out = np.empty((len(live), *self.weights_.shape[1:]))
        out[:] = self.tau_[0] * self.weights_.sum(0)
        basis, weights = self._tensor(self.basis_), self._tensor(self.weights_)
        features = partial(harmonic_sum, Y=basis, coefficients=self.tau_.tolist())
        out[live] = untensor(read_out(features, self._tensor(X), weights))
        return out
