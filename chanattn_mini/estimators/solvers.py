"""The ways to fit paper A's model to one set of rows, for any power of the attention matrix."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..networks.modules import VanillaNetwork, XCANetwork
from ..networks.spectral import SpectralPath, feature_path, spectral_path
from ..networks.training import train
from ..theory.kernels import relu_kernel, sample_spectrum

Pair = tuple[Tensor, Tensor]


class Solution(NamedTuple):
    """A fitted model: features of ``basis`` (neurons, or points for the kernel) times weights."""

    basis: Tensor
    weights: Tensor


class ClosedForm:
    """A frozen first layer ``W0``, or infinite width. Q is ``X`` and the ``unlabelled`` rows."""

    def __init__(
        self, X: Tensor, y: Tensor, unlabelled: Tensor | None, W0: Tensor | None, lr: float | None
    ) -> None:
        self.X, self.y, self.W0, self.lr = X, y, W0, lr
        self.Q = X if unlabelled is None else torch.cat([X, unlabelled])
        self.outputs = y.shape[1] if y.ndim == 2 else None
        self._last: tuple[float, SpectralPath] | None = None

    @cached_property
    def vanilla(self) -> SpectralPath:
        """The path without attention."""
        model = relu_kernel if self.W0 is None else VanillaNetwork(self.W0, outputs=self.outputs)
        return spectral_path(model, self.X, self.y)

    @cached_property
    def _spectrum(self) -> Pair:
        return sample_spectrum(self.Q)

    def _root(self, power: float) -> Tensor:
        values, vectors = self._spectrum
        return vectors * values ** (power - 0.5)

    def _solve(self, power: float) -> SpectralPath:
        if power == 0 or self.Q is self.X:  # one eigendecomposition then serves every power
            return self.vanilla.attend(power, lr=self.lr)
        if self.W0 is not None:
            net = XCANetwork(self.W0, self.Q, power=power, outputs=self.outputs)
            return spectral_path(net, self.X, self.y, lr=self.lr)
        root, Q = self._root(power), self.Q
        start = root.new_zeros(root.shape[1], self.outputs or 1)
        return feature_path(lambda x: relu_kernel(x, Q) @ root, self.X, self.y, start, lr=self.lr)

    def path(self, power: float) -> SpectralPath:
        """The closed form at this power."""
        if self._last is None or self._last[0] != power:
            self._last = power, self._solve(power)
        return self._last[1]

    def rate(self, power: float) -> float:
        """The learning rate at this power."""
        return self.path(power).lr

    def losses(self, power: float, steps: Sequence[int], held_out: Pair) -> Tensor:
        """The loss on ``held_out`` at each of the rising ``steps``."""
        return self.path(power).loss(*held_out, steps)

    def solve(self, power: float, steps: int) -> tuple[Solution, float]:
        """The model after ``steps`` updates, and the learning rate used."""
        path = self.path(power)
        weights = path.weights(steps)
        if self.W0 is not None:
            return Solution(self.W0, weights), path.lr
        if power == 0 or self.Q is self.X:
            return Solution(self.X, weights), path.lr
        return Solution(self.Q, self._root(power) @ weights), path.lr


class Descent(ClosedForm):
    """Both layers, by the training loop. The closed form only supplies the spectrum."""

    def __init__(self, *args: Any, batch_size: int | None, seed: int) -> None:
        super().__init__(*args)
        self._train = partial(
            train, X=self.X, y=self.y, lr=self.lr, batch_size=batch_size, seed=seed
        )

    def _network(self, power: float) -> XCANetwork:
        assert self.W0 is not None
        return XCANetwork(self.W0, self.Q, power=power, outputs=self.outputs)

    def rate(self, power: float) -> float:
        return self._train(self._network(power), steps=0).lr

    def losses(self, power: float, steps: Sequence[int], held_out: Pair) -> Tensor:
        run = self._train(self._network(power), steps=steps[-1], eval_data=held_out, record=steps)
        assert run.eval_loss is not None
        return run.eval_loss[-len(steps) :]

    def solve(self, power: float, steps: int) -> tuple[Solution, float]:
        net = self._network(power)
        rate = self._train(net, steps=steps, record=()).lr
        return Solution(net.W.detach(), net.mixed_weights().detach().reshape_as(net.a)), rate
