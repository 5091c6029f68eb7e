"""Risks from the spectrum, against simulation and against closed forms."""

import math

import numpy as np
import pytest
import torch

import chanattn_mini as ca
from chanattn_mini.theory.risk import bayes_bound, worst_case_risks

PLAIN = {"eigenvalues": [1.0, 0.1], "energies": [1.0, 2.0], "n": 50, "noise": 0.5, "lr": 1.0}


@pytest.mark.parametrize("lr", [0.5, 1.3])
def test_prediction_matches_a_literal_loop_on_gaussian_features(lr):
    random, n, noise, steps = np.random.default_rng(0), 150, 0.5, [0, 1, 5, 16, 17, 60, 300]
    values = np.arange(1, 301.0) ** -1.5
    target, risks = np.sqrt(values / 10 + 1e-4), []
    for _ in range(150):
        Z = random.normal(size=(n, len(values)))
        y, fit, path = Z @ target + noise * random.normal(size=n), np.zeros_like(values), []
        for _ in range(steps[-1] + 1):
            path.append(((fit - target) ** 2).sum())
            fit += lr * values * ((y - Z @ fit) @ Z) / n
        risks.append(np.array(path)[steps])
    predicted = ca.predicted_risk(values, target**2, n=n, noise=noise, steps=steps, lr=lr)
    np.testing.assert_allclose(predicted, np.mean(risks, 0), rtol=0.06)


def test_with_endless_data_only_the_bias_is_left():
    values, energies = np.array([1.9, 0.5, 1e-3, 1e-9, 0]), np.array([1, 2, 3, 4, 0.5])
    steps = [1, 2, 16, 17, 18, 1000, 10**9, 10**12]
    exact = [energies @ (1 - values) ** (2 * t) for t in steps]
    found = ca.predicted_risk(values, energies, n=10**15, noise=0, steps=steps, lr=1)
    np.testing.assert_allclose(found, exact, rtol=1e-6)


def test_the_limit_is_least_squares_or_the_least_norm_fit():
    def limit(features):
        settings = {"n": 100, "noise": 1, "steps": math.inf, "lr": 0.1}
        return float(ca.predicted_risk([1], [3], multiplicities=[features], **settings))

    assert limit(20) == pytest.approx(20 / 80, rel=1e-4)
    assert limit(400) == pytest.approx(3 * (1 - 100 / 400) + 100 / 300, rel=1e-4)


def test_multiplicities_order_and_dtype():
    grouped = ca.predicted_risk(**PLAIN, steps=[3, 40], multiplicities=[1, 2])
    flat = PLAIN | {"eigenvalues": torch.tensor([0.1, 1, 0.1]), "energies": [0.5, 1, 1.5]}
    listed = ca.predicted_risk(**flat, steps=np.array([3, 40]))
    assert listed.dtype == torch.float32 and torch.allclose(listed, grouped.float())
    assert ca.predicted_risk(**PLAIN, steps=3).shape == ()
    both = PLAIN | {"energies": [[1, 0], [2, 0]]}
    columns = ca.predicted_risk(**both, steps=[3, 40], multiplicities=[1, 2])
    assert torch.allclose(columns[:, 0], grouped) and (columns[:, 1] < grouped).all()
    floats = ca.predicted_risk(**PLAIN, steps=torch.tensor([3.0, 40.0]), multiplicities=[1, 2])
    assert torch.equal(floats, grouped)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"energies": [1.0]}, "one per eigenvalue"),
        ({"energies": [1.0, -1.0]}, "non-negative"),
        ({"eigenvalues": [1.0, -0.5]}, "non-negative"),
        ({"lr": 2.0}, "diverges"),
        ({"noise": -1}, "noise"),
        ({"n": 0}, "n must"),
        ({"steps": []}, "steps"),
        ({"steps": [-1]}, "steps"),
        ({"steps": [1.5]}, "steps"),
        ({"steps": math.nan}, "steps"),
        ({"steps": "ten"}, "steps"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ca.predicted_risk(**PLAIN | {"steps": 1} | change)


def test_worst_case_slopes_are_those_of_the_theory():
    sizes, decay = np.logspace(12, 30, 37), 7 / 4
    risks = worst_case_risks(5, 0.1, sizes)
    slopes = {name: np.polyfit(np.log(sizes), np.log(risk), 1)[0] for name, risk in risks.items()}
    exponents = {"attention": 3, "vanilla_best": 3, "ridge": 2, "vanilla": 1, "quadratic": 0}
    for name, s in exponents.items():  # ridge cannot use smoothness above 2
        assert slopes[name] == pytest.approx(-s * decay / (s * decay + 1), abs=0.03), name


def test_bayes_bound_lies_just_under_the_posterior_risk():
    Z = np.random.default_rng(0).normal(size=(200, 100, 5))
    posterior = np.linalg.inv(np.eye(5) * 5 / 2 + Z.transpose(0, 2, 1) @ Z / 0.5**2)
    risk = np.trace(posterior, axis1=1, axis2=2).mean()
    assert 0.9 * risk < bayes_bound([2.0], [5], n=100, noise=0.5) < risk
