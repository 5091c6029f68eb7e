"""Hand-written gradients of ½ Σ_i ‖f(x_i) − y_i‖², where f = features · v.

Each function returns twice that loss, its gradient in v, and its gradient in W if it has one.
The tests hold them equal to autograd.
"""

import torch
from torch import Tensor

from .._core.memory import THIN, row_blocks
from .modules import Features

Gradients = tuple[Tensor, Tensor, Tensor | None]


def second_layer(features: Features, X: Tensor, y: Tensor, v: Tensor) -> Gradients:
    """For a frozen first layer."""
    residual, grad_v = torch.empty_like(y), v.new_zeros(v.shape)
    for rows in row_blocks(len(X), len(v) * v.element_size(), X.device, 4 * THIN):
        H = features(X[rows])
        residual[rows] = H @ v - y[rows]
        grad_v.addmm_(H.T, residual[rows])
    return residual.square().sum(), grad_v, None


def both_layers(W: Tensor, X: Tensor, y: Tensor, v: Tensor) -> Gradients:
    """For the ReLU networks, in blocks of rows whose activations never leave the cache."""
    (m, d), single = W.shape, v.shape[1] == 1
    blocks = row_blocks(len(X), m * W.element_size(), X.device, THIN * (1 + d // 64))
    residual, grad_v, G = torch.empty_like(y), v.new_zeros(v.shape), torch.zeros_like(W)
    space = W.new_empty(m * blocks[0].stop)
    for rows in blocks:
        x = X[rows]
        H = torch.mm(W, x.T, out=space[: m * len(x)].view(m, -1)).relu_()  # (m, rows)
        r = torch.sub((v.T @ H).T, y[rows], out=residual[rows])
        if single:
            G.addmm_(H.sign_(), x * r)
        else:
            grad_v.addmm_(H, r)
            G.addmm_(H.sign_().mul_(v @ r.T), x)
    if single:  # σ(w·x) = 1{w·x > 0} w·x, so v's gradient needs no pass of its own
        grad_v = (G * W).sum(1, keepdim=True)
        G *= v
    return residual.square().sum(), grad_v, G
