"""What a fitted `XCARegressor` saw and chose."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .style import COLORS, label, shades, subplots


def _fitted(model: Any, name: str) -> Any:
    if not hasattr(model, name):
        raise ValueError(f"model has no {name}: pass a fitted XCARegressor")
    return getattr(model, name)


def spectrum(model: Any) -> Figure:
    """The eigenvalues, and the level 1/(ηt) down to which the chosen step learns them."""
    figure, ax = subplots()
    values = _fitted(model, "eigenvalues_")
    values = values[values > 0]
    color = COLORS["attention" if _fitted(model, "attention_power_") else "vanilla"]
    ax.plot(np.arange(1, len(values) + 1), values, ".", color=color)
    if model.steps_:
        name = rf"$1/(\eta t)$ at step {model.steps_:.3g}"
        ax.axhline(1 / (model.lr_ * model.steps_), color="k", linestyle="--", label=name)
    label(ax, "index $j$", r"eigenvalue $\lambda_j$", f"$p$ = {model.attention_power_:g}", "xy")
    return figure


def validation_path(model: Any) -> Figure:
    """The validation loss against the step for each power, with the chosen step marked."""
    path = _fitted(model, "validation_path_")
    if not len(path["loss"]):
        raise ValueError("model validated nothing: its attention_power and steps were both fixed")
    figure, ax = subplots()
    powers, best = np.unique(path["power"]), path["loss"].argmin()
    for power, color in zip(powers, shades(len(powers))):
        rows = path["power"] == power
        ax.plot(
            path["steps"][rows] + 1,
            path["loss"][rows],
            ".-",
            ms=2,
            color=color,
            label=f"$p$ = {power:g}",
        )
    ax.plot(path["steps"][best] + 1, path["loss"][best], "k*", ms=10, label="chosen")
    label(ax, "step + 1", "validation loss", log="xy")
    return figure
