"""What scikit-learn's users expect of both estimators."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import chanattn_mini as ca

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = np.random.default_rng(0).integers(-9, 10, (80, 3))
y = X[:, 0] + 2 * X[:, 1]


@parametrize_with_checks([ca.XCARegressor(), ca.HarmonicRegressor(normalize=True)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(params=[ca.XCARegressor, partial(ca.HarmonicRegressor, normalize=True)])
def model(request, device):
    return request.param(random_state=0, device=device)


def test_pipeline_search_and_cross_validation(model):
    name = type(model).__name__.lower()
    search = GridSearchCV(
        make_pipeline(StandardScaler(), model), {f"{name}__steps": [0, 500]}, cv=2
    )
    assert search.fit(X, y).best_params_ == {f"{name}__steps": 500}
    assert cross_val_score(model, X, y, cv=2).min() > 0.7


def test_every_container_gives_the_same_model(model, device):
    expected = clone(model).fit(X.astype(float), y.astype(float)).predict(X)
    tensor = torch.tensor(X, dtype=torch.float32, device=device, requires_grad=True)
    for inputs, targets in [
        (X, y),
        (X.tolist(), y.tolist()),
        (tensor, torch.tensor(y, device=device)),
        (pd.DataFrame(X, columns=list("abc")), pd.Series(y)),
    ]:
        found = clone(model).fit(inputs, targets).predict(inputs)
        assert isinstance(found, np.ndarray)
        np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("outputs", [1, 3])
def test_output_shape_follows_y(model, outputs):
    assert model.fit(X, X[:, :outputs]).predict(X[:5]).shape == (5, outputs)
    assert model.score(X, X[:, :outputs]) > 0.7


def test_awkward_data(model):
    inputs = np.vstack([X, X[:20], np.zeros((2, 3))])
    inputs = np.column_stack([inputs, np.zeros(len(inputs))])
    targets = inputs[:, 0]
    assert model.fit(inputs, targets).score(inputs, targets) > 0.7
    for constant in (0.0, 7.0):
        found = model.fit(inputs, np.full(len(inputs), constant)).predict(inputs)
        np.testing.assert_allclose(found, constant, atol=1e-6)


def test_usual_errors(model):
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(NotFittedError):
        model.predict(frame)
    before = model.fit(frame, y).predict(frame)
    for call, message in [
        (lambda: model.fit(frame.assign(d=np.nan), y), "contains NaN"),
        (lambda: model.fit(frame.assign(d="text"), y), "could not convert string"),
        (lambda: model.predict(frame[["b", "a", "c"]]), "same order"),
        (lambda: model.predict(frame[["a", "b"]]), "now missing"),
        (lambda: model.set_params(steps=-1).fit(X[:, :2], y), "steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_array_equal(model.predict(frame), before)  # the failed fits lost nothing


def test_random_state(model):
    first, again, other = (
        clone(model).set_params(width=12, steps=20, random_state=seed).fit(X, y).predict(X)
        for seed in (1, 1, 2)
    )
    np.testing.assert_allclose(first, again, atol=1e-12)
    assert not np.allclose(first, other)


@pytest.mark.parametrize("Model", [ca.XCARegressor, ca.HarmonicRegressor, ca.XCAClassifier])
def test_every_setting_refuses_nonsense_by_its_name(Model):
    points = ca.sample_sphere(30, 3, seed=0)
    for name in Model().get_params():
        with pytest.raises((ValueError, TypeError), match=name):
            Model(**{name: "no"}).fit(points, points[:, 0] > 0)


def test_a_subclass_keeps_the_checks_and_may_add_settings():
    @dataclass(eq=False, repr=False)
    class Trained(ca.XCARegressor):
        solver: str = "gd"
        note: str = field(default="", metadata={"help": "any text"})

        def __sklearn_is_fitted__(self):
            return hasattr(self, "weights_")

    model = Trained(30, attention_power=0, steps=200, random_state=0)
    assert model.fit(X, y, Q=X).score(X, y) > 0.5
    with pytest.raises(ValueError, match="solver must be one of"):
        Trained(30, solver="adam").fit(X, y)
