"""What the estimators share: reading inputs, settings, seeds and devices."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data
from torch import Tensor

from .._core.checks import as_count, as_tensor, check_choice, check_plain, from_numpy
from .._core.devices import Device, double, double_device, resolve_device
from .._core.memory import require
from ._stored import upgrade
from .rules import Matrix, column_limits, dense, refuse_fill_values, refuse_reordered

RandomState = int | np.random.RandomState | np.random.Generator | None
HEIGHT = 2.0  # of the coordinate that lifts rows onto a sphere, over their typical length


def plain(value: Any, name: str = "the input") -> Any:
    """Tensors as arrays, from any device. Dates and masks, which pass for numbers, are refused."""
    check_plain(value, name)
    if not isinstance(value, Tensor):
        return value
    return (double(value) if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()


def setting(default: Any, check: Callable, unless: Any = (), **options: Any) -> Any:
    """A field whose value must pass ``check`` with the ``options``, or be listed in ``unless``."""
    return field(default=default, metadata={"rule": (check, unless, options)})


@dataclass(eq=False, repr=False, kw_only=True)
class SphereEstimator(BaseEstimator):
    """An estimator whose fitted state is NumPy arrays, and whose work is done in torch."""

    allow_outliers: bool = setting(False, check_choice, choices=(True, False))
    random_state: RandomState = None
    device: Device = "auto"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        upgrade(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit_copy(self, *data: Any) -> Self:
        """Check the settings, fit a copy, and take over its state: a failed refit loses nothing."""
        declared = [f for kind in type(self).__mro__ if is_dataclass(kind) for f in fields(kind)]
        rules = {each.name: each.metadata["rule"] for each in declared if "rule" in each.metadata}
        for name, (check, unless, options) in rules.items():
            if (value := getattr(self, name)) not in unless or isinstance(value, bool):
                check(value, " or ".join([name, *map(repr, unless)]), **options)
        draft = type(self)(**self.get_params(deep=False))
        with torch.autocast(self._device.type, enabled=False):
            draft._fit(*data)
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = kept | vars(draft)
        return self

    def _read(self, X: Any, reset: bool = False) -> Matrix:
        if not (reset or hasattr(self, "n_features_in_")):
            check_is_fitted(self)
        floats = np.float64, np.float32
        return validate_data(self, plain(X, "X"), reset=reset, dtype=floats, accept_sparse="csr")

    def _read_unlabelled(self, Q: Any) -> Matrix | None:
        try:
            return None if Q is None or np.shape(Q)[:1] == (0,) else self._read(Q)
        except ValueError as error:
            raise ValueError(f"Q must be unlabelled rows like those of X, but: {error}") from None

    def _refuse_fill_values(self, name: str, table: Matrix, limits: Any = None) -> None:
        if not self.allow_outliers:
            refuse_fill_values(name, table, limits)

    @property
    def _device(self) -> torch.device:
        return double_device(resolve_device(self.device))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return from_numpy(array, np.float64).to(self._device)

    def _seed(self) -> int:
        state: Any = np.random.default_rng() if self.random_state is None else self.random_state
        is_stream = isinstance(state, np.random.RandomState | np.random.Generator)
        return as_count(state.choice(2**31) if is_stream else state, "random_state")


class SphereRegressor(MultiOutputMixin, RegressorMixin, SphereEstimator):
    """What the two regressors share."""

    def _read_regression(self, X: Any, y: Any, weights: Any, columns: int = 1) -> tuple[Any, ...]:
        refuse_reordered(X, y=y, sample_weight=weights)
        X = self._read(X, reset=True)
        least = {"ensure_min_samples": 2, "ensure_min_features": columns, "estimator": self}
        X, y = check_X_y(X, plain(y, "y"), multi_output=True, y_numeric=True, **least)
        y = np.asarray(y, dtype=np.float64)
        if y.any() and not 1e-75 < np.abs(y).max() < 1e75:
            raise ValueError("y has NaN, or is too large or small to square; clean or rescale it")
        w = plain(double(as_tensor(1 if weights is None else weights, "sample_weight")))
        if w.shape not in ((), (len(X),)):
            raise ValueError(f"sample_weight must have shape {(len(X),)}; got {w.shape}")
        w = np.where(abs(w) < 1e-14 * w.max(), np.zeros(len(X)), w)  # a pole's cos(latitude)
        if w.min() < 0 or not w.any():
            raise ValueError("sample_weight must not be negative, nor all its weights zero")
        self._refuse_fill_values("X", X[w > 0])
        self._refuse_fill_values("y", y[w > 0])
        self.input_limits_ = column_limits(X[w > 0])
        return X, y, w

    def _read(self, X: Any, reset: bool = False) -> np.ndarray:
        X = super()._read(X, reset)
        if issparse(X):
            require(8.0 * np.prod(X.shape), self._device, "a dense copy of X", "Use fewer columns")
        return dense(X.astype(np.float64, copy=False))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination R², averaged over outputs."""
        refuse_reordered(X, y=y, sample_weight=sample_weight)
        y, w = plain(y, "y"), plain(sample_weight, "sample_weight")
        result = super().score(X, y, w)
        counted = slice(None) if w is None else np.asarray(w) != 0
        self._refuse_fill_values("y", np.asarray(y, np.float64)[counted])
        return result
