"""Tune every method on one half of the data, and then compare them on the other."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._core.checks import check_choice
from ..images.protocol import IMAGES
from ..runner import kept, load_record, study
from .episodes import CONDITIONS, Episode, load_classes
from .methods import METHODS, closed_form, network, top_share

MAIN = [f"{inputs}, {kind}" for inputs in ("features", "digits") for kind in CONDITIONS[:3]]
# Every method meets the main cases, and these meet the others too.
SHORT = ("vanilla", "centred", "classifier", "centroid", "confident_rows", "label_spreading")
CASES: dict[str, dict[str, Any]] = {
    **{case: {"condition": case.split(", ")[1]} for case in MAIN},
    "features, transductive": {"condition": "transductive"},
    "features, 20 ways": {"ways": 20},
    "pixels, balanced": {},
    "features, 2 shots": {"shots": 2},
    **{f"features, {count} unlabelled": {"unlabelled": count} for count in (5, 20, 100)},
}
for _inputs in ("features", "digits"):
    CASES[f"{_inputs}, 0 unlabelled"] = {"unlabelled": 0}
    for _shots in (5, 20):
        CASES[f"{_inputs}, {_shots} shots"] = {"shots": _shots}
        CASES[f"{_inputs}, {_shots} shots alone"] = {"shots": _shots, "unlabelled": 0}
SMALL = [case for case in CASES if case not in ("features, 20 ways", "features, 100 unlabelled")]
TUNED = ["features, 1", "digits, 1", "pixels, 1", "features, 5", "digits, 5"]  # inputs, shots


@kept
def _loader(data: Path | str, half: str, most: int, device: torch.device) -> Callable[..., Any]:
    return cache(partial(load_classes, data, half=half, most=most, device=device))


def _accuracy(found: np.ndarray, e: Episode) -> float:
    return 100 * float((found == e.answers).mean())


def _source(data: Path | str, inputs: str) -> str:
    kind = {"features": "DINOv2 features of ", "pixels": "pixels of ", "digits": ""}[inputs]
    return kind + ("the digits" if "digits" in (data, inputs) else "images")


def search(score: Callable[..., float], axes: dict[str, list[Any]], sweeps: int) -> dict[str, Any]:
    """Climb one axis at a time. Return the ``best`` settings, and the scores of all ``tried``."""
    best = {name: values[0] for name, values in axes.items()}
    tried: dict[str, float] = {}

    def once(settings: dict[str, Any]) -> float:
        if repr(settings) not in tried:
            tried[repr(settings)] = score(**settings)
        return tried[repr(settings)]

    once(best)
    for name in [*axes] * sweeps:
        best = max([best, *(best | {name: value} for value in axes[name])], key=once)
    return {"best": best, "tried": list(tried.values())}


@study(
    paper={"seed": range(1), "case": TUNED, "episodes": 100, "sweeps": 2, "most": 300},
    quick={"case": TUNED[:2], "episodes": 2, "sweeps": 1, "most": 90},
    **IMAGES,
)
def few_tuning(
    seed: int,
    case: str,
    *,
    episodes: int,
    sweeps: int,
    most: int,
    data: Path | str,
    device: torch.device,
) -> dict[str, Any]:
    """Each few-label method's best settings, on the validation classes or half of the digits."""
    check_choice(case, "case", tuple(TUNED))
    inputs, shots = case.split(", ")
    classes = _loader(data, "val", most, device)(inputs)
    found: dict[str, Any] = {"data": _source(data, inputs)}
    drawn = [
        Episode(classes, [seed, k, index], shots=int(shots), condition=condition, device=device)
        for k, condition in enumerate(CONDITIONS[:3])
        for index in range(episodes)
    ]

    def score(method: Callable[..., np.ndarray], **settings: Any) -> float:
        return float(np.mean([_accuracy(method(e, **settings), e) for e in drawn]))

    for name in METHODS if case in TUNED[:2] else SHORT:
        method, axes = METHODS[name]
        found[name] = search(partial(score, method), axes, sweeps)
    return found


def tuned_methods(case: str) -> dict[str, partial[np.ndarray]]:
    """The methods that meet a case, with the settings in the record of `few_tuning`."""
    name = f"{case.split(', ')[0]}, {5 if CASES[case].get('shots', 1) >= 5 else 1}"
    cell = next(cell for cell in load_record("few_tuning")["cells"] if cell["case"] == name)
    return {
        name: partial(METHODS[name][0], **cell[name]["best"])
        for name in (METHODS if case in MAIN else SHORT)
    }


@study(
    paper={"seed": range(20), "case": list(CASES), "episodes": 50, "steps": 30, "most": 300},
    quick={"seed": range(2), "case": SMALL, "episodes": 1, "most": 90},
    **IMAGES,
)
def few_labels(
    seed: int,
    case: str,
    *,
    episodes: int,
    steps: int,
    most: int,
    data: Path | str,
    device: torch.device,
) -> dict[str, Any]:
    """Few-shot episodes with unlabelled rows, on the half of the data that tuned nothing."""
    check_choice(case, "case", tuple(CASES))
    inputs, methods = case.split(", ")[0], tuned_methods(case)
    classes, results = _loader(data, "test", most, device)(inputs), defaultdict(list)
    if case == MAIN[0]:
        for name in ("vanilla", "printed", "centred"):
            settings: dict[str, Any] = methods[name].keywords | {"steps": steps}
            methods[f"{name}_network"] = partial(network, **settings)
            methods[f"{name}_early"] = partial(closed_form, **settings)
    for index in range(episodes):
        e = Episode(classes, [seed, index], **CASES[case], device=device)
        for name, method in methods.items():
            began = time.process_time()
            results[name].append(_accuracy(method(e), e))
            results[f"{name}_ms"].append(1000 * (time.process_time() - began))
        if case.endswith("balanced"):
            results["shares"].append(top_share(e))
    found: dict[str, Any] = {name: np.mean(results[name]) for name in methods}
    for name in sorted({"classifier", "label_spreading", "centred_network"} & set(methods)):
        found[f"{name}_ms"] = np.median(results[f"{name}_ms"])
    if results["shares"]:  # these two are kept episode by episode
        gains = np.subtract(results["centred"], results["vanilla"])
        found |= {"shares": np.round(results["shares"], 3), "gains": gains.round(1)}
    return found | {"data": _source(data, inputs)}
