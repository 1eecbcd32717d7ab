"""Chooses the moves that lower skew the most within limits."""

from typing import Any, NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.labels import Labels
from torchfedshard.exchange._exchange import Exchange, PlanNotes, exchange_of
from torchfedshard.exchange._holdings import Holdings
from torchfedshard.exchange._planner.budget import changes_within
from torchfedshard.exchange._planner.even_table import surplus
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.partition._partition import Partition

MAX_CELLS = 20_000
"""The most clients x clusters that the solver is given."""
MAX_LINK_FLOWS = 50_000
"""The most links x clusters that the solver is given."""

_TINY_TABLE, _TINY_BUDGET = 50, 200
"""Up to here one sample matters, so the solver checks a plan that falls short of the bound."""
_ROUNDING = 1e-12
"""More than the relative error of a skew in floating point."""


class _Plan(NamedTuple):
    moves: IntArray
    surplus: float
    least_surplus: float
    binding_limits: list[str]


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
            clients x clusters, or more than 50,000 links x clusters.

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
    return exchange_of(holdings, moves, uplink, notes=notes)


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
    no_moves, before = np.empty((0, 4), dtype=np.int64), surplus(held)
    if before == 0:
        return no_moves, PlanNotes(0.0, "none")
    if limits.max_sent is None and limits.routes is None and np.array_equal(held, movable):
        plan = _budgeted(held, limits, before)
    else:
        plan = _solved(held, movable, limits)
    # Making the moves whole can cost all that they gained.
    moves = plan.moves if plan.surplus < before * (1 - _ROUNDING) else no_moves
    bound = min(plan.least_surplus, plan.surplus, before) / int(held.sum()) * (1 - _ROUNDING)
    return moves, PlanNotes(bound, ", ".join(plan.binding_limits) or "none")


def _budgeted(held: IntArray, limits: Limits, before: float) -> _Plan:
    budget = limits.max_moves
    changes, is_cut_short = changes_within(held, budget)
    # A move mends at most one sample of surplus, and fractions of samples always reach that.
    least = 0.0 if budget is None else max(before - budget, 0.0)
    moves, after = _paired_off(changes), surplus(held + changes)
    is_tiny = budget is not None and 2 <= budget <= _TINY_BUDGET and held.size <= _TINY_TABLE
    if is_tiny and is_cut_short and after > least + 1e-6:
        searched = _solved(held, held, limits)
        if searched.surplus < after - 1e-6:
            moves, after = searched.moves, searched.surplus
    return _Plan(moves, after, least, ["max_moves"] if is_cut_short else [])


def _solved(held: IntArray, movable: IntArray, limits: Limits) -> _Plan:
    _refuse_too_large(held, limits)
    from torchfedshard.exchange._planner.linear_program import solve  # It imports SciPy.

    flows, changes, least, binding_limits = solve(held, movable, limits)
    if limits.routes is None:
        moves = _paired_off(changes)
    else:
        route, cluster = np.nonzero(flows)
        moves = np.column_stack([limits.routes[route], cluster, flows[route, cluster]])
    return _Plan(moves, surplus(held + changes), least, binding_limits)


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
