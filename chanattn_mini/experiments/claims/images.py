"""Paper A's claims about real images: one function for each of their keys in ``claims.toml``."""

from typing import Any

from ..._core.records import Record
from ..._core.stats import Estimate, over_seeds
from .verdicts import Finding, finding

_METHODS = {"gd": "GD", "sgd": "SGD", "frozen": "closed form"}


def _gain(record: Record, method: str, **fixed: Any) -> Estimate:
    """Vanilla's test loss less attention's."""
    vanilla, attention = (
        record.array(f"{model}_{method}_loss", **fixed) for model in ("vanilla", "attention")
    )
    return over_seeds(vanilla - attention)


def _ahead(gain: Estimate) -> str:
    side = "ahead" if gain.mean > 0 else "behind"
    return f"{side} by {Estimate(abs(gain.mean), gain.error):.4f}"


def generated_q(record: Record) -> Finding:
    texts, close = [], {}
    for inputs in record["grid"]["inputs"]:
        ratios = [
            over_seeds(
                record.array("dit_distance", inputs=inputs, split=split)
                / record.array("real_distance", inputs=inputs, split=split)
            )
            for split in ("disjoint", "same")
        ]
        texts.append(f"{inputs}: {ratios[0]:.2f} on disjoint classes, {ratios[1]:.2f} on the same")
        close[f"for {inputs}"] = all(ratio.mean < 1.25 for ratio in ratios)
    return finding("; ".join(texts), all(close.values()), close)


def unseen_classes(record: Record) -> Finding:
    wins = {_METHODS[m]: _gain(record, m, split="disjoint").low > 0 for m in ("gd", "sgd")}
    last = {"split": "disjoint", "n": record["grid"]["n"][-1]}
    vanilla, attention = (
        over_seeds(record.array(f"{model}_gd_loss", **last)) for model in ("vanilla", "attention")
    )
    texts = [f"{name}: reliably better at {w.sum()} of {len(w)} sizes" for name, w in wins.items()]
    texts.append(f"GD at n = {last['n']}: {attention:.4f} against {vanilla:.4f}")
    texts.append(f"predicting zero scores {record.array('zero_loss', **last).mean():g}")
    always = {f"under {name}": w.all() for name, w in wins.items()}
    return finding("; ".join(texts), all(always.values()), always)


def seen_classes(record: Record) -> Finding:
    n = record["grid"]["n"][-1]
    gains = {name: _gain(record, method, split="same") for method, name in _METHODS.items()}
    text = "; ".join(
        f"{name}: reliably better at {(g.low > 0).sum()} of {len(g.low)} sizes, worse at "
        f"{(g.high < 0).sum()}, and {_ahead(Estimate(g.mean[-1], g.error[-1]))} at n = {n}"
        for name, g in gains.items()
    )
    conditions = {f"{name}, at n = {n}": g.low[-1] > 0 for name, g in gains.items()}
    return finding(text, all((g.low > 0).all() for g in gains.values()), conditions)


pretrained_features = seen_classes


def all_images(record: Record) -> Finding:
    gains = {k: _gain(record, "frozen", inputs=k, split="same") for k in record["grid"]["inputs"]}
    wins = {f"for {inputs}": gain.low > 0 for inputs, gain in gains.items()}
    text = "; ".join(f"{inputs}: {_ahead(gain)}" for inputs, gain in gains.items())
    return finding(text, all(wins.values()), wins)
