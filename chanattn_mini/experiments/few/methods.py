"""The methods that meet on an episode. Each returns the class that it gives every query."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.linalg import solve
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier
from torch import Tensor

from ...estimators.classifier import XCAClassifier
from ...estimators.softmax import most_confident
from ...networks.modules import XCANetwork
from ...networks.training import train
from ...theory.sphere import sample_weights
from .episodes import Episode

WIDTH = 1000  # of the real networks


def centred_kernel(e: Episode) -> Tensor:
    """The kernel of the ReLU features less their mean over Q."""
    K = e.kernel - e.kernel[: e.N].mean(0)
    return K - K.mean(1, keepdim=True)


def top_share(e: Episode) -> float:
    """The share of the energy of Q's true labels that lies in centred A's top ``ways`` channels."""
    top = torch.linalg.eigh(centred_kernel(e)[: e.N])[1][:, -e.ways :].cpu().numpy()
    labels = np.append(e.y, e.hidden)[:, None] == np.arange(e.ways)
    energy = labels - labels.mean(0)
    return float(np.square(top.T @ energy).sum() / np.square(energy).sum())


def closed_form(e: Episode, power: float, steps: float, center: bool = False) -> np.ndarray:
    """Gradient descent at infinite width and the rate 1/λ₁. 2p must be a whole number."""
    K = centred_kernel(e) if center else e.kernel
    columns = K[:, : e.n]
    for _ in range(round(2 * power)):
        columns = K @ columns[: e.N] / e.N
    values, vectors = torch.linalg.eigh(columns[: e.n])
    ratios = (values / values[-1]).clamp(1e-14, 1)
    gains = -torch.expm1(steps * torch.log1p(-ratios)) / ratios
    scores = columns[e.N :] @ (vectors * gains) @ vectors.T @ K.new_tensor(e.targets)
    return scores.argmax(1).cpu().numpy()


def network(e: Episode, power: float, steps: int, center: bool = False) -> np.ndarray:
    """A real network, with both layers trained at the stable rate."""
    points = torch.as_tensor(e.points, dtype=torch.float32, device=e.device)
    W0 = sample_weights(WIDTH, points.shape[1], seed=0, dtype=points.dtype, device=e.device)
    net = XCANetwork(W0, points[: e.N], power=power, center=center, outputs=e.ways)
    train(net, points[: e.n], points.new_tensor(e.targets), steps=steps, record=(), progress=False)
    return net(points[e.N :]).argmax(1).cpu().numpy()


def classifier(e: Episode, **settings: Any) -> np.ndarray:
    """`XCAClassifier`, on the rows as they come."""
    model = XCAClassifier(**settings, device=e.device)
    return model.fit(np.concatenate([e.X, e.unlabelled]), e.marked).predict(e.queries)


def soft_k_means(e: Episode, rounds: int, sharpness: float = 1, unit: bool = False) -> np.ndarray:
    """Ren and others' refinement of the class means; with no rounds, the nearest centroid.

    ``unit`` puts the means back on the sphere.
    """
    weights = np.eye(e.ways)[e.marked] * (e.marked >= 0)[:, None]
    for _ in range(rounds + 1):
        means = weights.T @ e.points[: e.N] / weights.sum(0)[:, None]
        if unit:
            means /= np.linalg.norm(means, axis=1, keepdims=True)
        scores = 2 * e.points @ means.T - np.square(means).sum(1)
        weights[e.n :] = softmax(sharpness * scores[e.n : e.N], axis=1)
    return scores[e.N :].argmax(1)


def confident_rows(
    e: Episode, sharpness: float, ridge: float, rounds: int, share: float
) -> np.ndarray:
    """Self-training on each class's most confident rows, up to a ``share`` of the unlabelled.

    The learner is ridge regression with the kernel exp(sharpness · (⟨x, q⟩ − 1)).
    """
    K = np.exp(sharpness * (e.cosines - 1))
    known = np.eye(e.ways)[e.marked] * (e.marked >= 0)[:, None]
    for done in range(1, rounds + 2):
        used = np.flatnonzero(known.any(1))
        gram = K[np.ix_(used, used)] + ridge * np.eye(len(used))
        scores = K[:, used] @ solve(gram, known[used] - 1 / e.ways, assume_a="pos")
        count = round(share * done / rounds * (e.N - e.n) / e.ways)
        known[e.n :] = most_confident(torch.from_numpy(scores[e.n : e.N]), count).numpy()
    return scores[e.N :].argmax(1)


def _scikit(model: Any, e: Episode, rows: int) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # a limit on the rounds is one of the settings
        return model.fit(e.points[:rows], e.marked[:rows]).predict(e.points[e.N :])


def logistic(e: Episode, C: float) -> np.ndarray:
    """Logistic regression on the labelled rows."""
    return _scikit(LogisticRegression(C=C), e, e.n)


def label_spreading(e: Episode, graph: dict[str, Any], alpha: float, rounds: int) -> np.ndarray:
    """scikit-learn's ``LabelSpreading``."""
    return _scikit(LabelSpreading(**graph, alpha=alpha, max_iter=rounds), e, e.N)


def self_training(e: Episode, C: float, rule: dict[str, Any], rounds: int) -> np.ndarray:
    """scikit-learn's ``SelfTrainingClassifier``, around logistic regression with even classes."""
    learner = LogisticRegression(C=C, class_weight="balanced")
    return _scikit(SelfTrainingClassifier(learner, **rule, max_iter=rounds), e, e.N)


_STEPS = [30, 1, 3, 10, 100, 1e3, 1e6, 1e9]
_GRAPHS: list[dict[str, Any]] = [{"gamma": gamma} for gamma in (10, 3, 5, 7, 14, 20, 30)]
_GRAPHS += [{"kernel": "knn", "n_neighbors": k} for k in (10, 15, 25)]
_RULES: list[dict[str, Any]] = [{"criterion": "k_best", "k_best": k} for k in (120, 70, 180)]
_RULES += [{"threshold": threshold} for threshold in (0.3, 0.5)]

# Each method, and the values among which its settings are searched, starting from the first.
METHODS: dict[str, tuple[Callable[..., np.ndarray], dict[str, list[Any]]]] = {
    "vanilla": (partial(closed_form, power=0), {"steps": _STEPS}),
    "printed": (partial(closed_form, power=1), {"steps": _STEPS}),
    "centred": (partial(closed_form, center=True), {"power": [1, 0.5, 1.5, 2], "steps": _STEPS}),
    "no_attention": (partial(classifier, attention_power=0), {}),
    "no_guesses": (partial(classifier, rounds=0), {}),
    "classifier": (classifier, {}),
    "centroid": (partial(soft_k_means, rounds=0), {"unit": [True, False]}),
    "logistic": (logistic, {"C": [1, 0.01, 100, 1e4]}),
    "soft_k_means": (
        soft_k_means,
        {"rounds": [2, 1, 3, 4, 6, 10], "sharpness": [10, 2, 5, 20, 50], "unit": [True, False]},
    ),
    "confident_rows": (
        confident_rows,
        {
            "sharpness": [3, 0.3, 1, 6, 10, 15, 25],
            "rounds": [3, 1, 2, 5, 8, 12],
            "share": [0.65, 0.35, 0.5, 0.8, 1],
            "ridge": [3, 0.03, 0.3, 1, 10, 100],
        },
    ),
    "label_spreading": (
        label_spreading,
        {
            "alpha": [0.8, 0.2, 0.5, 0.65, 0.9, 0.95, 0.99],
            "graph": _GRAPHS,
            "rounds": [30, 3, 10, 100],
        },
    ),
    "self_training": (
        self_training,
        {"C": [0.1, 0.01, 1, 10], "rule": _RULES, "rounds": [2, 1, 3]},
    ),
}
BASELINES = tuple(METHODS)[tuple(METHODS).index("centroid") :]
