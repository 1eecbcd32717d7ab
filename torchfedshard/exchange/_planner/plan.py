"""Chooses the moves that lower skew the most within limits."""

from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray, sums_by
from torchfedshard._core.labels import Labels
from torchfedshard.exchange._exchange import Exchange, PlanNotes, exchange_of
from torchfedshard.exchange._holdings import Holdings, cells_of
from torchfedshard.exchange._planner.budget import changes_within
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.exchange._planner.tables import Plan, paired_off, surplus
from torchfedshard.exchange._pool import as_pool_size, pool_offers
from torchfedshard.partition._cells import Cells
from torchfedshard.partition._partition import Partition

_SMALL_TABLE = 2_000
"""Up to this many cells, the solver checks a budget's plan that falls short of the bound."""
_ROUNDING = 1e-12
"""More than the relative error of a skew in floating point."""


def plan_exchange(
    partition: Partition,
    clusters: Labels,
    *,
    max_moves: int | None = None,
    max_latency: float | None = None,
    uplink: Any = None,
    links: Any = None,
    private: Any = None,
    pool_size: int = 0,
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
        pool_size: The size of ``Exchange.pool``. It is even over the clusters, as far as they
            have samples that are not private and do not move. It does not change the moves.

    Returns:
        The plan, as an exchange that has not been applied.

    Raises:
        ValueError: There are more than 100 million clients x clusters; with ``max_latency``,
            ``links`` or ``private``, more than 20,000, or more than 50,000 links x clusters. Or
            too few samples are left for the pool.

    Examples:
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
    pool_size = as_pool_size(pool_size, int(holdings.movable.count.sum()))
    moves, notes = _plan(holdings.held, holdings.movable, max_moves, max_latency, uplink, links)
    offers = pool_offers(holdings.movable, moves, pool_size) if pool_size else None
    return exchange_of(holdings, moves, uplink, offers=offers, notes=notes)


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
    return _plan(cells_of(held), cells_of(movable), max_moves, max_latency, uplink, links)


def _plan(
    held: Cells, movable: Cells, max_moves: Any, max_latency: Any, uplink: Any, links: Any
) -> tuple[IntArray, PlanNotes]:
    total = int(held.count.sum())
    sendable = sums_by(movable.client, movable.count, held.shape[0])
    limits = Limits.of(total, sendable, max_moves, max_latency, uplink, links)
    no_moves = np.empty((0, 4), dtype=np.int64)
    if held.skew() == 0:
        return no_moves, PlanNotes(0.0, "none")
    limits.check_size(*held.shape)

    table = held.dense()
    before = surplus(table)
    if limits.needs_solver:
        plan = _solved(table, movable.dense(), limits)
    else:
        plan = _budgeted(table, limits, before)
    # Making the moves whole can cost all that they gained.
    moves = plan.moves if plan.surplus < before * (1 - _ROUNDING) else no_moves
    bound = min(plan.least_surplus, plan.surplus, before) / total * (1 - _ROUNDING)
    return moves, PlanNotes(bound, ", ".join(plan.binding_limits) or "none")


def _budgeted(held: IntArray, limits: Limits, before: float) -> Plan:
    budget = limits.max_moves
    changes, is_cut_short = changes_within(held, budget)
    # A move mends at most one sample of surplus, and fractions of samples always reach that.
    least = 0.0 if budget is None else max(before - budget, 0.0)
    moves, after = paired_off(changes), surplus(held + changes)
    if held.size <= _SMALL_TABLE and is_cut_short and after > least + 1e-6:
        searched = _solved(held, held, limits, least)
        if searched.surplus < after - 1e-6:
            moves, after = searched.moves, searched.surplus
    return Plan(moves, after, least, ["max_moves"] if is_cut_short else [])


def _solved(held: IntArray, movable: IntArray, limits: Limits, least: float | None = None) -> Plan:
    from torchfedshard.exchange._planner.search import search  # It imports SciPy.

    return search(held, movable, limits, least)
