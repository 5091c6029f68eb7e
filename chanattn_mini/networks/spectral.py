"""The one closed-form solver: every step of gradient descent from one eigendecomposition."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._core.checks import Array, as_matrix, as_real, as_targets
from .._core.devices import cast, double
from .._core.distributed import gather, sum_shards
from .._core.linalg import EIGH_COPIES, Eigenbasis, add_gram, mirror
from .._core.memory import require, row_blocks
from .._core.progress import track
from ..theory.kernels import Kernel, kernel_matrix
from ..theory.stopping import as_steps
from ._forward import Features, linear_parts, read_out
from .modules import ShallowNetwork
from .training import DivergenceError


def log_steps(last: float, per_decade: float = 10) -> list[int]:
    """Step 0, then whole numbers spread evenly on a log scale up to ``last``.

    >>> log_steps(100, 2), log_steps(0)
    ([0, 1, 3, 10, 32, 100], [0])
    """
    last, per_decade = as_real(last, "last", zero=True), as_real(per_decade, "per_decade")
    if last < 1:
        return [0]
    count = round(per_decade * np.log10(last)) + 1
    return sorted({0, round(last)} | {round(float(t)) for t in np.geomspace(1, last, count)})


def _rate(lr: float | None, eigenvalues: Tensor) -> float:
    top = float(eigenvalues[0])
    if lr is None:
        return 1 / (top or 1)
    if as_real(lr, "lr") * top >= 2:
        raise DivergenceError(
            f"gradient descent diverges at lr = {lr:.4g}. The stable learning rate is below "
            f"{2 / top:.4g}; lr=None chooses one."
        )
    return float(lr)


class Modes(NamedTuple):
    """The eigenvectors, and what turns a combination of them into weights of the features."""

    basis: Eigenbasis
    Phi: Tensor | None = None  # (n, m), if the eigenvectors are those of Φ Φᵀ
    attention: nn.Module = nn.Identity()
    scale: float = 1.0

    def weights(self, coefficients: Tensor) -> Tensor:
        combined = self.basis.combine(coefficients).T
        return self.attention(combined if self.Phi is None else combined @ self.Phi).T * self.scale


@dataclass(frozen=True, repr=False)
class SpectralPath:
    """All the steps of gradient descent on a linear model, made by `spectral_path`.

    Every method takes one step or a list of steps, which then comes first in the result's shape.
    ``math.inf`` is the limit of training. A path can be pickled if its model can.

    Attributes:
        eigenvalues: Those of the Gram matrix over n, largest first, in float64. There are n of
            them, or m for a network narrower than that.
        lr: The learning rate η.
        n: The number of training rows.
    """

    eigenvalues: Tensor
    lr: float
    n: int
    _features: Features
    _modes: Modes
    _signal: Tensor  # (modes, outputs): the first gradient, in the eigenbasis
    _energy: Tensor  # (modes,): the part of the first loss that lies in each mode
    _first_loss: Tensor
    _start: Tensor  # (features, outputs): the weights at step 0
    _shape: tuple[int, ...]
    _like: Tensor  # one training row
    _format: int = 1  # of a pickled path

    def learnt(self, steps: Array) -> Tensor:
        """1 − (1 − ηλ)^t: the share of each mode that has been learnt by step t."""
        t = as_steps(steps, self.eigenvalues)[..., None]
        x = self.lr * self.eigenvalues
        share = torch.where(x < 0.5, -torch.expm1(t * torch.log1p(-x)), 1 - (1 - x) ** t)
        return share.where(x > 0, 0)

    def weights(self, steps: Array) -> Tensor:
        """What multiplies the features at step t: A a/√m, or a kernel's dual coefficients."""
        share = self.learnt(steps)
        gain = (share / self.eigenvalues).where(self.eigenvalues > 0, 0)
        modes = gain.reshape(-1, gain.shape[-1]).T[:, :, None] * self._signal[:, None, :]
        moved = self._modes.weights(modes.flatten(1)).unflatten(1, modes.shape[1:]).transpose(0, 1)
        return (self._start + moved).reshape(*share.shape[:-1], len(self._start), *self._shape)

    def _chunks(self, X: Tensor, t: Tensor) -> Iterator[Tensor]:
        """Predictions, (some steps, n, outputs) at a time."""
        width, k = self._start.shape
        for part in row_blocks(len(t), 8 * k * max(width, len(X)), X.device):
            weights = self.weights(t[part]).reshape(-1, width, k).transpose(0, 1)
            out = read_out(self._features, X, weights.flatten(1), 2**26)  # kernels like few calls
            yield out.unflatten(1, (-1, k)).transpose(0, 1)

    def _inputs(self, X: Array) -> tuple[Tensor, Tensor]:
        given = as_matrix(X, "X").detach()
        as_matrix(given[:1], "X", self._like)
        return given, given.to(self._like.device)

    def predict(self, X: Array, steps: Array) -> Tensor:
        """Predictions at ``steps``, in the dtype and on the device of ``X``."""
        (given, inputs), t = self._inputs(X), as_steps(steps, self.eigenvalues)
        size = 16 * t.numel() * len(given) * self._start.shape[1]
        require(size, given.device, "this many predictions", "Ask for fewer rows or steps")
        out = torch.cat(list(self._chunks(inputs, t.reshape(-1))))
        return cast(out.reshape(*t.shape, len(given), *self._shape), given)

    def loss(self, X: Array, y: Array, steps: Array) -> Tensor:
        """The mean squared error on ``(X, y)``, summed over outputs, in float64.

        With the noiseless target as ``y``, this is the risk.
        """
        inputs, t = double(self._inputs(X)[1]), as_steps(steps, self.eigenvalues)
        truth = as_targets(y, "y", inputs, self._shape).reshape(len(inputs), -1)
        sums = [(out - truth).square().sum((1, 2)) for out in self._chunks(inputs, t.reshape(-1))]
        return torch.cat(sums).reshape(t.shape) / len(inputs)

    def train_loss(self, steps: Array) -> Tensor:
        """`loss` on the training rows, from the spectrum alone."""
        outside = (self._first_loss - self._energy.sum()).clamp(min=0)
        return outside + (1 - self.learnt(steps)) ** 2 @ self._energy

    def attend(self, power: float, *, lr: float | None = None) -> "SpectralPath":
        """The path with attention A^p, where Q is the training set, at no further cost.

        Call it on the path of a vanilla network, or of `relu_kernel`, from zero weights. The
        eigenvectors stay and λ becomes λ^(1 + 2p), which loses no small eigenvalue to rounding.
        """
        if self._start.any():
            raise ValueError("attend needs a path that starts from zero weights")
        gain = self.eigenvalues ** (2 * as_real(power, "power", zero=True))
        values, signal = self.eigenvalues * gain, self._signal * gain[:, None]
        return replace(self, eigenvalues=values, lr=_rate(lr, values), _signal=signal)


def _all_rows(tensor: Tensor, sharded: bool) -> Tensor:
    return torch.cat(gather(tensor.cpu())).to(tensor.device) if sharded else tensor


def feature_path(
    features: Features,
    X: Tensor,
    y: Tensor,
    start: Tensor,
    *,
    attention: nn.Module | None = None,
    scale: float = 1.0,
    lr: float | None = None,
    sharded: bool = False,
) -> SpectralPath:
    """The path of f = features · (start + scale · A a), in the smaller of its two forms.

    ``attention`` multiplies rows by A, which must be symmetric.
    """
    A, Phi = nn.Identity() if attention is None else attention, None
    n, m = sum(gather(len(X), sharded)), len(start)
    size = 8 * (EIGH_COPIES * min(n, m) ** 2 + (2 * n * m if n <= m else 0))
    what = f"the closed form for {n:,} rows at width {m:,}"
    require(size, start.device, what, "Use a smaller width")
    shape, y = tuple(y.shape[1:]), y.reshape(len(y), -1)
    if n <= m:  # n×n: diagonalise Φ Φᵀ/n, where Φ = scale · H A
        X, y = _all_rows(X, sharded), _all_rows(y, sharded)
        H = features(cast(X, start))
        residual = cast(y, start) - H @ start
        Phi = A(H) * scale
        basis = Eigenbasis(Phi @ Phi.T / n)
        signal, first = basis.analyse(residual) / n, residual.square().sum() / n
        energy = signal.square().sum(1) * n
    else:  # m×m: diagonalise Φᵀ Φ/n, which one pass over the rows builds
        gram, moment, first = start.new_zeros(m, m), torch.zeros_like(start), start.new_zeros(())
        for rows in track(row_blocks(len(X), 8 * m, start.device), "features"):
            H = features(cast(X[rows], start))
            residual = cast(y[rows], start) - H @ start
            add_gram(gram, H)
            moment.addmm_(H.T, residual)
            first += residual.square().sum()
        gram, moment, first = (sum_shards(s, sharded) / n for s in (mirror(gram), moment, first))
        basis = Eigenbasis(A(A(gram).T) * scale**2)
        signal = basis.analyse(A(moment.T).T) * scale
        energy = (signal.square().sum(1) / basis.values).where(basis.values > 0, 0)
    modes, values, like = Modes(basis, Phi, A, scale), basis.values, cast(X[:1], start).clone()
    rate = _rate(lr, values)
    return SpectralPath(values, rate, n, features, modes, signal, energy, first, start, shape, like)


def _against(kernel: Kernel, X: Tensor, points: Tensor) -> Tensor:
    return kernel_matrix(kernel, points, X)


def _kernel_path(kernel: Kernel, X: Tensor, y: Tensor, lr: float | None) -> SpectralPath:
    n = len(X)
    remedy = "Use a network of finite width, such as width=2000, whose cost is linear in n"
    require(8 * EIGH_COPIES * n**2, X.device, f"the exact kernel on {n:,} rows", remedy)
    gram, columns = kernel_matrix(kernel, X, X).detach() / n, y.reshape(n, -1)
    basis, features = Eigenbasis(gram, "the Gram matrix of model"), partial(_against, kernel, X)
    values, modes, signal = basis.values, Modes(basis), basis.analyse(columns) / n
    energy, first = signal.square().sum(1) * n, columns.square().sum() / n
    start, shape, rate = torch.zeros_like(columns), tuple(y.shape[1:]), _rate(lr, values)
    like = X[:1]
    return SpectralPath(values, rate, n, features, modes, signal, energy, first, start, shape, like)


@torch.no_grad()
def spectral_path(
    model: ShallowNetwork | Kernel,
    X: Array,
    y: Array,
    *,
    lr: float | None = None,
    sharded: bool = False,
) -> SpectralPath:
    """Gradient descent with a frozen first layer, solved for all steps at once, in float64.

    By step t, a mode with eigenvalue λ has been learnt to the share 1 − (1 − ηλ)^t. This equals
    ``train(..., freeze_first_layer=True)``. It is not training of both layers.

    Args:
        model: A network, which is read from its current weights and left unchanged; or a kernel
            function ``model(X, Y)``, which stands for infinite width.
        X: Inputs, shape (n, d).
        y: Responses, shape (n,) or (n, outputs).
        lr: η. If omitted, 1/λ_max.
        sharded: Under ``torchrun``: ``X`` and ``y`` are this process's rows (see `shard`). The
            work is shared when there are more rows than the network is wide.

    >>> from chanattn_mini import relu_kernel
    >>> path = spectral_path(relu_kernel, torch.eye(2), [1.0, -1.0])
    >>> path.predict(torch.eye(2), [0, math.inf])
    tensor([[ 0.,  0.],
            [ 1., -1.]])
    """
    if lr is not None:
        as_real(lr, "lr")
    if not isinstance(model, ShallowNetwork):
        module = isinstance(model, nn.Module)
        if not callable(model) or (module and len(signature(model.forward).parameters) == 1):  # type: ignore[attr-defined]
            raise TypeError(
                "model must be a network or a kernel function: one of this package's networks, "
                f"or model(X, Y). Other modules have no closed form; got {type(model).__name__}"
            )
        inputs = double(as_matrix(X, "X")).clone()
        targets = as_targets(y, "y", inputs)
        return _kernel_path(model, _all_rows(inputs, sharded), _all_rows(targets, sharded), lr)
    a = double(model.a)
    inputs = as_matrix(X, "X")
    model.as_inputs(inputs[:1])
    targets = as_targets(y, "y", a.new_empty(len(inputs), 0), tuple(a.shape[1:]))
    (features, A), start = linear_parts(model, inputs[:8]), a.reshape(len(a), -1)
    scale = 1 / math.sqrt(len(a))
    start = A(start.T).T * scale if start.any() else torch.zeros_like(start)
    return feature_path(
        features, inputs, targets, start, attention=A, scale=scale, lr=lr, sharded=sharded
    )
