"""Channel attention in shallow networks: kernels, early stopping and channel selection."""

from ._core.devices import resolve_device
from ._core.distributed import shard
from ._core.memory import memory_budget
from ._core.version import __version__
from .networks.channels import channel_scores, select_channels
from .networks.modules import HarmonicNetwork, VanillaNetwork, XCANetwork
from .networks.spectral import SpectralPath, spectral_path
from .networks.training import DivergenceError, History, train
from .theory.harmonics import gegenbauer, harmonic_dim, harmonic_dims
from .theory.kernels import attention_kernel, relu_kernel
from .theory.spectra import relu_eigenvalues
from .theory.sphere import from_lat_lon, sample_sphere, sample_weights
from .theory.stopping import critical_radius, kernel_complexity, stopping_time
from .theory.targets import HarmonicTarget, harmonic_target, interpolation_target
