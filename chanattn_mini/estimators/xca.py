"""Paper A's network as an estimator, for data that need not lie on a sphere."""

import math
import warnings
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, check_cv
from torch import Tensor

from .._core.checks import as_count, as_real, check_choice
from .._core.devices import Device
from .._core.progress import track
from ..networks.modules import read_out, relu_features
from ..networks.spectral import log_steps
from ..theory.kernels import relu_kernel
from ..theory.sphere import sample_weights
from ..theory.stopping import stopping_time
from .base import RandomState, SphereRegressor, cross_validated_step, unit_rows, untensor
from .solvers import ClosedForm, Descent

POWERS = (0.0, 0.25, 0.5, 1.0, 2.0)


class XCARegressor(SphereRegressor):
    """A two-layer ReLU network with fixed channel attention A^p, stopped early.

    The attention sample Q is the training inputs, and any unlabelled rows given to `fit`.

    Args:
        width: The number of neurons m, or ``None`` for infinite width. The cost grows like n³
            for infinite width, and like n m² once n exceeds m.
        attention_power: p ≥ 0: 0 is the vanilla network and 1 the paper. ``"auto"`` validates
            0, 0.25, 0.5, 1 and 2.
        steps: A number of updates; ``"theory"`` for eq. (14); or ``"auto"`` to validate.
        lr: η. By default 1/λ_max, or less where real training needs it.
        solver: ``"spectral"`` is exact for a frozen first layer. ``"gd"`` and ``"sgd"`` train
            both layers, need a ``width``, and validate on the first fold alone.
        lift: ``True`` standardises the columns, and maps each row z to the direction of
            (z/√d, 2), which keeps its length in the last coordinate. ``False`` requires unit
            rows and uses them as they are. ``"auto"`` lifts unless all rows are unit vectors.
        center_y: Subtract the mean of y, and add it back. ``"auto"`` does so when lifting.
        noise: σ₀ for ``steps="theory"``; estimated from the vanilla fit's residuals if omitted.
        target_norm: The target's RKHS norm for ``steps="theory"``. 1 is eq. (14) as printed.
        cv: The number of shuffled folds, or any scikit-learn splitter. After validation the
            model is refitted on all rows.
        max_steps: The longest run that ``"gd"`` and ``"sgd"`` will choose by themselves.
        batch_size: For ``"sgd"``.
        random_state: Seeds the first layer, the folds and the mini-batches.
        device: Where to compute.

    Attributes:
        attention_power_: The power used.
        steps_: The number of steps used.
        lr_: The learning rate used.
        eigenvalues_: The spectrum of the Gram matrix over n, at the start of training.
        validation_path_: Arrays ``power``, ``steps`` and ``loss``, with one entry for each
            candidate; empty if nothing was validated.
        lifted_: Whether the rows were lifted.
        noise_: The σ₀ that ``steps="theory"`` used, or ``None``.

    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> XCARegressor(random_state=0).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.45
    True
    """

    def __init__(
        self,
        width: int | None = None,
        *,
        attention_power: float | str = "auto",
        steps: int | str = "auto",
        lr: float | None = None,
        solver: str = "spectral",
        lift: bool | str = "auto",
        center_y: bool | str = "auto",
        noise: float | None = None,
        target_norm: float = 1.0,
        cv: Any = 5,
        max_steps: int = 2000,
        batch_size: int = 64,
        random_state: RandomState = None,
        device: Device = "auto",
    ) -> None:
        self.width, self.attention_power, self.steps, self.lr = width, attention_power, steps, lr
        self.solver, self.lift, self.center_y = solver, lift, center_y
        self.noise, self.target_norm, self.cv = noise, target_norm, cv
        self.max_steps, self.batch_size = max_steps, batch_size
        self.random_state, self.device = random_state, device

    def fit(self, X: Any, y: Any, Q: Any = None) -> Self:
        """Fit to inputs (n, d) and responses (n,) or (n, outputs), with unlabelled rows ``Q``.

        ``Q`` has the columns of ``X``. A ``Pipeline`` does not transform it.
        """
        return self._fit_copy(X, y, Q=Q)

    def _check_settings(self) -> None:
        check_choice(self.solver, "solver", ("spectral", "gd", "sgd"))
        for name in ("lift", "center_y"):
            check_choice(getattr(self, name), name, ("auto", True, False))
        if self.attention_power != "auto":
            as_real(self.attention_power, "attention_power (or 'auto')", zero=True)
        if self.steps not in ("auto", "theory"):
            as_count(self.steps, "steps (or 'auto' or 'theory')")
        for name in ("lr", "noise", "target_norm"):
            if name == "target_norm" or getattr(self, name) is not None:
                as_real(getattr(self, name), name)
        for name in ("width", "max_steps", "batch_size"):
            if name != "width" or self.width is not None:
                as_count(getattr(self, name), name, 1)
        if self.solver != "spectral" and self.width is None:
            raise ValueError(f"solver={self.solver!r} trains a real network: set width, say 1000")

    def _points(self, X: np.ndarray, name: str) -> Tensor:
        if self.lifted_:
            return self._to_sphere(X)
        if not unit_rows(X):
            raise ValueError(
                f"{name} must have unit vectors as rows, since this model uses its inputs as they "
                "are; normalise them, or fit with lift=True"
            )
        return self._tensor(X)

    def _fit(self, X: Any, y: Any, Q: Any = None, **extra: Any) -> None:
        X, y = self._read_regression(X, y)
        self._check_settings()
        self.lifted_ = not unit_rows(X) if self.lift == "auto" else bool(self.lift)
        self.input_mean_, self.input_scale_ = np.zeros(X.shape[1]), np.ones(X.shape[1])
        if self.lifted_:
            self._place_sphere(X, standardise=True, lift=True)
        inputs, targets, seed = self._points(X, "X"), self._tensor(y), self._seed()
        extra_rows = self._read_unlabelled(Q)
        unlabelled = None if extra_rows is None else self._points(extra_rows, "Q")
        W0 = None
        if self.width is not None:
            W0 = sample_weights(self.width, inputs.shape[1], seed=seed, dtype=inputs.dtype).to(
                inputs
            )
        center = self.lifted_ if self.center_y == "auto" else self.center_y

        def solver_for(rows: Any) -> tuple[ClosedForm, Tensor]:
            mean = targets[rows].mean(0) * bool(center)
            problem = inputs[rows], targets[rows] - mean, unlabelled, W0, self.lr
            if self.solver == "spectral":
                return ClosedForm(*problem), mean
            size = self.batch_size if self.solver == "sgd" else None
            return Descent(*problem, batch_size=size, seed=seed), mean

        whole, mean = solver_for(slice(None))
        self.noise_ = self._noise_level(whole) if self.steps == "theory" else None
        powers = POWERS if self.attention_power == "auto" else (float(self.attention_power),)
        power, tables = powers[0], []
        whole.path(power)  # a problem that cannot fit is refused here, before any fold is solved
        if len(powers) > 1 or self.steps == "auto":
            for fit_rows, held in track(self._folds(X, y, seed), "validating"):
                solver, offset = solver_for(fit_rows)
                tables.append(self._validate(solver, powers, inputs[held], targets[held] - offset))
        table = np.mean(tables, axis=0) if tables else np.empty((0, 3))
        self.validation_path_ = dict(zip(("power", "steps", "loss"), table.T.copy()))
        if tables:
            power, chosen, _ = tables[0][table[:, 2].argmin()]
        self.attention_power_ = power = float(power)
        self.steps_ = int(chosen) if self.steps == "auto" else self._candidates(whole, power)[0]
        if (
            self.solver != "spectral"
            and isinstance(self.steps, str)
            and self.steps_ == self.max_steps
        ):
            advice = "raise it, or use solver='spectral'"
            warnings.warn(f"training stopped at max_steps; {advice}", ConvergenceWarning, 4)
        solution, self.lr_ = whole.solve(power, self.steps_)
        self.basis_, self.weights_ = (untensor(part).copy() for part in solution)
        self.infinite_width_, self.intercept_ = W0 is None, untensor(mean)
        self.eigenvalues_ = untensor(whole.path(power).eigenvalues)

    def _folds(self, X: np.ndarray, y: np.ndarray, seed: int) -> list[Any]:
        cv = self.cv
        if isinstance(cv, Integral):
            cv = KFold(min(as_count(cv, "cv", 2), len(X)), shuffle=True, random_state=seed)
        folds = [(np.array(fit), np.array(held)) for fit, held in check_cv(cv).split(X, y)]
        if not folds:
            raise ValueError("cv gave no folds; a generator of splits can be used only once")
        return folds if self.solver == "spectral" else folds[:1]

    def _noise_level(self, solver: ClosedForm) -> float:
        if self.noise is not None:
            return float(self.noise)
        path = solver.vanilla
        step = cross_validated_step(path)
        free = (1 - path.learnt(step)).square().sum() + path.n - len(path.eigenvalues)
        variance = float(path.train_loss(step) * path.n / free.clamp(min=1)) / (solver.outputs or 1)
        return max(math.sqrt(variance), 1e-12)

    def _candidates(self, solver: ClosedForm, power: float) -> list[int]:
        """The steps to choose from at one power."""
        exact = self.solver == "spectral"
        if self.steps == "auto":  # A^p needs the power 1 + 2p of the steps to reach the same mode
            reach = 1 + 2 * min(power, 10)
            return log_steps(1e10**reach, 10 / reach) if exact else log_steps(self.max_steps)
        if self.noise_ is None:
            return [int(self.steps)]
        path, level = solver.path(power), self.noise_ / self.target_norm
        stop = stopping_time(path.eigenvalues, n=path.n, noise=level, lr=solver.rate(power))
        return [stop if exact else min(stop, self.max_steps)]

    def _validate(self, solver: ClosedForm, powers: Any, X: Tensor, y: Tensor) -> np.ndarray:
        rows = []
        for power in powers:
            steps = self._candidates(solver, power)
            losses = solver.losses(power, steps, (X, y)).tolist()
            rows += [(power, float(step), loss) for step, loss in zip(steps, losses)]
        return np.array(rows)

    @torch.no_grad()
    def predict(self, X: Any) -> np.ndarray:
        """Predictions of shape (n,) or (n, outputs), in float64."""
        inputs, basis = self._points(self._read_fitted(X), "X"), self._tensor(self.basis_)
        features = (
            partial(relu_kernel, Y=basis)
            if self.infinite_width_
            else partial(relu_features, W=basis)
        )
        return untensor(read_out(features, inputs, self._tensor(self.weights_))) + self.intercept_
