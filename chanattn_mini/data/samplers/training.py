"""The training loop that the three generators share."""

import copy
import hashlib
import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..._core.checks import Array, as_count, as_real, make_generator
from ..._core.devices import Device, resolve_device
from ..._core.files import PathLike
from ..._core.progress import track
from . import checkpoints
from .direct import Seed, as_examples


@dataclass(kw_only=True, eq=False)
class Trainable(ABC):
    """Adam on standardised data, with a running average of the weights for sampling.

    Step t's batch, noise and rate depend on the seed and t alone, so a run can resume anywhere.
    """

    width: int = 128
    depth: int = 4
    batch_size: int = 128
    lr: float = 1e-3
    seed: int = 0
    device: Device = "auto"

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            least = 0 if name == "seed" else 1
            number = as_real(value, name) if name == "lr" else as_count(value, name, least)
            setattr(self, name, number)
        self._device = resolve_device(self.device)

    @abstractmethod
    def _network(self) -> nn.Module:
        """An untrained network for examples shaped like ``self._mean``."""

    @abstractmethod
    def _loss(self, rows: Tensor, noise: Tensor, random: torch.Generator) -> Tensor:
        """The loss of ``self._model`` on standardised rows."""

    @abstractmethod
    def _generate(self, noise: Tensor) -> Tensor:
        """Standardised rows from Gaussian noise, by ``self._average``."""

    def fit(
        self,
        data: Array,
        steps: int,
        *,
        checkpoint: PathLike | None = None,
        checkpoint_every: int = 500,
        seconds: float | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Train, from ``checkpoint`` if that file exists and otherwise from the start.

        Afterwards ``losses_`` lists the loss of every step, those of earlier runs included.

        Args:
            data: Rows, shape (n, d), or images, shape (n, height, width[, channels]).
            steps: The total to reach. A later call with the same checkpoint may raise it.
            checkpoint: The file to resume from and save to. The data and settings must match.
                Resuming is exact wherever PyTorch is deterministic, as it is on one CPU.
            checkpoint_every: Steps between saves; the first and last are always saved.
            seconds: Stop early, and save, after the step that passes this much training time.
            progress: Show a bar always, never, or (``None``) when training is slow.

        Raises:
            FloatingPointError: The loss or its gradient is not finite. The checkpoint is kept.
        """
        steps, every = as_count(steps, "steps"), as_count(checkpoint_every, "checkpoint_every", 1)
        limit = math.inf if seconds is None else as_real(seconds, "seconds")
        examples = as_examples(data).float().contiguous()
        variance, mean = torch.var_mean(examples, 0, correction=0)
        if not 0 < variance.mean() < math.inf:
            raise ValueError("data needs examples that differ, with a variance that fits float32")
        digest = hashlib.sha256(f"{tuple(examples.shape)}".encode())
        digest.update(examples.numpy().data)
        about = {"sampler": type(self).__name__, **self._settings(), "data": digest.hexdigest()}
        if checkpoint is not None and Path(checkpoint).exists():
            tensors, saved = checkpoints.read(checkpoint)
            for name, value in about.items():
                if name != "sampling_steps" and saved.get(name) != value:
                    raise ValueError(
                        f"{checkpoint} is from another run: it has {name} = {saved.get(name)}, "
                        f"not {value}. Match it, or choose a new file"
                    )
            self._restore(tensors, checkpoint)
            if len(self.losses_) > steps:
                raise ValueError(f"{checkpoint} is at step {len(self.losses_)}, past {steps = }")
        else:
            self._start(mean, variance.mean().sqrt())
            self._save(checkpoint, about)  # a path that cannot be written fails at once
        deadline = time.monotonic() + limit
        for step in track(range(len(self.losses_), steps), "training", progress):
            self._step(examples, step)
            last = step + 1 == steps or time.monotonic() >= deadline
            if last or (step + 1) % every == 0:
                self._save(checkpoint, about)
            if last:
                break
        return self

    @torch.no_grad()
    def sample(self, count: int, *, seed: Seed = None) -> Tensor:
        """Draw ``count`` float32 rows, ``batch_size`` at a time: in the data's units, unclipped."""
        if not hasattr(self, "losses_"):
            raise RuntimeError(f"this {type(self).__name__} is not trained: call fit or load first")
        shape = as_count(count, "count", 1), self._mean.numel()
        rows = torch.randn(shape, generator=make_generator(seed, "generator"), dtype=torch.float32)
        for batch in track(rows.split(self.batch_size), "sampling"):
            batch.copy_(self._generate(batch.to(self._device)))
        if not rows.isfinite().all():
            raise FloatingPointError("the samples are not finite: train again with a lower lr")
        return rows.mul_(self._scale).add_(self._mean.flatten())

    @classmethod
    def load(cls, checkpoint: PathLike, *, device: Device = "auto") -> Self:
        """The generator that `fit` saved, ready to sample on any device without its data."""
        tensors, saved = checkpoints.read(checkpoint)
        if saved.get("sampler") != cls.__name__:
            raise ValueError(f"{checkpoint} holds a {saved.get('sampler')}, not a {cls.__name__}")
        self = cls(device=device, **{f.name: saved[f.name] for f in fields(cls) if f.name in saved})
        self._restore(tensors, checkpoint)
        return self

    def _settings(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "device"}

    def _start(self, mean: Tensor, scale: Tensor) -> None:
        vars(self).pop("losses_", None)  # untrained, should the network refuse this shape
        self._mean, self._scale = mean, scale
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(make_generator(self.seed, "generator weights").get_state())
            # Always in eval mode: in training mode a DiT drops labels with the global RNG.
            self._model = nn.Module.to(self._network(), self._device, torch.float32).eval()
        self._average = copy.deepcopy(self._model).requires_grad_(False)
        self._adam = torch.optim.Adam(self._model.parameters(), self.lr)
        self.losses_: list[float] = []

    def _step(self, examples: Tensor, step: int) -> None:
        random = make_generator(self.seed, f"generator step {step}")
        batch = examples[torch.randint(len(examples), (self.batch_size,), generator=random)]
        rows = ((batch - self._mean) / self._scale).flatten(1)
        noise = torch.randn(rows.shape, generator=random, dtype=rows.dtype)
        self._adam.zero_grad()
        with torch.enable_grad():
            loss = self._loss(rows.to(self._device), noise.to(self._device), random)
            loss.backward()
        if not (loss + nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)).isfinite():
            raise FloatingPointError(
                f"the loss or its gradient is not finite at step {step + 1}: lower lr = {self.lr:g}"
            )
        self._adam.param_groups[0]["lr"] = self.lr * min(1, (step + 1) / 50)
        self._adam.step()
        for average, weight in zip(self._average.parameters(), self._model.parameters()):
            average.lerp_(weight.detach(), max(1e-3, 9 / (9 + step)))
        self.losses_.append(loss.item())

    def _save(self, path: PathLike | None, about: dict[str, Any]) -> None:
        if path is None:
            return
        losses = torch.tensor(self.losses_, dtype=torch.float32)
        tensors = {"mean": self._mean, "scale": self._scale, "losses": losses}
        tensors |= self._model.state_dict(prefix="model.")
        tensors |= self._average.state_dict(prefix="average.")
        for name, weight in self._model.named_parameters():
            tensors |= {f"adam.{name}.{k}": v for k, v in self._adam.state.get(weight, {}).items()}
        checkpoints.write(path, tensors, about)

    def _restore(self, tensors: dict[str, Tensor], path: PathLike) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        try:
            self._start(tensors["mean"], tensors["scale"])
            self._model.load_state_dict(part("model."))
            self._average.load_state_dict(part("average."))
            moments = (part(f"adam.{name}.") for name, _ in self._model.named_parameters())
            state = {index: saved for index, saved in enumerate(moments) if saved}
            self._adam.load_state_dict(self._adam.state_dict() | {"state": state})
            self.losses_ = tensors["losses"].tolist()
        except (KeyError, RuntimeError) as error:
            vars(self).pop("losses_", None)
            raise ValueError(f"{path} has tensors that do not fit its settings: {error}") from None
