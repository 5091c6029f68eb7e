"""The migrations that open estimators which earlier releases saved or pickled."""

from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from .._core.memory import row_blocks
from ..theory.harmonics import harmonic_dims
from ..theory.kernels import relu_profile
from ..theory.sphere import directions


def upgrade(model: Any) -> None:
    """Give an estimator of an earlier format the fitted attributes that it lacks."""
    state = vars(model)
    (_upgrade_classifier if hasattr(model, "predict_proba") else _upgrade_regressor)(state)
    if "n_features_in_" in state and "input_limits_" not in state:  # it refused no fill value
        state["input_limits_"] = np.outer([-1e300, 1e300], np.ones(state["n_features_in_"]))


def _upgrade_regressor(state: dict[str, Any]) -> None:
    if "weights_" in state and "output_steps_" not in state:
        intercept = state.setdefault("intercept_", np.zeros(state["weights_"].shape[1:]))
        state["output_steps_"] = [state["steps_"]] * intercept.size
    if "tau_" in state and "coefficients_" not in state:
        tau = state["tau_"]
        dims = harmonic_dims(state["n_features_in_"], len(tau) - 1).numpy()
        state.update(coefficients_=tau, tau_=(tau > 0) * np.sqrt(dims))
        state.update(normalize=True, radius_=None)  # it took rows of any length
        state["noise_share_"] = np.zeros(len(state["output_steps_"]))
        state["noise_weights_"] = np.empty((len(state["basis_"]), 0))
    if "lifted_" in state and "input_limits_" not in state:
        state.setdefault("landmarks_", None)
        on_sphere = state.setdefault("kernel_", None) is None or state["lift"] == "auto"
        state["needs_unit_rows_"] = on_sphere and not state["lifted_"]
        scale = state["input_scale_"] * state["lifted_"]
        spread = 1 / np.where(scale > 0, scale * np.sqrt(np.count_nonzero(scale)), np.inf)
        state["input_limits_"] = state["input_mean_"] + np.outer([-3, 3], spread)


def _upgrade_classifier(state: dict[str, Any]) -> None:
    if "width" in state:  # the arguments of format 2, which matter only if it is fitted again
        old = {name: state.pop(name) for name in list(state) if not name.endswith("_")}
        state |= {name: old[name] for name in ("sharpness", "alpha", "device") if name in old}
        state |= {"scale": old.get("lift") is not False, "random_state": old["random_state"] or 0}
        if not old.get("attention_power", 2):  # which turned off self-training too
            state |= {"attention_power": 0, "rounds": 0}
        elif old.get("rounds", 1) != 1:
            state["rounds"] = old["rounds"]
    if "basis_" in state:
        names = "input_mean input_scale lifted infinite_width basis weights keys betas key_weights"
        found = [name for name in names.split() if f"{name}_" in state]
        state["format_2_"] = {name: np.asarray(state.pop(f"{name}_")) for name in found}
    renamed = {"alone": "supervised", "taught": "self_trained", "attended": "graph"}
    for before, now in renamed.items():
        if part := state.pop(f"{before}_", None):  # format 3
            part.update(length=part["height"], height=np.array(1.0), softening=np.array(0.0))
            if "spread" in part:
                part.update(centre=part.pop("median"), scale=3 * part.pop("spread"))
            state[f"{now}_"] = part
    if "classes_" in state:
        state.setdefault("uniform_share_", 0.0)


def format_2_logits(state: dict[str, np.ndarray], X: np.ndarray) -> np.ndarray:
    """The logits of a classifier of format 2: a ReLU network plus a layer of softmax units."""
    widest = max(len(state["basis"]), len(state.get("keys", ())), X.shape[1])
    parts = []
    for rows in row_blocks(len(X), 8 * widest, torch.device("cpu")):
        z = (X[rows].clip(-1e150, 1e150) - state["input_mean"]) * state["input_scale"]
        if state["lifted"]:
            z = np.column_stack([z, np.full(len(z), 2.0)])
        points = directions(torch.from_numpy(z)).numpy()
        products = points @ state["basis"].T
        if state["infinite_width"]:
            scores = relu_profile(torch.from_numpy(products)).numpy() @ state["weights"]
        else:
            scores = products.clip(0) @ state["weights"]
        if "keys" in state:
            gaps = 1 - points @ state["keys"].T
            gaps[gaps < 1e-10] = 2
            scores += softmax(-state["betas"] * gaps, axis=1) @ state["key_weights"]
        parts.append(4 * scores)
    return np.concatenate(parts)
