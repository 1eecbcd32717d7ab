"""Recognises the datasets that are one rank's own, and so must not be split among the ranks."""

from collections.abc import Callable
from functools import singledispatch
from typing import NamedTuple, cast

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._reading.search import datasets_within


class LocalData(NamedTuple):
    """Describes a silo's dataset to a sampler. ``None`` stands for unknown."""

    sizes: IntArray
    """Its length on each rank of the group that made it."""
    rank: int | None
    """The rank in that group to which it belongs."""
    exchange: str | None
    """An id that is equal on the ranks of one exchange."""
    set_epoch: Callable[[int], None] | None = None
    """Switches to an epoch's samples, if they change with the epoch. A sampler calls it first."""
    epoch: Callable[[], int] | None = None
    """Returns the epoch whose samples such a dataset holds now."""


@singledispatch
def local_data(dataset: object) -> LocalData | None:
    """Describe a silo's dataset, or return ``None`` for any other. Silo classes register here."""
    return None


def silo_datasets_within(dataset: object) -> list[MapDataset[object]]:
    """Return each silo's dataset that ``dataset`` is, wraps, or holds in its attributes."""
    if len(local_data.registry) == 1:  # No class of silo datasets has been imported.
        return []
    found = filter(_is_silo_dataset, datasets_within(dataset, stop=_is_silo_dataset))
    return cast(list[MapDataset[object]], list(found))


def local_data_within(dataset: object) -> list[tuple[int, LocalData]]:
    """Return the length and the description of each of ``silo_datasets_within``."""
    silos = silo_datasets_within(dataset)
    return [(len(each), data) for each in silos if (data := local_data(each)) is not None]


def _is_silo_dataset(dataset: object) -> bool:
    return local_data.dispatch(type(dataset)) is not local_data.dispatch(object)
