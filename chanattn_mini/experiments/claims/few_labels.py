"""Our questions about few labels: one function for each key of ``few_labels.toml``."""

from collections.abc import Sequence

import numpy as np

from ..._core.records import Record
from ..._core.stats import Estimate, over_seeds
from ..few.methods import BASELINES
from ..few.studies import MAIN
from .verdicts import Finding, finding

_NAMES = {"printed": "as printed"}
_FLOOR = ("5 shots", "20 shots", "0 unlabelled", "5 shots alone", "20 shots alone")


def _gain(record: Record, method: str, case: str) -> Estimate:
    return over_seeds(record.array(method, case=case) - record.array("vanilla", case=case))


def few_attention(
    record: Record,
    points: float,
    case: str = MAIN[0],
    methods: Sequence[str] = ("printed", "centred"),
) -> Finding:
    gains = {_NAMES.get(method, method): _gain(record, method, case) for method in methods}
    wins = {name: gain.low > points for name, gain in gains.items()}
    text = "; ".join(f"{name}: {gain:.1f} points" for name, gain in gains.items())
    return finding(text, all(wins.values()), wins)


def few_gain(record: Record, points: float, method: str = "classifier") -> Finding:
    gain = _gain(record, method, MAIN[0])
    return finding(f"{gain:.1f} points", gain.mean >= points)


def _against_rivals(record: Record, cases: list[str], lead: float, method: str) -> Finding:
    def accuracy(name: str) -> np.ndarray:
        return np.mean([record.array(name, case=case) for case in cases], 0)

    best = max(BASELINES, key=lambda name: accuracy(name).mean())
    gain = over_seeds(accuracy(method) - accuracy(best))
    scores = f"{accuracy(method).mean():.1f}% against {accuracy(best).mean():.1f}%"
    return finding(f"lead {gain:.1f}: {scores} for {best.replace('_', ' ')}", gain.mean >= lead)


def few_features(record: Record, lead: float, method: str = "classifier") -> Finding:
    return _against_rivals(record, MAIN[:3], lead, method)


def few_digits(record: Record, lead: float, method: str = "classifier") -> Finding:
    return _against_rivals(record, MAIN[3:], lead, method)


def few_floor(record: Record, method: str = "classifier") -> Finding:
    texts, safe = [], {}
    for inputs in ("features", "digits"):
        gains = {case: _gain(record, method, f"{inputs}, {case}") for case in _FLOOR}
        worst = min(gains, key=lambda case: float(gains[case].mean))
        texts.append(f"{inputs}: least gain {gains[worst]:.2f} ({worst})")
        safe[f"on {inputs}"] = all(gain.high >= 0 for gain in gains.values())
    return finding("; ".join(texts), all(safe.values()), safe)


def few_energy(
    record: Record, points: float, share: float, none: float, shuffled: bool = False
) -> Finding:
    cases = [f"{inputs}, balanced" for inputs in ("features", "digits", "pixels")]
    shares, gains = (
        np.ravel([record.array(field, case=case) for case in cases])
        for field in ("shares", "gains")
    )
    high = (np.random.default_rng(0).permutation(shares) if shuffled else shares) > share
    above, below = over_seeds(gains[high]), over_seeds(gains[~high])
    text = f"{above:.1f} points above that share; {below:.1f} below"
    return finding(text, above.mean >= points and below.mean < none)


def few_speed(record: Record, factor: float, method: str = "classifier") -> Finding:
    ours, peer = (
        np.median(record.array(f"{name}_ms", case=MAIN[0])) for name in (method, "label_spreading")
    )
    return finding(f"{ours:.1f} ms against {peer:.1f} ms", ours <= factor * peer)
