import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

import chanattn_mini as ca


def complexity(values, radius, n):
    return np.sqrt(np.minimum(values, radius**2).sum() / n)


@given(seed=st.integers(0, 10**6), noise=st.floats(0.2, 10), lr=st.floats(0.3, 3))
def test_against_equations_13_and_14(seed, noise, lr):
    values, n = np.random.default_rng(seed).uniform(size=30) ** 8, 30
    radii = np.array([0, 0.01, 0.3, 5])
    expected = [complexity(values, radius, n) for radius in radii]
    np.testing.assert_allclose(ca.kernel_complexity(values, radii, n=n), expected)
    root = brentq(lambda r: noise * complexity(values, r, n) - r**2, 1e-9, 100, xtol=1e-15)
    assert float(ca.critical_radius(values, n=n, noise=noise)) == pytest.approx(root)
    steps = itertools.count(1)
    first = next(t for t in steps if complexity(values, (lr * t) ** -0.5, n) > 1 / (noise * lr * t))
    assert ca.stopping_time(values, n=n, noise=noise, lr=lr) == first - 1


def test_multiplicities_repeat_eigenvalues():
    values, counts = [1e-4, 0.2, 0.0, 0.01], [30, 1, 7, 5]
    short = ca.critical_radius(values, n=50, noise=0.3, multiplicities=counts)
    assert short == pytest.approx(ca.critical_radius(np.repeat(values, counts), n=50, noise=0.3))


def test_huge_multiplicities_do_not_overflow():
    mu, dims = ca.relu_eigenvalues(784, 12), [ca.harmonic_dim(784, k) for k in range(13)]
    radius = ca.critical_radius(mu, n=1000, noise=1, multiplicities=dims)
    assert ca.kernel_complexity(mu, radius, n=1000, multiplicities=dims) == pytest.approx(radius**2)
