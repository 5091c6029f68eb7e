"""The papers' claims, each judged on a recorded run by a criterion fixed beforehand."""

import tomllib
from pathlib import Path
from typing import Any

from ..runner import load_record
from . import images, paper_a, paper_b
from .verdicts import VERDICTS

__all__ = ["VERDICTS", "judge"]


def judge() -> dict[str, dict[str, Any]]:
    """Each entry of ``claims.toml``, with its ``verdict``, ``measured`` and ``condition``."""
    claims = tomllib.loads(Path(__file__).with_name("claims.toml").read_text("utf-8"))
    for key, claim in claims.items():
        check = (vars(paper_b) if claim["paper"] == "B" else vars(paper_a) | vars(images))[key]
        claim |= check(load_record(claim["study"]))._asdict()
    return claims
