"""Lays out where each run of an exchange lands, and has the kernel place the indices."""

from typing import NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, offsets_of, sums_by
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._core.threads import thread_count
from torchfedshard.exchange._features import move_of_each_member
from torchfedshard.exchange._holdings import Holdings
from torchfedshard.partition._partition import Partition, from_flat


class _Members(NamedTuple):
    """What runs are cut from: each client's members in turn, and the group that each is in."""

    values: IntArray
    codes: Array
    offsets: IntArray
    num_codes: int

    @classmethod
    def by_cluster(cls, holdings: Holdings) -> "_Members":
        partition, num_codes = holdings.partition, holdings.num_clusters + 1
        return cls(partition.indices, holdings.movable_codes, partition.offsets, num_codes)


def partition_after(
    holdings: Holdings,
    moves: IntArray,
    offers: IntArray,
    *,
    seed: int | None,
    copy: bool,
    features: Array | None,
) -> Partition:
    sender, receiver, cluster, count = moves.T
    kept = holdings.partition.sizes - (0 if copy else sums_by(sender, count, holdings.num_clients))
    offsets = offsets_of(kept + sums_by(receiver, count, holdings.num_clients))

    # Before a run lie the earlier arrivals, and what its receiver and all earlier clients kept.
    by_arrival = np.lexsort((cluster, sender, receiver))
    targets = np.empty(len(moves), dtype=np.int64)
    targets[by_arrival] = offsets_of(count[by_arrival])[:-1]
    targets += np.cumsum(kept)[receiver]

    members, runs = _Members.by_cluster(holdings), moves
    if features is not None:
        pool = _pool(members._replace(values=np.arange(len(members.values))), moves, offers, seed)
        chosen = move_of_each_member(
            holdings, moves, features, pool, 0 if seed is None else as_seed(seed)
        )
        # The members of each move are now a group of their own, which its run takes whole and in
        # order: a draw would depend on the move's number, and so on the other clients.
        members = members._replace(codes=chosen, num_codes=len(moves) + 1)
        runs = np.column_stack([sender, receiver, np.arange(len(moves)), count])
        seed = None
    indices = _route(members, runs, targets, offsets[:-1], copy, seed, int(offsets[-1]))
    return from_flat(indices, offsets)


def pool_of(holdings: Holdings, moves: IntArray, offers: IntArray, seed: int | None) -> IntArray:
    return _pool(_Members.by_cluster(holdings), moves, offers, seed)


def _pool(members: _Members, moves: IntArray, offers: IntArray, seed: int | None) -> IntArray:
    # The moves are cut first and discarded, so the offers come from what stays.
    offsets = offsets_of(offers[:, 3])
    runs = np.concatenate([moves, offers])
    targets = np.concatenate([np.full(len(moves), -1), offsets[:-1]])
    return _route(members, runs, targets, offsets[:0], False, seed, int(offsets[-1]))


def _route(
    members: _Members,
    runs: IntArray,
    targets: IntArray,
    kept_targets: IntArray,
    keep_all: bool,
    seed: int | None,
    size: int,
) -> IntArray:
    sender, _, cluster, count = runs.T
    by_cell = np.lexsort((cluster, sender))  # Stable, so a cell's runs keep their order.
    return _native.route(
        members=members.values,
        codes=members.codes,
        offsets=members.offsets,
        num_codes=members.num_codes,
        runs=np.ascontiguousarray(np.column_stack([cluster, count, targets])[by_cell]),
        run_offsets=offsets_of(np.bincount(sender, minlength=len(members.offsets) - 1)),
        kept_targets=kept_targets,
        keep_all=keep_all,
        key=None if seed is None else derive_key(as_seed(seed), "exchange"),
        size=size,
        threads=thread_count(),
    )
