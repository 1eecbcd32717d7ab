"""Decides who offers what to a pool of a given size."""

import numpy as np

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import IntArray, offsets_of, sums_by
from torchfedshard._core.draws import apportion, capped_even_split
from torchfedshard._core.seeds import derive_key
from torchfedshard.partition._cells import Cells


def as_pool_size(pool_size: object, available: int) -> int:
    size = as_int(pool_size, "pool_size")
    if size > available:
        raise ValueError(
            f"pool_size is {size:,}, but only {available:,} samples are not private and stay with "
            "their client; ask for a smaller pool, or let fewer samples move"
        )
    return size


def pool_offers(movable: Cells, moves: IntArray, pool_size: object) -> IntArray:
    """Return sorted rows of (client, client, cluster, count > 0), from what ``moves`` leave.

    The pool is divided evenly among the clusters, as far as they have enough samples. Each client
    offers a cluster's samples in proportion to how many of them it has left.
    """
    left = movable.plus(moves[:, 0], moves[:, 2], -moves[:, 3])
    size = as_pool_size(pool_size, int(left.count.sum()))
    caps = sums_by(left.code, left.count, left.shape[1])
    shares = capped_even_split(size, caps, derive_key(0, "pool shares"))

    by_cluster = np.argsort(left.code, kind="stable")
    offsets = offsets_of(np.bincount(left.code, minlength=len(caps)))
    counts = np.zeros_like(left.count)
    for k in np.flatnonzero(shares).tolist():
        cells = by_cluster[offsets[k] : offsets[k + 1]]
        weights = left.count[cells].astype(np.float64)
        counts[cells] = apportion(int(shares[k]), weights, derive_key(0, "pool offers", k))
    offers: IntArray = np.column_stack([left.client, left.client, left.code, counts])[counts > 0]
    return offers
