"""Three generators: a network, a loss and a way to sample, from diffusers and zuko."""

import functools
import math
import random
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..._core.extras import import_extra
from .training import Trainable

LEVELS = 1000  # noise levels: the default of both schedulers


@functools.cache
def _library(module: str, name: str) -> Any:
    """``module.name``, with what its import does to the process put back."""
    state, validate = random.getstate(), Distribution._validate_args
    try:
        with warnings.catch_warnings():
            return getattr(import_extra(module, "generative"), name)
    finally:
        random.setstate(state)
        Distribution._validate_args = validate  # zuko switches this off for all of PyTorch


def _zero(*layers: nn.Module) -> None:
    for layer in layers:
        for weight in layer.parameters():
            nn.init.zeros_(weight)


@dataclass(kw_only=True, eq=False)
class _Transformer(Trainable):
    """An unconditional DiT. A plain row is one pixel with d channels."""

    patch: int = 4
    sampling_steps: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 32:
            raise ValueError(f"width must be a multiple of 32, a head's size; got {self.width}")

    def _network(self) -> nn.Module:
        shape = tuple(self._mean.shape)
        size, patch = (1, 1) if len(shape) == 1 else (shape[0], self.patch)
        if len(shape) > 1 and (len(shape) > 3 or shape[1] != size or size % patch):
            raise ValueError(
                f"images must be square, channels last, with a side that {patch = } divides; "
                f"got images of shape {shape}"
            )
        self._image = size, size, math.prod(shape) // size**2
        model = _library("diffusers", "DiTTransformer2DModel")(
            num_attention_heads=self.width // 32,
            attention_head_dim=32,
            num_layers=self.depth,
            in_channels=self._image[2],
            sample_size=size,
            patch_size=patch,
            num_embeds_ada_norm=1,
        )
        # The start that DiT calls adaLN-Zero, which diffusers leaves to the caller.
        gates = (block.norm1.linear for block in model.transformer_blocks)
        _zero(model.proj_out_1, model.proj_out_2, *gates)
        return model

    def _predict(self, model: nn.Module, rows: Tensor, level: Tensor) -> Tensor:
        images = rows.unflatten(1, self._image).permute(0, 3, 1, 2)
        labels = rows.new_zeros(len(rows), dtype=torch.long)
        output = model(images, level.to(rows.device).expand(len(rows)), labels).sample
        return output.permute(0, 2, 3, 1).flatten(1)

    def _denoise(self, scheduler: Any, rows: Tensor) -> Tensor:
        for level in scheduler.timesteps:
            velocity = self._predict(self._average, rows, level)
            rows = scheduler.step(velocity, level, rows).prev_sample
        return rows


@dataclass(kw_only=True, eq=False)
class Diffusion(_Transformer):
    """A diffusion transformer (DiT): v-prediction on a cosine schedule, sampled by DDIM.

    Args:
        width: Features per patch, a multiple of 32. Keep it above the count of numbers in a
            patch (for plain rows, d), or some of the noise can never be removed.
        depth: Transformer blocks.
        batch_size: Examples at a time, in training and in sampling.
        lr: Adam's rate, constant after 50 steps of warm-up.
        seed: Fixes the initial weights and every batch.
        device: Where the network runs; ``"auto"`` is a GPU if there is one.
        patch: A patch's side in pixels. It must divide the side of the square images.
        sampling_steps: Network calls per draw, a divisor of 1,000. It plays no part in training.
    """

    @functools.cached_property
    def _scheduler(self) -> Any:
        return _library("diffusers", "DDIMScheduler")(
            beta_schedule="squaredcos_cap_v2",
            prediction_type="v_prediction",
            timestep_spacing="trailing",
            clip_sample=False,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_steps()

    def _check_steps(self) -> None:
        if LEVELS % self.sampling_steps:  # DDIMScheduler.step assumes equal, whole strides
            raise ValueError(f"sampling_steps must divide {LEVELS}; got {self.sampling_steps}")

    def _loss(self, rows: Tensor, noise: Tensor, random: torch.Generator) -> Tensor:
        level = torch.randint(LEVELS, (len(rows),), generator=random)
        guess = self._predict(self._model, self._scheduler.add_noise(rows, noise, level), level)
        return (guess - self._scheduler.get_velocity(rows, noise, level)).square().mean()

    def _generate(self, noise: Tensor) -> Tensor:
        self._check_steps()
        self._scheduler.set_timesteps(self.sampling_steps)
        return self._denoise(self._scheduler, noise)


@dataclass(kw_only=True, eq=False)
class FlowMatching(_Transformer):
    """A DiT that learns the velocity along straight lines between data and noise.

    It samples by Euler's method. The arguments are those of `Diffusion`, but any
    ``sampling_steps`` will do.
    """

    def _loss(self, rows: Tensor, noise: Tensor, random: torch.Generator) -> Tensor:
        time = torch.rand(len(rows), generator=random, dtype=rows.dtype).to(rows.device)
        guess = self._predict(self._model, rows.lerp(noise, time[:, None]), LEVELS * time)
        return (guess - (noise - rows)).square().mean()

    def _generate(self, noise: Tensor) -> Tensor:
        scheduler = _library("diffusers", "FlowMatchEulerDiscreteScheduler")()
        times = 1 - np.arange(self.sampling_steps) / self.sampling_steps
        scheduler.set_timesteps(sigmas=times, device=noise.device)
        return self._denoise(scheduler, noise)


@dataclass(kw_only=True, eq=False)
class NormalizingFlow(Trainable):
    """RealNVP on flattened examples, trained by maximum likelihood.

    Training adds noise at 5% of the data's spread, since a pixel that never changes would
    otherwise have an unbounded likelihood.

    Args:
        width: Units in each of a coupling layer's two hidden layers.
        depth: Coupling layers. Each moves half of the coordinates, so use at least 2.
        batch_size, lr, seed, device: As for `Diffusion`.
    """

    def _network(self) -> nn.Module:
        if self._mean.numel() < 2:
            raise ValueError("data needs at least 2 columns for a coupling layer to split")
        flow = _library("zuko.flows", "NICE")(  # with affine couplings, which makes it RealNVP
            self._mean.numel(), transforms=self.depth, hidden_features=(self.width, self.width)
        )
        _zero(*(layer.hyper[-1] for layer in flow.transform.transforms))  # start as the identity
        return flow.transform

    def _loss(self, rows: Tensor, noise: Tensor, random: torch.Generator) -> Tensor:
        z, log_jacobian = self._model().call_and_ladj(rows + 0.05 * noise)
        return (z.square().mean() + math.log(2 * math.pi)) / 2 - log_jacobian.mean() / z.shape[1]

    def _generate(self, noise: Tensor) -> Tensor:
        return self._average().inv(noise)
