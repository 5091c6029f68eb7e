"""The estimator on ordinary tables, against tuned kernel ridge regression."""

from typing import Any

import numpy as np
import torch
from sklearn import datasets
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import StandardScaler

from .._core.checks import check_choice
from ..estimators.xca import XCARegressor
from .runner import study


def _table(name: str) -> tuple[np.ndarray, np.ndarray]:
    check_choice(name, "table", ("diabetes", "friedman", "digits"))
    if name == "diabetes":
        return datasets.load_diabetes(return_X_y=True)
    if name == "friedman":
        return datasets.make_friedman1(1500, noise=1.0, random_state=0)
    X, labels = datasets.load_digits(return_X_y=True)
    return X, np.eye(10)[labels]


def _kernel_ridge(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    scale, mean = StandardScaler().fit(X).transform, y.mean(0)
    grid = {"gamma": np.array([0.03, 0.1, 0.3, 1, 3]) / X.shape[1], "alpha": np.logspace(-4, 2, 13)}
    search = GridSearchCV(KernelRidge(kernel="rbf"), grid, scoring="neg_mean_squared_error", cv=5)
    return search.fit(scale(X), y - mean).predict(scale(X_test)) + mean


@study(
    paper={"seed": range(10), "table": ["diabetes", "friedman", "digits"]},
    quick={"seed": range(2), "table": ["diabetes"]},
)
def tables(seed: int, table: str, *, device: torch.device) -> dict[str, Any]:
    """XCARegressor's default, p = 0, p = 1 and RBF kernel ridge, with 30% held out.

    ``mse`` and ``accuracy`` list those four in that order.
    """
    X, X_test, y, y_test = train_test_split(*_table(table), test_size=0.3, random_state=seed)
    models = [
        XCARegressor(attention_power=power, random_state=seed, device=device).fit(X, y)
        for power in ("auto", 0.0, 1.0)
    ]
    guesses = [model.predict(X_test) for model in models] + [_kernel_ridge(X, y, X_test)]
    result = {"mse": [np.square(guess - y_test).mean() for guess in guesses]}
    if y.ndim == 2:
        result["accuracy"] = [(guess.argmax(1) == y_test.argmax(1)).mean() for guess in guesses]
    return result | {"power": models[0].attention_power_}
