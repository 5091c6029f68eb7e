"""Channel attention in shallow networks: kernels, early stopping and channel selection."""

# ruff: noqa: E402

import random as _random

# scikit-learn may import rich, which draws from Python's generator: a user's seed must survive.
_state = _random.getstate()

from ._core.devices import resolve_device
from ._core.distributed import shard
from ._core.memory import memory_budget
from ._core.records import Record
from ._core.stats import log_slope, over_seeds
from ._core.version import __version__
from .data import image_features, images_to_sphere, load_images
from .estimators.harmonic import HarmonicRegressor
from .estimators.saving import load, save
from .estimators.xca import XCARegressor
from .experiments import load_record, run_study
from .networks.channels import channel_scores, degree_energies, select_channels
from .networks.modules import HarmonicNetwork, VanillaNetwork, XCANetwork
from .networks.spectral import SpectralPath, log_steps, spectral_path
from .networks.training import DivergenceError, History, train
from .theory.harmonics import gegenbauer, harmonic_dim, harmonic_dims
from .theory.kernels import attention_kernel, relu_kernel
from .theory.spectra import relu_eigenvalues
from .theory.sphere import from_lat_lon, sample_sphere, sample_weights
from .theory.stopping import critical_radius, kernel_complexity, stopping_time
from .theory.targets import HarmonicTarget, harmonic_target, interpolation_target

_random.setstate(_state)
del _random, _state

__all__ = [
    "DivergenceError",
    "HarmonicNetwork",
    "HarmonicRegressor",
    "HarmonicTarget",
    "History",
    "Record",
    "SpectralPath",
    "VanillaNetwork",
    "XCANetwork",
    "XCARegressor",
    "__version__",
    "attention_kernel",
    "channel_scores",
    "critical_radius",
    "degree_energies",
    "from_lat_lon",
    "gegenbauer",
    "harmonic_dim",
    "harmonic_dims",
    "harmonic_target",
    "image_features",
    "images_to_sphere",
    "interpolation_target",
    "kernel_complexity",
    "load",
    "load_images",
    "load_record",
    "log_slope",
    "log_steps",
    "memory_budget",
    "over_seeds",
    "relu_eigenvalues",
    "relu_kernel",
    "resolve_device",
    "run_study",
    "sample_sphere",
    "sample_weights",
    "save",
    "select_channels",
    "shard",
    "spectral_path",
    "stopping_time",
    "train",
]
