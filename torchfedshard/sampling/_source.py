"""Stage 1: which samples a rank draws from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import MAX_INDEX, IntArray, read_only, sums_by
from torchfedshard._distributed.ranks import Ranks
from torchfedshard.partition._partition import Partition, as_partition, extent_of, members_of


@dataclass(frozen=True, eq=False)
class Source:
    """``size`` entries, which ``readers`` ranks put in the same order and split among them."""

    size: int
    readers: int
    reader: int
    """This rank's place among the readers."""
    stream: int
    """Tells this source's random order from those of the other sources."""
    smallest: int
    """The size of the smallest source on any rank."""
    largest: int
    sizes: IntArray | None = None
    """The size of every source, where the ranks do not all share one."""
    members: IntArray | None = None
    """The dataset index of each entry. Without it, an entry is its own index."""
    partition: Partition | None = None
    clients: IntArray | None = None


def shared_source(num_samples: int, num_padded: int, ranks: Ranks) -> Source:
    size = num_samples + num_padded
    if size > MAX_INDEX:
        raise ValueError(f"num_padded={num_padded} takes the epoch beyond 2**63 - 1 entries")
    if num_padded and size % ranks.world_size:
        fitting = -num_samples % ranks.world_size
        raise ValueError(
            f"{num_samples} samples plus num_padded={num_padded} do not divide among "
            f"{ranks.world_size} ranks; pass num_padded={fitting}, or use tail='pad'"
        )
    return Source(size, ranks.world_size, ranks.rank, 0, size, size)


def local_source(sizes: IntArray, ranks: Ranks) -> Source:
    size, smallest, largest = int(sizes[ranks.rank]), int(sizes.min()), int(sizes.max())
    return Source(size, 1, 0, ranks.rank, smallest, largest, sizes)


def partition_at(partition: Any, number: int) -> Partition:
    """Return the partition of an epoch or a round, where ``partition`` may be a function of it."""
    if callable(partition):
        return as_partition(partition(number), f"partition({number})")
    return as_partition(partition)


def partition_source(partition: Partition, num_samples: int, ranks: Ranks) -> Source:
    if extent_of(partition) > num_samples:
        raise ValueError(
            f"partition has the index {extent_of(partition) - 1}, but the dataset has "
            f"{num_samples} samples; pass the dataset that the partition was made for"
        )
    num_clients, world_size = len(partition), ranks.world_size
    if num_clients > world_size:
        rank_of_client = _native.pack_by_size(partition.sizes, world_size)
        clients = np.flatnonzero(rank_of_client == ranks.rank)
        sizes, readers = sums_by(rank_of_client, partition.sizes, world_size), 1
    elif world_size % num_clients == 0:
        sizes, readers = partition.sizes, world_size // num_clients
        clients = np.array([ranks.rank // readers], dtype=np.int64)
    else:
        raise ValueError(
            f"partition has {num_clients} clients for {world_size} ranks; with fewer clients than "
            "ranks, the ranks must be a multiple of the clients"
        )
    members = members_of(partition, clients)
    return Source(
        size=len(members),
        readers=readers,
        reader=ranks.rank % readers,
        stream=int(clients[0]),
        smallest=int(sizes.min()),
        largest=int(sizes.max()),
        sizes=sizes,
        members=members,
        partition=partition,
        clients=read_only(clients),
    )
