"""Datasets that are one rank's own, and so must not be split among the ranks again."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from torchfedshard._core.arrays import MAX_INDEX, IntArray
from torchfedshard._core.labels import as_labels
from torchfedshard._core.used_objects import used_by
from torchfedshard._core.wrappers import datasets_within
from torchfedshard._distributed.ranks import Ranks
from torchfedshard.datasets._reading.readers import reader_of


class LocalData(NamedTuple):
    """What a silo's dataset says of itself. ``None`` stands for unknown."""

    sizes: IntArray
    """Its length on each rank of the group that made it."""
    rank: int | None
    """Whose it is, in that group."""
    exchange: str | None
    """Equal on the ranks of one exchange."""
    set_epoch: Callable[[int], None] | None = None
    """For a dataset whose samples change with the epoch. Called before an epoch is read."""
    epoch: Callable[[], int] | None = None
    """Returns the epoch whose samples such a dataset holds now."""


@singledispatch
def local_data(dataset: Any) -> LocalData | None:
    """A silo's datasets register here."""
    return None


def silo_datasets_within(dataset: Any) -> list[Any]:
    """Return each silo's dataset that ``dataset`` is, holds, or reaches when it is read."""
    if len(local_data.registry) == 1:  # No class of them has been imported.
        return []
    within = list(datasets_within(dataset, stop=_is_local))
    if reader_of(dataset).draws():  # Reading runs the user's code.
        within = used_by(within, stop=_is_local)
    return [each for each in within if _is_local(each)]


def local_data_within(dataset: Any) -> list[tuple[int, LocalData]]:
    """Return the length and the description of each silo's dataset, however it is wrapped."""
    silos = silo_datasets_within(dataset)
    return [(len(each), data) for each in silos if (data := local_data(each)) is not None]


def _is_local(value: Any) -> bool:
    return local_data.dispatch(type(value)) is not local_data.dispatch(object)


def implied_local_sizes(found: list[tuple[int, LocalData]], num_samples: int) -> IntArray:
    """Return each rank's length of a dataset that holds those in ``found``."""
    sizes = found[0][1].sizes
    for length, data in found:
        if length != num_samples or not np.array_equal(data.sizes, sizes):
            raise ValueError(
                f"dataset has {num_samples} samples and holds a silo's dataset of {length}, which "
                "is this rank's own, so the other ranks' lengths are unknown; pass "
                "DistributedShardSampler(dataset, local_sizes=) with the length on each rank"
            )
    return sizes


def as_local_sizes(local_sizes: Any, ranks: Ranks) -> IntArray:
    sizes = as_labels(local_sizes, "local_sizes")
    if len(sizes) != ranks.world_size:
        raise ValueError(
            f"local_sizes has {len(sizes)} entries for {ranks.world_size} ranks; pass one a rank"
        )
    if sizes.dtype.kind not in "iu" or not 0 <= int(sizes.min()) <= int(sizes.max()) <= MAX_INDEX:
        raise ValueError(f"local_sizes must be integers of at least 0, not {sizes}")
    return sizes.astype(np.int64)
