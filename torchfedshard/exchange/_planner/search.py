"""Plans with the solver, and makes up for what rounding its solution loses."""

from dataclasses import replace

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard.exchange._moves import merged
from torchfedshard.exchange._planner.budget import changes_within
from torchfedshard.exchange._planner.child_process import ChildProcess
from torchfedshard.exchange._planner.cycles import added_cycles
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.exchange._planner.linear_program import Solution, is_small, least_surplus, solve
from torchfedshard.exchange._planner.solver import Solver
from torchfedshard.exchange._planner.tables import (
    LEAST_GAIN,
    Plan,
    changes_of,
    moves_of,
    paired_off,
    surplus,
)

_RETRY_WORK = 24_000
"""How many flows the plans for smaller budgets may have in all, each counting at least 1,000."""


def search(held: IntArray, movable: IntArray, limits: Limits, least: float | None = None) -> Plan:
    """``least`` is the least surplus in fractions of samples, if that is known."""
    with ChildProcess() as child:
        solver = Solver(child)
        if least is None and is_small(held, limits):
            least = least_surplus(held, movable, limits, solver)
        solution = first = solve(held, movable, limits, solver)
        moves, after = _completed(held, movable, limits, solution)

        # Rounding can be luckier with a smaller budget. So try each that the relaxation, which is
        # convex in the budget, does not rule out. If no cycle fits at all, none is luckier.
        is_worth_it = len(moves) > 0 and first.gain_of_a_move > 0
        for _ in range(is_worth_it * _RETRY_WORK // max(first.flows.size, 1_000)):
            best_with_less = solution.relaxed_surplus + solution.gain_of_a_move
            if not limits.max_moves or best_with_less > after - LEAST_GAIN:
                break
            limits = replace(limits, max_moves=limits.max_moves - 1)
            solution = solve(held, movable, limits, solver)
            other_moves, other = _completed(held, movable, limits, solution)
            if other < after - 1e-6:
                moves, after = other_moves, other
    least_without_links = 0.0
    if least is None:  # The program for fractions is slow to solve when it is large.
        least = first.least_surplus
        least_without_links = surplus(held + changes_within(held, None)[0])
    names = first.binding_limits
    if not names and limits.routes is not None and least > least_without_links:
        names = ["links"]
    return Plan(moves, after, least, names)


def _completed(
    held: IntArray, movable: IntArray, limits: Limits, solution: Solution
) -> tuple[IntArray, float]:
    """Return the solution's moves with the cycles that still fit, and the surplus after them."""
    moves = moves_of(solution.flows, solution.changes, limits.routes)
    after = surplus(held + solution.changes)
    if after >= surplus(held):  # Rounding can cost all that the moves gained.
        moves, after = moves[:0], surplus(held)
    if after < solution.relaxed_surplus + LEAST_GAIN:
        return moves, after
    moves = np.concatenate([moves, added_cycles(held, movable, limits, moves)])
    changes = changes_of(moves, held)
    return paired_off(changes) if limits.routes is None else merged(moves), surplus(held + changes)
