"""Few labels and many unlabelled images: the episodes, the methods, and two studies of them."""

from . import studies  # noqa: F401  (importing a study registers it)
