"""The classifier's infinitely wide ReLU network: how it scales its rows, and its ridge fit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import row_norms
from torch import Tensor

from .._core.checks import from_numpy
from .._core.linalg import gram
from .._core.memory import row_blocks
from .._core.progress import track
from ..theory.kernels import relu_profile
from .base import HEIGHT, plain
from .rules import Matrix, dense, without_extremes

State = dict[str, Any]  # fitted arrays, by name
LINEAR = 4.0  # beyond this many standard deviations, a value counts logarithmically
LOW_HEIGHT = 0.35  # for text and images, whose direction says more than their length
CPU = torch.device("cpu")


def _column_statistics(columns: np.ndarray) -> np.ndarray:
    """The mean, standard deviation and number of each column's distinct values.

    Counting a value once keeps a column of mostly zeros small, such as an image's corner.
    """
    values = np.sort(without_extremes(columns.astype(np.float64).clip(-1e150, 1e150)), axis=0)
    new = np.diff(values, axis=0, prepend=-np.inf) > 0
    return np.stack([values.mean(0, where=new), values.std(0, where=new), new.sum(0)])


def _scaled(X: Matrix, state: State) -> Iterator[Matrix]:
    """Blocks of the rows in float64, scaled and centred as far as ``state`` says."""
    if "mean" not in state:
        yield sparse.csr_array(X, dtype=np.float64)
        return
    for rows in row_blocks(X.shape[0], 8 * X.shape[1], CPU):
        z = dense(X[rows]).astype(np.float64).clip(-1e150, 1e150)
        if "scale" in state:
            z = np.arcsinh((z - state["centre"]) / state["scale"])
        yield z - state["mean"]


def _centred(X: Matrix, state: State) -> State:
    """``state`` with the scaled rows' mean, unless they are sparse, and their typical length."""
    if not sparse.issparse(X):
        state = state | {"mean": np.zeros(X.shape[1])}
        state["mean"] = sum(z.sum(0) for z in _scaled(X, state)) / len(X)
    lengths = np.concatenate([row_norms(z) for z in _scaled(X, state)])
    return state | {"length": np.array(np.median(lengths[lengths > 0]) if lengths.any() else 1)}


def fit_scaling(X: Matrix, scale: bool) -> tuple[State, State]:
    """What `place` needs for the networks, and for the graph. Sparse and unit rows are not scaled.

    The graph measures plain distances, unless the rows are sparse or have over 100 columns.
    """
    network, graph, lengths = {"height": np.array(HEIGHT)}, {}, row_norms(X)
    if sparse.issparse(X) or X.shape[1] > 100:
        network = graph = {"height": np.array(LOW_HEIGHT)}
    if not scale or sparse.issparse(X) or np.allclose(lengths[lengths > 0], 1, atol=1e-2):
        return _centred(X, network), _centred(X, graph)
    n, d = X.shape
    parts = [_column_statistics(X[:, some]) for some in row_blocks(d, 8 * n, CPU)]
    centre, spread, count = np.hstack(parts)
    varies = spread > 1e-12 * abs(centre) + 1e-150
    scales = np.full(d, np.inf)
    if varies.any():
        # The spreads of a few rows differ by chance, and that part is no reason to rescale.
        logs, chance = np.log(spread[varies]), 3 / n
        real = 1 - (chance / max(logs.var(), chance)) ** 2
        scales[varies] = LINEAR * np.exp(real * logs + (1 - real) * logs.mean())
    # A two-valued column cuts the graph in two, so there all such columns together count as one.
    damped = np.where(count == 2, scales * np.sqrt(1 + np.sum(count == 2)), scales)
    network = _centred(X, network | {"centre": centre, "scale": scales})
    return network, _centred(X, graph | {"centre": centre, "scale": damped})


def place(X: Matrix, state: State, dtype: Any) -> Matrix:
    """The scaled rows z over their typical length; with a ``height``, the unit (z, height)."""
    parts = []
    for z in _scaled(X, state):
        z = z / state["length"]
        if "height" in state:
            last = np.full((z.shape[0], 1), state["height"])
            z = normalize(sparse.hstack([z, last]) if sparse.issparse(z) else np.hstack([z, last]))
        elif not sparse.issparse(z):
            z = z.clip(-1e12, 1e12)  # its square must fit in float32
        parts.append(z.astype(dtype))
    return stack(parts)


def stack(parts: list[Matrix]) -> Matrix:
    """The rows of all parts, which are sparse only if the first part is."""
    if sparse.issparse(parts[0]):
        return sparse.vstack([sparse.csr_array(part) for part in parts], "csr")
    return np.concatenate([dense(part) for part in parts])


def products(points: Matrix, keys: Matrix, device: torch.device, cap: int) -> Iterator[tuple]:
    """Yield slices of the points, each with ⟨x, q⟩ for all the keys q: ``cap`` bytes at a time."""
    columns = keys.T.tocsr() if sparse.issparse(keys) else from_numpy(keys).to(device).T
    for rows in track(row_blocks(points.shape[0], 8 * keys.shape[0], device, cap), "comparing"):
        if sparse.issparse(keys):
            yield rows, from_numpy((points[rows] @ columns).toarray()).to(device)
        else:
            yield rows, from_numpy(points[rows]).to(columns) @ columns


def _kernel_times(points: Matrix, basis: Matrix, weights: Tensor) -> Tensor:
    out = weights.new_empty(points.shape[0], weights.shape[1])
    for rows, block in products(points, basis, weights.device, 2**23):
        out[rows] = relu_profile(block).to(weights) @ weights
    return out


def bounded(scores: np.ndarray, softening: float) -> np.ndarray:
    """Each row at a length below 1. Rows much shorter than ``softening`` keep their proportions."""
    return scores / np.hypot(np.linalg.norm(scores, axis=1, keepdims=True), softening).clip(1e-30)


def network_scores(X: Matrix, state: State, device: torch.device) -> np.ndarray:
    """What the network of this fitted ``state`` gives for new rows."""
    points, weights = place(X, state, state["basis"].dtype), from_numpy(state["weights"]).to(device)
    return bounded(plain(_kernel_times(points, state["basis"], weights)), state["softening"])


class KernelRidge:
    """Ridge regression on fixed points, in the span of the kernel at the basis (Nyström)."""

    def __init__(self, points: Matrix, state: State, alpha: float, device: torch.device) -> None:
        self.state, basis = state, state["basis"].astype(float)
        among = torch.cat([block for _, block in products(basis, basis, device, 2**23)])
        eye = torch.eye(len(among)).to(among)
        root = torch.linalg.cholesky(relu_profile(among) + 1e-5 * eye)  # rows may be copies
        whiten = torch.linalg.solve_triangular(root, eye, upper=False).T
        self.whiten = whiten.float() if points.dtype == np.float32 else whiten
        self.features = _kernel_times(points, state["basis"], self.whiten)
        self.penalty = alpha / np.hypot(1, state["height"]) ** 3 * eye  # a ReLU bends as the angle³

    def fit(self, Y: np.ndarray, w: np.ndarray) -> tuple[State, np.ndarray]:
        """The fitted state and its scores, for the one-hot Y less its mean, weighted by w."""
        Phi, used = self.features, np.flatnonzero(w)
        root = torch.from_numpy(np.sqrt(w)[:, None]).to(Phi)
        matrix = self.penalty.clone()  # in float64, which a sum over many rows needs
        for some in row_blocks(len(used), 8 * len(matrix), Phi.device):
            matrix += gram([Phi[used[some]].mul_(root[used[some]])], len(matrix), Phi)
        moment = Phi.T @ torch.from_numpy(w[:, None] * (Y - Y.mean(1, keepdims=True))).to(Phi)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise ValueError("alpha is too small for these rows; raise it")
        solution = torch.cholesky_solve(moment.double(), factor).to(Phi)
        outputs, weights = plain(Phi @ solution), plain(self.whiten @ solution)
        size = np.linalg.norm(outputs) / np.sqrt(len(outputs))
        return self.state | {"weights": weights, "softening": size}, bounded(outputs, size)
