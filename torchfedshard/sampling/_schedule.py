"""Simulates many clients on a few ranks."""

from dataclasses import dataclass

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.draws import random_order
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._distributed.ranks import confirm_ranks, discover_ranks
from torchfedshard.partition._partition import Partition, as_partition, extent_of, from_flat
from torchfedshard.sampling._sampler import DistributedShardSampler


@dataclass(frozen=True)
class ClientTurn:
    """One client's part in a round."""

    client: int
    weight: float
    """The client's share of the samples of the whole cohort, on all ranks."""
    sampler: DistributedShardSampler
    """The client's samples, shuffled for this round. ``set_epoch`` picks the local epoch."""


class ClientSchedule:
    """Draws a cohort of clients for each round, and deals it to the ranks by size.

    The cohort and each client's order do not depend on the number of ranks. Clients without samples
    are never drawn, so a cohort is smaller only if too few clients have any.

    Args:
        partition: Who owns which sample.
        clients_per_round: The size of a cohort.
        num_replicas: How many ranks; else from the process group, else ``WORLD_SIZE``, else 1.
        rank: This rank; else from the process group, else ``RANK``, else 0.
        seed: The same on all ranks.

    Example:
        >>> from torchfedshard.partition import iid
        >>> schedule = ClientSchedule(iid(1000, 100), 4, num_replicas=2, rank=0)
        >>> [(turn.weight, len(turn.sampler)) for turn in schedule.round(0)]
        [(0.25, 10), (0.25, 10)]
    """

    def __init__(
        self,
        partition: Partition,
        clients_per_round: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        self._partition = as_partition(partition)
        wanted = as_int(clients_per_round, "clients_per_round", minimum=1, maximum=len(partition))
        self._candidates = np.flatnonzero(partition.sizes)
        if len(self._candidates) == 0:
            raise ValueError("partition has no samples, so there is no client to schedule")
        self._cohort_size = min(wanted, len(self._candidates))
        self._ranks = discover_ranks(num_replicas, rank)
        self._seed = as_seed(seed)

    def cohort(self, r: int) -> IntArray:
        """Return the clients of round ``r`` on all ranks, ascending."""
        key = derive_key(self._seed, "cohort", as_int(r, "round"))
        drawn = random_order(len(self._candidates), key, self._cohort_size)
        return np.sort(self._candidates[drawn])

    def round(self, r: int) -> list[ClientTurn]:
        """Return this rank's turns in round ``r``: none, if there are more ranks than clients."""
        confirm_ranks(self._ranks, "schedule")
        r = as_int(r, "round")
        cohort = self.cohort(r)
        sizes = self._partition.sizes[cohort]
        mine = _native.pack_by_size(sizes, self._ranks.world_size) == self._ranks.rank
        weights = sizes[mine] / sizes.sum()
        return [
            ClientTurn(client, weight, self._sampler(client, r))
            for client, weight in zip(cohort[mine].tolist(), weights.tolist(), strict=True)
        ]

    def _sampler(self, client: int, r: int) -> DistributedShardSampler:
        members = self._partition[client]
        return DistributedShardSampler(
            extent_of(self._partition),
            num_replicas=1,
            seed=derive_key(self._seed, "client order", r, client),
            partition=from_flat(members, np.array([0, len(members)], dtype=np.int64)),
        )
