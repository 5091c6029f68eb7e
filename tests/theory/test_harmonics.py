import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import special
from torch.testing import assert_close

import chanattn_mini as ca
from chanattn_mini.theory.harmonics import harmonic_sum

T = np.linspace(-1, 1, 41)


@pytest.mark.parametrize("d", [3, 4, 5, 50, 784])
def test_gegenbauer_matches_scipy(d):
    k, alpha = np.arange(13)[:, None], d / 2 - 1
    expected = special.eval_gegenbauer(k, alpha, T) / special.eval_gegenbauer(k, alpha, 1.0)
    np.testing.assert_allclose(ca.gegenbauer(T, d, 12), expected, atol=1e-12)


def test_gegenbauer_is_chebyshev_on_the_circle():
    expected = np.cos(np.arange(31)[:, None] * np.arccos(T))
    np.testing.assert_allclose(ca.gegenbauer(T, 2, 30), expected, atol=1e-12)


def test_gegenbauer_keeps_shape_dtype_and_device(device):
    out = ca.gegenbauer(torch.zeros(2, 3, device=device), 5, 0)
    assert (out.shape, out.dtype, out.device.type) == ((1, 2, 3), torch.float32, device.type)


@pytest.mark.skipif(not hasattr(special, "sph_harm_y"), reason="needs SciPy 1.15")
@pytest.mark.parametrize("degree", [0, 1, 4, 9])
def test_addition_theorem_with_explicit_harmonics(degree):
    lat, lon = np.random.default_rng(0).uniform([-90, 0], [90, 360], (20, 2)).T
    orders = np.arange(-degree, degree + 1)[:, None]
    Y = special.sph_harm_y(degree, orders, np.radians(90 - lat), np.radians(lon))
    X = ca.from_lat_lon(lat, lon)
    ours = ca.harmonic_dim(3, degree) * ca.gegenbauer(X @ X.T, 3, degree)[-1]
    np.testing.assert_allclose(ours, 4 * np.pi * (Y.conj().T @ Y).real, atol=1e-11)


@pytest.mark.parametrize(("d", "degree"), [(2, 3), (4, 3), (7, 2), (5, 4)])
def test_harmonic_dim_is_the_rank_of_a_channel(sphere, d, degree):
    X = sphere(120, d)
    P = ca.gegenbauer(X @ X.T, d, degree)[-1]
    assert torch.linalg.matrix_rank(P, rtol=1e-9) == ca.harmonic_dim(d, degree)


def test_harmonic_dim_is_exact_beyond_int64():
    assert ca.harmonic_dim(np.int64(784), 9) == (2 * 9 + 782) * math.comb(790, 8) // 9 > 2**63


def test_blocked_series_equals_the_table(sphere, any_budget):
    X, Y, c = sphere(101, 6), sphere(67, 6, 1), [0.5, 0.0, -2.0, 3.0]
    expected = torch.tensordot(X.new_tensor(c), ca.gegenbauer(X @ Y.T, 6, 3), 1)
    assert_close(harmonic_sum(X, Y, c), expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize("d", [2, 3, 5, 50, 784])
def test_eigenvalues_match_the_funk_hecke_integral(d):
    def integral(degree):
        def zonal(t):
            half = mpmath.mpf(d - 1) / 2
            return mpmath.hyp2f1(-degree, degree + d - 2, half, (1 - t) / 2, zeroprec=500)

        def integrand(angle):
            sin, cos = mpmath.sin(angle), mpmath.cos(angle)
            return (cos * (mpmath.pi - angle) + sin) / (2 * mpmath.pi) * zonal(cos) * sin ** (d - 2)

        pieces = mpmath.linspace(0, mpmath.pi, 9)
        area = mpmath.beta(0.5, mpmath.mpf(d - 1) / 2)
        return float(mpmath.quad(integrand, pieces, method="gauss-legendre") / area)

    degrees = [0, 1, 2, 3, 4, 8]
    with mpmath.workdps(45):
        expected = [integral(degree) for degree in degrees]
    mu = ca.relu_eigenvalues(d, 8)
    assert mu.dtype == torch.float64
    np.testing.assert_allclose(mu[degrees], expected, rtol=1e-8, atol=1e-40)


@pytest.mark.parametrize("d", [5, 784])
def test_eigenvalues_sum_to_the_kernel_diagonal(d):
    trace = ca.relu_eigenvalues(d, 100) @ ca.harmonic_dims(d, 100)
    assert trace == pytest.approx(0.5, abs=1e-4)


def test_sphere_sample_is_uniform_and_seeded(sphere):
    X = sphere(20_000, 4)
    assert_close(X.T @ X / len(X), torch.eye(4).to(X) / 4, atol=0.01, rtol=0)
    assert X.equal(sphere(20_000, 4))
    assert not ca.sample_sphere(5, 4).equal(ca.sample_sphere(5, 4))


def test_points_and_weights_from_one_seed_are_unrelated(sphere, weights):
    assert abs((sphere(5000, 4) * weights(5000, 4)).sum(1).mean()) < 0.1


@pytest.mark.parametrize("d", [2, 3])
def test_target_has_exactly_its_energies(d):
    energies = [0.5, 0.0, 2.0, 1.5]
    f, angles = ca.harmonic_target(d, energies, seed=1), np.arange(16) * 22.5
    z, w = np.polynomial.legendre.leggauss(8) if d == 3 else (np.zeros(1), np.full(1, 2.0))
    X = ca.from_lat_lon(np.degrees(np.arcsin(z))[:, None], angles).flatten(0, 1)[:, :d]
    weighted = f(X) * torch.tensor(w).repeat_interleave(16) / 32  # an exact quadrature
    measured = ca.gegenbauer(X @ X.T, d, 4) @ weighted @ weighted * ca.harmonic_dims(d, 4)
    np.testing.assert_allclose(measured, [*energies, 0], atol=1e-12)


def test_interpolation_target_norms(sphere):
    f, X = ca.interpolation_target(5, 1, min_degree=1, seed=0), sphere(100_000, 5)
    assert float(f(X).square().mean()) == pytest.approx(1, rel=0.03)
    assert f.energies[[0, 3, 5]].tolist() == [0, 0, 0]
    g = ca.interpolation_target(3, 1, norm=2.0, max_degree=4, seed=0)
    X = sphere(1500, 3)  # the least norm that interpolates g approaches g's from below
    assert 3.9 < g(X) @ torch.linalg.solve(ca.relu_kernel(X), g(X)) <= 4
    assert ca.harmonic_target(5, {3: 1.0}).norm(1) == math.inf
