"""Plans for given sizes under any limits, as a linear program whose solution is made whole.

The first variables are the flows of a ``Network``. The others are the cells' segments.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, OptimizeResult, linprog, milp

from torchfedshard._core.arrays import FloatArray, IntArray
from torchfedshard.exchange._planner.costs import (
    BINDING_PRICE,
    MOVE_COST,
    SURPLUS_COST,
    Segments,
    all_aims,
    surplus_alone,
)
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.exchange._planner.min_cost_flow import min_cost_flow
from torchfedshard.exchange._planner.network import Network, Optimum, summing
from torchfedshard.exchange._planner.solver import Solver, solved
from torchfedshard.exchange._planner.tables import even_counts

_MAX_SMALL_CELLS, _MAX_SMALL_FLOWS = 2_000, 5_000
"""Beyond these, a program with a constraint for each cell is solved only where it must be."""
_MAX_FRACTIONS = 100
"""Up to this many fractional flows are rounded by branch and bound."""
_SMALL_NETWORK, _SMALL_PLAN = 1_000, 200
"""With so few flows and moves, one sample matters, and a search of all plans is quick."""
_MAX_NODES = 200
"""A limit on nodes, unlike one on time, gives the same plan on every run."""
_TOLERANCE = 1e-6


class Solution(NamedTuple):
    flows: IntArray
    """With links, routes x clusters."""
    changes: IntArray
    relaxed_surplus: float
    """Before rounding."""
    least_surplus: float
    """No plan in whole samples has less."""
    gain_of_a_move: float
    """By how much one move fewer would raise the relaxed surplus, at least."""
    binding_limits: list[str]


def is_small(held: IntArray, limits: Limits) -> bool:
    num_flows = 0 if limits.routes is None else len(limits.routes) * held.shape[1]
    return held.size <= _MAX_SMALL_CELLS and num_flows <= _MAX_SMALL_FLOWS


def least_surplus(held: IntArray, movable: IntArray, limits: Limits, solver: Solver) -> float:
    """Return the least surplus if fractions of samples could move. Only for a small problem."""
    segments = surplus_alone(*even_counts(limits.sizes, limits.totals))
    program = _Program.of(Network.of(held, movable, limits), held, segments, 0.0, solver)
    return max(program.relax().cost - _TOLERANCE, 0.0)


def solve(held: IntArray, movable: IntArray, limits: Limits, solver: Solver) -> Solution:
    whole, fraction = even_counts(limits.sizes, limits.totals)
    network, segments = Network.of(held, movable, limits), all_aims(whole, fraction)
    program = _Program.of(network, held, segments, MOVE_COST, solver)
    if limits.routes is None and not is_small(held, limits):
        optimum = min_cost_flow(held, movable, limits, network, segments, solver)
    else:
        optimum = program.relax()

    def surplus_after(flows: object) -> float:
        over = held + (network.changes @ flows).reshape(held.shape) - whole
        return float((np.clip(over, 0, 1) * (1 - fraction) + np.maximum(over - 1, 0)).sum())

    roundings = _roundings(optimum.flows, network, program)
    found = min(roundings, key=lambda flows: round(surplus_after(flows), 6))
    flows = np.rint(found).astype(np.int64)
    if not network.allows(flows):
        raise RuntimeError("HiGHS returned a plan that breaks a limit; please report this")

    is_binding = optimum.prices > BINDING_PRICE
    most_moves = limits.max_moves or (movable if limits.max_sent is None else limits.max_sent).sum()
    return Solution(
        flows.reshape(-1, held.shape[1]),
        (network.changes @ flows).astype(np.int64).reshape(held.shape),
        surplus_after(optimum.flows),
        max((optimum.cost - MOVE_COST * most_moves) / SURPLUS_COST - _TOLERANCE, 0.0),
        float(optimum.prices[is_binding & (network.cap_names == "max_moves")].sum() / SURPLUS_COST),
        [name for name in dict.fromkeys(network.cap_names[is_binding].tolist()) if name],
    )


@dataclass(frozen=True, eq=False)
class _Program:
    costs: FloatArray
    upper: FloatArray
    equations: sparse.sparray
    constants: FloatArray
    capped: sparse.sparray
    caps: IntArray
    num_flows: int
    solver: Solver

    @classmethod
    def of(
        cls,
        network: Network,
        held: IntArray,
        segments: Segments,
        move_cost: float,
        solver: Solver,
    ) -> "_Program":
        widths = np.diff(segments.ends, axis=0, prepend=0)
        exists = widths > 0
        counts = summing(np.nonzero(exists)[1], held.size)
        no_caps = sparse.csr_matrix((len(network.caps), counts.shape[1]))
        return cls(
            np.concatenate([move_cost * network.moved, segments.costs[exists]]),
            np.concatenate([np.full(network.num_flows, np.inf), widths[exists]]),
            sparse.bmat([[-network.changes, counts], [network.balances, None]], format="csr"),
            np.concatenate([held.ravel(), network.growth]),
            sparse.hstack([network.capped, no_caps], format="csr"),
            network.caps,
            network.num_flows,
            solver,
        )

    def relax(self) -> Optimum:
        result = self.solver(
            linprog,
            self.costs,
            A_ub=self.capped,
            b_ub=self.caps,
            A_eq=self.equations,
            b_eq=self.constants,
            bounds=np.column_stack([np.zeros_like(self.upper), self.upper]),
        )
        flows = solved(result).x[: self.num_flows]
        return Optimum(flows, float(result.fun), -result.ineqlin.marginals)

    def branch(self, lower: FloatArray, upper: FloatArray) -> OptimizeResult:
        """Search for whole flows within these bounds. The result's ``x`` may be ``None``."""
        num_flows = self.num_flows
        return self.solver(
            milp,
            self.costs,
            integrality=np.arange(len(self.costs)) < num_flows,
            bounds=Bounds(
                np.pad(lower, (0, len(self.costs) - num_flows)),
                np.concatenate([upper, self.upper[num_flows:]]),
            ),
            constraints=[
                LinearConstraint(self.equations, self.constants, self.constants),
                LinearConstraint(self.capped, ub=self.caps),
            ],
            options={"node_limit": _MAX_NODES, "mip_rel_gap": 0},
        )


def _roundings(flows: FloatArray, network: Network, program: _Program) -> Iterator[FloatArray]:
    """Yield whole flows near these, at least once."""
    lower, upper = np.floor(flows + _TOLERANCE), np.ceil(flows - _TOLERANCE)
    num_fractions = np.count_nonzero(lower < upper)
    if num_fractions == 0:
        yield lower
        return
    searches = []
    if num_fractions <= _MAX_FRACTIONS:
        searches.append(program.branch(lower, upper))
    if len(flows) <= _SMALL_NETWORK and network.moved @ flows <= _SMALL_PLAN:
        searches.append(program.branch(np.zeros_like(flows), np.full_like(flows, np.inf)))
    if results := [result for result in searches if result.x is not None]:
        yield min(results, key=lambda result: result.fun).x[: len(flows)]
        return
    # The fewest moves cannot be more than before. The nearest flows are better, if they fit.
    yield _rounded(lower, upper, network.moved, network, program.solver)
    for move_cost in (0, 0.1, 0.3):
        costs = 1 - 2 * (flows - lower) + move_cost * network.moved
        if network.allows(nearest := _rounded(lower, upper, costs, network, program.solver)):
            yield nearest
            return


def _rounded(
    lower: FloatArray, upper: FloatArray, costs: FloatArray, network: Network, solver: Solver
) -> OptimizeResult:
    """Round the flows at the least cost, within every limit but ``max_moves``.

    That is a minimum-cost flow, and so every vertex is whole.
    """
    local = network.cap_names != "max_moves"
    result = solver(
        linprog,
        costs,
        A_ub=network.capped[local],
        b_ub=network.caps[local],
        A_eq=network.balances,
        b_eq=network.growth,
        bounds=np.column_stack([lower, upper]),
        method="highs-ds",
    )
    return np.rint(solved(result).x)
