"""One progress bar for every long loop."""

import os
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(
    items: Iterable[T], label: str, progress: bool | None = None, total: int | None = None
) -> Iterable[T]:
    """Iterate with a bar: always, never, or (``None``) once the loop has run for two seconds.

    ``CHANATTN_PROGRESS=0`` hides the automatic bars, as the book's build does.
    """
    automatic = progress is None
    if progress is False or (automatic and os.environ.get("CHANATTN_PROGRESS") == "0"):
        return items
    return tqdm(items, desc=label, total=total, delay=2 if automatic else 0, leave=not automatic)
