"""Paper B's claims: one function for each key of ``claims.toml``, applying its criterion."""

import math

import numpy as np

from ..._core.records import Record
from ..._core.stats import exact_recovery as is_exact
from ..._core.stats import over_seeds
from ...theory.harmonics import harmonic_dims
from .. import recovery
from .verdicts import Finding, finding, size_finding, square_root_law


def _rank(d: int, top: int) -> float:
    return float(harmonic_dims(d, top).sum())


def _rows_per_harmonic(record: Record) -> np.ndarray:
    """n/m_L, over (d, n)."""
    ranks = [_rank(d, record["settings"]["max_degree"]) for d in record["grid"]["d"]]
    return record.axis("n") / np.array(ranks)[:, None]


def _worst(values: np.ndarray) -> str:
    """Of (seeds, cases), the case with the largest mean."""
    return format(over_seeds(values[:, values.mean(0).argmax()]))


def score_is_energy(record: Record) -> Finding:
    scores = record.array("scores")
    gaps = scores - (np.arange(scores.shape[-1]) <= 2)
    gaps = gaps * np.sign(gaps.mean(0))
    every, ample = (
        g.reshape(len(g), -1) for g in (gaps, gaps[:, _rows_per_harmonic(record) >= 30])
    )
    text = f"{_worst(every)} over the grid; {_worst(ample)} where $n \\ge 30\\,m_L$"
    return finding(
        text, every.mean(0).max() < 0.2, {"$n \\ge 30\\,m_L$": ample.mean(0).max() < 0.2}
    )


def exact_recovery(record: Record) -> Finding:
    exact, ample = is_exact(record.array("scores")), _rows_per_harmonic(record) >= 10
    text = (
        f"{exact[:, ample].sum()} of {exact[:, ample].size} runs where $n \\ge 10\\,m_L$; "
        f"{exact[:, ~ample].sum()} of {exact[:, ~ample].size} elsewhere"
    )
    share = exact.mean(0)
    return finding(text, share.min() >= 0.9, {"$n \\ge 10\\,m_L$": share[ample].min() >= 0.9})


def theorem_samples(record: Record) -> Finding:
    L, noise = record["settings"]["max_degree"], record["settings"]["noise"]
    sizes = {d: recovery.theorem_samples(d, L, noise) for d in record["grid"]["d"]}
    text = ", ".join(f"{n:.1e} at d = {d}" for d, n in sizes.items())
    return size_finding(f"{text} (computed exactly)", sizes[5] > 1e8)


def harmonic_kernel(record: Record) -> Finding:
    return square_root_law(record, "harmonic")


def _over_minimax(record: Record) -> np.ndarray:
    """Risk over σ₀² r₀/n where n ≥ 4 r₀, as (seeds, cases, stops, targets)."""
    floor = record.array("minimax")
    ample = floor[0] <= record["settings"]["noise"] ** 2 / 4
    return (record.array("risk") / floor[..., None, None])[:, ample]


def _near_one(ratio: np.ndarray) -> Finding:
    means = ratio.mean(0)
    text = f"from {over_seeds(ratio[:, means.argmin()])} to {_worst(ratio)} in {len(means)} cases"
    return finding(text, means.min() >= 0.5 and means.max() <= 2)


def minimax_rate(record: Record) -> Finding:
    return _near_one(_over_minimax(record)[..., -1, 0])


def harmonic_stopping(record: Record) -> Finding:
    ratio = _over_minimax(record)
    good = ratio.mean(0).max(0) < 5
    enough = [c for c, row in zip(record["settings"]["constants"], good) if row.all()]
    large, small = _worst(ratio[..., 0, 0]), _worst(ratio[..., 0, 1])
    text = f"at worst {large} for unit energies, {small} for γ₀ = 1"
    conditions = {"γ₀ = 1": good[0, 1], f"a constant of {min(enough, default=0)}": enough}
    return finding(text, good[0].all(), conditions)


def extra_channel(record: Record) -> Finding:
    n, rank = record.axis("n"), _rank(record["settings"]["d"], 3)
    ratio = record.array("extra") / (record["settings"]["noise"] ** 2 * rank / n)
    return _near_one(ratio[:, n >= 4 * rank])


def beats_fixed_kernels(record: Record) -> Finding:
    ours = record.array("two_stage")
    rivals = {name: record.array(name) for name in ("vanilla", "attention", "kernel_ridge")}
    wins = np.all([over_seeds(ours - risk).high < 0 for risk in rivals.values()], axis=0)
    ratios = [
        f"{over_seeds((ours / r)[:, -1])} of {k.replace('_', ' ')}'s" for k, r in rivals.items()
    ]
    text = f"beats all three at {wins.sum()} of {len(wins)} sizes; risk at the largest: "
    return finding(text + ", ".join(ratios), wins.all(), {"at the largest n": wins[-1]})


def theorem_width(record: Record) -> Finding:
    n, d = 1000, record["settings"]["d"]
    m = n**4 * math.log(2 * n / 0.05) / d**4
    return size_finding(f"m ≈ {m:.1e} at d = {d}, ℓ₀ = 2 (computed exactly)", m > 1e9)
