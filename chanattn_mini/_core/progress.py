"""One progress bar for every long loop."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_outermost: ContextVar[bool] = ContextVar("outermost_loop", default=True)


def track(items: Iterable[T], label: str, progress: bool | None = None) -> Iterator[T]:
    """Iterate with a bar: always, never, or (``None``) once the loop has run for two seconds.

    A loop inside another gets no automatic bar, and ``CHANATTN_PROGRESS=0`` hides them all.
    """
    outermost = _outermost.get()
    # A notebook paints stderr red, and keeps the strip after the bar has gone.
    stream = sys.stdout if type(sys.stderr).__module__.startswith("ipykernel") else sys.stderr
    if progress:
        items = tqdm(items, desc=label, file=stream)
    elif progress is None and outermost and os.environ.get("CHANATTN_PROGRESS") != "0":
        items = tqdm(items, desc=label, file=stream, delay=2, leave=False)
    _outermost.set(False)
    try:
        yield from items
    finally:
        _outermost.set(outermost)
