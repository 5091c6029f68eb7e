"""Optional dependencies, imported only when they are used."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"this needs {package}, from the '{extra}' extra: run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone of the project'
        ) from error
