"""Plans under any limits, as a linear program for HiGHS whose solution is then made whole.

The first variables are the flows of a :class:`Network`. The others cut each cell's final count
into *segments* of rising cost.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from torchfedshard._core.arrays import FloatArray, IntArray
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.exchange._planner.network import Network, summing
from torchfedshard.exchange._planner.solver import Solver
from torchfedshard.exchange._planner.tables import even_counts

# The aims in their order: a sample of surplus, a move, a missing cluster, an uneven fill.
_SURPLUS_COST, _MOVE_COST, _MISSING_COST, _UNEVEN_COST = 1e6, 1e2, 5.0, 0.1
_MAX_FILL_SEGMENTS = 8_000
_MAX_SIMPLEX_CELLS, _MAX_SIMPLEX_FLOWS = 2_000, 5_000
"""Simplex is quicker up to here, but its time grows with the square. Interior point's does not."""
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
    """Before rounding. No plan in whole samples has less."""
    gain_of_a_move: float
    """By how much one move fewer would raise that, at least."""
    binding_limits: list[str]


def least_surplus(held: IntArray, movable: IntArray, limits: Limits, solver: Solver) -> float:
    """Return the least surplus if fractions of samples could move."""
    segments = [(np.add(*even_counts(held)).ravel(), 0.0), (np.full(held.size, np.inf), 1.0)]
    program = _Program.of(Network.of(held, movable, limits), held, segments, 0.0, solver)
    return max(float(program.relax().fun) - _TOLERANCE, 0.0)


def solve(held: IntArray, movable: IntArray, limits: Limits, solver: Solver) -> Solution:
    network = Network.of(held, movable, limits)
    whole, fraction = even_counts(held)
    whole, fraction = whole.ravel(), fraction.ravel()
    segments = [
        *_fill_segments(whole),
        (whole + 1, _SURPLUS_COST * (1 - fraction) - _MISSING_COST * (whole == 0)),
        (np.full(held.size, np.inf), _SURPLUS_COST),
    ]
    program = _Program.of(network, held, segments, _MOVE_COST, solver)
    result = program.relax()

    def surplus_after(flows: Any) -> float:
        over = held.ravel() + network.changes @ flows - whole
        return float((np.clip(over, 0, 1) * (1 - fraction) + np.maximum(over - 1, 0)).sum())

    relaxed = result.x[: network.num_flows]
    found = min(_roundings(relaxed, network, program), key=lambda x: round(surplus_after(x), 6))
    flows = np.rint(found).astype(np.int64)
    if not network.allows(flows):
        raise RuntimeError("HiGHS returned a plan that breaks a limit; please report this")

    # A limit binds if one more sample of it would buy skew, and not only save a move.
    prices = np.abs(result.ineqlin.marginals)
    is_binding = prices > 10 * _MOVE_COST
    return Solution(
        flows.reshape(-1, held.shape[1]),
        (network.changes @ flows).astype(np.int64).reshape(held.shape),
        surplus_after(relaxed),
        float(prices[is_binding & (network.cap_names == "max_moves")].sum() / _SURPLUS_COST),
        [name for name in dict.fromkeys(network.cap_names[is_binding].tolist()) if name],
    )


@dataclass(frozen=True, eq=False)
class _Program:
    costs: FloatArray
    upper: FloatArray
    equations: Any
    constants: FloatArray
    capped: Any
    caps: IntArray
    method: str
    solver: Solver

    @classmethod
    def of(
        cls,
        network: Network,
        held: IntArray,
        segments: list[tuple[Any, Any]],
        move_cost: float,
        solver: Solver,
    ) -> "_Program":
        """``segments`` are pairs of where each cell's segment ends, and its cost a sample."""
        widths = np.diff([end for end, _ in segments], axis=0, prepend=0)
        costs = np.array([np.broadcast_to(cost, held.size) for _, cost in segments])
        exists = widths > 0
        counts = summing(np.nonzero(exists)[1], held.size)
        no_caps = sparse.csr_matrix((len(network.caps), counts.shape[1]))
        is_small = held.size <= _MAX_SIMPLEX_CELLS and network.num_flows <= _MAX_SIMPLEX_FLOWS
        return cls(
            np.concatenate([move_cost * network.moved, costs[exists]]),
            np.concatenate([np.full(network.num_flows, np.inf), widths[exists]]),
            sparse.bmat([[-network.changes, counts], [network.balances, None]], format="csr"),
            np.concatenate([held.ravel(), np.zeros(network.balances.shape[0])]),
            sparse.hstack([network.capped, no_caps], format="csr"),
            network.caps,
            "highs" if is_small else "highs-ipm",
            solver,
        )

    def relax(self) -> Any:
        result = self.solver(
            linprog,
            self.costs,
            A_ub=self.capped,
            b_ub=self.caps,
            A_eq=self.equations,
            b_eq=self.constants,
            bounds=np.column_stack([np.zeros_like(self.upper), self.upper]),
            method=self.method,
        )
        return _solved(result)

    def branch(self, lower: FloatArray, upper: FloatArray) -> Any:
        """Search for whole flows within these bounds. The result's ``x`` may be ``None``."""
        num_flows = len(lower)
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


def _fill_segments(whole: IntArray) -> list[tuple[Any, Any]]:
    """Reward a cell's first sample most, then each by how far the cell is from its even count."""
    segments: list[tuple[Any, Any]] = [(np.minimum(whole, 1), -_MISSING_COST)]
    num_steps = min(max(_MAX_FILL_SEGMENTS // len(whole), 2), 48)
    logarithm = np.log(np.maximum(whole, 1))
    for step in range(1, num_steps + 1):
        reward = _UNEVEN_COST * logarithm * (1 - step / num_steps)
        segments.append((np.rint(whole ** (step / num_steps)), -reward))
    return segments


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
) -> Any:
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
        b_eq=np.zeros(network.balances.shape[0]),
        bounds=np.column_stack([lower, upper]),
        method="highs-ds",
    )
    return np.rint(_solved(result).x)


def _solved(result: Any) -> Any:
    if not result.success:
        raise RuntimeError(f"HiGHS could not plan the exchange: {result.message}")
    return result
