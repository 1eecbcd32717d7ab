"""Simulates many clients on a few ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
from torch.utils.data import Dataset

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import FloatArray, IntArray, concatenated_ranges, offsets_of
from torchfedshard._core.cluster_index import encoding_of
from torchfedshard._core.labels import Labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._core.types import MapDataset
from torchfedshard._distributed.ranks import Group, confirm_ranks, ranks_of_reader
from torchfedshard.clients._cohort import Available, Chances, CohortRule
from torchfedshard.clients._rotation import Rotation
from torchfedshard.clients._stacking import CohortStep, stacked_steps, step_rows
from torchfedshard.loading._device import Device, as_device
from torchfedshard.loading._seeds import batch_seeds, rank_key
from torchfedshard.partition._partition import Partition, extent_of, from_flat
from torchfedshard.sampling._positions.rules import PassCount
from torchfedshard.sampling._sampler import MAX_REPEATS, DistributedShardSampler, sharding_of
from torchfedshard.sampling._sharding import TurnLabel
from torchfedshard.sampling._stages.order import MAX_LISTED
from torchfedshard.sampling._stages.source import partition_at


@dataclass(frozen=True)
class ClientTurn:
    """One client's part in a round."""

    client: int
    weight: float
    """The client's number of samples, divided by that of the whole cohort on all ranks."""
    sampler: DistributedShardSampler
    """The client's samples, shuffled for this round. ``set_epoch`` picks the local epoch."""


class _OwnTurns(NamedTuple):
    """This rank's part of a round."""

    partition: Partition
    clients: IntArray
    weights: FloatArray
    lengths: IntArray
    """How many samples each turn has in a local epoch."""


class ClientSchedule:
    """Draws a cohort of clients for each round, and deals its turns to the ranks by size.

    A *cohort* is the clients that take part in a round, and a *turn* is one client's part in it.
    The cohort and the order of each client's samples do not depend on the number of ranks. Clients
    without samples are never drawn. A cohort has fewer than ``clients_per_round`` clients only if
    too few can be drawn.

    Args:
        partition: Who owns which sample, or a function from the round to a partition.
        clients_per_round: The size of a cohort.
        num_replicas: The number of ranks. By default it comes from the process group, or else from
            ``WORLD_SIZE``, or else is 1.
        rank: This rank. By default it comes from the process group, or else from ``RANK``, or else
            is 0.
        seed: Picks the cohorts and the orders. It must be the same on all ranks.
        rate: In place of ``clients_per_round``: each client joins independently with this
            probability, so a cohort may be empty.
        chances: One number per client, or ``"size"``. A client's probability of being in a cohort
            is in proportion to it, up to 1.
        available: A function from the round to a mask of the clients that can be drawn.
        balance: One label per sample. Each label that a client has is drawn equally often.
        group: A process group or a one-dimensional ``DeviceMesh``, among whose ranks the turns are
            dealt.
        samples_per_turn: Give every turn exactly this many samples, for a fixed number of local
            steps. A turn continues through the client's samples where its previous turn stopped,
            and starts over when they run out. With ``balance``, each turn draws its samples anew
            instead.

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
        chances: Chances | None = None,
        available: Available | None = None,
        balance: Labels | None = None,
        group: Group = None,
        samples_per_turn: int | None = None,
    ) -> None:
        self._partition = partition
        self._selection = clients_per_round, rate, chances, available
        self._balance = None if balance is None else encoding_of(balance, "balance")
        self._latest = 0, *self._prepare(0)
        self._ranks = ranks_of_reader(num_replicas, rank, group)
        self._seed = as_seed(seed)
        self._rotation: Rotation | None = None
        if samples_per_turn is not None:
            samples_per_turn = as_int(
                samples_per_turn, "samples_per_turn", minimum=1, maximum=MAX_LISTED
            )
            if balance is None:
                self._rotation = Rotation(samples_per_turn, self._seed)
        self._samples_per_turn = samples_per_turn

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
        """Return this rank's turns in round ``r``. If the cohort is small, there may be none.

        Args:
            r: The round, from 0.

        Raises:
            ValueError: ``available`` does not give one bool per client.
        """
        r = as_int(r, "round")
        partition, clients, weights, _ = self._own_turns(r)
        return [
            ClientTurn(client, weight, self._sampler(partition, client, r))
            for client, weight in zip(clients.tolist(), weights.tolist(), strict=True)
        ]

    def batches(
        self,
        r: int,
        dataset: MapDataset[object] | Dataset[object],
        batch_size: int,
        *,
        epochs: int = 1,
        device: Device = None,
    ) -> Iterator[CohortStep]:
        """Yield this rank's turns in round ``r`` side by side, for ``torch.func.vmap``.

        Each client gets the batches and the random draws of a ``ShardLoader`` over its
        ``turn.sampler``, epoch after epoch. The clients are sorted from the longest turn to the
        shortest, and a client that has finished is left out of later steps. So a step's clients are
        a prefix of the first step's. A rank without turns gets no step.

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
        dataset = cast(MapDataset[object], dataset)
        batch_size = as_int(batch_size, "batch_size", minimum=1)
        epochs = as_int(epochs, "epochs", minimum=1)
        partition, clients, _, lengths = self._own_turns(r)
        if len(dataset) < extent_of(partition):
            raise ValueError(
                f"dataset has {len(dataset)} samples, but the partition has the index "
                f"{extent_of(partition) - 1}; pass the dataset that the partition was made for"
            )
        longest_first = np.argsort(-lengths, kind="stable")
        clients, lengths = clients[longest_first], lengths[longest_first]
        seeds = (
            self._batch_seeds(client, r, epochs, -(-length // batch_size))
            for client, length in zip(clients.tolist(), lengths.tolist(), strict=True)
        )
        steps = step_rows(self._orders(partition, clients, lengths, r, epochs), lengths, batch_size)
        return stacked_steps(clients, steps, dataset, seeds, as_device(device))

    def _own_turns(self, r: int) -> _OwnTurns:
        confirm_ranks(self._ranks, "schedule")
        cohort, partition = self.cohort(r), self._in_round(r)[0]
        sizes = lengths = partition.sizes[cohort]
        if self._samples_per_turn is not None:
            lengths = np.full_like(sizes, self._samples_per_turn)
        if self._rotation is not None:
            self._rotation.move_to(r, cohort, self.cohort)
        mine = _native.pack_by_size(lengths, self._ranks.world_size) == self._ranks.rank
        return _OwnTurns(partition, cohort[mine], sizes[mine] / sizes.sum(), lengths[mine])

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

    def _members(self, partition: Partition, client: int) -> IntArray:
        """Return the samples that the client's turn draws from, in the latest round."""
        members = partition[client]
        return members if self._rotation is None else self._rotation.samples(client, members)

    def _sampler(self, partition: Partition, client: int, r: int) -> DistributedShardSampler:
        members = self._members(partition, client)
        epoch_size, max_repeats = None, int(MAX_REPEATS)
        if self._balance is not None and self._samples_per_turn is not None:
            epoch_size = self._samples_per_turn
            max_repeats = max(max_repeats, -(-epoch_size // len(members)))
        sampler = DistributedShardSampler(
            extent_of(partition) if self._balance is None else len(self._balance.codes),
            num_replicas=1,
            seed=self._seed_of(client, r),
            partition=from_flat(members, np.array([0, len(members)], dtype=np.int64)),
            balance=self._balance,
            max_repeats=None if self._balance is None else max_repeats,
            epoch_size=epoch_size,
        )
        sharding_of(sampler).turn = TurnLabel(client, r, self._seed)
        return sampler

    def _seed_of(self, client: int, r: int) -> int:
        return derive_key(self._seed, "client order", r, client)

    def _batch_seeds(self, client: int, r: int, epochs: int, steps: int) -> Iterator[int]:
        """Yield the seeds that a loader over the client's sampler gives its batches."""
        sampler_numbers = [self._seed_of(client, r), 0, 1]  # Its seed, rank and number of ranks.
        for epoch in range(epochs):
            key = rank_key(self._seed, sampler_numbers, epoch, PassCount(epoch))
            yield from islice(batch_seeds(key, 0), steps)

    def _orders(
        self, partition: Partition, clients: IntArray, lengths: IntArray, r: int, epochs: int
    ) -> IntArray:
        """Return a row for each local epoch: what the clients' samplers yield, end to end."""
        orders = np.tile(concatenated_ranges(np.zeros_like(lengths), lengths), (epochs, 1))
        bounds = offsets_of(lengths).tolist()
        for number, client in enumerate(clients.tolist()):
            own = orders[:, bounds[number] : bounds[number + 1]]
            if self._balance is not None:
                sampler = self._sampler(partition, client, r)
                for epoch in range(epochs):
                    sampler.set_epoch(epoch)
                    own[epoch] = list(sampler)
                continue
            # Building a sampler costs more than reading a small client, so this repeats its order.
            members, seed = self._members(partition, client), self._seed_of(client, r)
            for epoch in range(epochs):
                order = _native.Permutation(len(members), derive_key(seed, "order", epoch, 0))
                own[epoch] = members[order.apply(own[epoch])]
        return orders
