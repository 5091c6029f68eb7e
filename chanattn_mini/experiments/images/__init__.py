"""The studies on real images: paper A's §E.2, our additions to it, and the sources of Q."""

from . import protocol, sources  # noqa: F401  (importing a study registers it)
