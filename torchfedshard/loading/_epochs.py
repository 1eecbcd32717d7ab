"""Hands the epoch to the datasets and the foreign samplers that want to know it."""

from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from torchfedshard._core.arrays import MAX_INDEX
from torchfedshard.datasets._reading.rank_local import local_data
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.sampling._positions.position import Batches, Position, Steps


def set_dataset_epoch(dataset: Any, epoch: int, *, collectives: bool) -> None:
    """Call ``set_epoch`` of the outermost datasets that have it. A silo's is a collective."""
    for each in datasets_within(dataset, stop=_has_set_epoch):
        if _has_set_epoch(each) and (collectives or local_data(each) is None):
            each.set_epoch(epoch)  # type: ignore[attr-defined]


def _has_set_epoch(dataset: Any) -> bool:
    return hasattr(type(dataset), "set_epoch")


class ForeignBatches(Batches):
    """Those of a sampler that is not ours. A position in them is good only within a process."""

    size = world_size = 1

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler, self._epoch = batch_sampler, 0
        candidates = batch_sampler, getattr(batch_sampler, "sampler", None)
        self._sampler = next((each for each in candidates if hasattr(each, "set_epoch")), None)

    def read(self, start: Position) -> Iterator[Any]:
        return islice(self._batch_sampler, start.taken, None)

    def steps(self, start: Position) -> Steps:
        inner = getattr(self._batch_sampler, "sampler", self._batch_sampler)
        is_sized = isinstance(self._batch_sampler, Sized) and isinstance(inner, Sized)
        left = (len(self._batch_sampler) if is_sized else MAX_INDEX) - start.taken
        return Steps(left, left)

    def shows_epoch(self) -> bool:
        """Only then can it be seen whether the user sets the sampler's epoch."""
        return isinstance(getattr(self._sampler, "epoch", None), int)

    def epoch_of_user(self) -> int | None:
        """Return the sampler's epoch, if someone else has set it."""
        epoch = getattr(self._sampler, "epoch", None)
        return epoch if self.shows_epoch() and epoch != self._epoch else None

    def set_epoch(self, epoch: int) -> None:
        if self._sampler is not None:
            self._sampler.set_epoch(epoch)
        self._epoch = getattr(self._sampler, "epoch", epoch)
