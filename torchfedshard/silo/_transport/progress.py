"""Shows how far a long transfer has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

QUIET_SECONDS = 3.0
"""The bar appears only after this many seconds."""


@contextmanager
def progress_bar(title: str, total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yield a function that moves the bar. It takes the number of samples done so far."""
    if not shown:  # Even a disabled bar starts tqdm's monitor thread.
        yield lambda done: None
        return
    with tqdm(total=total, desc=title, unit=" samples", delay=QUIET_SECONDS, miniters=0) as bar:
        yield lambda done: bar.update(done - bar.n)
