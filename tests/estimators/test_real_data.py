"""Data as people have them: with units, offsets, repeats, designs, weights, masks and dates."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes, load_iris, load_wine
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import chanattn_mini as ca

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BOTH = pytest.mark.parametrize("Model", [ca.XCARegressor, ca.HarmonicRegressor])
TABLE, PROGRESS = load_diabetes(return_X_y=True)


def sphere(n, seed=0, noise=0.0, energies=None):
    X = ca.sample_sphere(n, 3, seed=seed).double().numpy()
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    f = ca.harmonic_target(3, energies or {1: 1, 3: 1}, seed=0)(X).numpy()
    return X, f + noise * np.random.default_rng(seed).normal(size=n)


@BOTH
@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(-20, 20), st.floats(-1e7, 1e7), st.booleans())
def test_units_and_offsets_do_not_matter(Model, seed, decade, shift, alone):
    X, y = sphere(120, seed, 0.2)
    y = y[:, None] if alone else np.column_stack([y, X[:, 0] + 0.5 * np.cos(99 * y)])
    scale, offset = np.array([-(10.0**decade), 1]), np.array([shift * 10.0**decade, 0])
    scale, offset = scale[: y.shape[1]], offset[: y.shape[1]]
    plain, moved = (Model(random_state=0).fit(X, v).predict(X) for v in (y, y * scale + offset))
    np.testing.assert_allclose((moved - offset) / scale, plain, atol=1e-5)


@pytest.mark.filterwarnings("ignore:training stopped")
def test_real_training_ignores_units_too():
    X, y = sphere(60, noise=0.3)
    model = ca.XCARegressor(
        40, solver="gd", attention_power=0, max_steps=20, lift=False, random_state=0
    )
    plain, moved = (model.fit(X, v).predict(X) for v in (y, 1e4 * y + 1e6))
    np.testing.assert_allclose((moved - 1e6) / 1e4, plain, atol=1e-8)


@BOTH
def test_a_loud_useless_output_harms_no_other(Model):
    (X, y), (X_test, f) = sphere(300, energies={1: 1, 2: 1}), sphere(300, 1, energies={1: 1, 2: 1})
    noise = 1000 * np.random.default_rng(5).normal(size=(2, 300))
    model = Model(random_state=0).fit(X, np.column_stack([y, noise[0]]))
    first, second = model.predict(X_test).T
    assert r2_score(f, first) > 0.99 and r2_score(noise[1], second) > -0.15
    assert isinstance(model.steps_, int | float) and model.steps_ == max(model.output_steps_)


def test_a_large_offset_hides_no_degree():
    X, y = sphere(800)
    model = ca.HarmonicRegressor().fit(X, y + 1e7)
    assert model.degrees_ == [0, 1, 3] and model.score(X, y + 1e7) > 0.9999


@pytest.mark.parametrize(
    ("model", "X", "y", "message"),
    [
        (ca.XCARegressor(steps="theory"), TABLE, PROGRESS, "step 0.*target_norm"),
        (ca.XCARegressor(steps="theory"), TABLE, PROGRESS / 1e6, "target_norm"),
        (ca.XCARegressor(), np.eye(6), np.eye(6), "chose 0 steps"),
        (ca.XCARegressor(steps=5, lr=1, attention_power=30), TABLE, PROGRESS, "almost nothing"),
        (ca.HarmonicRegressor(1), sphere(99)[0], 1 + sphere(99, 1)[1], "predicts a constant"),
        (ca.XCARegressor(cv=KFold(2)), [*TABLE[:50]] * 2, [*PROGRESS[:50]] * 2, "split copies"),
    ],
)
def test_a_poor_model_is_announced_at_the_call(model, X, y, message):
    with pytest.warns(UserWarning) as caught:
        model.fit(X, y)
    assert any(re.search(message, str(warning.message)) for warning in caught)
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize("Model", [ca.XCARegressor, ca.HarmonicRegressor, ca.XCAClassifier])
def test_pandas_rows_in_another_order_are_never_paired_by_position(Model):
    X = pd.DataFrame(sphere(200)[0])
    y = (X[0] > 0).astype(int)
    shuffled = y.sample(frac=1, random_state=0)
    model = Model().fit(X, shuffled.loc[X.index])
    for call in (Model().fit, model.score):
        with pytest.raises(ValueError, match=r"same order.*y.to_numpy.*shuffled.*y.loc\[X.index\]"):
            call(X, shuffled)
    with pytest.raises(ValueError, match="X and sample_weight"):
        model.score(X, y, sample_weight=1 + shuffled)
    assert model.score(X, y.set_axis(y.index + 1000)) > 0.7


@pytest.mark.parametrize("trip", [np.float64, np.float32])
@pytest.mark.parametrize("steps", ["auto", "theory"])
def test_copies_do_not_leak(trip, steps):
    X, y = TABLE[:300], PROGRESS[:300] / 100
    model = ca.XCARegressor(steps=steps, random_state=0)
    once = model.fit(X, y).predict(TABLE[300:])
    model.fit(np.vstack([X, X.astype(trip), X]), np.concatenate([y, y.astype(trip), y]))
    np.testing.assert_allclose(model.predict(TABLE[300:]), once, atol=1e-5)


@pytest.mark.parametrize("blur", [lambda X: X.round(4), lambda X: X + 1e-3 * np.cos(1e5 * X)])
def test_near_copies_do_not_leak(blur):
    X, y = np.vstack([TABLE[:300], blur(TABLE[:300])]), np.tile(PROGRESS[:300], 2)
    assert ca.XCARegressor(random_state=0).fit(X, y).score(TABLE[300:], PROGRESS[300:]) > 0.49


def test_readings_at_equal_rows_share_a_fold():
    random, subject = np.random.default_rng(0), np.arange(300) // 5
    X = random.normal(size=(560, 10))
    y = X[:, 0] + random.normal(size=560)
    readings = y[subject] + 0.05 * random.normal(size=300)
    plain, grouped = (
        ca.XCARegressor(random_state=0).fit(X[subject], readings, groups=groups).predict(X[60:])
        for groups in (None, subject)
    )
    np.testing.assert_allclose(plain, grouped)
    assert r2_score(y[60:], plain) > 0.25


def test_a_kernel_may_resolve_rows_that_look_equal_beside_their_columns_spread():
    """Readings within bursts, which lie ten million times their length apart."""
    within = np.random.default_rng(0).random(600)
    time = 1e7 * (np.arange(600) // 30) + within
    X, y = np.column_stack([time, -time]), np.sin(6 * within)
    model = ca.XCARegressor(attention_power=0, lift=False, random_state=0)
    model.set_params(kernel=lambda A, B: (-10 * (A[:, :1] - B[:, 0]).square()).exp())
    assert model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9


def test_sparse_rows_are_fitted_as_dense_ones():
    random = np.random.default_rng(0)
    site, level = random.integers(40, size=300), random.normal(size=40)
    X, y = OneHotEncoder().fit_transform(site[:, None]), level[site] + 0.3 * random.normal(size=300)
    model = ca.XCARegressor(attention_power=0, random_state=0)
    expected = model.fit(X.toarray(), y).predict(X.toarray())
    np.testing.assert_allclose(model.fit(X, y, Q=X[:99]).predict(X), expected)
    assert r2_score(level[site], expected) > 0.9
    X.resize(300, 10**6)
    with ca.memory_budget("1GB"), pytest.raises(MemoryError, match="dense copy"):
        model.fit(X, y)


@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
@pytest.mark.parametrize(
    ("model", "data", "few"),
    [
        (ca.XCARegressor(attention_power=1, random_state=0), (TABLE, PROGRESS), range(60)),
        (ca.XCARegressor(random_state=0), load_diabetes(return_X_y=True, scaled=False), range(60)),
        (ca.XCAClassifier(), load_iris(return_X_y=True), [0, 50, 100]),
        (ca.XCAClassifier(), load_wine(return_X_y=True), [0, 60]),
    ],
)
def test_a_q_that_skipped_the_scaler_is_left_out(scaler, model, data, few):
    (X, y), steps = data, [("scale", scaler()), ("model", model)]
    alone = Pipeline(steps).fit(X[few], y[few]).predict(X)
    with pytest.warns(UserWarning, match="Q is left out.*Pipeline"):
        np.testing.assert_allclose(
            Pipeline(steps).fit(X[few], y[few], model__Q=X).predict(X), alone
        )
    Pipeline([("keep", "passthrough"), ("model", model)]).fit(X[few], y[few], model__Q=X[1::2])


def test_the_papers_score_points_out_an_offset():
    X, y = sphere(50)
    with pytest.warns(UserWarning, match="mean dwarfs") as caught:
        ca.channel_scores(X, y + 1000, X, 3)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("trip", [np.float32, lambda X: X.round(6)])
def test_rounded_repeats_are_no_signal(trip):
    X, y = sphere(200, noise=1, energies=[0])
    twice = np.vstack([X, trip(X)]), np.tile(y, 2)
    with pytest.warns(UserWarning, match="no degree above 0 was kept"):
        ca.HarmonicRegressor(false_alarm=1e-3).fit(*twice)
    np.testing.assert_allclose(ca.degree_energies(*twice, 5)[0], ca.degree_energies(X, y, 5)[0])


@BOTH
@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("count", [3, 4, 7, 12, 24, 100])
def test_a_few_angles_with_many_rows(Model, count, noise):
    angle = 2 * np.pi * np.arange(400) / count
    X, f = np.column_stack([np.cos(angle), np.sin(angle)]), 5 + np.cos(angle)
    y = f + noise * np.random.default_rng(0).normal(size=400)
    strict = {"false_alarm": 1e-5} if Model is ca.HarmonicRegressor else {}
    model = Model(random_state=0, **strict).fit(X, y)
    assert model.score(X, f) > 0.99 and getattr(model, "degrees_", [0, 1]) == [0, 1]


def test_equal_rows_of_a_discrete_table_are_separate_draws():
    random = np.random.default_rng(0)
    X = random.integers(2, size=(600, 5))
    chance = 0.1 + 0.8 * (X.sum(1) % 2)  # parity, which no other cell of the table reveals
    assert (
        ca.XCARegressor(random_state=0).fit(X, random.random(600) < chance).score(X, chance) > 0.8
    )


@BOTH
def test_two_rows(Model):
    np.testing.assert_allclose(Model().fit(np.eye(3)[:2], [5, 5]).predict(np.eye(3)), 5)


def test_many_columns_need_no_square_of_them():
    X = ca.sample_sphere(40, 200_000, seed=0)  # a d × d matrix would take 320 GB
    assert ca.HarmonicRegressor().fit(X, np.full(40, 2.0)).degrees_ == [0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "model",
    [
        ca.XCARegressor(lift=True),
        ca.XCARegressor(steps="theory"),
        ca.XCARegressor(30, center=True),
        ca.XCARegressor(30, attention_power=1, steps=50, solver="gd"),
        ca.HarmonicRegressor(),
        ca.HarmonicRegressor(4, selection="paper", epsilon0=0.2, width=30),
    ],
)
def test_a_whole_weight_is_that_many_rows(model):
    (X, y), w = sphere(150, noise=0.3), np.random.default_rng(0).integers(4, size=150)
    y[w == 0] = 1e9
    extra = {"Q": sphere(20, 1)[0]} if isinstance(model, ca.XCARegressor) else {}
    model.set_params(random_state=0)
    repeated = model.fit(X.repeat(w, 0), y.repeat(w), **extra).predict(X)
    assert repeated.std() > 0.01
    weighted = model.fit(X, y, sample_weight=w, **extra).predict(X)
    np.testing.assert_allclose(weighted, repeated, atol=1e-5)


def test_area_weights_make_a_grid_uniform(recwarn):
    lat, lon = np.meshgrid(np.arange(-90, 90.1, 3), np.arange(0, 360, 10))
    X, area = ca.from_lat_lon(lat, lon).reshape(-1, 3).numpy(), np.cos(np.radians(lat)).ravel()
    model = ca.HarmonicRegressor(2).fit(X, X[:, 2] ** 6, sample_weight=area)
    np.testing.assert_allclose(model.energies_, [1 / 49, 0, (10 / 21) ** 2 / 5], atol=5e-4)
    assert not any("uniform" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("cv", [5, GroupKFold(5)])
def test_groups_stay_together(cv):
    random, patient = np.random.default_rng(0), np.arange(240) // 4
    X = random.normal(size=(60, 5))[patient] + 0.01 * random.normal(size=(240, 5))
    y = X[:, 0] + random.normal(size=60)[patient]
    with pytest.raises(ValueError, match="groups has missing values"):
        ca.XCARegressor(cv=cv).fit(X, y, groups=np.where(patient > 5, patient, np.nan))
    leaky = ca.XCARegressor(random_state=0).fit(X, y)
    model = ca.XCARegressor(cv=cv, random_state=0).fit(X, y, groups=patient.astype(str))
    assert leaky.validation_path_["loss"].min() < 0.3 < 0.6 < model.validation_path_["loss"].min()


DAYS = np.datetime64("2020-01-01") + np.arange(4)


@BOTH
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": np.ma.masked_equal([1, 2, 3, -999], -999)}, "y has 1 masked"),
        ({"X": np.ma.masked_equal(np.eye(4), 1)}, "X has 4 masked"),
        ({"sample_weight": np.ma.masked_equal([1, 1, 1, 9], 9)}, "sample_weight has 1 masked"),
        ({"X": np.column_stack([DAYS, DAYS])}, "X holds dates"),
        ({"X": pd.DataFrame({"t": pd.to_datetime(DAYS, utc=True), "u": 1.0})}, "X holds dates"),
        ({"y": DAYS - DAYS[0]}, "y holds dates or durations"),
        ({"y": [1, 2, 3, pd.NaT]}, "y holds dates"),
        ({"sample_weight": [1, 1, 1, -1]}, "must not be negative"),
    ],
)
def test_what_is_not_plain_numbers_is_refused(Model, arguments, message):
    with pytest.raises(ValueError, match=message):
        Model().fit(**{"X": np.eye(4), "y": np.arange(4)} | arguments)


def test_functions_refuse_masks_too_and_take_awkward_plain_arrays():
    with pytest.raises(ValueError, match="X has 3 masked"):
        ca.relu_kernel(np.ma.masked_equal(np.eye(3), 1))
    for function in (ca.over_seeds, ca.images_to_sphere, ca.image_features):
        with pytest.raises(ValueError, match="3 masked"):
            function(np.ma.masked_equal(np.eye(3, dtype=np.uint8), 1))
    np.testing.assert_allclose(ca.from_lat_lon(90 + 1e-12, 0), [0, 0, 1], atol=1e-15)
    X, y = sphere(60)
    row = X[:1][::-1]
    assert ca.relu_kernel(np.ma.masked_array(row)) == ca.relu_kernel(row) == pytest.approx(0.5)
    model = ca.XCARegressor().fit(X, y)
    assert model.predict(row) == model.predict(X[:1])


def test_a_cubic_on_unit_rows_names_the_setting_that_learns_it():
    X = ca.sample_sphere(500, 4, seed=0).double().numpy()
    y = X[:, :3].prod(1)
    y -= X @ np.linalg.lstsq(X, y, rcond=None)[0]  # with −X, nothing is left that is even or linear
    with pytest.warns(UserWarning, match="chose 0 steps.*need lift=True"):
        ca.XCARegressor(lift=False).fit(
            np.vstack([X, -X]), np.r_[y, -y], groups=np.tile(range(500), 2)
        )
    assert ca.XCARegressor(lift=True).fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.99
