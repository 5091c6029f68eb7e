from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import fractional_matrix_power
from torch.testing import assert_close

import chanattn_mini as ca

NAMES = ["relu", "uniform", "sample", "uniform, p=0.5", "sample, p=0.5"]


def make_kernel(name, Q):
    if name == "relu":
        return ca.relu_kernel
    return partial(
        ca.attention_kernel, Q=Q if "sample" in name else None, power=0.5 if "p=" in name else 1
    )


def literal(X, Y):
    t = (X @ Y.T).clamp(-1, 1)
    return (t * (torch.pi - t.acos()) + (1 - t**2).sqrt()) / (2 * torch.pi)


def test_equations_2_and_5(sphere, any_budget):
    X, Y, Q = sphere(37, 5), sphere(53, 5, 1), sphere(131, 5, 2)
    assert_close(ca.relu_kernel(X, Y), literal(X, Y), atol=1e-14, rtol=0)
    expected = literal(X, Q) @ literal(Q, Q) @ literal(Q, Y) / len(Q) ** 2
    assert_close(ca.attention_kernel(X, Y, Q=Q), expected, atol=1e-14, rtol=0)
    assert_close(ca.attention_kernel(Y, X, Q=Q), expected.T, atol=1e-14, rtol=0)


def test_equation_4_by_quadrature_on_the_circle(sphere, device):
    angles = torch.arange(1500, dtype=torch.float64, device=device) * (2 * torch.pi / 1500)
    grid, X = torch.stack([angles.cos(), angles.sin()], 1), sphere(9, 2)
    expected = literal(X, grid) @ literal(grid, grid) @ literal(grid, X) / 1500**2
    assert_close(ca.attention_kernel(X), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("power", [0, 0.3, 1, 2])
def test_power_on_the_sample_is_a_matrix_power(sphere, power):
    Q = sphere(40, 4)
    expected = fractional_matrix_power(literal(Q, Q).cpu().numpy() / 40, 1 + 2 * power)
    np.testing.assert_allclose(
        ca.attention_kernel(Q, Q=Q, power=power).cpu() / 40, expected, atol=1e-12
    )


def test_series_approaches_the_closed_form_as_the_power_vanishes(sphere):
    X = sphere(7, 3)
    assert_close(ca.attention_kernel(X, power=1e-11), literal(X, X), atol=1e-9, rtol=0)


@pytest.mark.parametrize("attends", [False, True])
def test_empirical_kernel_approaches_its_limit(sphere, weights, attends):
    X, Q = sphere(20, 5), sphere(30, 5, 1)
    limit = ca.attention_kernel(X, Q=Q) if attends else ca.relu_kernel(X)

    def error(m, seed):
        net = ca.XCANetwork(weights(m, 5, seed), Q, power=int(attends))
        return float((net.kernel(X) - limit).abs().max() / limit.max())

    narrow, wide = (np.mean([error(m, seed) for seed in range(6)]) for m in (100, 25_600))
    assert wide < min(narrow / 4, 0.05)


def test_empirical_kernel_is_the_tangent_kernel(sphere, weights):
    X, net = sphere(6, 4), ca.XCANetwork(weights(30, 4), sphere(11, 4, 1))
    J = torch.stack([torch.autograd.grad(f, net.a, retain_graph=True)[0] for f in net(X)])
    assert_close(net.kernel(X[:2], X), (J @ J.T)[:2])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("d", [3, 784])
def test_finite_on_duplicate_and_antipodal_rows(sphere, name, dtype, d):
    base = sphere(20, d, dtype=dtype)
    X = torch.cat([base, base, -base]).requires_grad_()
    K = make_kernel(name, X.detach())(X)
    (gradient,) = torch.autograd.grad(K.sum(), X)
    assert (K.dtype, K.device) == (dtype, X.device)
    assert K.isfinite().all() and gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_finite_differences(sphere, name):
    kernel = make_kernel(name, sphere(8, 5, 2))
    assert torch.autograd.gradcheck(kernel, (sphere(2, 5).requires_grad_(), sphere(3, 5, 1)))


@pytest.mark.parametrize("name", NAMES)
@given(n=st.integers(1, 25), d=st.integers(2, 12), seed=st.integers(0, 10**6))
def test_symmetric_psd_and_rotation_invariant(sphere, weights, name, n, d, seed):
    X, Q = sphere(n, d, seed), sphere(9, d, seed + 1)
    R = torch.linalg.qr(weights(d, d, seed)).Q
    K = make_kernel(name, Q)(X)
    assert_close(K, K.T, atol=1e-14, rtol=0)
    assert torch.linalg.eigvalsh(K).min() > -1e-13
    assert_close(make_kernel(name, Q @ R)(X @ R), K, atol=1e-11, rtol=0)


def rbf(X, Y):
    return (-torch.cdist(X, Y).square() / 4).exp()


@pytest.mark.parametrize("power", [0, 0.5, 1, 2])
def test_attention_on_any_kernel_is_its_operator_power(weights, any_budget, power):
    X, Y, Q = weights(9, 3), weights(14, 3, 1), weights(31, 3, 2)  # not unit vectors
    inside = torch.linalg.matrix_power(rbf(Q, Q) / 31, max(0, int(2 * power - 1)))
    expected = rbf(X, Q) @ inside @ rbf(Q, Y) / 31 if power else rbf(X, Y)
    assert_close(ca.attention_kernel(X, Y, Q=Q, power=power, kernel=rbf), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "rbf"}, "kernel must be a function"),
        ({"kernel": rbf, "Q": None}, "kernel needs Q"),
        ({"kernel": lambda X, Y: -rbf(X, Y)}, "not positive semi-definite"),
        ({"kernel": lambda X, Y: rbf(X, Y)[0]}, "one row per row of X"),
    ],
)
def test_a_function_that_is_no_kernel_is_refused(weights, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ca.attention_kernel(weights(5, 3), **{"Q": weights(8, 3, 1), **options})
