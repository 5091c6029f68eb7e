import pickle
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_score

import chanattn_mini as ca

X = ca.sample_sphere(70, 4, seed=0, dtype=torch.float64)
OTHER = ca.sample_sphere(25, 4, seed=1, dtype=torch.float64)
y = 1 + X[:, 0] + 0.1 * ca.sample_weights(70, 2, seed=0, dtype=torch.float64)[:, 0]


@pytest.fixture
def Model(device):
    return partial(ca.XCARegressor, random_state=0, device=device)


@pytest.mark.parametrize("power", [0, 0.5, 1])
@pytest.mark.parametrize("Q", [None, OTHER], ids=["alone", "unlabelled"])
def test_infinite_width_is_kernel_descent(Model, power, Q):
    kernel = partial(ca.attention_kernel, Q=X if Q is None else torch.cat([X, Q]), power=power)
    K, dual = kernel(X), torch.zeros_like(y)
    for _ in range(200):
        dual += 3.0 * (y - K @ dual) / 70
    model = Model(attention_power=power, steps=200, lr=3.0).fit(X, y, Q=Q)
    np.testing.assert_allclose(model.predict(OTHER), kernel(OTHER, X) @ dual, atol=1e-9)


@pytest.mark.parametrize("solver", ["spectral", "gd"])
@pytest.mark.parametrize("Q", [None, OTHER], ids=["alone", "unlabelled"])
def test_finite_width_is_the_network(Model, solver, Q):
    W0 = ca.sample_weights(40, 4, seed=0, dtype=torch.float64)
    net = ca.XCANetwork(W0, X if Q is None else torch.cat([X, Q]))
    ca.train(net, X, y, steps=50, lr=20, freeze_first_layer=solver == "spectral")
    model = Model(40, attention_power=1, steps=50, lr=20, solver=solver).fit(X, y, Q=Q)
    np.testing.assert_allclose(model.predict(OTHER), net(OTHER).detach(), atol=1e-9)


def test_choice_is_the_cross_validated_one_and_is_refitted(Model):
    model = Model(cv=KFold(3), center_y=True, lift=False).fit(X, y)
    fixed = Model(attention_power=model.attention_power_, steps=model.steps_, center_y=True)
    scores = cross_val_score(fixed, X.numpy(), y.numpy(), cv=3, scoring="neg_mean_squared_error")
    assert model.validation_path_["loss"].min() == pytest.approx(-scores.mean())
    np.testing.assert_allclose(model.predict(OTHER), fixed.fit(X, y).predict(OTHER))


def test_theory_stop(Model):
    model = Model(attention_power=1, steps="theory", noise=0.1, target_norm=4, lr=0.9).fit(X, y)
    values = torch.linalg.eigvalsh(ca.attention_kernel(X, Q=X) / 70)
    assert model.steps_ == ca.stopping_time(values, n=70, noise=0.025, lr=0.9)
    assert Model(steps="theory").fit(X, y).noise_ == pytest.approx(0.1, rel=0.4)


@pytest.mark.parametrize("solver", ["gd", "sgd"])
def test_real_training_validates_and_warns_at_its_limit(Model, solver):
    model = Model(60, attention_power=0, solver=solver, max_steps=3, batch_size=35)
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        model.fit(X, y)
    assert model.validation_path_["steps"].tolist() == [0, 1, 2, 3]
    assert model.set_params(steps=300).fit(X, y).score(X, y) > 0.9


def test_lift_keeps_lengths_and_ignores_units(Model):
    table = np.random.default_rng(0).normal(size=(200, 2))
    length = np.hypot(*table.T)
    model = Model().fit(table[:150], length[:150])
    assert model.lifted_ and model.score(table[150:], length[150:]) > 0.95
    moved = np.column_stack([table * [1e-6, 1e5] + [1, -40], np.full(200, 0.1)])
    again = Model().fit(moved[:150], 3 * length[:150] + 1000).predict(moved[150:])
    np.testing.assert_allclose((again - 1000) / 3, model.predict(table[150:]), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda M: M(lift=False).fit(2 * X, y), "X must have unit vectors"),
        (lambda M: M().fit(X, y).predict(2 * X), "lift=True"),
        (lambda M: M().fit(X, y, Q=X[:, :3]), "Q must be unlabelled rows"),
        (lambda M: M(solver="gd").fit(X, y), "set width"),
        (lambda M: M(9, solver="gd", center=True).fit(X, y, OTHER, 5), "sample_weight only"),
        (lambda M: M(solver="adam").fit(X, y), "solver must be one of"),
        (lambda M: M(attention_power=-1).fit(X, y), "attention_power"),
        (lambda M: M(lr=1e3).fit(X, y), "stable learning rate"),
    ],
)
def test_errors(Model, call, message):
    with pytest.raises(ValueError, match=message):
        call(Model)


def gaussian(A, B):
    return (-torch.cdist(A, B).square()).exp()


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("Q", [None, 2 * OTHER], ids=["alone", "unlabelled"])
@pytest.mark.parametrize("landmarks", [None, 40])
def test_any_kernel_is_descent_on_its_attended_features(Model, center, Q, landmarks):
    def features(points):
        return torch.cat([points, points.square(), points.cos()], 1)

    F = features(3 * X if Q is None else torch.cat([3 * X, Q]))
    F = F - F.mean(0) * center
    A = F.T @ F / len(F)
    A = A / torch.linalg.matrix_norm(A, 2) if center else A
    H, a = features(3 * X) @ A, torch.zeros(12).double()
    for _ in range(300):
        a += 1e-4 * H.T @ (y - H @ a) / 70
    model = Model(attention_power=1, steps=300, lr=1e-4, lift=False, center=center)
    model.set_params(kernel=lambda P, R: features(P) @ features(R).T, landmarks=landmarks)
    found = model.fit(3 * X, y, Q=Q).predict(OTHER)
    assert model.landmarks_ == landmarks
    np.testing.assert_allclose(found, features(OTHER) @ A @ a, atol=1e-8)


def test_a_kernel_is_validated_and_pickled_but_not_saved(Model, tmp_path):
    model = Model(kernel=gaussian).fit(X, y, Q=OTHER)
    assert pickle.loads(pickle.dumps(model)).score(OTHER, 1 + OTHER[:, 0]) > 0.95
    with pytest.raises(TypeError, match="pickle"):
        ca.save(model, tmp_path / "model")


@pytest.mark.parametrize(("width", "solver"), [(40, "spectral"), (200, "spectral"), (40, "gd")])
def test_centred_attention_is_the_centred_network(Model, width, solver):
    W0 = ca.sample_weights(width, 4, seed=0, dtype=torch.float64)
    net = ca.XCANetwork(W0, torch.cat([X, OTHER]), power=0.5, center=True)
    ca.train(net, X, y, steps=50, lr=1, freeze_first_layer=solver == "spectral")
    model = Model(width, attention_power=0.5, center=True, steps=50, lr=1, solver=solver)
    np.testing.assert_allclose(model.fit(X, y, OTHER).predict(OTHER), net(OTHER).detach(), 1e-7)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_refit_runs_at_the_validated_rate(Model):
    table, target = load_diabetes(return_X_y=True)
    model = Model(100, solver="gd", attention_power=1, max_steps=300)
    with mock.patch("chanattn_mini.estimators.solvers.train", wraps=ca.train) as train:
        model.fit(table[:300], target[:300])
    *_, validation, refit = train.call_args_list
    assert "eval_data" in validation.kwargs and refit.kwargs["lr"] == model.lr_
    again = clone(model).set_params(lr=model.lr_).fit(table[:300], target[:300])
    np.testing.assert_allclose(again.validation_path_["loss"], model.validation_path_["loss"])
    assert model.score(table[300:], target[300:]) > 0.3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("solver", ["gd", "sgd"])
def test_a_rate_that_diverges_in_validation_is_lowered(Model, solver):
    table, target = load_diabetes(return_X_y=True)
    model = Model(60, solver=solver, steps="theory", target_norm=100, max_steps=200)
    assert model.fit(table[:300], 10 * target[:300]).score(table[300:], 10 * target[300:]) > 0.2


def test_the_validated_stop_of_the_theory_is_the_refitted_one(Model):
    model = Model(steps="theory", target_norm=2).fit(X, y)
    path = model.validation_path_
    assert path["steps"][path["loss"].argmin()] == model.steps_


@pytest.mark.parametrize("steps", [100, "theory"])
def test_sgd_needs_no_room_for_the_closed_form(Model, steps):
    points = ca.sample_sphere(600, 4, seed=0)
    model = Model(600, attention_power=0, steps=steps, solver="sgd", noise=0.2)
    with ca.memory_budget("4MB"):
        assert model.fit(points, points[:, 0]).score(points, points[:, 0]) > 0.9
        with pytest.raises(MemoryError):
            model.set_params(solver="spectral").fit(points, points[:, 0])


def test_landmarks_step_in_where_the_exact_kernel_is_too_large(Model, monkeypatch):
    monkeypatch.setattr("chanattn_mini.estimators.xca.MOST_EXACT_ROWS", 80)
    monkeypatch.setattr("chanattn_mini.estimators.xca.LANDMARKS", 50)
    both = torch.cat([X, OTHER])
    exact, large = Model().fit(X, y), Model().fit(both, 1 + both[:, 0])
    assert exact.landmarks_ is None and large.landmarks_ == len(large.basis_) == 50
    assert large.score(OTHER, 1 + OTHER[:, 0]) > 0.95
