import numpy as np
import pytest
from scipy import linalg

from chanattn_mini.data.samplers import frechet_distance, mode_distance

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(40, 6)), RANDOM.normal(1, 2, size=(30, 6))


def test_mode_distance_against_generalised_eigenvalues():
    K, R = A.T @ A, B.T @ B
    expected = np.sqrt(np.mean(np.log(linalg.eigvalsh(K, R)) ** 2))
    assert mode_distance(K, R, 6) == pytest.approx(expected)
    assert mode_distance(np.diag([9, 2 * np.e, 77]), np.diag([9, 2, 1]), 2) == pytest.approx(
        0.5**0.5
    )


def test_frechet_distance_against_the_literal_formula():
    S, T = np.cov(A.T), np.cov(B.T)
    expected = np.sum((A.mean(0) - B.mean(0)) ** 2) + np.trace(S + T - 2 * linalg.sqrtm(S @ T).real)
    assert frechet_distance(A, B) == pytest.approx(expected)
    assert frechet_distance(A[:3], A[:3]) == pytest.approx(0, abs=1e-12)  # a singular covariance


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mode_distance(np.eye(3), np.eye(3)), "at least 20 rows"),
        (lambda: mode_distance(np.eye(3), np.ones((3, 3)), 2), "fewer than 2 positive"),
        (lambda: mode_distance(np.diag([1, 0]), np.eye(2), 2), "K lacks"),
        (lambda: frechet_distance(A[:1], B), "at least 2 rows"),
        (lambda: frechet_distance(A[:, :5], B), "5 columns"),
    ],
)
def test_no_distance_is_nan(call, message):
    with pytest.raises(ValueError, match=message):
        call()
