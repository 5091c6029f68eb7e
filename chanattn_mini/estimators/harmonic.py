"""Paper B's two stages as one estimator."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from .._core.checks import as_count, as_real, check_choice, make_generator
from .._core.repeats import alike
from ..networks.features import read_out
from ..networks.spectral import log_steps
from ..networks.stage_one import channel_scores, select_channels
from ..networks.stage_one_stepwise import FEW_SITES, FIRST_LOOK, exact_features, select_degrees
from ..theory.harmonics import harmonic_dims, harmonic_sum
from ..theory.sphere import directions, sample_sphere
from .base import SphereRegressor, plain, setting
from .rules import shuffled_folds, warn
from .solvers import Curve, Layer, Rows, descend

PROBES = 16  # fits to pure noise, which show where the data leave the field undetermined
RADIUS_TOLERANCE = 0.02  # admits the Earth's flattening, and coordinates rounded to two decimals
REGION = 0.75  # the least length of the mean of directions that lie in one region: a 60° cap's


def _pure_noise(rows: Rows) -> Tensor:
    """`PROBES` responses like each site's mean of unit noise. They depend on the inputs alone."""
    X = rows.X
    stream = make_generator(0, "probes")
    waves = torch.randn(X.shape[1], PROBES, generator=stream, dtype=X.dtype, device="cpu")
    sites = alike(X)
    readings = X.new_tensor(np.bincount(sites)[sites, None])
    return torch.cos(1e6 * X @ waves.to(X.device)) * (2 / readings).sqrt() / rows.root


@dataclass(eq=False, repr=False)
class HarmonicRegressor(SphereRegressor):
    r"""Find the harmonic degrees that a target has, then fit in those alone.

    The rows must lie on one sphere, of any radius, but need not cover it evenly. A region of a
    globe may be too small to tell degrees apart. Without a ``max_degree``, it is refused if a
    spline predicts it clearly better. With several outputs, a degree is kept if any needs it.

    By default the model always fits the constant, so that shifting or rescaling a column of y
    shifts or rescales its predictions. ``degrees_`` lists 0 only if the constant is clearly not
    zero. Far from all data, where the noise in a prediction would exceed the spread of y, the
    prediction fades to y's mean. With a number of ``steps`` it does neither, as in the paper.

    Args:
        max_degree: The highest degree to consider, L, at most 10,000. ``None`` starts with 6, and
            goes on while the residual shows higher ones, up to 2,500 harmonics in all or degree
            100. For ``selection="paper"`` it is 6.
        selection: ``"auto"`` needs no threshold and no noise level. ``"paper"`` is Algorithm 1,
            which keeps the degrees whose score reaches 2·``epsilon0``.
        epsilon0: ε₀, for ``selection="paper"`` only.
        width: The number of neurons m, or ``None`` for the exact kernel :math:`\sum_\ell P_\ell`.
            Algorithm 1 then scores with m = n.
        steps: Stage two's number of steps, at the rate :math:`1/\lambda_{\max}`. ``"auto"``
            chooses it by generalised cross-validation.
        false_alarm: Roughly how often ``"auto"`` may keep a degree when y is pure noise.
        normalize: Accept rows of any length, and use their directions alone. An all-zero row is
            then left out of the fit, and predicted as the model's mean.
        allow_outliers: Accept a fill code, such as −9999, far outside its column of X or y.
        random_state: Seeds the first layer. The defaults use no randomness.
        device: Where to compute.

    Attributes:
        degrees_: The kept degrees, in order.
        energies_: Each degree's estimated energy, shape (L + 1,) or (L + 1, outputs). It is
            unbiased rather than positive, and is the same under either selection. Where its error
            exceeds the variance of y, it is only clipped to lie between 0 and that variance.
        energy_errors_: The standard errors of ``energies_``; ``inf`` for a degree too large for
            least squares, unless the inputs are uniform and at over 50 sites.
        tau_: The channel weights, √N(d, ℓ) for a fitted degree and 0 for any other, as
            `select_channels` returns them and `HarmonicNetwork` takes them.
        coefficients_: The :math:`c_\ell` of the fit :math:`b + \sum_r w_r \sum_\ell c_\ell
            P_\ell(x^\top q_r)`, in which b, w and q are ``intercept_``, ``weights_`` and
            ``basis_``. They are ``tau_``, unless the kept harmonics are about as many as the rows
            or more: the fit is then a sum of kernels, and they are 1 and 0.
        scores_: Algorithm 1's scores τ(1), under ``selection="paper"``.
        eigenvalues_: The spectrum of stage two's Gram matrix over n.
        steps_: Stage two's number of steps; ``inf`` is convergence. The largest, if outputs differ.
        output_steps_: A list of each output's steps.

    >>> from chanattn_mini import harmonic_target
    >>> X = sample_sphere(300, 3, seed=0)
    >>> HarmonicRegressor().fit(X, harmonic_target(3, {0: 1, 3: 1}, seed=0)(X)).degrees_
    [0, 3]
    """

    max_degree: int | None = setting(None, as_count, unless=[None])
    _: KW_ONLY
    selection: str = setting("auto", check_choice, choices=("auto", "paper"))
    epsilon0: float | None = setting(None, as_real, unless=[None])
    width: int | None = setting(None, as_count, unless=[None], minimum=1)
    steps: int | str = setting("auto", as_count, unless=["auto"])
    false_alarm: float = setting(0.01, as_real)
    normalize: bool = setting(False, check_choice, choices=(True, False))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Run both stages on inputs of shape (n, d) and responses (n,) or (n, outputs).

        ``sample_weight`` gives each row's weight, such as the area of its cell on a grid. A whole
        number is that many copies of the row.
        """
        return self._fit_copy(X, y, sample_weight)

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        if (self.max_degree or 0) > 10_000:
            raise ValueError("max_degree must be at most 10,000")
        if self.selection == "paper" and self.epsilon0 is None:
            raise ValueError("selection='paper' needs epsilon0; selection='auto' does not")
        if self.false_alarm >= 1:
            raise ValueError(f"false_alarm must lie between 0 and 1; got {self.false_alarm}")
        X, y, w = self._read_regression(X, y, sample_weight, columns=2)
        self.radius_ = None if self.normalize else float(np.median(np.hypot.reduce(X[w > 0], 1)))
        kept = (w > 0) & X.any(1) if self.normalize else w > 0
        points = self._directions(X[kept])
        if len(points) < 2 or (sites := alike(points)).max() == 0:
            raise ValueError("X must hold at least 2 different directions")
        rows = Rows(points, self._tensor(y[kept].reshape(len(points), -1)), self._tensor(w[kept]))
        if sites.max() >= FEW_SITES:  # at fewer sites, only the repeats can show the noise
            rows = rows.merged(sites)
        stream, (n, d) = make_generator(self._seed(), "first layer"), rows.X.shape
        Q = sample_sphere(self.width or n, d, seed=stream, dtype=torch.float64).to(rows.X)
        self._stage_one(rows, Q, y.shape[1:])
        self._stage_two(rows, None if self.width is None else Q, y.shape[1:])
        if self.max_degree is None and self.selection == self.steps == "auto":
            self._refuse_region(rows.less(rows.mean))
        self._advise(rows)

    def _advise(self, rows: Rows) -> None:
        if not any(self.degrees_) and rows.spread.any():
            warn("no degree above 0 was kept, so the model predicts a constant though y varies")
        elif (highest := len(self.energies_) - 1) in self.degrees_:
            warn(f"degree {highest} was kept and is the highest tried: there may be more above it")
        if self.width and self.width < (rank := round((self.tau_**2).sum())):
            warn(f"width = {self.width} cannot express all {rank:,} harmonics that were kept")

    def _directions(self, X: np.ndarray) -> Tensor:
        if self.radius_ is not None:
            lengths = np.hypot.reduce(X, axis=1)
            worst = lengths[abs(lengths - self.radius_).argmax()]
            if abs(worst - self.radius_) > RADIUS_TOLERANCE * self.radius_:
                raise ValueError(
                    f"the rows of X must lie on one sphere, but one has length {worst:.4g} and "
                    f"the typical training row {self.radius_:.4g}. If lengths matter, use "
                    "XCARegressor; if only directions do, fit with normalize=True"
                )
        return directions(self._tensor(X))

    def _stage_one(self, rows: Rows, Q: Tensor, shape: tuple[int, ...]) -> None:
        default = FIRST_LOOK if self.selection == "paper" else None
        highest: Any = default if self.max_degree is None else int(self.max_degree)
        degrees, energies, errors = zip(*select_degrees(*rows, highest, self.false_alarm))
        self.degrees_ = sorted(set().union(*degrees))
        self.energies_ = plain(torch.stack(energies, 1)).reshape(-1, *shape)
        self.energy_errors_ = plain(torch.stack(errors, 1)).reshape(-1, *shape)
        if self.selection == "paper":
            self.scores_ = plain(channel_scores(rows.X, rows.y * rows.root**2, Q, highest))
            kept = select_channels(self.scores_, Q.shape[1], cast(float, self.epsilon0))
            self.degrees_ = kept.nonzero()[:, 0].tolist()

    def _stage_two(self, rows: Rows, Q: Tensor | None, shape: tuple[int, ...]) -> None:
        degrees = [0, *self.degrees_] if self.selection == self.steps == "auto" else self.degrees_
        auto = self.steps == "auto"
        mean = rows.mean if auto and 0 in degrees else torch.zeros_like(rows.mean)
        rows = rows.less(mean)
        kept = np.isin(np.arange(max(degrees, default=0) + 1), degrees)
        self.tau_ = kept * harmonic_dims(rows.X.shape[1], len(kept) - 1).sqrt().numpy()
        curve = self._curve(rows, Q)
        self.coefficients_ = np.array(cast(partial, curve.layer.kernel).keywords["coefficients"])
        steps = curve.cross_validated(rows) if auto else [int(self.steps)] * len(mean)
        self.steps_, self.output_steps_ = max(steps), steps
        self.basis_, weights = (plain(part).copy() for part in curve.solve(steps))
        self.weights_ = weights.reshape(-1, *shape)
        self.intercept_ = plain(mean).reshape(shape)
        self.eigenvalues_ = plain(curve.path.eigenvalues)
        self._measure_noise(curve, rows, Q)

    def _curve(self, rows: Rows, Q: Tensor | None) -> Curve:
        """Descent with the features σ_τ(x, Q), or else with their limit, the kernel Σ_ℓ P_ℓ."""
        n, d = rows.X.shape
        rank = (self.tau_**2).sum()
        kept = (self.tau_ > 0).astype(float)
        activation = partial(harmonic_sum, coefficients=self.tau_.tolist())
        kernel = partial(harmonic_sum, coefficients=kept.tolist())
        if Q is not None or not rank:
            Q = rows.X[:1] if Q is None else Q
            return descend(Layer(activation, Q, len(Q) ** -0.5), rows)
        if 1.25 * rank >= n:
            return descend(kernel, rows)
        # A few neurons span the kernel's features, which their values at the neurons determine.
        points, root = exact_features(d, kept.tolist(), rows.X)
        _, inverse_root = exact_features(d, self.tau_.tolist(), rows.X)
        root = inverse_root @ (inverse_root.T @ (kernel(points, points) @ root))
        return descend(Layer(activation, points, root), rows)

    def _measure_noise(self, curve: Curve, rows: Rows, Q: Tensor | None) -> None:
        """Fit pure noise too, if the noise in some prediction could exceed the spread of y."""
        n, learnt = len(rows.X), curve.path.learnt(self.steps_)
        misfit = curve.losses(self.output_steps_, rows).diagonal() / rows.spread.square()
        self.noise_share_ = plain(misfit.nan_to_num(0, 0) * n / (n - learnt.sum()).clamp(min=1))
        gain = float((learnt**2 / curve.path.eigenvalues).nan_to_num().max()) / n
        self.noise_weights_ = np.empty((len(self.basis_), 0))
        if self.steps == "auto" and self.noise_share_.max() * gain * np.sum(self.tau_ > 0) > 1:
            probes = self._curve(rows._replace(y=_pure_noise(rows)), Q)
            self.noise_weights_ = plain(probes.solve([self.steps_] * PROBES)[1])

    def _refuse_region(self, rows: Rows) -> None:
        """On a region of a globe or a circle, cross-validate the kept degrees against a spline."""
        is_region = rows.X.shape[1] <= 3 and rows.X.mean(0).norm() >= REGION
        if not is_region or not rows.spread.all() or (sites := alike(rows.X)).max() < 10:
            return
        ours, spline = [], []
        for fit, held in shuffled_folds(sites, 5, seed=0):
            ours.append(self._curve(rows.take(fit), None).losses([self.steps_], rows.take(held)))
            some = rows.take(fit[:: 1 + len(fit) // 1000])
            curve = descend(lambda X, Y: 2 - torch.cdist(X, Y), some)
            spline.append(curve.losses(log_steps(1e12, 2), rows.take(held)))
        loss, best = (torch.stack(each).mean(0).amin(0) for each in (ours, spline))
        if (loss > 1.4 * best + 0.005 * rows.spread.square()).any():
            raise ValueError(
                "X covers a region too small to tell degrees apart, and a spline predicts y better "
                "there. Use XCARegressor, or set max_degree to fit regardless"
            )

    def predict(self, X: Any) -> np.ndarray:
        """Predictions of shape (n,) or (n, outputs), in float64."""
        X = self._read(X)
        self._refuse_fill_values("X", X, self.input_limits_)
        basis, weights = self._tensor(self.basis_), self.weights_.reshape(len(self.basis_), -1)
        features = partial(harmonic_sum, Y=basis, coefficients=self.coefficients_.tolist())
        both = self._tensor(np.hstack([weights, self.noise_weights_]))
        outputs = plain(read_out(features, self._directions(X), both))
        fit, probes = np.hsplit(outputs, [weights.shape[1]])
        noise = np.square(probes).sum(1, keepdims=True) / PROBES * self.noise_share_
        out = fit / np.maximum(noise, 1)
        out[~X.any(1)] = self.coefficients_[0] * weights.sum(0)  # the mean over all directions
        return out.reshape(-1, *self.weights_.shape[1:]) + self.intercept_
