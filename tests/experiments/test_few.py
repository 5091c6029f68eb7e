"""The few-label studies: what an episode holds, and each method against an independent one."""

import functools

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import NearestCentroid

import chanattn_mini as ca
from chanattn_mini.experiments.few import episodes, methods, studies
from chanattn_mini.experiments.few.episodes import CLASSES, Episode, load_classes

DIGITS = load_classes("digits", "digits", "val")
# Rows that name themselves: their class, and their place in it.
NAMED = [np.column_stack([np.full(300, k), np.arange(300)]) for k in range(12)]


def rows(array):
    return set(map(tuple, array.tolist()))


@pytest.mark.parametrize("condition", episodes.CONDITIONS)
def test_queries_reach_q_only_in_the_transductive_case(condition):
    e = Episode(NAMED, 0, shots=2, condition=condition)
    assert len(rows(e.queries)) == 75 and not rows(e.X) & (rows(e.queries) | rows(e.unlabelled))
    assert len(rows(e.queries) & rows(e.unlabelled)) == (75 if condition == "transductive" else 0)
    classes = e.X[::2, 0]
    assert (classes[e.answers] == e.queries[:, 0]).all() and (classes[e.y] == e.X[:, 0]).all()
    counts = [(e.unlabelled[:, 0] == k).sum() for k in classes]
    if condition == "skewed":
        assert sum(counts) == 250 and np.ptp(counts) > 20
    else:
        assert counts == [{"balanced": 50, "distractors": 30, "transductive": 65}[condition]] * 5
    assert len(set(e.unlabelled[:, 0])) == (10 if condition == "distractors" else 5)


def test_the_halves_share_nothing(monkeypatch):
    other = load_classes("digits", "digits", "test")
    assert sum(map(len, DIGITS + other)) == 1797
    assert not rows(np.concatenate(DIGITS)) & rows(np.concatenate(other))
    names = sorted(["n00000000", *CLASSES["val"].split(), *CLASSES["test"].split()])
    labels = np.arange(37).repeat(3)
    monkeypatch.setattr(episodes, "load_images", lambda *_, size: (labels[:, None], labels, names))
    val, test = (rows(np.concatenate(load_classes("", "pixels", half))) for half in CLASSES)
    assert (len(val), len(test), len(val | test | {(0,)})) == (16, 20, 37)


def test_too_few_rows_are_refused():
    with pytest.raises(ValueError, match="needs 5 classes of 116 rows"):
        Episode(DIGITS, 0, unlabelled=100)


@pytest.mark.parametrize(("power", "steps"), [(0, 5), (0.5, 100), (1, 1000)])
def test_the_closed_form_is_the_packages(power, steps):
    e = Episode(DIGITS, 1, shots=2)
    kernel = functools.partial(ca.attention_kernel, Q=e.points[: e.N], power=power)
    path = ca.spectral_path(kernel, e.points[: e.n], e.targets)
    expected = path.predict(e.points[e.N :], steps).argmax(1)
    assert methods.closed_form(e, power, steps).tolist() == expected.tolist()


def test_a_wide_centred_network_follows_its_closed_form(monkeypatch, device):
    monkeypatch.setattr(methods, "WIDTH", 8000)
    e = Episode(DIGITS, 2, device=device)
    real, limit = (f(e, 1, 30, center=True) for f in (methods.network, methods.closed_form))
    assert (real == limit).mean() > 0.9


def test_the_baselines_are_what_they_are_called():
    e = Episode(DIGITS, 3, shots=3)
    X, queries = e.points[: e.n], e.points[e.N :]
    with pytest.warns(UserWarning, match="zero standard deviation"):
        centroids = NearestCentroid().fit(X, e.y)
    assert (methods.soft_k_means(e, 0) == centroids.predict(queries)).all()
    hard = KMeans(5, init=centroids.centroids_).fit(e.points[: e.N])
    assert (methods.soft_k_means(e, 20, sharpness=1e4) == hard.predict(queries)).mean() > 0.95
    ridge = KernelRidge(alpha=0.3, kernel="rbf", gamma=3 / 2).fit(X, e.targets)
    assert (methods.confident_rows(e, 3, 0.3, 2, 0) == ridge.predict(queries).argmax(1)).all()


def test_the_top_share_runs_from_chance_to_one():
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(5, 70, 40, generator=random).numpy()
    apart = noise + 100 * np.eye(5, 40)[:, None]
    assert methods.top_share(Episode(list(apart), 0)) > 0.99
    assert methods.top_share(Episode(list(noise), 0)) < 3 * 5 / 255


def test_the_search_climbs_a_ridge_and_scores_each_setting_once():
    calls = []

    def score(a, b):
        calls.append((a, b))
        return -((a - b) ** 2) + 3 * min(a, b + 1) + b

    found = studies.search(score, {"a": [0, 1, 2], "b": [0, 1, 2]}, sweeps=3)
    assert found["best"] == {"a": 2, "b": 2} and len(calls) == len(set(calls)) == len(
        found["tried"]
    )


def test_a_cell_on_the_digits_reruns_to_the_recorded_value(device):
    key, record = {"seed": 0, "case": "digits, skewed"}, ca.load_record("few_labels")
    fresh = ca.run_study("few_labels", "paper", data="digits", device=device, **key)
    for method in methods.METHODS:
        assert fresh.array(method, **key) == pytest.approx(record.array(method, **key), abs=0.3)
