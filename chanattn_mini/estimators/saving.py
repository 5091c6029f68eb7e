"""Fitted estimators on disk: one safetensors file, whose format ``book/studies.md`` describes."""

import hashlib
import json
import warnings
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from .._core.devices import resolve_device
from .._core.files import PathLike, atomic_write, read_tensors
from .._core.version import __version__
from ._stored import upgrade
from .classifier import XCAClassifier
from .harmonic import HarmonicRegressor
from .xca import XCARegressor

FORMAT, VERSION = "chanattn_mini.model", 4
_CLASSES: Any = {kind.__name__: kind for kind in (XCARegressor, XCAClassifier, HarmonicRegressor)}
_CSR = ("data", "indices", "indptr", "shape")


def _checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}".encode() + array.astype("<f8").tobytes())
    return digest.hexdigest()


def _parameters(model: Any) -> dict[str, Any]:
    saved = {}
    for name, value in model.get_params(deep=False).items():
        value = str(value) if isinstance(value, torch.device) else value
        if value is None or isinstance(value, str | int | float | np.generic):
            saved[name] = value
        else:
            what = f"{name} is a {type(value).__name__}, which cannot be saved"
            warnings.warn(f"{what}; only a refit differs, by using the default", stacklevel=3)
    return saved


def save(model: Any, path: PathLike) -> None:
    """Write a fitted estimator to ``path``, atomically.

    A model may hold its inputs, so share it as you would share those. A classifier holds its
    rows, labelled or not. A regressor of infinite width holds its training rows, or its landmarks.

    >>> import tempfile
    >>> model = XCARegressor(attention_power=1, steps=10).fit([[0], [1], [2]], [0, 1, 2])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.safetensors")
    ...     load(f"{folder}/model.safetensors").steps_
    10
    """
    kind = type(model).__name__
    if type(model) not in _CLASSES.values():
        raise TypeError(f"{kind} is none of {', '.join(_CLASSES)}; save a network's state_dict()")
    check_is_fitted(model)
    if callable(getattr(model, "kernel_", None)):
        raise TypeError("a saved model holds no code, so pickle a model with a kernel function")
    arrays: dict[str, np.ndarray] = {}
    values, dtypes = {}, {}
    fitted = {name: value for name, value in vars(model).items() if name.endswith("_")}
    for name, value in fitted.items():
        if isinstance(value, dict):
            for key, array in value.items():
                if sparse.issparse(array):
                    arrays |= {f"{name}/{key}/{part}": getattr(array, part) for part in _CSR}
                else:
                    arrays[f"{name}/{key}"] = array
        elif not isinstance(value, np.ndarray):
            values[name] = value
        elif value.dtype.kind in "biuf":
            arrays[name] = value
        else:  # names and labels, which safetensors cannot hold
            text = value.astype(object if value.dtype == object else str)
            values[name], dtypes[name] = text.tolist(), value.dtype.str
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    about = {"class": kind, "parameters": _parameters(model), "fitted": values, "dtypes": dtypes}
    description = json.dumps(about | {"written_by": __version__}, default=np.generic.item)
    metadata = {"format": FORMAT, "format_version": str(VERSION), "description": description}
    metadata["checksum"] = _checksum(description, arrays)
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata))


def load(path: PathLike) -> Any:
    """Read an estimator that `save` wrote, in this release or any earlier one.

    If the device that it was fitted on is not there, its ``device`` becomes ``"auto"``.
    """
    arrays, metadata = read_tensors(path, "numpy", FORMAT, VERSION, "saved model")
    if metadata.get("checksum") != _checksum(metadata.get("description", ""), arrays):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    about = json.loads(metadata["description"])
    if about["class"] not in _CLASSES:
        raise ValueError(f"{path} holds a {about['class']}; upgrade chanattn_mini to open it")
    model = _CLASSES[about["class"]]()
    vars(model).update(about["parameters"])
    dtypes = about.get("dtypes", {"feature_names_in_": object})
    for name, value in about["fitted"].items():
        setattr(model, name, np.array(value, dtypes[name]) if name in dtypes else value)
    for name in [name.removesuffix("/indptr") for name in arrays if name.endswith("/indptr")]:
        *parts, shape = (arrays.pop(f"{name}/{part}") for part in _CSR)
        arrays[name] = sparse.csr_array(tuple(parts), tuple(shape))
    for name, array in arrays.items():
        attribute, _, key = name.partition("/")
        setattr(model, attribute, getattr(model, attribute, {}) | {key: array} if key else array)
    upgrade(model)
    try:
        resolve_device(model.device)
    except ValueError:
        model.device = "auto"
    return model
