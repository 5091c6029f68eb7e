"""Attention over the nearest rows, which carries a few labels along the clusters of the data."""

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax
from sklearn.utils.extmath import row_norms
from torch.nn.functional import embedding_bag

from .network import products
from .rules import Matrix

NEIGHBOURS = 30
ONE_WAY = 0.05  # what attention that is not returned counts for
SAME = 1e-6  # a gap below this is rounding


def nearest(points: Matrix, keys: Matrix, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    r"""The gaps :math:`\|x - q\|^2/2` from each point to its nearest keys, and their indices.

    The gaps are in rising order. A point that is itself a key is not its own neighbour.
    """
    count = min(NEIGHBOURS + 1, keys.shape[0])
    gaps = np.empty((points.shape[0], count))
    indices = np.empty(gaps.shape, int)
    halves = torch.from_numpy(row_norms(keys, squared=True) / 2).to(device)
    for rows, block in products(points, keys, device, 2**28):
        top = block.sub_(halves).topk(count)
        gaps[rows] = row_norms(points[rows], squared=True)[:, None] / 2 - top.values.cpu().numpy()
        indices[rows] = top.indices.cpu().numpy()
    itself = gaps[:, :1] < SAME
    gaps, indices = (np.where(itself, table[:, 1:], table[:, :-1]) for table in (gaps, indices))
    return gaps.clip(SAME), indices


def attention(
    gaps: np.ndarray, indices: np.ndarray, reach: np.ndarray, sharpness: float
) -> sparse.csr_array:
    r""":math:`a_j(x) = \mathrm{softmax}_j(-\text{sharpness} \cdot \text{gap}_j/\sqrt{r(x) r_j})`.

    There is a row for each point x. r is the gap to the farthest neighbour, and ``reach`` holds it
    for the keys. So a key in a crowd reaches less far, and does not become everybody's neighbour.
    """
    weights = softmax(-sharpness * gaps / np.sqrt(gaps[:, -1:] * reach[indices]), axis=1)
    starts = np.arange(0, gaps.size + 1, gaps.shape[1])
    return sparse.csr_array((weights.ravel(), indices.ravel(), starts), (len(gaps), len(reach)))


def spread(a: sparse.csr_array, Y: np.ndarray, power: int, momentum: float = 0) -> np.ndarray:
    r""":math:`(P^2 + \dots + P^\text{power}) D^{-1} S`, the labels' walk on the attention a.

    Here :math:`P = D^{-1} W`, where W is the mutual part of a, and D holds its row sums. S is the
    one-hot labels Y, with the same total for every class, less each row's mean. With ``momentum``
    each step adds that share of the one before, and so goes as far as 1/(1 − momentum) plain ones.
    """
    W = (a * a.T).sqrt() + ONE_WAY * (a + a.T)
    D = W.sum(1)[:, None]
    P = sparse.csr_array(W / D)
    S = Y / Y.sum(0).clip(1e-12)
    S -= S.mean(1, keepdims=True)  # or the sum piles up in P's constant eigenvector
    columns, starts = (torch.from_numpy(part).long() for part in (P.indices, P.indptr[:-1]))
    entries = torch.from_numpy(P.data).float()
    term = torch.from_numpy(P @ (S / D)).float()
    previous, total = term, torch.zeros_like(term)
    for _ in range(power - 1):
        # P @ term, several times as fast as SciPy's product
        step = embedding_bag(columns, term, starts, mode="sum", per_sample_weights=entries)
        previous, term = term, step.lerp_(previous, -momentum)
        total += term
    return total.numpy()
