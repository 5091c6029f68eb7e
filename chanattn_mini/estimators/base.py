"""What the two estimators share: reading inputs, seeds, and the choice of a step without data."""

import math
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .._core.checks import UNIT_TOLERANCE, as_count
from .._core.devices import Device, double, double_device, resolve_device
from ..networks.spectral import SpectralPath, log_steps

RandomState = int | np.random.RandomState | np.random.Generator | None


def untensor(value: Any) -> Any:
    """Tensors as arrays, from any device; everything else as it is."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    return (double(value) if value.dtype == torch.bfloat16 else value).cpu().numpy()


def unit_rows(X: np.ndarray) -> bool:
    """Whether the rows lie on a sphere already."""
    return X.shape[1] > 1 and bool((abs(np.hypot.reduce(X, axis=1) - 1) <= UNIT_TOLERANCE).all())


def cross_validated_step(path: SpectralPath) -> float:
    """The step with the least generalised cross-validation score; ``inf`` is convergence."""
    steps = [*log_steps(1e12), math.inf]
    used = path.learnt(steps).sum(1) / path.n
    score = path.train_loss(steps) / (1 - used) ** 2
    if used[-1] > 1 - 1 / path.n:  # the score is 0/0 as the model starts to interpolate
        score[used > 0.9] = math.inf
    return math.inf if score[-1] <= score.min() * (1 + 1e-9) else steps[int(score.argmin())]


class SphereRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A regressor whose fitted state is NumPy arrays, and whose work is done in torch."""

    random_state: RandomState
    device: Device

    def fit(self, X: Any, y: Any, **extra: Any) -> Any:
        """Fit a copy, and take over its state only on success: a failed refit loses nothing."""
        draft = type(self)(**self.get_params(deep=False))
        inputs, targets = validate_data(
            draft,
            untensor(X),
            untensor(y),
            dtype=np.float64,
            multi_output=True,
            y_numeric=True,
            ensure_min_samples=2,
            ensure_min_features=self._fewest_columns,
        )
        targets = np.asarray(targets, dtype=np.float64)
        if not np.abs(targets).max() < 1e75:
            raise ValueError("y contains NaN, or values too large to square; clean or rescale it")
        draft._fit(inputs, targets, **extra)
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.__dict__.update(vars(draft))
        return self

    _fewest_columns = 1

    def _fit(self, X: np.ndarray, y: np.ndarray, **extra: Any) -> None:
        raise NotImplementedError

    def _read(self, X: Any) -> np.ndarray:
        return validate_data(self, untensor(X), dtype=np.float64, reset=False)

    def _read_fitted(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._read(X)

    def _tensor(self, array: np.ndarray) -> Tensor:
        place = double_device(resolve_device(self.device))
        return torch.from_numpy(np.require(array, np.float64, ["C", "W"])).to(place)

    def _seed(self) -> int:
        state = self.random_state
        if isinstance(state, np.random.RandomState):
            return int(state.randint(2**31))
        if state is None or isinstance(state, np.random.Generator):
            return int(np.random.default_rng(state).integers(2**31))
        return as_count(state, "random_state")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination R², averaged over outputs."""
        return super().score(X, untensor(y), untensor(sample_weight))
