"""A classifier for few labels and many unlabelled rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d

from .._core.checks import as_count, as_real, check_choice
from .._core.memory import require
from . import rules
from ._stored import format_2_logits
from .base import RandomState, SphereEstimator, plain, setting
from .neighbours import NEIGHBOURS, attention, nearest, spread
from .network import KernelRidge, bounded, fit_scaling, network_scores, place, stack

LANDMARKS = 1000  # the most rows in the networks' basis; up to twice as many if they have labels
GUESSES = 5.0  # all the guesses for one class count as this many labels
SEPARATED = 5e-4  # classes are apart if a smaller share of their attention goes to other classes
FOLDS = 3
PRIOR_MEAN = 3.3  # of the scores' total weight, over √log(classes + 1)
PRIOR_SD = 2.0  # of each weight, in that unit
TYPICAL = 0.9  # the most trust that one label for each of two classes earns


@dataclass(eq=False, repr=False, kw_only=True)
class XCAClassifier(ClassifierMixin, SphereEstimator):
    """A semi-supervised classifier: label propagation on a neighbour graph, then self-training.

    Every row attends to its nearest rows, and the powers of that attention matrix carry the labels
    along the clusters. This gives each unlabelled row a guess, on which a ReLU network is trained.
    The logits are a weighted sum of three scores: the network fitted to the labels alone, the
    network fitted to the guesses too, and attention's average of the neighbours' guesses.

    With two or more labels in a class, cross-validation sets the three weights. That calibrates the
    probabilities, and turns down unlabelled rows that mislead. The fewer the labels, the more of a
    uniform guess is mixed in. Every class counts the same, however many labels it has, and equal
    rows count once. The fitted model holds its rows.

    Args:
        attention_power: The highest power of the attention matrix: how many steps a label travels.
            0 turns off attention, and leaves self-training.
        sharpness: Of the softmax, relative to the distance to a row's 30th neighbour.
        rounds: Of training on the guesses; 0 for none.
        alpha: The network's ridge, relative to the size of its kernel's non-linear part.
        scale: Give the columns the same spread. Set it to ``False`` if their sizes mean something,
            as after PCA. Sparse rows and rows of unit length are never rescaled.
        check_labels: Refuse labels such as −1, ``""`` and ``"nan"``, which may mark unlabelled
            rows. ``False`` makes them classes. The pair −1 and +1 is always two classes.
        allow_outliers: Accept a fill code, such as −9999, that lies far outside its column.
        random_state: Picks the network's basis, if there are more than 1,000 rows.
        device: Where to find neighbours and fit the networks.

    Attributes:
        classes_: The labels, sorted.
        transduction_: A label for each row of ``X`` and then of ``Q``: its own, or the prediction.
        score_weights_: The weights of the three scores, in the order above.
        attention_share_: The share of the last two in that total: the trust in unlabelled rows.
        uniform_share_: The share of the uniform guess in the probabilities.

    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> XCAClassifier().fit(X[:10], y[:10], Q=X[10:]).score(X[10:], y[10:]) > 0.75
    True
    """

    attention_power: int = setting(300, as_count, unless=[0], minimum=2)
    sharpness: float = setting(13.0, as_real)
    rounds: int = setting(3, as_count)
    alpha: float = setting(0.1, as_real)
    scale: bool = setting(True, check_choice, choices=(True, False))
    check_labels: bool = setting(True, check_choice, choices=(True, False))
    random_state: RandomState = 0

    def fit(self, X: Any, y: Any, Q: Any = None) -> Self:
        """Fit to dense or sparse rows (n, d) and labels (n,), which are whole numbers or text.

        The rows of ``Q`` are unlabelled, and so are those of ``X`` whose label is None or NaN. A
        ``Q`` in other units than ``X``, as a ``Pipeline`` leaves it, is left out with a warning.
        """
        return self._fit_copy(X, y, Q)

    def _fit(self, X: Any, y: Any, Q: Any) -> None:
        rules.refuse_reordered(X, y=y)
        X, Q = self._read(X, reset=True), self._read_unlabelled(Q)
        labels, known = read_labels(y)
        check_consistent_length(X, known)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if self.check_labels:
            rules.refuse_ambiguous(self.classes_)
        if len(self.classes_) < 2:
            raise ValueError(f"y has {len(self.classes_)} class(es); label rows of at least two")
        self._require_memory([X] if Q is None else [X, Q])
        rows = X if Q is None else stack([X, Q])
        self._refuse_fill_values("X" if Q is None else "X or Q", rows)
        self.input_limits_ = rules.column_limits(rows)
        labelled, used = np.flatnonzero(known), np.arange(rows.shape[0])
        if not (self.attention_power or self.rounds):
            used = labelled
        elif Q is not None and not rules.is_usable(Q, X):
            used = used[: len(known)]
        original = rules.first_copies(rows)
        distinct = np.unique(original[used])
        if len(distinct) == 1:
            raise ValueError("all rows are the same, so nothing can tell the classes apart")
        Y = np.zeros((len(distinct), len(self.classes_)), np.float32)
        np.add.at(Y, (distinct.searchsorted(original[labelled]), codes), 1)
        logits = self._train(rows[distinct], Y / Y.sum(1, keepdims=True).clip(1))
        everywhere = len(used) == len(original)
        logits = logits[distinct.searchsorted(original)] if everywhere else self._logits(rows)
        self.transduction_ = self.classes_[logits.argmax(1)]
        self.transduction_[labelled] = labels

    def _require_memory(self, parts: list[rules.Matrix]) -> None:
        n, classes = sum(part.shape[0] for part in parts), len(self.classes_)
        entries = parts[0].size * n // parts[0].shape[0]
        basis = min(n, 2 * LANDMARKS)
        size = 24 * entries + n * (4 * basis + 100 * NEIGHBOURS + 100 * classes) + 48 * basis**2
        require(size, self._device, f"a fit to {n:,} rows of {classes:,} classes", "Use fewer rows")

    def _train(self, X: rules.Matrix, Y: np.ndarray) -> np.ndarray:
        """Fit the three scores to the label shares Y, weigh them, and return the logits."""
        network, graph = fit_scaling(X, self.scale)
        dtype = np.float32 if len(Y) > LANDMARKS else np.float64  # it halves the time and memory
        points = place(X, network, dtype)
        network["basis"] = points[_landmarks(Y, self._seed())]
        ridge = KernelRidge(points, network, self.alpha, self._device)
        pooled, a = not Y.any(1).all(), None
        if pooled and self.attention_power:
            keys = place(X, graph, dtype)
            gaps, indices = nearest(keys, keys, self._device)
            graph |= {"keys": keys, "reach": gaps[:, -1], "sharpness": np.array(self.sharpness)}
            a = attention(gaps, indices, gaps[:, -1], self.sharpness)

        def fit_scores(Y: np.ndarray) -> np.ndarray:
            """The three scores, and then the propagated labels U, along the last axis."""
            self.supervised_, first = ridge.fit(Y, _label_weights(Y))
            self.self_trained_, last = self.supervised_, first
            vote = U = np.zeros(Y.shape)
            if a is not None:
                U = _propagate(a, Y, int(self.attention_power))
            for _ in range(int(self.rounds) if pooled else 0):
                w = _label_weights(Y) + _guess_weights(Y, U + last)
                self.self_trained_, last = ridge.fit(_with_guesses(Y, U + last), w)
            if a is not None:
                self.graph_ = graph | {"guesses": _with_guesses(Y, U + last).argmax(1)}
                vote = a @ np.eye(Y.shape[1])[self.graph_["guesses"]]
            return np.stack([first, last if pooled else np.zeros(Y.shape), vote, U], -1)

        held_out, answers = _cross_validate(fit_scores, Y)
        scores = fit_scores(Y)
        shares = np.array([2 if len(answers) or not pooled else 0, 2 if pooled else 0, 0.0])
        if a is not None:
            shares[2] = 1 + _separation(a, _with_guesses(Y, scores[..., 2]))
        self.score_weights_ = _weigh(held_out[..., :3], answers, shares / shares.sum())
        self.attention_share_ = float(1 - self.score_weights_[0] / self.score_weights_.sum())
        logits = scores[..., :3] @ self.score_weights_
        # The labels may be untypical of their classes, which no held-out label shows. That is less
        # likely with more labels, more classes, and a graph that agrees with the prediction.
        trust = 0.5 if a is None else np.mean(scores[..., 3].argmax(1) == logits.argmax(1)) ** 16
        scarcity = np.mean(1 / (Y > 0).sum(0)) / np.log2(Y.shape[1])
        self.uniform_share_ = float((1 - TYPICAL * trust) * scarcity)
        return logits

    def _logits(self, X: rules.Matrix) -> np.ndarray:
        supervised, self_trained, vote = self.score_weights_
        logits = supervised * network_scores(X, self.supervised_, self._device).astype(np.float64)
        if self_trained:
            logits += self_trained * network_scores(X, self.self_trained_, self._device)
        if vote:
            graph = self.graph_
            found = nearest(place(X, graph, graph["keys"].dtype), graph["keys"], self._device)
            a = attention(*found, graph["reach"], graph["sharpness"])
            logits += vote * (a @ np.eye(len(self.classes_))[graph["guesses"]])
        return logits

    def _decide(self, X: Any) -> np.ndarray:
        X = self._read(X)
        self._refuse_fill_values("X", X, self.input_limits_)
        if hasattr(self, "format_2_"):
            return format_2_logits(self.format_2_, X)
        with torch.autocast(self._device.type, enabled=False):
            return self._logits(X)

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits, of shape (n, classes); for two classes, the second's less the first's."""
        logits = self._decide(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """The logits' softmax, mixed with a uniform guess, in the order of ``classes_``."""
        chances = softmax(self._decide(X), axis=1)
        return (1 - self.uniform_share_) * chances + self.uniform_share_ / len(self.classes_)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = self._decide(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on the rows that have a label."""
        rules.refuse_reordered(X, y=y, sample_weight=sample_weight)
        found = self.predict(X)
        labels, known = read_labels(y)
        w = np.ones(len(found)) if sample_weight is None else plain(sample_weight, "sample_weight")
        check_consistent_length(found, known, w)
        if not known.any():
            raise ValueError("y has no labels to score: every one is missing")
        if self.check_labels:
            rules.refuse_ambiguous(np.setdiff1d(labels, self.classes_))
        return float(accuracy_score(labels, found[known], sample_weight=np.asarray(w)[known]))


def read_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The labels that y holds, and a mask of their rows."""
    y = plain(y, "y")
    if hasattr(y, "isna") and np.any(y.isna()):  # pandas has missing values of its own
        y = np.where(y.isna(), None, y.astype(object))
    # In a list that holds text, NumPy would turn NaN into text too.
    y = column_or_1d(np.asarray(y, object if isinstance(y, list | tuple) else None), warn=True)
    known = np.array([label is not None and label == label for label in y], bool)
    labels = y[known]
    if labels.dtype == object and not all(isinstance(label, str) for label in labels):
        if any(isinstance(label, str) for label in labels):
            raise ValueError("y must be all text or all numbers, with None for an unlabelled row")
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in "biu":
        check_classification_targets(labels.repeat(3))  # or it warns that y looks continuous
    return labels, known


def _landmarks(Y: np.ndarray, seed: int) -> np.ndarray:
    """The rows of the networks' basis: labelled ones first, from every class in turn."""
    order = np.random.default_rng(seed).permutation(len(Y))
    turn = np.where(Y[order].any(1), _rank_in_class(Y[order]), len(Y))
    count = np.clip(Y.any(1).sum(), LANDMARKS, 2 * LANDMARKS)
    return np.sort(order[turn.argsort(kind="stable")[:count]])


def _propagate(a: rules.Matrix, Y: np.ndarray, power: int) -> np.ndarray:
    """The graph's scores, which outweigh a network's if the classes are apart.

    The momentum takes the walk as far as a step for each row would. If the classes are then nearly
    apart, it goes 16 times as far, to reach the ends of long clusters. Among few classes a row of
    unit length is little more than a sign, and so it counts for less.
    """
    for factor in (1, 4):
        momentum = max(1 - power / (factor * len(Y)), 0)
        U = bounded(spread(a, Y, factor * power, momentum), 0)
        separation = _separation(a, _with_guesses(Y, U))
        if separation < 0.1:
            break
    return U * ((1 - 1 / Y.shape[1]) ** 2 + separation)


def _separation(a: rules.Matrix, guesses: np.ndarray) -> float:
    """`SEPARATED` over the largest share of a class's attention that goes to other classes."""
    kept = (guesses * (a @ guesses)).sum(0) / guesses.sum(0).clip(1e-12)
    return SEPARATED / max(1 - kept.min(), 1e-12)


def _with_guesses(Y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Y, in which each unlabelled row has taken the class of its highest score."""
    return np.where(Y.any(1, keepdims=True), Y, np.eye(Y.shape[1])[scores.argmax(1)])


def _label_weights(Y: np.ndarray) -> np.ndarray:
    """Every class gets the same total: the typical class's number of labels."""
    counts = Y.sum(0, dtype=float).clip(1)
    return Y @ (np.quantile(counts, 0.5, method="lower") / counts)


def _guess_weights(Y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A guess counts by its lead over the second class, and never for more than one label."""
    second, first = np.partition(scores, -2)[:, -2:].T
    leads, guesses = np.where(Y.any(1), 0, first - second), scores.argmax(1)
    return np.minimum(GUESSES * leads / np.bincount(guesses, leads)[guesses].clip(1e-12), 1)


def _rank_in_class(Y: np.ndarray) -> np.ndarray:
    """1 for each class's first labelled row, 2 for its second, and so on."""
    return (Y > 0).cumsum(0)[np.arange(len(Y)), Y.argmax(1)]


def _cross_validate(fit_scores: Callable, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores while their labels are held out, and those labels. A class's only label never is."""
    rows = np.flatnonzero(Y.any(1) & ((Y > 0).sum(0)[Y.argmax(1)] > 1))
    folds = _rank_in_class(Y)[rows] % FOLDS
    held_out = np.empty((len(rows), Y.shape[1], 4))
    for fold in np.unique(folds):
        fewer = Y.copy()
        fewer[rows[folds == fold]] = 0
        held_out[folds == fold] = fit_scores(fewer)[rows[folds == fold]]
    return held_out, Y[rows]


def _weigh(scores: np.ndarray, Y: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The weights b ≥ 0 that make the held-out labels likeliest under softmax(scores @ b).

    A Gaussian prior, whose means are in the proportion of ``shares``, decides while labels are few.
    """
    unit = np.sqrt(np.log(Y.shape[1] + 1))
    mean, sd = PRIOR_MEAN * unit * shares, PRIOR_SD * unit
    balanced = Y / Y.sum(0).clip(1)
    balanced *= len(Y) / max(balanced.sum(), 1)

    def loss(b: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(scores @ b, axis=1)
        errors = np.exp(logs) * balanced.sum(1, keepdims=True) - balanced
        value = np.square((b - mean) / sd).sum() / 2 - (balanced * logs).sum()
        return value, (b - mean) / sd**2 + np.tensordot(errors, scores)

    floors = [(1e-3, None), (0, None), (0, None)]  # some score must break the ties
    return minimize(loss, mean, jac=True, bounds=floors, method="L-BFGS-B").x
