"""Simulates many clients on a few ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import FloatArray, IntArray, concatenated_ranges, offsets_of
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._distributed.ranks import Group, confirm_ranks, ranks_of_reader
from torchfedshard.clients._cohort import CohortRule
from torchfedshard.clients._stacking import CohortStep, stacked_steps, step_rows
from torchfedshard.loading._device import Device, as_device
from torchfedshard.loading._seeds import batch_seeds, rank_key
from torchfedshard.partition._partition import Partition, extent_of, from_flat
from torchfedshard.sampling._positions.rules import PassCount
from torchfedshard.sampling._sampler import DistributedShardSampler
from torchfedshard.sampling._stages.source import partition_at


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
    are never drawn, so a cohort is smaller only if too few clients can be drawn.

    Args:
        partition: Who owns which sample, or a function from the round to that.
        clients_per_round: The size of a cohort.
        num_replicas: How many ranks; else from the process group, else ``WORLD_SIZE``, else 1.
        rank: This rank; else from the process group, else ``RANK``, else 0.
        seed: The same on all ranks.
        rate: In place of ``clients_per_round``: each client joins with this probability, whoever
            else does, so a cohort may be empty.
        chances: One number per client, or ``"size"``. A client's probability of being in a cohort
            is in proportion to it, up to 1.
        available: A function from the round to a mask of the clients that can be drawn.
        balance: One label per sample. Each label that a client has is drawn equally often.
        group: A process group or a one-dimensional ``DeviceMesh``, whose ranks share the turns.

    Raises:
        ValueError: Neither or both of ``clients_per_round`` and ``rate`` are given, ``chances`` is
            combined with ``rate``, or no client can be drawn.

    Examples:
        >>> from torchfedshard.partition import iid
        >>> schedule = ClientSchedule(iid(1000, 100), 4, num_replicas=2, rank=0)
        >>> [(turn.weight, len(turn.sampler)) for turn in schedule.round(0)]
        [(0.25, 10), (0.25, 10)]
    """

    def __init__(
        self,
        partition: Partition | Callable[[int], Partition],
        clients_per_round: int | None = None,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        rate: float | None = None,
        chances: Any = None,
        available: Callable[[int], Any] | None = None,
        balance: Labels | None = None,
        group: Group = None,
    ) -> None:
        self._partition = partition
        self._selection = clients_per_round, rate, chances, available
        self._balance = None if balance is None else encode(as_labels(balance, "balance"))
        self._latest = 0, *self._prepare(0)
        self._ranks = ranks_of_reader(num_replicas, rank, group)
        self._seed = as_seed(seed)

    def cohort(self, r: int) -> IntArray:
        """Return the clients of round ``r`` on all ranks, ascending.

        Args:
            r: The round, from 0.

        Raises:
            ValueError: ``available`` does not give one bool per client.

        Examples:
            >>> ClientSchedule(Partition.from_indices([[0], [], [1]]), 2).cohort(0).tolist()
            [0, 2]
        """
        r = as_int(r, "round")
        return self._in_round(r)[1].draw(self._seed, r)

    def round(self, r: int) -> list[ClientTurn]:
        """Return this rank's turns in round ``r``: none, if there are more ranks than clients.

        Args:
            r: The round, from 0.

        Raises:
            ValueError: ``available`` does not give one bool per client.
        """
        r = as_int(r, "round")
        partition, clients, weights = self._own_clients(r)
        return [
            ClientTurn(client, weight, self._sampler(partition, client, r))
            for client, weight in zip(clients.tolist(), weights.tolist(), strict=True)
        ]

    def batches(
        self, r: int, dataset: Any, batch_size: int, *, epochs: int = 1, device: Device = None
    ) -> Iterator[CohortStep]:
        """Yield this rank's turns in round ``r`` side by side, for ``torch.func.vmap``.

        Each client gets the batches and the random draws of a ``ShardLoader`` with this schedule's
        seed over its ``turn.sampler``, epoch after epoch. Clients come longest first and drop off
        the end as they finish, so a step's clients are a prefix of the first step's. A rank without
        turns gets no step.

        Args:
            r: The round.
            dataset: The map-style dataset that the partition indexes. An ``ArrayDataset`` without
                a ``batch_transform`` is read fastest.
            batch_size: Samples in each client's batch.
            epochs: How many local epochs each client takes.
            device: Where each step's ``batch`` and ``mask`` arrive.

        Raises:
            ValueError: The dataset is too short for the partition, or its samples differ in shape.

        Examples:
            >>> schedule = ClientSchedule(Partition.from_indices([[0], [1, 2, 3]]), 2)
            >>> for step in schedule.batches(0, range(4), 2):
            ...     print(step.clients, tuple(step.batch.shape), step.mask.tolist())
            [1 0] (2, 2) [[True, True], [True, False]]
            [1] (1, 2) [[True, False]]
        """
        r = as_int(r, "round")
        check_map_style(dataset)
        batch_size = as_int(batch_size, "batch_size", minimum=1)
        epochs = as_int(epochs, "epochs", minimum=1)
        partition, clients, _ = self._own_clients(r)
        if len(dataset) < extent_of(partition):
            raise ValueError(
                f"dataset has {len(dataset)} samples, but the partition has the index "
                f"{extent_of(partition) - 1}; pass the dataset that the partition was made for"
            )
        clients = clients[np.argsort(-partition.sizes[clients], kind="stable")]
        orders = self._orders(partition, clients, r, epochs)
        sizes = partition.sizes[clients]
        seeds = (
            self._batch_seeds(client, r, epochs, -(-size // batch_size))
            for client, size in zip(clients.tolist(), sizes.tolist(), strict=True)
        )
        steps = step_rows(orders, sizes, batch_size)
        return stacked_steps(clients, steps, dataset, seeds, as_device(device))

    def _own_clients(self, r: int) -> tuple[Partition, IntArray, FloatArray]:
        """Return the round's partition, this rank's clients, and their weights."""
        confirm_ranks(self._ranks, "schedule")
        cohort, partition = self.cohort(r), self._in_round(r)[0]
        sizes = partition.sizes[cohort]
        mine = _native.pack_by_size(sizes, self._ranks.world_size) == self._ranks.rank
        return partition, cohort[mine], sizes[mine] / sizes.sum()

    def _in_round(self, r: int) -> tuple[Partition, CohortRule]:
        if callable(self._partition) and r != self._latest[0]:
            self._latest = r, *self._prepare(r)
        return self._latest[1:]

    def _prepare(self, r: int) -> tuple[Partition, CohortRule]:
        partition = partition_at(self._partition, r)
        if self._balance is not None and len(self._balance.codes) < extent_of(partition):
            raise ValueError(
                f"balance has {len(self._balance.codes)} labels, but the partition has the index "
                f"{extent_of(partition) - 1}; pass one label for each sample of the dataset"
            )
        return partition, CohortRule(partition.sizes, *self._selection)

    def _sampler(self, partition: Partition, client: int, r: int) -> DistributedShardSampler:
        members = partition[client]
        return DistributedShardSampler(
            extent_of(partition) if self._balance is None else len(self._balance.codes),
            num_replicas=1,
            seed=self._seed_of(client, r),
            partition=from_flat(members, np.array([0, len(members)], dtype=np.int64)),
            balance=self._balance,
        )

    def _seed_of(self, client: int, r: int) -> int:
        return derive_key(self._seed, "client order", r, client)

    def _batch_seeds(self, client: int, r: int, epochs: int, steps: int) -> Iterator[int]:
        """Yield those of a loader with this schedule's seed over the client's sampler."""
        seed_and_share = [self._seed_of(client, r), 0, 1]
        for epoch in range(epochs):
            key = rank_key(self._seed, seed_and_share, epoch, PassCount(epoch))
            yield from islice(batch_seeds(key, 0), steps)

    def _orders(self, partition: Partition, clients: IntArray, r: int, epochs: int) -> IntArray:
        """Return a row for each local epoch: what the clients' samplers yield, end to end."""
        sizes = partition.sizes[clients]
        bounds = offsets_of(sizes)
        spans = list(zip(clients.tolist(), pairwise(bounds.tolist()), strict=True))
        orders = np.tile(concatenated_ranges(np.zeros_like(sizes), sizes), (epochs, 1))
        if self._balance is not None:
            for client, (start, end) in spans:
                sampler = self._sampler(partition, client, r)
                for epoch in range(epochs):
                    sampler.set_epoch(epoch)
                    orders[epoch, start:end] = list(sampler)
            return orders
        # The native order of source 0. Building a sampler costs more than reading a small client.
        for client, (start, end) in spans:
            seed = self._seed_of(client, r)
            for epoch in range(epochs):
                key = derive_key(seed, "order", epoch, 0)
                _native.Permutation(end - start, key).apply(orders[epoch, start:end])
        members: IntArray = partition.indices[orders + np.repeat(partition.offsets[clients], sizes)]
        return members
