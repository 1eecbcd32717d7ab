"""Chooses the moves that shorten the round and lower skew the most within limits."""

from dataclasses import replace
from typing import Literal

import numpy as np

from torchfedshard._core.arrays import IntArray, sums_by
from torchfedshard._core.labels import Labels
from torchfedshard._core.types import Mask, Numbers
from torchfedshard.exchange._exchange import Exchange, PlanNotes, exchange_of
from torchfedshard.exchange._holdings import Holdings
from torchfedshard.exchange._planner.budget import changes_within
from torchfedshard.exchange._planner.limits import Limits, check_size, is_solvable_at_once
from torchfedshard.exchange._planner.options import PlanOptions
from torchfedshard.exchange._planner.problem import Problem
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
    max_moves: int | float | None = None,
    max_latency: float | None = None,
    uplink: Numbers | None = None,
    downlink: Numbers | None = None,
    links: Numbers | Labels | None = None,
    private: Mask | None = None,
    compute: Numbers | None = None,
    max_round_time: float | None = None,
    sizes: Numbers | Literal["free"] | None = None,
    min_size: int = 1,
    pool_size: int = 0,
) -> Exchange:
    """Plan an exchange that lowers skew, and with ``compute`` shortens a round, within limits.

    The plan never exceeds a limit, and keeps every client's size unless you pass ``compute`` or
    ``sizes``. The planner's goals are, in this order: a short round, low skew, and few moves. Among
    equally good plans, it gives clients as many of the clusters that they lack as it can, in even
    amounts. It may leave out a move that improves the balance by less than a thousandth of a
    sample.

    The same arguments give the same plan, but plans may differ between releases of this package and
    of SciPy. To repeat a plan elsewhere, save its ``moves``.

    Args:
        partition: Who holds which sample now.
        clusters: The cluster of each sample of the dataset: classes, or k-means ids.
        max_moves: How many samples may move in all. A float below 1 is a fraction of all samples.
        max_latency: The most seconds that a client may spend on sending and receiving.
        uplink: Each client's seconds to send a sample; 1 by default.
        downlink: Each client's seconds to receive a sample; 0 by default.
        links: Which clients may send to which; by default, all to all. Pass a table in which
            ``links[sender][receiver]`` allows that route, or a label for each client, which links
            the clients with equal labels. A client never forwards a sample that it receives. It can
            relay by sending on one of its own samples instead, which counts as another move.
        private: A boolean mask of the samples that never leave their client.
        compute: The seconds that each client takes to train on one sample. The plan then changes
            the clients' sizes to make the round as short as the limits allow. A round lasts as long
            as the largest ``compute * size``.
        max_round_time: With ``compute``: stop shortening the round at this many seconds, and use
            the remaining moves to lower the skew.
        sizes: In place of ``compute``: each client's size afterwards, or ``"free"`` for the sizes
            that lower skew the most. A client that may send nothing can then still receive.
        min_size: With ``compute`` or ``sizes``: no client shrinks below this size. A client that is
            already smaller does not shrink.
        pool_size: The size of ``Exchange.pool``. The pool is divided evenly among the clusters, as
            far as they have samples that are not private and do not move. This option does not
            change the moves.

    Returns:
        The plan, as an exchange that has not been applied.

    Raises:
        ValueError: The limits rule out ``sizes`` or ``max_round_time``, too few samples are left
            for the pool, or the problem is too large. Clients x clusters may be up to 100 million.
            With any limit besides ``max_moves``, a group of linked clients may have up to 20,000
            clients x clusters. If some clients of a group are not linked directly, it may also have
            no more than 50,000 links x clusters.

    Examples:
        >>> labels = [0] * 6 + [1] * 6
        >>> shards = Partition.from_indices([range(6), range(6, 12)])
        >>> exchange = plan_exchange(shards, labels, max_moves=4)
        >>> exchange.apply().counts(labels).tolist()
        [[4, 2], [2, 4]]
        >>> print(plan_exchange(shards, labels, compute=[1, 2], max_moves=4))
        Exchange among 2 clients, 2 clusters
          moves          4 of 12 samples
          latency        3 s
          round          12 s before, 8 s after
          skew           0.5000 before, 0.1667 after (bound 0.1667)
          binding limit  max_moves
    """
    holdings = Holdings.of(partition, clusters, private=private)
    pool_size = as_pool_size(pool_size, int(holdings.movable.count.sum()))
    options = PlanOptions.of(
        holdings.num_clients,
        max_moves=max_moves,
        max_latency=max_latency,
        uplink=uplink,
        downlink=downlink,
        links=links,
        compute=compute,
        max_round_time=max_round_time,
        sizes=sizes,
        min_size=min_size,
    )
    moves, notes = plan_moves(holdings.held, holdings.movable, options)
    offers = pool_offers(holdings.movable, moves, pool_size) if pool_size else None
    return exchange_of(holdings, moves, uplink, offers=offers, notes=notes)


def plan_moves(held: Cells, movable: Cells, options: PlanOptions) -> tuple[IntArray, PlanNotes]:
    """Plan from counts alone."""
    total, links = int(held.count.sum()), options.links
    notes = PlanNotes(0.0, "none", options.latency.downlink, options.compute)
    no_moves = np.empty((0, 4), dtype=np.int64)
    if options.keeps_sizes and held.skew() == 0:
        return no_moves, notes

    sendable = sums_by(movable.client, movable.count, held.shape[0])
    can_send_all = options.latency.most_sent(sendable, 0).sum() == total
    needs_solver = not (options.keeps_sizes and links.allow_all and can_send_all)
    check_size(links, held.shape[1], needs_solver)

    table = held.dense()
    sizes, budget = table.sum(axis=1), options.budget(total)
    problem = Problem(
        table,
        movable.dense() if needs_solver else table,
        table.sum(axis=0),
        None if budget is None or budget >= sendable.sum() else budget,
        options.latency,
        links,
        least=sizes,
        most=sizes,
    )
    if options.keeps_sizes and (not needs_solver or is_solvable_at_once(links, held.shape[1])):
        plan = _at_once(problem, needs_solver)
    else:
        from torchfedshard.exchange._planner.by_groups import plan_by_groups  # It imports SciPy.

        plan = plan_by_groups(problem, options)
    bound = min(plan.least_surplus, plan.surplus) / max(total, 1) * (1 - _ROUNDING)
    binding_limit = ", ".join(plan.binding_limits) or "none"
    return plan.moves, replace(notes, skew_bound=bound, binding_limit=binding_limit)


def _at_once(problem: Problem, needs_solver: bool) -> Plan:
    """Plan for all clients together, each of which keeps its size."""
    limits, before = problem.limits(problem.sizes), surplus(problem.held)
    if not problem.links.allow_all:
        limits = replace(limits, routes=problem.links.routes())
    if needs_solver:
        plan = _solved(problem.held, problem.movable, limits)
    else:
        plan = _budgeted(problem.held, limits, before)
    if plan.surplus < before * (1 - _ROUNDING):
        return plan
    # Making the moves whole can cost all that they gained.
    return plan._replace(moves=plan.moves[:0], surplus=min(plan.surplus, before))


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
