"""Plans in which sizes change, or which have too many groups for one program.

Each batch of groups first gets its sizes, from the program in fractions of samples. With those
fixed, it is planned like any exchange.
"""

from dataclasses import replace

import numpy as np

from torchfedshard._core.arrays import FloatArray, IntArray
from torchfedshard.exchange._moves import merged
from torchfedshard.exchange._planner.child_process import ChildProcess
from torchfedshard.exchange._planner.costs import MOVE_COST, SURPLUS_COST
from torchfedshard.exchange._planner.linear_program import solve
from torchfedshard.exchange._planner.options import PlanOptions
from torchfedshard.exchange._planner.problem import Problem
from torchfedshard.exchange._planner.shared_budget import share_budget
from torchfedshard.exchange._planner.size_program import (
    MAX_COST_OF_A_MOVE,
    Relaxation,
    SizeProgram,
)
from torchfedshard.exchange._planner.sizes import nearest_sizes, with_sizes
from torchfedshard.exchange._planner.solver import Solver
from torchfedshard.exchange._planner.tables import Plan, changes_of, moves_of, surplus

_TINY_CELLS, _TINY_SAMPLES = 16, 128
"""With so few cells and samples, one sample matters, and a search of all plans is quick."""
_TOLERANCE = 1e-6


def plan_by_groups(problem: Problem, options: PlanOptions) -> Plan:
    with ChildProcess() as child:
        solver = Solver(child)
        problem, round_limit = with_sizes(problem, options, solver)
        if not problem.held.any():
            return Plan(np.empty((0, 4), dtype=np.int64), 0.0, 0.0, [])
        moves, least_cost, names = _planned(problem, solver)
    most_moves = min(
        problem.movable.sum(), np.inf if problem.max_moves is None else problem.max_moves
    )
    least = max((least_cost - MAX_COST_OF_A_MOVE * most_moves) / SURPLUS_COST - _TOLERANCE, 0.0)
    binding = _binding_limits(names, round_limit, options)
    if not binding and least > 0 and not problem.links.allow_all:
        binding = ["links"]
    return Plan(moves, surplus(problem.held + changes_of(moves, problem.held)), least, binding)


def _planned(problem: Problem, solver: Solver) -> tuple[IntArray, float, set[str]]:
    """Return the moves, a cost that no plan gets below, and the limits that have a price."""
    members, batches = map(list, zip(*problem.batches(), strict=True))
    shares, least_cost = share_budget(batches, problem.max_moves, solver)
    parts, names, unspent = [], set(), 0
    for clients, (batch, relaxation) in zip(members, shares, strict=True):
        if batch.max_moves is not None:
            batch = replace(batch, max_moves=batch.max_moves + unspent)
        moves = _whole_moves(batch, relaxation, solver)
        unspent = (batch.max_moves or 0) - int(moves[:, 3].sum())
        parts.append(np.column_stack([clients[moves[:, :2]], moves[:, 2:]]))
        names |= relaxation.binding_limits
    return merged(np.concatenate(parts)), least_cost, names


def _whole_moves(problem: Problem, relaxation: Relaxation, solver: Solver) -> IntArray:
    held, limits = problem.held, problem.limits(_rounded(problem, relaxation.sizes, solver))
    solution = solve(held, problem.movable, limits, solver)
    plans = [moves_of(solution.flows, solution.changes, limits.routes)]
    if problem.may_stay:  # Rounding can cost all that the moves gained.
        plans.append(plans[0][:0])
    is_tiny = held.size <= _TINY_CELLS and held.sum() <= _TINY_SAMPLES
    if is_tiny and (best := SizeProgram(problem, solver).branch()):
        plans.append(moves_of(best.flows, best.changes, limits.routes))

    def cost(moves: IntArray) -> int:
        after = surplus(held + changes_of(moves, held), problem.totals)
        return round(SURPLUS_COST * after + MOVE_COST * int(moves[:, 3].sum()))

    return min(plans, key=cost)


def _rounded(problem: Problem, sizes: FloatArray, solver: Solver) -> IntArray:
    """Return whole sizes near these that the limits allow."""
    low, high = np.floor(sizes + _TOLERANCE), np.ceil(sizes - _TOLERANCE)
    if np.array_equal(problem.least, problem.most):
        return problem.least
    aim = low.astype(np.int64), high.astype(np.int64)
    plan = SizeProgram(problem.in_one_cluster(), solver, aim).branch()
    return (
        nearest_sizes(replace(problem, max_moves=None), solver)[0] if plan is None else plan.sizes
    )


def _binding_limits(priced: set[str], round_limit: str, options: PlanOptions) -> list[str]:
    """Return the keywords to loosen: for a shorter round, and then for a lower skew."""
    if isinstance(options.sizes, np.ndarray):
        keywords = {"least": "sizes", "most": "sizes"}
    else:
        keywords = {
            "least": "" if options.keeps_sizes or options.min_size == 0 else "min_size",
            "most": "" if options.max_round_time is None else "max_round_time",
        }
    names = [round_limit, *sorted(keywords.get(name, name) for name in priced)]
    return [name for name in dict.fromkeys(names) if name]
