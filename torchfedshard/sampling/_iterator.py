"""The iterators that our samplers hand to a loader. The position is saved by the sampler."""

from collections.abc import Iterator
from typing import Any

from torchfedshard import _native
from torchfedshard.sampling._tracker import EpochTracker


class _SeesTorchdata:
    tracker: EpochTracker

    # Only torchdata calls these two, which is how the sampler learns that it is being restored.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tracker.note_torchdata_restore()


class IndexIterator(_native.BlockIterator, _SeesTorchdata):
    """Yields blocks of indices as Python ints."""


class BatchIterator(Iterator[list[int]], _SeesTorchdata):
    def __init__(self, batches: Iterator[list[int]], tracker: EpochTracker) -> None:
        self._batches, self.tracker = batches, tracker

    def __next__(self) -> list[int]:
        return next(self._batches)
