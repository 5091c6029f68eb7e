"""`XCAClassifier`: its equations, scikit-learn's conventions, and what unlabelled rows do to it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy import sparse
from sklearn.datasets import load_digits, load_iris, load_wine, make_circles, make_moons
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils.estimator_checks import parametrize_with_checks

import chanattn_mini as ca
from chanattn_mini.estimators import classifier, neighbours

DIGITS, DIGIT = load_digits(return_X_y=True)
X, y = DIGITS[:500], DIGIT[:500]
FEW = np.where(np.arange(len(y)) < 10, y, np.nan)  # one label for each digit
WORDS = np.array(["None", "one", "two", "three", "four", "five", "six", "seven", "eight", "NA"])
CPU = torch.device("cpu")


@parametrize_with_checks([ca.XCAClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture
def model(device):
    return ca.XCAClassifier(device=device)


def mixture(seed, n=900):
    random, classes = np.random.default_rng(seed), np.arange(n) % 5
    return 0.35 * random.normal(size=(5, 128))[classes] + random.normal(size=(n, 128)), classes


def test_without_attention_and_guesses_it_is_kernel_ridge_regression(model):
    model.set_params(attention_power=0, rounds=0, scale=False).fit(X[:30], y[:30], Q=X[30:])
    z = X - X[:30].mean(0)
    height = 2 * np.median(np.linalg.norm(z[:30], axis=1))
    points = normalize(np.column_stack([z, np.full(500, height)]))
    K = ca.relu_kernel(points, points[:30]).numpy()
    peer = KernelRidge(alpha=model.alpha / 5**1.5, kernel="precomputed").fit(
        K[:30], np.eye(10)[y[:30]] - 0.1
    )
    found = normalize(model.decision_function(X))
    np.testing.assert_allclose(found, normalize(peer.predict(K)), atol=1e-3)


def test_the_neighbours_are_scikit_learns():
    points = normalize(np.random.default_rng(0).normal(size=(200, 8)))
    peer = NearestNeighbors(n_neighbors=30, metric="cosine").fit(points)
    new = normalize(points + 0.1)
    for rows, expected in ((points, peer.kneighbors()), (new, peer.kneighbors(new))):
        np.testing.assert_allclose(neighbours.nearest(rows, points, CPU), expected, atol=1e-12)


def test_on_a_ring_the_spread_is_the_solution_of_poissons_equation():
    """Between a source and a sink, the potential of a walk on a ring is linear."""
    ring = sparse.csr_array(np.roll(np.eye(21), 1, 1) + np.roll(np.eye(21), -1, 1)) / 2
    Y = np.zeros((21, 2))
    Y[0, 0] = Y[10, 1] = 1
    U = neighbours.spread(ring, Y, 2000)[:, 0]
    degree = 1 + 2 * neighbours.ONE_WAY
    currents = 0.5 / degree * np.array([-11, 10]) / 21  # each arc's share, by Ohm's law
    np.testing.assert_allclose(np.diff(U[2:9]), 2 * currents[0], rtol=1e-3)
    np.testing.assert_allclose(np.diff(U[12:20]), 2 * currents[1], rtol=1e-3)


def test_attention_adds_to_self_training(model):
    helped = model.fit(X, FEW).score(X[10:], y[10:])
    assert helped > model.set_params(attention_power=0).fit(X, FEW).score(X[10:], y[10:]) + 0.05


def spirals(n):
    random, arm = np.random.default_rng(0), np.arange(n) % 2
    t = 8 * np.sqrt(random.uniform(0.05, 1, n))
    rows = t[:, None] * np.column_stack([np.cos(t + np.pi * arm), np.sin(t + np.pi * arm)])
    return rows + 0.15 * random.normal(size=(n, 2)), arm


@pytest.mark.parametrize(
    "data",
    [
        make_moons(500, noise=0.07, random_state=0),
        make_circles(500, noise=0.04, factor=0.5, random_state=0),
        make_moons(5000, noise=0.07, random_state=20),  # a label lies at the end of its moon
        spirals(3000),
    ],
)
def test_one_label_each_tells_separated_shapes_apart(model, data, monkeypatch):
    monkeypatch.setattr(classifier, "LANDMARKS", 200)
    rows, shape = data
    first = np.unique(shape, return_index=True)[1]
    assert model.fit(rows[first], [0, 1], Q=rows[:-100]).score(rows, shape) > 0.98


def test_q_is_the_same_as_missing_labels_and_both_are_transduced(model):
    marked = model.fit(X, FEW).predict_proba(X)
    np.testing.assert_allclose(model.fit(X[:10], y[:10], Q=X[10:]).predict_proba(X), marked, 1e-6)
    wrong = np.r_[y[:49], (y[49] + 1) % 10]
    model.fit(X[:50], wrong, Q=X[50:])
    assert model.transduction_.tolist() == [*wrong, *model.predict(X[50:])]


def test_block_sizes_change_nothing(model):
    whole = model.fit(X, FEW).predict_proba(X)
    with ca.memory_budget("20MB"):
        np.testing.assert_allclose(model.fit(X, FEW).predict_proba(X), whole, atol=1e-5)


@pytest.mark.parametrize("shots", [1, 5])
def test_the_probabilities_are_about_as_sure_as_they_are_right(model, shots):
    chances = model.fit(X[: 10 * shots], y[: 10 * shots], Q=X[50:]).predict_proba(X[50:])
    assert -0.2 < chances.max(1).mean() - (chances.argmax(1) == y[50:]).mean() < 0.05


def test_one_label_a_class_gives_modest_probabilities(model):
    gaps, losses, classes = [], [], np.arange(200) % 2
    for seed in range(12):
        rows = np.random.default_rng(seed).normal(size=(200, 8)) + seed / 12 * classes[:, None]
        chances = model.fit(rows[:2], classes[:2], Q=rows[2:]).predict_proba(rows)
        gaps.append(chances.max(1).mean() - (chances.argmax(1) == classes).mean())
        losses.append(log_loss(classes, chances))
    assert abs(np.mean(gaps)) < 0.12 and np.mean(losses) < 1.02 * np.log(2)


def test_a_rare_class_does_not_take_over_the_pool(model):
    rare, scores = np.arange(300) < 15, []
    for seed in range(4):
        rows = np.random.default_rng(seed).normal(size=(300, 5)) + 6 / 5**0.5 * rare[:, None]
        scores.append(model.fit(rows[13:17], rare[13:17], Q=rows).score(rows, rare))
    assert np.mean(scores) > 0.95


def test_a_sparse_pool_beside_dense_rows_is_the_dense_pool(model):
    rows, wine = load_wine(return_X_y=True)
    expected = model.fit(rows[::20], wine[::20], Q=rows).predict_proba(rows)
    model.fit(rows[::20], wine[::20], Q=sparse.csr_matrix(rows))
    np.testing.assert_allclose(model.predict_proba(rows), expected)


def test_a_large_fit_under_autocast_is_the_plain_one(model, device, monkeypatch):
    monkeypatch.setattr(classifier, "LANDMARKS", 20)
    rows = np.random.default_rng(0).normal(size=(10_001, 4))
    expected = model.set_params(attention_power=0).fit(rows[:2], [0, 1], Q=rows).predict_proba(rows)
    with torch.autocast(device.type):
        found = model.fit(rows[:2], [0, 1], Q=rows).predict_proba(rows)
    np.testing.assert_allclose(found, expected, atol=1e-6)


POOLS = {
    "shifted": lambda Q, random: Q + random.normal(size=128),
    "noise": lambda Q, random: random.normal(size=Q.shape),
    "other classes": lambda Q, random: Q[:, random.permutation(128)],
    "one class": lambda Q, random: Q[::5],
    "other units": lambda Q, random: Q * 10 ** random.uniform(-2, 2, 128),
}


@pytest.mark.filterwarnings("ignore:Q is left out")
@pytest.mark.parametrize("shots", [2, 5])
@pytest.mark.parametrize("kind", POOLS)
def test_a_misleading_pool_costs_little(model, kind, shots):
    costs = []
    for seed in range(8):
        (rows, classes), n = mixture(seed), 5 * shots
        Q = POOLS[kind](rows[25:225], np.random.default_rng([seed, 1]))
        alone, pooled = (
            model.fit(rows[:n], classes[:n], Q=pool).score(rows[400:], classes[400:])
            for pool in (None, Q)
        )
        costs.append(alone - pooled)
    assert np.median(costs) < 0.03 and np.mean(costs) < 0.06  # one draw can lose 15 points


def test_an_irrelevant_category_does_no_harm(model):
    rows = np.column_stack([DIGITS, np.eye(100)[np.random.default_rng(0).integers(100, size=1797)]])
    test = rows[600:], DIGIT[600:]
    peer = LogisticRegression(max_iter=500).fit(rows[:50], y[:50]).score(*test)
    assert model.fit(rows[:50], y[:50], Q=rows[50:600]).score(*test) > peer


@pytest.mark.parametrize("Q", [None, DIGITS[1000:1300]])
def test_many_labels_for_one_class_do_not_hurt_the_others(model, Q):
    def accuracy(eights):
        rows = np.r_[:20, 20 + np.flatnonzero(DIGIT[20:1000] == 8)[:eights]]
        found = model.fit(DIGITS[rows], DIGIT[rows], Q=Q).predict(DIGITS[1300:])
        return balanced_accuracy_score(DIGIT[1300:], found)

    assert accuracy(90) > accuracy(0) - 0.03


@pytest.mark.parametrize("columns", [31, 32, 200])
def test_classes_may_differ_in_level_alone(model, columns):
    level = np.arange(600) % 5
    rows = np.random.default_rng(0).normal(size=(600, columns)) + 2 * level[:, None]
    assert model.fit(rows[:250], level[:250]).score(rows[250:], level[250:]) > 0.96


def test_a_tables_units_and_wild_values_do_not_matter(model):
    rows, wine = load_wine(return_X_y=True)
    labels = np.where(np.arange(178) % 12 == 0, wine, None)
    clean = model.fit(rows, labels).predict(rows)
    assert (clean == wine).mean() > 0.88
    moved = rows * 10.0 ** np.random.default_rng(0).integers(-4, 5, 13) + 7
    assert (model.fit(moved, labels).predict(moved) == clean).mean() > 0.98
    filled = rows.copy()
    filled[[0, 5, 70, 71, 150], 6] = -12345  # the first has a label
    assert model.fit(filled, labels).score(filled, wine) > (clean == wine).mean() - 0.03


def documents(n=600):
    """Short documents on four topics, as TF-IDF."""
    random, topic = np.random.default_rng(0), np.arange(n) % 4
    words = random.dirichlet(np.full(2000, 0.05), 4) + random.dirichlet(np.full(2000, 0.05))
    counts = [random.multinomial(12, words[k] / 2) for k in topic]
    return TfidfTransformer().fit_transform(counts), topic


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.coo_array, lambda rows: rows.toarray()])
def test_sparse_text(model, form, tmp_path):
    rows, topic = documents()
    test = rows[400:], topic[400:]
    peer = LogisticRegression(C=100).fit(rows[:12], topic[:12]).score(*test)
    assert model.fit(form(rows[:12]), topic[:12]).score(*test) > peer - 0.05
    assert model.fit(form(rows[:12]), topic[:12], Q=form(rows[12:400])).score(*test) > peer + 0.1
    ca.save(model, tmp_path / "model")
    found = ca.load(tmp_path / "model").predict_proba(test[0].toarray())
    np.testing.assert_allclose(found, model.predict_proba(test[0]))


def test_sparse_rows_are_never_made_dense(model):
    rows, topic = documents(200)
    rows.resize(200, 2_000_000)
    with ca.memory_budget("20MB"):
        assert model.fit(rows[:20], topic[:20], Q=rows[20:]).score(rows, topic) > 0.8


def test_more_rows_than_the_basis_holds(model, monkeypatch):
    monkeypatch.setattr(classifier, "LANDMARKS", 100)
    assert model.fit(X[:300], y[:300], Q=X[300:400]).score(X[400:], y[400:]) > 0.88
    assert len(model.supervised_["basis"]) == 200


@pytest.mark.parametrize("gap", [None, np.nan])
@pytest.mark.parametrize("form", [list, lambda v: np.array(v, object), pd.Series, pd.Categorical])
def test_text_labels(model, form, gap, tmp_path):
    labels = form([*WORDS.tolist(), *[gap] * 90])
    expected = WORDS[model.fit(X[:100], FEW[:100]).predict(X).astype(int)]
    model.fit(X[:100], labels)
    assert model.classes_.tolist() == sorted(WORDS) and model.score(X[:100], labels) == 1
    ca.save(model, tmp_path / "model")
    for copy in (model, ca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.predict(X).tolist() == expected.tolist()


def test_whole_numbers_with_gaps_stay_whole(model):
    assert model.fit(X[:50], pd.Series(FEW[:50]).astype("Int64")).predict(X).dtype.kind == "i"


def test_minus_one_is_never_guessed_at(model):
    rows, species = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="label -1.*None or NaN.*check_labels=False"):
        model.fit(rows, species - 1)
    with pytest.raises(ValueError, match="label -1"):
        model.fit(rows, species).score(rows, np.where(species, species, -1))
    assert model.fit(rows, np.where(species, 1, -1)).classes_.tolist() == [-1, 1]
    model.set_params(check_labels=False).fit(rows, species - 1)
    assert 0.95 < model.score(rows, species - 1) == (model.predict(rows) == species - 1).mean()


@pytest.mark.parametrize("scoring", [None, "neg_log_loss"])
def test_a_search_divides_the_labelled_rows_alone(scoring):
    rows, wine = load_wine(return_X_y=True)
    known = np.array([0, 1, 70, 71, 150, 151])
    labels = np.where(np.isin(range(178), known), wine, np.nan)
    held = [known[part] for _, part in StratifiedKFold(2).split(known, labels[known])]
    cv = [(np.setdiff1d(range(178), part), part) for part in held]
    pipeline = make_pipeline(StandardScaler(), ca.XCAClassifier())
    grid = {"xcaclassifier__rounds": [0, 3]}
    search = GridSearchCV(pipeline, grid, cv=cv, scoring=scoring, error_score="raise")
    scores = search.fit(rows, labels).cv_results_["mean_test_score"]
    assert (scores > (-np.log(3) if scoring else 0.6)).all()


def test_q_passes_through_scikit_learns_wrappers(model):
    rows, moon = make_moons(200, noise=0.05, random_state=0)
    few = np.r_[np.flatnonzero(moon == 0)[:4], np.flatnonzero(moon)[:4]]
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(Q=True)
        for wrapper in (
            Pipeline([("scale", StandardScaler()), ("model", model)], transform_input=["Q"]),
            OneVsRestClassifier(model),
            BaggingClassifier(model, 3, bootstrap=False),
        ):
            assert wrapper.fit(rows[few], moon[few], Q=rows).score(rows, moon) > 0.98
        found = cross_val_predict(model, rows[few], moon[few], cv=2, params={"Q": rows})
    assert found.tolist() == moon[few].tolist()


def test_a_pool_that_is_not_used_is_not_stored(model):
    rows, classes = mixture(0)
    model.set_params(attention_power=0, rounds=0).fit(rows[:100], classes[:100], Q=rows[100:300])
    assert model.attention_share_ == 0 and len(pickle.dumps(model)) < 1.2 * rows[:100].nbytes
    assert model.transduction_[100:].tolist() == model.predict(rows[100:300]).tolist()


@pytest.mark.parametrize("scale", [False, True])
def test_probabilities_far_from_the_data(model, scale):
    model.set_params(scale=scale, allow_outliers=True).fit(X / 1e6, FEW)
    found = model.predict_proba([np.full(64, v) for v in (0, -1e3, 1e300)] + [X.mean(0) / 1e6])
    assert (found > 0).all() and np.allclose(found.sum(1), 1)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_copies_are_no_new_evidence(model, form):
    once = model.fit(form(X[:30]), y[:30], Q=form(X[30:150])).predict_proba(X)
    model.fit(form(X[:30].repeat(3, 0)), y[:30].repeat(3), Q=form(X[:150].repeat(40, 0)))
    np.testing.assert_allclose(model.predict_proba(X), once)
    assert model.transduction_[90::40].tolist() == once[:150].argmax(1).tolist()


def test_equal_rows_with_other_labels_take_the_usual_one(model):
    rows = np.eye(3).repeat(10, 0)
    assert (
        model.fit(rows, [*"aaaaaaaaab", *"bbbbbbbbba", *"b" * 9, "c"]).score(rows[::10], [*"abb"])
        == 1
    )


def test_irrelevant_categories_do_not_cut_the_graph(model):
    random, (rows, wine) = np.random.default_rng(0), load_wine(return_X_y=True)
    categories = [np.eye(k)[random.integers(k, size=178)] for k in (4, 2)]
    labels = np.where(np.arange(178) % 18 == 0, wine, None)
    plain, wider = (
        model.fit(A, labels).score(A, wine) for A in (rows, np.hstack([rows, *categories]))
    )
    assert wider > plain - 0.04


def test_a_table_of_few_distinct_rows(model):
    bits = np.random.default_rng(0).integers(2, size=(400, 2))
    labels = np.where(np.arange(400) < 12, bits[:, 0], None)
    assert model.fit(bits, labels).score(bits, bits[:, 0]) == 1


def test_the_memory_check_counts_the_classes(model):
    with ca.memory_budget("20MB"):
        model.fit(X, y)
        with pytest.raises(MemoryError, match="500 rows of 500 classes"):
            model.fit(X, np.arange(500))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.full(500, np.nan), "0 class"),
        (np.where(FEW == 3, 3, None), "1 class"),
        (np.array([*WORDS, *[-1] * 490]), "label '-1'"),
        (np.array([*WORDS, *[np.nan] * 490]), "label 'nan'"),
        (np.array([*WORDS, *[" "] * 490]), "label ''"),
        (np.nan_to_num(FEW, nan=255).astype(np.uint8), "label 255"),
        (np.array(["a", 2] * 250, object), "all text or all numbers"),
        (y + 0.5, "continuous"),
        (y[1:], "inconsistent numbers"),
    ],
)
def test_bad_labels_are_named_and_lose_nothing(model, labels, message):
    before = model.fit(X[:50], y[:50]).predict(X)
    with pytest.raises(ValueError, match=message):
        model.fit(X, labels)
    np.testing.assert_array_equal(model.predict(X), before)


def test_other_bad_input():
    for name, value in ("attention_power", 1), ("rounds", 0.5), ("alpha", 0), ("scale", "yes"):
        with pytest.raises((ValueError, TypeError), match=name):
            ca.XCAClassifier(**{name: value}).fit(X, FEW)
    with pytest.raises(TypeError, match="attention_power"):
        ca.XCAClassifier(attention_power=False).fit(X, FEW)  # though False == 0
    with pytest.raises(ValueError, match="Q must be"):
        ca.XCAClassifier().fit(X, y, Q=X[:, :5])
    with pytest.raises(ValueError, match="all rows are the same"):
        ca.XCAClassifier().fit(0 * X, FEW)
