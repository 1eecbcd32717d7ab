"""Shows how far a long transfer has come."""

import importlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 3.0
"""A transfer that ends sooner shows nothing."""

_TITLE = "exchange_samples"


@contextmanager
def progress_display(total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    """Give a function to call with the samples sent so far: a tqdm bar, or else plain lines."""
    if not shown:
        yield lambda done: None
        return
    try:
        tqdm = importlib.import_module("tqdm").tqdm
    except ImportError:
        yield _Lines(total)
        return
    with tqdm(total=total, desc=_TITLE, unit=" samples", delay=QUIET_SECONDS, miniters=0) as bar:
        yield lambda done: bar.update(done - bar.n)


class _Lines:
    def __init__(self, total: int) -> None:
        self._total = total
        self._last = time.monotonic()

    def __call__(self, done: int) -> None:
        if time.monotonic() - self._last >= QUIET_SECONDS:
            self._last = time.monotonic()
            print(f"{_TITLE}: {done}/{self._total} samples", file=sys.stderr, flush=True)
