"""Looks at a pass's coming indices, and loads the next window of blocks while this one is read."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from torchfedshard.datasets._arrays.indices import Rows
from torchfedshard.datasets._reading.blocks import FindBlocks, Need

_MIN_STRETCH_ROWS, _MAX_STRETCH_ROWS = 256, 2048
"""A *stretch* is consecutive batches with enough rows to meet every block of a window."""
_MAX_STRETCHES, _STRETCHES_AT_ONCE = 1024, 16
"""The most stretches that are examined ahead, and the most that are added for each one read."""
_MIN_BLOCKS = 4
"""The fewest blocks to load ahead. An unshuffled window has one, too few to hide slow requests."""


class _Stretch(NamedTuple):
    batches: list[Rows]
    needs: list[Need]


def prefetched(batches: Iterator[Rows], find: FindBlocks, in_workers: int) -> Iterator[Rows]:
    """Yield ``batches``. ``in_workers`` is how many of them workers may have yet to read."""
    stretches = _stretches(batches, find)
    queue: deque[_Stretch] = deque()
    last_use: dict[Need, _Stretch] = {}
    started: dict[Need, Future[Any]] = {}
    unread: deque[object] = deque(maxlen=in_workers + 2)

    def has_next_window() -> bool:
        now, latest = set(queue[0].needs), queue[-1].needs
        # In a mixture, the block of a small part may stay for many windows.
        is_far = now.isdisjoint(latest) or len(last_use) >= 2 * len(now)
        return (is_far and len(last_use) >= _MIN_BLOCKS) or len(queue) >= _MAX_STRETCHES

    try:
        while True:
            for _ in range(_STRETCHES_AT_ONCE):
                if (queue and has_next_window()) or (stretch := next(stretches, None)) is None:
                    break
                queue.append(stretch)
                last_use |= dict.fromkeys(stretch.needs, stretch)
            if not queue:
                return
            for cache, number in last_use:
                if (cache, number) not in started and len(started) < cache.max_blocks:
                    started[cache, number] = cache.prefetch(number, in_workers > 0)
            head = queue.popleft()
            loads = [started.get(need) for need in head.needs]
            for batch in head.batches:
                unread.append(loads)
                yield batch
            for need in head.needs:
                if last_use[need] is head:
                    del last_use[need]
                    started.pop(need, None)
    finally:
        for load in started.values():  # Only a pass that was left early has any.
            load.cancel()


def _stretches(batches: Iterator[Rows], find: FindBlocks) -> Iterator[_Stretch]:
    """Group the batches into stretches, and find the blocks that each stretch needs.

    Stretches get longer while they need the same blocks, since each costs some bookkeeping.
    """
    wanted_rows = _MIN_STRETCH_ROWS
    needs: list[Need] = []
    while True:
        taken, num_rows, before = [], 0, needs
        while num_rows < wanted_rows and (batch := next(batches, None)) is not None:
            taken.append(batch)
            num_rows += max(1, len(batch))
        if not taken:
            return
        try:
            needs = find(np.concatenate(taken))
        except (IndexError, TypeError, ValueError):
            needs = []  # The batch with the bad index raises when it is read.
        wanted_rows = (
            min(2 * wanted_rows, _MAX_STRETCH_ROWS) if needs == before else _MIN_STRETCH_ROWS
        )
        yield _Stretch(taken, needs)
