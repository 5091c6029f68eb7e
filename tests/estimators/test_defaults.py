"""The regressors' defaults give the right answer on ordinary designs and tables, or refuse."""

import numpy as np
import pytest
import torch
from scipy.special import eval_legendre
from sklearn.datasets import load_diabetes, make_friedman1

import chanattn_mini as ca

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:degree .* was kept and is")
TABLE, RESPONSE = make_friedman1(600, random_state=0)


def points(n, seed=0):
    return ca.sample_sphere(n, 3, seed=seed, dtype=torch.float64).numpy()


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


@pytest.mark.parametrize("stations", [20, 30, 45])
@pytest.mark.parametrize(("seed", "jitter"), [(0, 0), (1, 1e-6), (2, 1e-4), (3, 2e-3)])
def test_repeated_readings_do_as_well_as_their_averages(stations, seed, jitter):
    def field(X):
        return X[:, 2] + X[:, 0] * X[:, 1] + X[:, 0] ** 4

    X, everywhere = points(stations, seed), points(500, 99)
    readings = field(X)[:, None] + 0.05 * noise((stations, 12), seed)
    model = ca.HarmonicRegressor()
    averaged = model.fit(X, readings.mean(1)).score(everywhere, field(everywhere))
    model.fit(X.repeat(12, 0) + jitter * noise((12 * stations, 3), 9), readings.ravel())
    assert model.score(everywhere, field(everywhere)) > averaged - 0.15
    assert sum(2 * degree + 1 for degree in model.degrees_) < stations


def test_repeats_reveal_a_weekly_pattern_that_seven_averages_cannot():
    angle = 2 * np.pi * np.arange(350) / 7
    X, f = np.column_stack([np.cos(angle), np.sin(angle)]), np.cos(angle) + np.sin(2 * angle)
    model = ca.HarmonicRegressor(false_alarm=1e-4).fit(X, f + 0.3 * noise(350))
    assert model.degrees_ == [1, 2] and model.score(X, f) > 0.99


@pytest.mark.parametrize("covered", [(-0.8, 0.8), (0, 1), (0.9, 1)], ids=["belt", "half", "cap"])
def test_a_gap_gets_modest_predictions_and_honest_errors(covered):
    energies = 1 / (1 + np.arange(31.0)) ** 1.5
    field, X = ca.harmonic_target(3, energies, seed=0), points(20_000)
    inside = (covered[0] < X[:, 2]) & (X[:, 2] < covered[1])
    seen, held, gap = X[inside][:700], X[inside][700:1000], X[~inside][:1000]
    model = ca.HarmonicRegressor(12).fit(seen, field(seen))
    spread = float(field(X[:2000]).std())
    assert model.score(held, field(held)) > 0.5
    assert abs(model.predict(gap) - field(seen).numpy().mean()).max() < 8 * spread
    assert (abs(model.energies_ - energies[:13]) < 5 * model.energy_errors_).all()
    assert model.energies_.min() > -(spread**2)


def test_a_region_is_fitted_as_well_as_by_a_spline_or_refused():
    u = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    y = u[:, 0] + u[:, 1] ** 2 + np.sin(3 * u[:, 1]) + 0.05 * noise(300)
    village, country = (ca.from_lat_lon(51 + size * u[:, 0], size * u[:, 1]) for size in (0.01, 10))
    with pytest.raises(ValueError, match="too small to tell degrees apart.*XCARegressor"):
        ca.HarmonicRegressor().fit(village[:200], y[:200])
    assert ca.HarmonicRegressor().fit(country[:200], y[:200]).score(country[200:], y[200:]) > 0.99


def test_an_absurd_degree_is_refused():
    with pytest.raises(ValueError, match="max_degree must be at most 10,000"):
        ca.HarmonicRegressor(10**6).fit(points(20), noise(20))


def test_an_exact_polynomial_is_extrapolated_across_a_gap():
    X = points(600)
    y, north = X[:, 2] + X[:, 0] * X[:, 1], X[:, 2] > 0
    model = ca.HarmonicRegressor().fit(X[north], y[north])
    np.testing.assert_allclose(model.predict(X[~north]), y[~north], atol=1e-6)


@pytest.mark.parametrize("degrees", [[2, 9], [1, 25], [5, 6, 7, 8]])
def test_the_default_looks_as_far_as_the_data_can_tell(degrees):
    X = points(700)
    y = sum((2 * k + 1) ** 0.5 * eval_legendre(k, X[:, k % 3]) for k in degrees)
    model = ca.HarmonicRegressor(false_alarm=1e-4).fit(X[:500], y[:500] + 0.1 * noise(500))
    assert model.degrees_ == degrees and model.score(X[500:], y[500:]) > 0.99


def test_rows_must_lie_on_one_sphere_of_any_radius():
    X, lengths = points(200), 1 + abs(noise((200, 1)))
    y = X[:, 0] * X[:, 1]
    earth = ca.HarmonicRegressor().fit(6371 * X, y)
    np.testing.assert_allclose(earth.predict(6371 * X), y, atol=1e-9)
    for call in (lambda: earth.fit(lengths * X, y), lambda: earth.predict(X[:1])):
        with pytest.raises(ValueError, match="one sphere.*XCARegressor.*normalize=True"):
            call()
    by_direction = ca.HarmonicRegressor(normalize=True).fit(lengths * X, y)
    np.testing.assert_allclose(by_direction.predict(X), y, atol=1e-9)


def test_a_rare_event_is_predicted_at_its_mean():
    with pytest.warns(UserWarning, match="predicts a constant"):
        model = ca.HarmonicRegressor(false_alarm=1e-4).fit(points(600), 100 * (np.arange(600) < 6))
    np.testing.assert_allclose(model.predict(points(5, 1)), 1)


@pytest.mark.parametrize("width", [None, 50])
def test_tau_is_what_select_channels_gives_and_the_network_takes(width):
    X = points(200)
    model = ca.HarmonicRegressor(width=width, random_state=0).fit(X, 1 + X[:, 0] * X[:, 1])
    np.testing.assert_allclose(model.tau_, ca.select_channels([1, 0, 1], 3, epsilon0=0.1))
    features = ca.HarmonicNetwork(model.basis_, model.tau_).features(torch.tensor(X)).numpy()
    np.testing.assert_allclose(features @ model.weights_ + model.intercept_, model.predict(X))


def test_unit_rows_need_no_setting():
    globe, city = points(400), np.random.default_rng(0).random((400, 2))
    in_city = ca.from_lat_lon(48 + 0.1 * city[:, 0], 2 + 0.1 * city[:, 1])
    for X, y in ((globe, globe.prod(1)), (in_city, np.sin(6 * city).sum(1))):
        assert ca.XCARegressor(random_state=0).fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.99


def test_unit_embeddings_keep_their_spectrum():
    X = noise((450, 100)) / np.arange(1, 101)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    y = X[:, 0] + 3 * X[:, 1] * X[:, 2] + 0.1 * noise(450, 1)
    assert ca.XCARegressor(random_state=0).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95


@pytest.mark.parametrize("fill", [-9999, np.float32(-999.9), 9.97e36, 32767, -8888])
@pytest.mark.parametrize("count", [2, 90])
def test_fill_values_are_refused(fill, count):
    X, y = TABLE[:200].copy(), RESPONSE[:200].copy()
    X[:count, 3] = y[:count] = fill
    for model, data, place in [
        (ca.XCARegressor(), (X, RESPONSE[:200]), "column 3 of X"),
        (ca.XCARegressor(), (TABLE[:200], y), "column 0 of y"),
        (ca.HarmonicRegressor(), (points(200), y), "column 0 of y"),
        (ca.HarmonicRegressor(normalize=True), (X, RESPONSE[:200]), "column 3 of X"),
        (ca.XCAClassifier(), (X, RESPONSE[:200] > 14), "column 3 of X"),
    ]:
        with pytest.raises(ValueError, match=f"{place} holds.*allow_outliers=True"):
            model.fit(*data)


def test_fill_values_are_refused_after_the_fit():
    X, y = TABLE[:100], RESPONSE[:100]
    model = ca.XCARegressor().fit(X, y)
    holed, marked = X.copy(), np.r_[-9999, y[1:]]
    holed[7, 3] = -9999
    for call, message in [
        (lambda: model.predict(holed[7:8]), "column 3 of X holds -9999"),
        (lambda: model.score(holed, y), "column 3 of X holds -9999"),
        (lambda: model.score(X, marked), "column 0 of y holds -9999"),
        (lambda: model.fit(X, y, Q=holed), "column 3 of Q holds -9999"),
        (lambda: model.fit(X, np.r_[-99, y[1:] > 14]), "column 0 of y holds -99"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isfinite(model.set_params(allow_outliers=True).predict(holed)).all()


@pytest.mark.parametrize("fill", [-999, 9.96921e36])
def test_a_fill_value_is_no_longitude(fill):
    np.testing.assert_allclose(ca.from_lat_lon(20, 380), ca.from_lat_lon(20, 20))
    with pytest.raises(ValueError, match="lon must lie between"):
        ca.from_lat_lon([20, 20], [5, fill])


def test_a_fill_value_is_no_direction():
    X = noise((100, 3))
    model = ca.HarmonicRegressor(normalize=True).fit(X, X[:, 0] / np.linalg.norm(X, axis=1))
    np.testing.assert_allclose(model.predict([[3000, 4000, 0]]), 0.6)
    with pytest.raises(ValueError, match="column 1 of X holds -9999"):
        model.predict([[1, -9999, 0]])


def test_a_fill_value_needs_no_huge_gap():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    with pytest.raises(ValueError, match="of y holds -999"):
        ca.XCARegressor().fit(X, np.where(np.arange(442) % 20, y, -999))
    with pytest.raises(ValueError, match="of X holds 999"):
        ca.XCARegressor().fit(np.r_[X[1:], np.full((1, 10), 999)], y)
    for model in ca.XCARegressor(attention_power=0), ca.XCAClassifier():
        with pytest.raises(ValueError, match="column 5 of X holds -999"):
            model.fit(X[:99], y[:99] // 200).predict([np.where(np.arange(10) == 5, -999, X[0])])


def test_what_is_no_fill_code_is_accepted_whatever_its_batch():
    x, random = noise(300), np.random.default_rng(1)
    zeros = np.where(random.random(300) < 0.9, random.normal(37, 0.5, 300), 0)
    prices, capped = random.choice([0, 9, 29, 999], 300), np.where(x > 1.9, 5000, np.exp(x))
    X = np.column_stack([x, (zeros - zeros.mean()) / zeros.std(), prices, capped])
    model = ca.XCARegressor(attention_power=0, random_state=0).fit(X, np.c_[x, capped])
    assert model.score(X, np.c_[x, capped]) > 0.8
    far = np.full((1, 4), 3e4)
    np.testing.assert_allclose(model.predict(far), model.predict(np.r_[far, X])[:1])


@pytest.mark.parametrize(("values", "allow"), [([123_456.7], False), ([-9999] * 5, True)])
def test_a_few_wild_values_do_not_drown_their_column(values, allow):
    X = TABLE[:300].copy()
    X[: len(values), 3] = values
    model = ca.XCARegressor(allow_outliers=allow, random_state=0).fit(X, RESPONSE[:300])
    assert model.score(TABLE[300:], RESPONSE[300:]) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_and_zeros_are_legitimate(seed):
    random = np.random.default_rng(seed)
    tails = [random.standard_cauchy(600), random.lognormal(0, 3, 600), random.zipf(1.5, 600)]
    mostly_zero = (random.random(600) < 0.3) * (1000 + random.random(600))
    X = np.column_stack([TABLE[:, :5], *tails, mostly_zero])
    model = ca.XCARegressor(random_state=0).fit(X[:300], RESPONSE[:300])
    assert model.score(X[300:], RESPONSE[300:]) > 0.8
    for y in (*tails, 1e22 * tails[0], mostly_zero, random.choice([4.99, 9.99, 99.99], 600)):
        ca.XCARegressor(attention_power=0, steps=5).fit(X[:300], y[:300])


def test_a_large_pool_adds_a_fixed_number_of_landmarks(monkeypatch):
    monkeypatch.setattr("chanattn_mini.estimators.xca.UNLABELLED_LANDMARKS", 100)
    X, y, pool = TABLE[:40], RESPONSE[:40], TABLE[40:]
    model = ca.XCARegressor(attention_power=0.5, steps=1000, random_state=0)
    assert [model.fit(X, y, Q=pool[:N]).landmarks_ for N in (100, 101, 560)] == [None, 140, 140]
    found = model.predict(pool)
    exact = model.set_params(landmarks=None).fit(X, y, Q=pool).predict(pool)
    assert np.std(found - exact) < 0.02 * exact.std()
