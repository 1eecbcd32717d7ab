"""Lays out where each run of an exchange lands, and has the kernel place the indices."""

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray, offsets_of, sums_by
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._core.threads import thread_count
from torchfedshard.exchange._holdings import Holdings
from torchfedshard.partition._partition import Partition, from_flat


def partition_after(holdings: Holdings, moves: IntArray, seed: int | None, copy: bool) -> Partition:
    sender, receiver, cluster, count = moves.T
    kept = holdings.partition.sizes - (0 if copy else sums_by(sender, count, holdings.num_clients))
    offsets = offsets_of(kept + sums_by(receiver, count, holdings.num_clients))

    # Before a run lie the earlier arrivals, and what its receiver and all earlier clients kept.
    by_arrival = np.lexsort((cluster, sender, receiver))
    targets = np.empty(len(moves), dtype=np.int64)
    targets[by_arrival] = offsets_of(count[by_arrival])[:-1]
    targets += np.cumsum(kept)[receiver]
    indices = _route(holdings, moves, targets, offsets[:-1], copy, seed, int(offsets[-1]))
    return from_flat(indices, offsets)


def pool_of(holdings: Holdings, moves: IntArray, offers: IntArray, seed: int | None) -> IntArray:
    # The moves are cut first and discarded, so the offers come from what stays.
    offsets = offsets_of(offers[:, 3])
    runs = np.concatenate([moves, offers])
    targets = np.concatenate([np.full(len(moves), -1), offsets[:-1]])
    return _route(holdings, runs, targets, offsets[:0], False, seed, int(offsets[-1]))


def _route(
    holdings: Holdings,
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
        members=holdings.partition.indices,
        codes=holdings.movable_codes,
        offsets=holdings.partition.offsets,
        num_codes=holdings.num_clusters + 1,
        runs=np.ascontiguousarray(np.column_stack([cluster, count, targets])[by_cell]),
        run_offsets=offsets_of(np.bincount(sender, minlength=holdings.num_clients)),
        kept_targets=kept_targets,
        keep_all=keep_all,
        key=None if seed is None else derive_key(as_seed(seed), "exchange"),
        size=size,
        threads=thread_count(),
    )
