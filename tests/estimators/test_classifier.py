"""`XCAClassifier`: its formula, scikit-learn's conventions, and its gain from unlabelled rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits, load_wine, make_moons
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import chanattn_mini as ca

X, y = (part[:500] for part in load_digits(return_X_y=True))
FEW = np.where(np.arange(len(y)) < 10, y, -1)  # one label for each digit
WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])


@parametrize_with_checks([ca.XCAClassifier(), ca.XCAClassifier(100)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(params=[None, 200], ids=["infinite", "finite"])
def model(request, device):
    return ca.XCAClassifier(request.param, random_state=0, device=device)


def unit(rows):
    return (rows - X.mean(0)) / np.linalg.norm(rows - X.mean(0), axis=1, keepdims=True)


def test_without_attention_it_is_kernel_ridge_regression():
    model = ca.XCAClassifier(attention_power=0).fit(X, FEW)
    points = unit(X)
    ridge = model.alpha * (1 - np.square(points[:10].mean(0)).sum())
    K = ca.relu_kernel(points, points[:10]).numpy()
    peer = KernelRidge(alpha=ridge, kernel="precomputed").fit(K[:10], np.eye(10) - 0.1)
    np.testing.assert_allclose(model.decision_function(X), peer.predict(K), atol=1e-7)


def test_the_attention_branch_is_its_formula():
    points, new = unit(X), unit(X[:20] + 1)
    gaps = 1 - points @ points.T + 2 * np.eye(500)
    reach = np.sort(gaps, 1)[:, 9]  # a fifth of a class of 50
    betas = 13 / np.sqrt(reach * reach.mean())
    H = softmax(-betas * gaps, axis=1)
    D = H.sum(0)[:, None]
    w = np.linalg.matrix_power(H.T @ H / D, 4) @ (H[:10].T / D)
    w = (w - w.mean(1, keepdims=True)) / (w.sum(1, keepdims=True) + 0.01 * 10 / 500)
    w /= np.sqrt((D * w**2).sum() / 500 / 0.9)
    both, relu = (ca.XCAClassifier(attention_power=p, rounds=0).fit(X, FEW) for p in (2, 0))
    found = both.decision_function(X[:20] + 1) - relu.decision_function(X[:20] + 1)
    expected = both.attention_share_ * softmax(betas * (new @ points.T - 1), axis=1) @ w
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_unlabelled_rows_help_with_one_label_a_class(model):
    helped = model.fit(X, FEW).score(X[10:], y[10:])
    assert helped > model.set_params(attention_power=0).fit(X, FEW).score(X[10:], y[10:]) + 0.1


def test_labels_spread_along_a_curved_cluster():
    rows, moon = make_moons(400, noise=0.05, random_state=0)
    labels = np.full(400, -1)
    ends = [rows[:, 0].argmin(), rows[:, 0].argmax()]
    labels[ends] = moon[ends]
    near, far = (ca.XCAClassifier(attention_power=p, sharpness=40) for p in (0, 200))
    assert near.fit(rows, labels).score(rows, moon) < 0.9 < far.fit(rows, labels).score(rows, moon)


def test_q_is_the_same_as_rows_marked_unlabelled(model):
    marked = model.fit(X, FEW).predict_proba(X)
    np.testing.assert_allclose(model.fit(X[:10], y[:10], Q=X[10:]).predict_proba(X), marked, 1e-6)


def test_block_sizes_change_nothing(model):
    whole = model.fit(X, FEW).predict_proba(X)
    with ca.memory_budget("9MB"):
        np.testing.assert_allclose(model.fit(X, FEW).predict_proba(X), whole, atol=1e-7)


@pytest.mark.parametrize(
    "form", [list, np.array, lambda v: np.array(v, object), pd.Series, pd.Categorical]
)
def test_text_labels(form, tmp_path):
    labels = form([*WORDS.tolist(), *[-1] * 490])
    model = ca.XCAClassifier().fit(X, labels)
    assert model.classes_.tolist() == sorted(WORDS) and model.score(X, labels) == 1
    expected = WORDS[ca.XCAClassifier().fit(X, FEW).predict(X)]
    ca.save(model, tmp_path / "model")
    for copy in (model, ca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.predict(X).tolist() == expected.tolist()


def test_saving_keeps_the_probabilities(model, tmp_path):
    ca.save(model.fit(X, FEW), tmp_path / "model")
    np.testing.assert_allclose(ca.load(tmp_path / "model").predict_proba(X), model.predict_proba(X))


def test_minus_one_and_plus_one_are_two_classes(model):
    signs = np.where(y < 5, -1, 1)
    assert model.fit(X, signs).classes_.tolist() == [-1, 1]
    assert 0.85 < model.score(X, signs) == (model.predict(X) == signs).mean()


@pytest.mark.parametrize("copies", [1, 4])
def test_a_tables_units_do_not_matter(copies):
    rows, wine = load_wine(return_X_y=True)
    rows = np.tile(rows, copies)  # with four, it is as wide as a small embedding
    labels = np.where(np.isin(np.arange(178), [0, 1, 70, 71, 150, 151]), wine, -1)
    units = 10.0 ** np.random.default_rng(0).integers(-4, 5, rows.shape[1])
    model = ca.XCAClassifier().fit(rows, labels)
    scaled = make_pipeline(StandardScaler(), ca.XCAClassifier(lift=True)).fit(rows * units, labels)
    assert model.lifted_ and model.score(rows, wine) > 0.85
    np.testing.assert_allclose(scaled.predict_proba(rows * units), model.predict_proba(rows), 1e-6)


def test_an_embeddings_offset_and_scale_do_not_matter(model):
    expected = model.fit(X, FEW).predict_proba(X)
    moved = 1e-5 * X + 3
    np.testing.assert_allclose(model.fit(moved, FEW).predict_proba(moved), expected, atol=1e-6)
    assert not model.lifted_


@pytest.mark.parametrize("lift", [False, True])
def test_probabilities_far_from_the_data(model, lift):
    model.set_params(lift=lift).fit(X / 1e6, FEW)
    found = model.predict_proba([np.full(64, v) for v in (0, -1e3, 1e300)] + [X.mean(0) / 1e6])
    assert (found > 0).all() and np.allclose(found.sum(1), 1)


def test_repeated_rows_do_not_cut_the_spread_short():
    once = ca.XCAClassifier().fit(X, FEW).score(X, y)
    assert ca.XCAClassifier().fit(X, FEW, Q=np.tile(X, (2, 1))).score(X, y) > once - 0.05


def test_a_width_fits_what_the_exact_model_refuses():
    many = np.tile(X, (40, 1)) + np.random.default_rng(0).normal(size=(20_000, 64))
    with ca.memory_budget("50MB"):
        with pytest.raises(MemoryError, match="Set a width"):
            ca.XCAClassifier().fit(X, FEW, Q=many)
        assert ca.XCAClassifier(200, random_state=0).fit(X, FEW, Q=many).score(X, y) > 0.75


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.full(500, -1), "0 class"),
        (np.where(FEW == 3, 3, -1), "1 class"),
        (np.where(FEW < 0, np.nan, FEW), "490 labels that are empty"),
        ([*WORDS, *[""] * 490], "mark an unlabelled row with -1"),
        ([*WORDS, *[None] * 490], "mark an unlabelled row with -1"),
        (pd.Series([*WORDS, *[None] * 490], dtype="string"), "mark an unlabelled row with -1"),
        (np.array(["a", 2] * 250, object), "all text or all numbers"),
        (y + 0.5, "continuous"),
        (FEW.astype(np.uint8), "what -1 becomes in uint8"),
    ],
)
def test_bad_labels_are_named_and_lose_nothing(labels, message):
    model = ca.XCAClassifier().fit(X[:50], y[:50])
    before = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.fit(X, labels)
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_fill_value_is_pointed_out():
    filled = X.copy()
    filled[7, 20] = -999_999
    with pytest.warns(UserWarning, match="column 20 of Q holds -999999"):
        ca.XCAClassifier().fit(X[:10], y[:10], Q=filled)


def test_other_bad_input():
    for settings in ({"attention_power": -1}, {"rounds": 0.5}, {"width": 1}, {"lift": "yes"}):
        with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
            ca.XCAClassifier(**settings).fit(X, FEW)
    with pytest.raises(ValueError, match="Q must be"):
        ca.XCAClassifier().fit(X, y, Q=X[:, :5])
    with pytest.raises(ValueError, match="all rows are the same"):
        ca.XCAClassifier().fit(0 * X, FEW)
