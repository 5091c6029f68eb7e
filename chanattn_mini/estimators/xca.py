"""Paper A's network as an estimator, for data that need not lie on a sphere."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from .._core.checks import UNIT_TOLERANCE, as_count, as_real, check_choice
from .._core.linalg import EIGH_COPIES
from .._core.memory import budget
from .._core.progress import track
from ..networks.features import read_out, relu_features
from ..networks.spectral import log_steps
from ..networks.training import DivergenceError
from ..theory.attention import kernel_spectrum
from ..theory.kernels import Kernel, kernel_matrix, relu_kernel
from ..theory.sphere import directions, sample_weights
from ..theory.stopping import stopping_time
from . import rules
from .base import HEIGHT, SphereRegressor, plain, setting
from .solvers import Layer, Problem, Rows, Training, choose

POWERS = (0.0, 0.25, 0.5, 1.0, 2.0)
MOST_EXACT_ROWS = 10_000
LANDMARKS = 2000
UNLABELLED_LANDMARKS = 500


def _unit_rows(X: np.ndarray) -> bool:
    return X.shape[1] > 1 and bool((abs(np.hypot.reduce(X, axis=1) - 1) <= UNIT_TOLERANCE).all())


@dataclass(eq=False, repr=False)
class XCARegressor(SphereRegressor):
    r"""A two-layer ReLU network with fixed channel attention :math:`A^p`, stopped early.

    The attention sample Q is the training inputs, and any unlabelled rows given to `fit`. By
    default, shifting or rescaling a column of y shifts or rescales its predictions.

    Args:
        width: The number of neurons m, or ``None`` for infinite width. The cost grows like n³
            for the exact kernel, and like n m² once n exceeds the width or the landmarks.
        attention_power: p ≥ 0: 0 is the vanilla network and 1 the paper. ``"auto"`` validates
            0, 0.25, 0.5, 1 and 2.
        center: Centre the features over Q and scale A to unit norm, as `XCANetwork` does.
        kernel: A function ``kernel(X, Y)`` of float64 tensors, in place of the ReLU's kernel at
            infinite width. With ``lift=False`` it gets the rows as they are, of any length.
        landmarks: At infinite width, work in the span of this many random rows (Nyström's
            method). ``None`` is exact. ``"auto"`` takes 2,000 if X has over 10,000 rows, or if
            the exact kernel would exceed the memory budget. With unlabelled rows it takes all of
            X and 500 of them, up to 2,000 in all, so that the time is linear in their number.
        steps: A number of updates; ``"theory"`` for eq. (14); or ``"auto"`` to validate.
        lr: η. By default 1 over the largest eigenvalue, or less where real training needs it.
        solver: ``"spectral"`` is exact for a frozen first layer. ``"gd"`` and ``"sgd"`` train
            both layers, need a ``width``, and validate on the first fold alone.
        lift: ``True`` standardises the columns, and maps each row z to the direction of
            (z/√d, 2), which keeps its length in the last coordinate. ``False`` requires unit
            rows and uses them as they are. That is the paper's network, whose ReLUs have no bias
            and cannot learn odd degrees from 3 up. ``"auto"`` lifts, and gives the columns of
            unit rows one common scale. It leaves unit rows as they are with a ``kernel``, or
            with both ``attention_power`` and ``steps`` given.
        center_y: Subtract the mean of y, and add it back. ``"auto"`` does so unless the rows are
            used as they are and nothing is validated, which is the paper's setting.
        noise: σ₀ for ``steps="theory"``; estimated from the vanilla fit's residuals if omitted.
        target_norm: The target's RKHS norm for ``steps="theory"``, in the units of y. 1 is
            eq. (14) as printed.
        cv: The number of shuffled folds, or any scikit-learn splitter. Given a number, rows with
            equal X share a fold, unless the columns have so few values that rows are equal by
            chance; so do jittered copies; and validation ends once it has held out 10,000 rows.
        max_steps: The longest run that ``"gd"`` and ``"sgd"`` will choose by themselves.
        batch_size: For ``"sgd"``.
        allow_outliers: Accept a fill code, such as −9999, far outside its column of X, Q or y.
        random_state: Seeds the first layer or the landmarks, the folds and the mini-batches.
        device: Where to compute.

    Attributes:
        attention_power_: The power used.
        steps_: The number of steps used; the largest, if the outputs differ.
        output_steps_: A list of each output's steps. With ``solver="spectral"``, an output gets
            its own number if the common one would raise its validation loss by over a tenth.
        landmarks_: The number of landmarks, or ``None`` if there are none.
        lr_: The learning rate used.
        eigenvalues_: The spectrum of the Gram matrix over n, at the start of training. For
            ``"gd"`` and ``"sgd"`` it comes from at most 1,000 of the rows.
        validation_path_: Arrays ``power``, ``steps`` and ``loss``, with one entry for each
            candidate; empty if nothing was validated. Several outputs count equally in the loss.
        lifted_: Whether the rows were lifted.
        noise_: The σ₀ that ``steps="theory"`` used, or ``None``.

    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> XCARegressor(random_state=0).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.45
    True
    """

    width: int | None = setting(None, as_count, unless=[None], minimum=1)
    _: KW_ONLY
    attention_power: float | str = setting("auto", as_real, unless=["auto"], zero=True)
    center: bool = setting(False, check_choice, choices=(True, False))
    kernel: Kernel | None = None
    landmarks: int | str | None = setting("auto", as_count, unless=["auto", None], minimum=1)
    steps: int | str = setting("auto", as_count, unless=["auto", "theory"])
    lr: float | None = setting(None, as_real, unless=[None])
    solver: str = setting("spectral", check_choice, choices=("spectral", "gd", "sgd"))
    lift: bool | str = setting("auto", check_choice, choices=("auto", True, False))
    center_y: bool | str = setting("auto", check_choice, choices=("auto", True, False))
    noise: float | None = setting(None, as_real, unless=[None])
    target_norm: float = setting(1.0, as_real)
    cv: Any = 5
    max_steps: int = setting(2000, as_count, minimum=1)
    batch_size: int = setting(64, as_count, minimum=1)

    def fit(
        self, X: Any, y: Any, Q: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Fit to inputs (n, d) and responses (n,) or (n, outputs). Sparse inputs are made dense.

        Args:
            Q: Unlabelled rows, with the columns of ``X``. If they are in other units, as a
                ``Pipeline`` leaves them, they are left out with a warning.
            sample_weight: Each row's weight, in the loss and in A. A whole number is that many
                copies of the row, and a row of ``Q`` has weight 1.
            groups: Each row's group, which validation never splits; a splitter gets them too.
        """
        if self.solver in ("gd", "sgd") and self.width is None:
            raise ValueError(f"solver={self.solver!r} trains a real network: set width, say 1000")
        if self.kernel is not None and not callable(self.kernel):
            raise TypeError(f"kernel must be a function kernel(X, Y); got {self.kernel!r}")
        if self.width is not None and (self.kernel or self.landmarks not in ("auto", None)):
            raise ValueError("kernel and landmarks are for infinite width: set width=None")
        return self._fit_copy(X, y, Q, sample_weight, groups)

    def _fit(self, X: Any, y: Any, Q: Any, sample_weight: Any, groups: Any) -> None:
        X, y, w = self._read_regression(X, y, sample_weight)
        seed, kept = self._seed(), w > 0
        validates = "auto" in (self.attention_power, self.steps)
        self._fit_lift(X[kept], w[kept], validates)
        centres_y = self.lifted_ or validates if self.center_y == "auto" else self.center_y
        points = self._points(X[kept], "X")
        rows = Rows(points, self._tensor(y[kept].reshape(len(points), -1)), self._tensor(w[kept]))
        Q = self._read_unlabelled(Q)
        has_pool = Q is not None and rules.is_usable(Q, X[kept])
        unlabelled = self._points(Q, "Q") if has_pool else points[:0]
        same = rules.subjects(X[kept], exact=self.kernel is not None)  # a kernel can see any gap
        distinct = rows.merged(same)
        model = self._model(distinct.X, unlabelled, seed)

        def problem(index: Any) -> Problem:
            part = rows.take(index)
            offset = part.mean if centres_y else torch.zeros_like(part.mean)
            part = part.merged(same[index]) if self.solver == "spectral" else part
            inputs = torch.cat([part.X, unlabelled]) if has_pool else part.X
            shares = torch.cat([part.w, part.w.new_ones(len(unlabelled))])
            sample = Rows(inputs, inputs[:, :0], shares)  # attention needs no responses
            return Problem(part.less(offset), offset, sample, model, self.center, self.lr)

        folds = []
        if validates:
            folds = self._folds(X, y, kept, rules.near_copies(distinct)[same], groups, seed)
        whole = problem(slice(None))
        self.basis_, weights = self._solve(whole, problem, rows, folds, seed)
        self.weights_ = weights.reshape(-1, *y.shape[1:])
        self.intercept_ = plain(whole.offset).reshape(y.shape[1:])
        self._advise(float(rows.spread.max()))

    def _points(self, X: np.ndarray, name: str) -> Tensor:
        if self.needs_unit_rows_ and not _unit_rows(X):
            raise ValueError(f"{name} must have unit vectors as rows, unless fitted with lift=True")
        self._refuse_fill_values(name, X, self.input_limits_)
        if self.lifted_:  # the direction of (z, HEIGHT) keeps the length of z
            z = (X - self.input_mean_) * self.input_scale_
            return directions(self._tensor(np.column_stack([z, np.full(len(z), HEIGHT)])))
        return self._tensor(X)

    def _fit_lift(self, X: np.ndarray, w: np.ndarray, validates: bool) -> None:
        """Find what centres the rows and gives them a mean square of 1, if they are lifted."""
        if self.lift == "auto":
            self.needs_unit_rows_ = _unit_rows(X)
            self.lifted_ = not self.needs_unit_rows_ or (validates and self.kernel is None)
        else:
            self.lifted_ = bool(self.lift)
            self.needs_unit_rows_ = not self.lifted_ and self.kernel is None
        if not self.lifted_:
            return
        if np.abs(X).max() > 1e150:
            raise ValueError("X has values too large to standardise; rescale it")
        scaler = StandardScaler().fit(rules.without_extremes(X), sample_weight=w)
        varies = np.isclose(scaler.scale_**2, scaler.var_, atol=0)
        if self.needs_unit_rows_:  # the columns share a unit, so their relative sizes stay
            size = np.sqrt(scaler.var_.sum() or 1)
        else:
            size = scaler.scale_ * np.sqrt(max(varies.sum(), 1))
        self.input_mean_, self.input_scale_ = scaler.mean_, np.where(varies, 1 / size, 0)

    def _kernel(self) -> Kernel:
        if not self.infinite_width_:
            return relu_features
        return relu_kernel if self.kernel_ is None else partial(kernel_matrix, self.kernel_)

    def _model(self, X: Tensor, unlabelled: Tensor, seed: int) -> Layer | Kernel:
        """A first layer, the exact kernel, or Nyström's features of it at some landmarks."""
        self.infinite_width_, self.kernel_, self.landmarks_ = self.width is None, self.kernel, None
        if self.width is not None:
            W0 = sample_weights(self.width, X.shape[1], seed=seed, dtype=torch.float64)
            return Layer(relu_features, W0.to(X), len(W0) ** -0.5)
        Q = X if self.attention_power == 0 else torch.cat([X, unlabelled])
        n, count = len(X), self.landmarks
        if count == "auto":
            size = min(len(Q), n + UNLABELLED_LANDMARKS)
            most = MOST_EXACT_ROWS if len(Q) == n else LANDMARKS
            large = size > most or 8 * EIGH_COPIES * size**2 > budget(Q.device)
            count = LANDMARKS if large else size
        if count is None or int(count) >= len(Q):
            return self._kernel()
        self.landmarks_ = int(count)
        # With all of X among the landmarks, the model without attention is exact.
        fixed = n if self.landmarks == "auto" and n < self.landmarks_ else 0
        drawn = np.random.default_rng(seed).choice(len(Q) - fixed, self.landmarks_ - fixed, False)
        basis = Q[np.r_[:fixed, fixed + drawn]]
        return Layer(self._kernel(), basis, kernel_spectrum(self._kernel(), basis).vectors)

    def _folds(self, X: Any, y: Any, kept: Any, units: Any, groups: Any, seed: int) -> list:
        """Folds of the ``kept`` rows of X and y, among which the ``units`` number the copies."""
        if groups is not None:
            groups = np.asarray(plain(groups, "groups"))
            if groups.shape != kept.shape or len(set(groups)) < 2:
                raise ValueError(f"groups must have shape {kept.shape}, and at least 2 values")
            if any(group is None or str(group) in ("nan", "<NA>", "NaT") for group in groups):
                raise ValueError("groups has missing values; give each such row a group of its own")
        if isinstance(self.cv, Integral):
            count = as_count(self.cv, "cv", 2)
            folds = rules.shuffled_folds(units if groups is None else groups[kept], count, seed)
            folds = folds[: int(np.ceil(10_000 * count / (units.max() + 1)))]
        else:
            index, splits = kept.cumsum() - 1, check_cv(self.cv).split(X, y, groups)
            folds = [(index[fit][kept[fit]], index[held][kept[held]]) for fit, held in splits]
            folds = [(fit, held) for fit, held in folds if len(fit) and len(held)]
        if not folds:
            raise ValueError("cv gave no folds; a generator of splits can be used only once")
        leaked = np.mean([np.isin(units[held], units[fit]).mean() for fit, held in folds])
        if leaked > 0.1 and units.any():
            rules.warn("the folds split copies of a row, which overfits; use cv=5 and no groups")
        return folds

    def _solve(self, whole: Problem, problem: Callable, rows: Rows, folds: list, seed: int) -> Any:
        """Choose the power and the steps, and return the basis and weights for all rows."""
        exact = self.solver == "spectral"
        solver: Callable = Problem.closed_form
        if not exact:
            if self.center and whole.Q.w.min() < whole.Q.w.max():
                raise ValueError("center=True takes sample_weight only with solver='spectral'")
            # How far the first layer moves depends on y's unit, which a validated stop may set.
            unit = rows.spread.where((rows.spread > 0) & (self.steps == "auto"), 1)
            batches = {"batch_size": self.batch_size, "seed": seed} if self.solver == "sgd" else {}
            solver = partial(Training, unit=unit, rates={}, batches=batches)
            folds = folds[:1]
        self.noise_ = None
        if self.steps == "theory":
            self.noise_ = float(self.noise or (whole if exact else whole.subsample()).noise())
        powers = POWERS if self.attention_power == "auto" else (float(self.attention_power),)
        refit = lru_cache(1)(partial(solver, whole))  # the solver of all rows at a given power
        refit(powers[0])  # what cannot fit is refused before any fold is solved
        for attempts_left in reversed(range(60)):
            try:
                grid = {power: self._candidates(refit, whole.rows.w, power) for power in powers}
                power, steps = self._validate(solver, problem, rows, folds, grid)
                solution = refit(power).solve(steps)
                break
            except DivergenceError:  # `Training` has lowered that rate, so choose the steps again
                if self.lr or not attempts_left:
                    raise
        path = refit(power).path
        self.attention_power_, self.lr_ = power, path.lr
        self.steps_, self.output_steps_ = max(steps), steps
        self.eigenvalues_ = plain(path.eigenvalues)
        return tuple(plain(part).copy() for part in solution)

    def _candidates(self, refit: Callable, w: Tensor, power: float) -> list[int]:
        """The steps to choose from at one power."""
        exact = self.solver == "spectral"
        if self.steps == "auto":  # A^p needs the power 1 + 2p of the steps to reach the same mode
            reach = 1 + 2 * min(power, 10)
            return log_steps(1e10**reach, 10 / reach) if exact else log_steps(self.max_steps)
        if self.noise_ is None:
            return [int(self.steps)]
        n = round(float(w.sum() ** 2 / w.square().sum()))  # Kish's effective number
        level = self.noise_ / self.target_norm
        path = refit(power).path
        stop = stopping_time(path.eigenvalues, n=n, noise=level, lr=path.lr)
        return [stop if exact else min(stop, self.max_steps)]

    def _validate(
        self, solver: Callable, problem: Callable, rows: Rows, folds: list, grid: dict
    ) -> tuple[float, list[int]]:
        """The best power of the ``grid``, and each output's best step at it."""
        powers, steps = np.array([(p, t) for p in grid for t in grid[p]], float).T
        losses = rows.y.new_zeros(len(steps), rows.y.shape[1])
        for fit, held in track(folds, "validating"):
            part = problem(fit)
            test = rows.take(held).less(part.offset)
            losses += torch.cat([solver(part, p).losses(grid[p], test) for p in grid]) / len(folds)
        variance = rows.spread.square()  # every output counts as if it had their mean variance
        losses *= (variance.mean() / variance).where(variance > 0, 1)
        path = {"power": powers, "steps": steps, "loss": plain(losses.sum(1))}
        self.validation_path_ = {name: each if folds else each[:0] for name, each in path.items()}
        power = float(powers[choose(losses)[0]])
        return power, [grid[power][row] for row in choose(losses[powers == power])[1]]

    def _advise(self, spread: float) -> None:
        """Warn of a model that the settings, and not the data, have made poor."""
        reach = self.lr_ * self.steps_ * self.eigenvalues_[0]
        if spread and self.solver == "spectral" and self.steps == self.steps_ and 0 < reach < 1e-3:
            rules.warn(f"at lr = {self.lr_:.3g}, these steps learn almost nothing; use lr=None")
        far_smaller = self.target_norm == 1 and spread < 0.01
        unsuited = self.steps_ == 0 or spread > 3 * self.target_norm or far_smaller
        if spread and self.steps == "theory" and unsuited:
            rules.warn(
                f"steps='theory' stopped at step {self.steps_:,}. y has a spread of {spread:.3g}, "
                f"but target_norm is {self.target_norm:g}; set it in y's units, or use steps='auto'"
            )
        elif spread and self.steps == "auto" and self.steps_ == 0:
            rules.warn(
                "validation chose 0 steps, so the model predicts a constant: X shows no signal for "
                "y, the rows are too few, or odd degrees need lift=True. Set steps to fit anyway"
            )
        elif self.solver != "spectral" and self.steps_ == self.max_steps != self.steps:
            rules.warn("training stopped at max_steps; raise it", ConvergenceWarning)

    @torch.no_grad()
    def predict(self, X: Any) -> np.ndarray:
        """Predictions of shape (n,) or (n, outputs), in float64."""
        inputs, basis = self._points(self._read(X), "X"), self._tensor(self.basis_)
        kernel, weights = self._kernel(), self._tensor(self.weights_)
        return plain(read_out(lambda x: kernel(x, basis), inputs, weights)) + self.intercept_
