"""Chooses the moves that lower skew the most within limits."""

from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray, sums_by
from torchfedshard._core.labels import Labels
from torchfedshard.exchange._budget import changes_within
from torchfedshard.exchange._even_table import even_counts, surplus
from torchfedshard.exchange._exchange import Exchange, PlanNotes
from torchfedshard.exchange._holdings import Holdings
from torchfedshard.exchange._limits import Limits
from torchfedshard.partition._partition import Partition

MAX_CELLS = 20_000
"""The most clients x clusters that the solver is given."""
MAX_LINK_FLOWS = 100_000
"""The most links x clusters that the solver is given."""


def plan_exchange(
    partition: Partition,
    clusters: Labels,
    *,
    max_moves: int | None = None,
    max_latency: float | None = None,
    uplink: Any = None,
    links: Any = None,
    private: Any = None,
) -> Exchange:
    """Plan an exchange that lowers skew, meets every limit exactly and keeps every client's size.

    It seeks low skew, then few moves, then spread: it fills as many missing clusters as it can,
    and fills them evenly. The same arguments give the same plan, but plans may differ between
    releases of this package and of SciPy; to share one, share its ``moves``.

    Args:
        partition: Who holds which sample now.
        clusters: The cluster of each sample of the dataset: classes, or k-means ids.
        max_moves: How many samples may move in all.
        max_latency: The seconds that the slowest sender may need.
        uplink: Each client's seconds a sample; 1 by default.
        links: ``links[sender][receiver]`` allows that route. By default, all are allowed.
        private: A boolean mask of the samples that never leave their client.

    Raises:
        ValueError: With ``max_latency``, ``links`` or ``private``, there are more than 20,000
            clients x clusters, or more than 100,000 links x clusters.

    Example:
        >>> labels = [0] * 6 + [1] * 6
        >>> shards = Partition.from_indices([range(6), range(6, 12)])
        >>> exchange = plan_exchange(shards, labels, max_moves=4)
        >>> exchange.apply().counts(labels).tolist()
        [[4, 2], [2, 4]]
        >>> print(exchange)
        Exchange among 2 clients, 2 clusters
          moves          4 of 12 samples
          latency        2 s
          skew           0.5000 before, 0.1667 after (bound 0.1667)
          binding limit  max_moves
    """
    holdings = Holdings.of(partition, clusters, private=private)
    held = holdings.held.dense()
    moves, notes = plan_moves(
        held,
        held if private is None else holdings.movable.dense(),
        max_moves=max_moves,
        max_latency=max_latency,
        uplink=uplink,
        links=links,
    )
    return Exchange._of(holdings, moves, uplink, notes=notes)


def plan_moves(
    held: IntArray,
    movable: IntArray,
    *,
    max_moves: Any = None,
    max_latency: Any = None,
    uplink: Any = None,
    links: Any = None,
) -> tuple[IntArray, PlanNotes]:
    """Plan from clients x clusters tables alone. The limits are the user's own, unchecked."""
    limits = Limits.of(movable, max_moves, max_latency, uplink, links)
    no_moves = np.empty((0, 4), dtype=np.int64)
    before = surplus(held, *even_counts(held))
    if before == 0:
        return no_moves, PlanNotes(0.0, "none")

    if limits.max_sent is None and limits.routes is None and np.array_equal(held, movable):
        changes, is_cut_short = changes_within(held, limits.max_moves)
        moves, binding = _paired_off(changes), ["max_moves"] * is_cut_short
        # A move mends at most one sample of surplus, and in fractions that is always reached.
        least = 0.0 if limits.max_moves is None else max(before - limits.max_moves, 0.0)
    else:
        moves, least, binding = _solved(held, movable, limits)

    after = surplus(_table_after(held, moves), *even_counts(held))
    if after >= before * (1 - 1e-12):  # Making the moves whole can cost all that they gained.
        moves, after = no_moves, before
    # The margin is for rounding errors, which differ from those of `Partition.skew`.
    bound = min(least, after) / int(held.sum()) * (1 - 1e-12)
    return moves, PlanNotes(bound, ", ".join(binding) or "none")


def _solved(held: IntArray, movable: IntArray, limits: Limits) -> tuple[IntArray, float, list[str]]:
    _refuse_too_large(held, limits)
    from torchfedshard.exchange._programme import solve  # It imports SciPy.

    flows, least, binding = solve(held, movable, limits)
    if limits.routes is None:
        leaving, arriving = np.split(flows, 2)
        return _paired_off(arriving - leaving), least, binding
    route, cluster = np.nonzero(flows)
    return np.column_stack([limits.routes[route], cluster, flows[route, cluster]]), least, binding


def _refuse_too_large(held: IntArray, limits: Limits) -> None:
    num_clients, num_clusters = held.shape
    if held.size > MAX_CELLS:
        raise ValueError(
            f"max_latency, links and private can be planned for at most {MAX_CELLS:,} clients x "
            f"clusters, not {num_clients:,} x {num_clusters:,}; pass max_moves alone, use fewer "
            "clusters, or plan groups of clients apart, such as partition[:100]"
        )
    if limits.routes is not None and len(limits.routes) * num_clusters > MAX_LINK_FLOWS:
        raise ValueError(
            f"links can be planned for at most {MAX_LINK_FLOWS:,} links x clusters, not "
            f"{len(limits.routes):,} x {num_clusters:,}; allow fewer links, or use fewer clusters"
        )


def _paired_off(changes: IntArray) -> IntArray:
    """Return sorted moves that carry each cluster from the cells that lose to those that gain."""
    num_clients = len(changes)
    by_cluster = changes.T.ravel()
    losing, gaining = np.flatnonzero(by_cluster < 0), np.flatnonzero(by_cluster > 0)
    # With all moving samples in one line, a move ends wherever a sender's or receiver's run does.
    sent, received = np.cumsum(-by_cluster[losing]), np.cumsum(by_cluster[gaining])
    ends = np.sort(np.concatenate([sent, received]))
    counts = np.diff(ends, prepend=0)
    ends, counts = ends[counts > 0], counts[counts > 0]
    cluster, sender = np.divmod(losing[np.searchsorted(sent, ends)], num_clients)
    receiver = gaining[np.searchsorted(received, ends)] % num_clients
    order = np.argsort(sender * num_clients + receiver, kind="stable")
    return np.column_stack([sender, receiver, cluster, counts])[order]


def _table_after(held: IntArray, moves: IntArray) -> IntArray:
    sender, receiver, cluster, count = moves.T
    sent, received = (
        sums_by(client * held.shape[1] + cluster, count, held.size) for client in (sender, receiver)
    )
    return held + (received - sent).reshape(held.shape)
