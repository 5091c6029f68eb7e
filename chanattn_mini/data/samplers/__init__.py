"""Where the attention sample Q comes from: paper A, §B.1.

Every sampler has ``sample(count, *, seed=None)``, and `build_q` turns its draws into Q.
"""

from .closeness import frechet_distance, mode_distance
from .direct import Gaussian, InverseTransform, RealData, Rejection, Sampler, build_q
from .generators import Diffusion, FlowMatching, NormalizingFlow

__all__ = [
    "Diffusion",
    "FlowMatching",
    "Gaussian",
    "InverseTransform",
    "NormalizingFlow",
    "RealData",
    "Rejection",
    "Sampler",
    "build_q",
    "frechet_distance",
    "mode_distance",
]
