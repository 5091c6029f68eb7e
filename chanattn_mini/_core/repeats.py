"""Rows that occur more than once, exactly or after a trip through float32 or a text file."""

import numpy as np
import torch
from torch import Tensor

TOLERANCE = 2e-6  # on each entry of a unit vector: six decimals are within it


def renumber(labels: np.ndarray) -> np.ndarray:
    """The same groups, numbered 0, 1, … in the order in which they first appear."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def alike(rows: Tensor) -> np.ndarray:
    """A number for each row, shared by rows whose entries all agree within the tolerance.

    Such rows are neighbours when sorted along a line. A stranger can fall between them, so three
    lines are tried.

    >>> alike(torch.tensor([[0.6, 0.8], [1.0, 0.0], [0.6000001, 0.8]])).tolist()
    [0, 1, 0]
    """
    table = rows.detach().cpu().numpy()
    leader = np.arange(len(table))
    for line in np.random.default_rng(0).normal(size=(3, table.shape[1])):
        heads = np.unique(leader)
        place = (table @ line)[heads]
        heads, place = heads[place.argsort()], np.sort(place)
        joins = np.diff(place, prepend=-np.inf) <= TOLERANCE * np.abs(line).sum()
        (near,) = joins.nonzero()
        joins[near] = np.abs(table[heads[near]] - table[heads[near - 1]]).max(1) <= TOLERANCE
        starts = heads[~joins][(~joins).cumsum() - 1]
        joins[near] &= np.abs(table[heads[near]] - table[starts[near]]).max(1) <= 2 * TOLERANCE
        leader[heads[joins]] = starts[joins]  # the second test kept a fine grid from chaining up
        leader = leader[leader]
    return renumber(leader)


def merge(labels: np.ndarray, X: Tensor, y: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each label: its first row of X, its weighted mean of y (n, outputs), and its weight."""
    labels = renumber(labels)
    first = torch.from_numpy(np.unique(labels, return_index=True)[1]).to(X.device)
    if len(first) == len(X):
        return X, y, w
    index = torch.from_numpy(labels).to(X.device)
    total = w.new_zeros(len(first)).index_add_(0, index, w)
    moves = torch.zeros_like(y[first]).index_add_(0, index, (y - y[first][index]) * w[:, None])
    return X[first], y[first] + moves / total[:, None], total
