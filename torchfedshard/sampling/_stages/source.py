"""The source stage: which samples a rank draws from."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import (
    MAX_INDEX,
    IntArray,
    concatenated_ranges,
    offsets_of,
    read_only,
    sums_by,
)
from torchfedshard._core.grouping import group
from torchfedshard.partition._partition import Partition, as_partition, extent_of, members_of

PartitionByNumber: TypeAlias = Partition | Callable[[int], Partition]
"""A partition, or a function that gives one for each epoch or round."""


class Source(NamedTuple):
    """``size`` entries, which ``readers`` ranks put in the same order and split among them."""

    size: int
    readers: int
    stream: int
    """Tells this source's random order from those of the other sources."""
    members: IntArray | None = None
    """The dataset index of each entry. Without it, an entry is its own index."""
    clients: IntArray | None = None


@dataclass(frozen=True, eq=False)
class Sources:
    """The sources of all ranks. Each has consecutive ranks as its readers.

    An *item* is a position in ``partition.indices``, so it names a sample together with its client.
    Without a partition it is a dataset index.
    """

    sizes: IntArray
    readers: IntArray
    partition: Partition | None = None
    source_of_client: IntArray | None = None

    def locate(self, rank: int) -> tuple[int, int]:
        """Return the number of a rank's source, and the rank's place among its readers."""
        first_ranks = offsets_of(self.readers)
        number = int(first_ranks.searchsorted(rank, "right")) - 1
        return number, rank - int(first_ranks[number])

    def source(self, number: int) -> Source:
        size, readers = int(self.sizes[number]), int(self.readers[number])
        if self.partition is None:
            return Source(size, readers, number)
        clients = read_only(np.flatnonzero(self.source_of_client == number))
        members = members_of(self.partition, clients)
        return Source(size, readers, int(clients[0]), members, clients)

    def items_of(self, source: Source) -> IntArray | None:
        """Return the item of each entry, or ``None`` if an entry is its own."""
        if self.partition is None or source.clients is None:
            return None
        starts, sizes = self.partition.offsets[source.clients], self.partition.sizes[source.clients]
        return concatenated_ranges(starts, sizes)

    def indices_of(self, items: IntArray) -> IntArray:
        return items if self.partition is None else self.partition.indices[items]

    def deal(self, items: IntArray) -> list[IntArray]:
        """Return the items that fall to each source, in their order."""
        if self.partition is None or self.source_of_client is None:
            return [items]
        numbers = np.repeat(self.source_of_client, self.partition.sizes)[items]
        ends = np.bincount(numbers, minlength=len(self.sizes)).cumsum()
        return np.split(items[group(numbers).order], ends[:-1])


def shared_source(num_samples: int, num_padded: int, world_size: int) -> Sources:
    size = num_samples + num_padded
    if size > MAX_INDEX:
        raise ValueError(f"num_padded={num_padded} takes the epoch beyond 2**63 - 1 entries")
    if num_padded and size % world_size:
        raise ValueError(
            f"{num_samples} samples plus num_padded={num_padded} do not divide among "
            f"{world_size} ranks; pass num_padded={-num_samples % world_size}, or use tail='pad'"
        )
    return Sources(np.array([size], np.int64), np.array([world_size], np.int64))


def partition_at(partition: PartitionByNumber, number: int) -> Partition:
    """Return the partition of an epoch or a round, where ``partition`` may be a function of it."""
    if callable(partition):
        return as_partition(partition(number), f"partition({number})")
    return as_partition(partition)


def partition_sources(partition: Partition, num_samples: int, world_size: int) -> Sources:
    if extent_of(partition) > num_samples:
        raise ValueError(
            f"partition has the index {extent_of(partition) - 1}, but the dataset has "
            f"{num_samples} samples; pass the dataset that the partition was made for"
        )
    sizes, num_clients = partition.sizes, len(partition)
    if num_clients > world_size:
        rank_of_client = _native.pack_by_size(sizes, world_size)
        sizes = sums_by(rank_of_client, sizes, world_size)
        return Sources(sizes, np.ones_like(sizes), partition, rank_of_client)
    if world_size % num_clients:
        readers = _readers_by_size(sizes.tolist(), world_size)
    else:
        readers = [world_size // num_clients] * num_clients
    return Sources(sizes, np.array(readers, np.int64), partition, np.arange(num_clients))


def _readers_by_size(sizes: list[int], world_size: int) -> list[int]:
    """Give each client a rank. Each further rank goes to the client with most samples per rank."""
    # Each client ends with at least its fraction of the further ranks, so the loop starts there.
    spare, total = world_size - len(sizes), max(1, sum(sizes))
    readers = [max(1, size * spare // total) for size in sizes]
    busiest = sorted((-size / readers[client], client) for client, size in enumerate(sizes))
    for _ in range(world_size - sum(readers)):
        client = busiest[0][1]
        readers[client] += 1
        heapq.heapreplace(busiest, (-sizes[client] / readers[client], client))
    return readers
