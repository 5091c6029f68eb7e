"""Image sets: reading them in the forms that people have, and placing them on the sphere."""

from .features import image_features
from .load import load_images
from .sphere import images_to_sphere

__all__ = ["image_features", "images_to_sphere", "load_images"]
