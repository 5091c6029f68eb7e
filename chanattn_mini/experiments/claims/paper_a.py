"""Paper A's claims: one function for each key of ``claims.toml``, applying its criterion."""

import math
from typing import Any

import numpy as np

from ..._core.records import Record
from ..._core.stats import log_slope, over_seeds
from ...theory.harmonics import harmonic_dims
from ...theory.spectra import relu_eigenvalues
from ...theory.stopping import critical_radius
from ..rates import RULES, TARGETS
from .verdicts import Finding, finding, size_finding, square_root_law

_SMOOTH = list(TARGETS)[:2]  # the targets in [H_K]³


def wide_limit(record: Record) -> Finding:
    return square_root_law(record, "vanilla")


def sample_limit(record: Record) -> Finding:
    return square_root_law(record, "sample", or_covers=True)


def cubed_spectrum(record: Record) -> Finding:
    d = record["settings"]["d"]
    groups = np.split(record.array("attention_network"), harmonic_dims(d, 2).cumsum(0).int(), 1)
    ratios = [
        over_seeds(g.mean(1) / float(mu) ** 3) for g, mu in zip(groups, relu_eigenvalues(d, 2))
    ]
    return finding(", ".join(map(format, ratios)), all(abs(r.mean - 1) <= 0.25 for r in ratios))


def positive_spectrum(record: Record) -> Finding:
    learnt = record.array("learnt")
    text = "; ".join(f"degree {k + 1}: {over_seeds(share):.3f}" for k, share in enumerate(learnt.T))
    enough = learnt.mean(0) > 0.5
    return finding(text, enough.all(), {"odd degrees from 3 on excepted": enough[[0, 1, 3]].all()})


def decay(record: Record) -> Finding:
    d = record["settings"]["d"]
    mu = relu_eigenvalues(d, 400).numpy()
    index = (harmonic_dims(d, 400).numpy() * (mu > 0)).cumsum()
    exact = float(log_slope(index[100::2], mu[None, 100::2]).mean)
    gram = log_slope(np.arange(20, 301), record.array("vanilla_gram")[:, 19:])
    text = f"exact slope {exact:.2f}, a faster decay; Gram matrix, indices 20 to 300: {gram}"
    return finding(text, abs(exact + d / (d - 1)) <= 0.1)


def smaller_radius(record: Record) -> Finding:
    ratio = record.array("radius2", model="attention") / record.array("radius2", model="vanilla")
    return finding(f"{ratio.min():.3f} to {ratio.max():.3f} in {ratio.size} runs", ratio.max() <= 1)


def _population_radius(record: Record, n: int) -> float:
    d, noise = record["settings"]["d"], record["settings"]["noise"]
    mu, dims = relu_eigenvalues(d, 60), harmonic_dims(d, 60)
    return float(critical_radius(mu**3, n=n, noise=noise, multiplicities=dims))


def stopping_order(record: Record) -> Finding:
    steps = record.array("step", inputs="uniform", model="attention")[..., 0, 0]
    radii = np.array([_population_radius(record, n) for n in record["grid"]["n"]])
    ratio = record["settings"]["lr"] * steps * radii**2
    text = f"{ratio.min():.2f} to {ratio.max():.2f} in {ratio.size} runs"
    return finding(text, ratio.min() >= 0.5 and ratio.max() <= 2)


def _slopes(record: Record, inputs: str, over_radius: bool, limit: float) -> Finding:
    risk = record.array("risk", inputs=inputs, model="attention")
    if over_radius:
        risk = risk / record.array("radius2", inputs=inputs, model="attention")[..., None, None]
    printed, aware = (
        {name: log_slope(record.axis("n"), risk[..., k, rule]) for k, name in enumerate(_SMOOTH)}
        for rule in (0, 1)
    )
    text = "; ".join(f"{k}: {printed[k]} as printed, {aware[k]} norm-aware" for k in _SMOOTH)
    conditions: dict[str, Any]
    conditions = {f"as printed, on the '{k}' target": printed[k].mean <= limit for k in _SMOOTH}
    both = all(conditions.values())
    conditions["with the norm-aware stop"] = all(s.mean <= limit for s in aware.values())
    return finding(text, both, conditions)


def risk_bound(record: Record) -> Finding:
    return _slopes(record, "uniform", True, 0.1)


def any_distribution(record: Record) -> Finding:
    return _slopes(record, "skewed", True, 0.1)


def rate(record: Record) -> Finding:
    return _slopes(record, "uniform", False, -0.69)


def sharper(record: Record) -> Finding:
    vanilla, attention = (
        record.array("risk", inputs="uniform", model=model)[:, -1, :2]
        for model in ("vanilla", "attention")
    )
    wins, ratio = over_seeds(attention - vanilla).high < 0, attention / vanilla
    rules = [rule.replace("_", "-") for rule in RULES]
    text = "; ".join(
        f"{rule}: {over_seeds(ratio[:, 0, k])} and {over_seeds(ratio[:, 1, k])}"
        for k, rule in enumerate(rules)
    )
    stops = [", ".join(np.array(rules)[row]) for row in wins]
    conditions = {f"'{name}' target with the {s} stop": s for name, s in zip(_SMOOTH, stops)}
    return finding(text, wins.all(), conditions)


def theorem_widths(record: Record) -> Finding:
    n, d = record["grid"]["n"][0], record["settings"]["d"]
    radius = _population_radius(record, n)
    m, N = d**2 / radius**16, math.log(n / 0.05) / radius**8
    return size_finding(f"m ≈ {m:.0e} and N ≈ {N:.0e} at n = {n} (computed exactly)", m > 1e9)


def kernel_regime(record: Record) -> Finding:
    gaps, widths = record.array("gap_at_stop", model="attention"), record["grid"]["width"]
    text = "; ".join(f"{over_seeds(gaps[:, k])} at m = {widths[k]}" for k in (0, -1))
    return finding(text, (np.diff(gaps.mean(0)) < 0).all() and gaps[:, -1].mean() < 0.1)


def lower_loss(record: Record) -> Finding:
    def gain(field: str) -> np.ndarray:
        vanilla, attention = (record.array(field, model=m) for m in ("vanilla", "attention"))
        if field == "risk":
            return vanilla[..., -1] - attention[..., -1]
        return vanilla.min(-1) - attention.min(-1)

    fixed, best = gain("risk"), gain("frozen_risk")
    wins = [over_seeds(values).low > 0 for values in (fixed, best)]
    text = (
        f"reliably better at {wins[0].sum()} of {len(wins[0])} sizes at step 500, and at "
        f"{wins[1].sum()} at the best steps; at n = 1000 it gains {over_seeds(fixed[:, -1])} "
        f"and {over_seeds(best[:, -1])}"
    )
    conditions = {"at a fixed late step": wins[0].all(), "at the best steps": wins[1].all()}
    return finding(text, all(conditions.values()), conditions)


def u_shape(record: Record) -> Finding:
    def dip(field: str, n: int) -> np.ndarray:
        risk = record.array(field, model="attention", n=n)
        mean = risk.mean(0)
        end = 0 if mean[0] < mean[-1] else -1
        return (risk[:, end] - risk[:, mean.argmin()]) / mean[0]

    early, late = [dip("risk", n).mean() for n in (100, 300, 500, 1000)], dip("frozen_risk", 1000)
    text = f"at most {max(early):.4f} within 500 steps; {over_seeds(late)} in the closed form"
    return finding(text, min(early) >= 0.01, {"given millions of steps": late.mean() >= 0.01})


def stopping_ratio(record: Record) -> Finding:
    n, d, cell = record.axis("n"), record["settings"]["d"], record["cells"][0]
    ratios = [
        np.array(cell[f"{kind}steps"])[record.array(f"{kind}risk", model="attention").argmin(-1)]
        / n ** (3 * d / (4 * d - 1))
        for kind in ("", "frozen_")
    ]
    means = [ratio.mean(0) for ratio in ratios]
    text = "; ".join(
        f"{mean.min():.2g} to {mean.max():.2g} over n within {name} "
        f"({over_seeds(r[:, -1])} at n = 1000)"
        for r, mean, name in zip(ratios, means, ("500 steps", "10⁹ steps"))
    )
    inside = any(mean.min() >= 0.17 and mean.max() <= 0.23 for mean in means)
    return finding(
        text, inside, {"with another constant": any(m.max() < 1.5 * m.min() for m in means)}
    )
