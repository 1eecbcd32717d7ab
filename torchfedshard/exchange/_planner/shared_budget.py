"""Finds the best plan in fractions of samples for batches that share ``max_moves``.

This is Dantzig-Wolfe decomposition. A batch that pays a price for each move depends on no other, so
time grows only as the batches do. A small program blends each batch's plans so far within the
budget, and says which price to try next. It starts from fair shares, which suit similar batches.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import linprog

from torchfedshard._core.arrays import FloatArray, IntArray
from torchfedshard._core.draws import apportion
from torchfedshard.exchange._planner.costs import BINDING_PRICE, SURPLUS_COST
from torchfedshard.exchange._planner.network import summing
from torchfedshard.exchange._planner.problem import Problem
from torchfedshard.exchange._planner.size_program import Relaxation, SizeProgram
from torchfedshard.exchange._planner.sizes import fewest_moves
from torchfedshard.exchange._planner.solver import Solver, solved
from torchfedshard.exchange._planner.tables import surplus

_TOLERANCE = 0.005
"""The search ends once no other shares could mend this part of a sample more for each move."""
_MAX_PRICES = 16


def share_budget(
    batches: list[Problem], budget: int | None, solver: Solver
) -> tuple[list[tuple[Problem, Relaxation]], float]:
    """Return each batch with its share and its plan, and a cost that no plans get below."""
    if budget is None or len(batches) == 1:
        batches = [replace(batch, max_moves=budget) for batch in batches]
        plans = [SizeProgram(batch, solver).relax() for batch in batches]
        return list(zip(batches, plans, strict=True)), sum(plan.cost for plan in plans)

    needed = np.array([fewest_moves(batch, solver) for batch in batches])
    surpluses = np.array([surplus(batch.held, batch.totals) for batch in batches])
    fair = _with_shares(batches, budget, needed, surpluses)
    tried = [[SizeProgram(batch, solver).relax() for batch in fair]]
    price, least_cost = float(np.median([plan.price for plan in tried[0]])), 0.0
    for _ in range(_MAX_PRICES):
        tried.append([SizeProgram(batch, solver).relax(price) for batch in batches])
        paid = sum(plan.cost + price * plan.moves for plan in tried[-1])
        least_cost = max(least_cost, paid - price * budget)
        plans, price = _blended(tried, budget, solver)
        if sum(plan.cost for plan in plans) - least_cost <= _TOLERANCE * SURPLUS_COST * (
            budget + 1
        ):
            break
    extra = np.array([plan.moves for plan in plans]) - needed
    return list(zip(_with_shares(batches, budget, needed, extra), plans, strict=True)), least_cost


def _with_shares(
    batches: list[Problem], budget: int, needed: IntArray, weights: FloatArray
) -> list[Problem]:
    """Give each batch the moves that its sizes need, and share the rest by weight."""
    shares = needed + apportion(budget - int(needed.sum()), np.maximum(weights, 1e-9), 0)
    return [replace(batch, max_moves=n) for batch, n in zip(batches, shares.tolist(), strict=True)]


def _blended(
    tried: list[list[Relaxation]], budget: int, solver: Solver
) -> tuple[list[Relaxation], float]:
    """Return the best blend of each batch's plans, and what one more move would save."""
    by_batch = list(zip(*tried, strict=True))
    costs = np.array([[plan.cost for plan in plans] for plans in by_batch])
    moves = np.array([[plan.moves for plan in plans] for plans in by_batch])
    result = solver(
        linprog,
        (costs - costs[:, :1]).ravel() / SURPLUS_COST,
        A_ub=moves.reshape(1, -1),
        b_ub=[max(budget, moves[:, 0].sum())],
        A_eq=summing(np.arange(moves.size) // len(tried), len(moves)),
        b_eq=np.ones(len(moves)),
    )
    price = -float(solved(result).ineqlin.marginals[0]) * SURPLUS_COST
    blends = []
    for at, weights in enumerate(result.x.reshape(moves.shape)):
        names = by_batch[at][weights.argmax()].binding_limits
        names = names | {"max_moves"} if price > BINDING_PRICE else names
        sizes = weights @ [plan.sizes for plan in by_batch[at]]
        blends.append(Relaxation(sizes, weights @ moves[at], weights @ costs[at], price, names))
    return blends, price
