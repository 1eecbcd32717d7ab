"""Passes the epoch on to datasets, and to samplers that are not ours ("foreign" samplers)."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, Protocol, TypeGuard

from torchfedshard._core.arrays import MAX_INDEX
from torchfedshard.datasets._reading.rank_local import local_data
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.sampling._positions.position import Batches, Position, Steps


class _HasEpoch(Protocol):
    def set_epoch(self, epoch: int, /) -> object: ...


def set_dataset_epoch(dataset: object, epoch: int, *, collectives: bool) -> None:
    """Call ``set_epoch`` of the outermost datasets that have it.

    The ``set_epoch`` of a silo's dataset is a collective, so it is called only if ``collectives``
    is true.
    """
    for each in datasets_within(dataset, stop=_has_set_epoch):
        if _has_set_epoch(each) and (collectives or local_data(each) is None):
            each.set_epoch(epoch)


def _has_set_epoch(dataset: object) -> TypeGuard[_HasEpoch]:
    return hasattr(type(dataset), "set_epoch")


class ForeignBatches(Batches):
    """The batches of a sampler that is not ours. A position in them holds only in this process."""

    size = world_size = 1

    def __init__(self, batch_sampler: Iterable[object]) -> None:
        self._batch_sampler, self._epoch = batch_sampler, 0
        candidates: list[Any] = [batch_sampler, getattr(batch_sampler, "sampler", None)]
        with_epoch = (each for each in candidates if hasattr(each, "set_epoch"))
        self._sampler: _HasEpoch | None = next(with_epoch, None)

    def read(self, start: Position) -> Iterator[object]:
        return islice(self._batch_sampler, start.taken, None)

    def steps(self, start: Position) -> Steps:
        inner = getattr(self._batch_sampler, "sampler", self._batch_sampler)
        left = MAX_INDEX - start.taken
        if isinstance(self._batch_sampler, Sized) and isinstance(inner, Sized):
            left = len(self._batch_sampler) - start.taken
        return Steps(left, left)

    def shows_epoch(self) -> bool:
        """Return whether the sampler has an ``epoch``, which shows when the user has set it."""
        return isinstance(getattr(self._sampler, "epoch", None), int)

    def epoch_of_user(self) -> int | None:
        """Return the sampler's epoch, if someone else has set it."""
        epoch = getattr(self._sampler, "epoch", None)
        return epoch if self.shows_epoch() and epoch != self._epoch else None

    def set_epoch(self, epoch: int) -> None:
        if self._sampler is not None:
            self._sampler.set_epoch(epoch)
        self._epoch = getattr(self._sampler, "epoch", epoch)
