"""Plans under any limits, as a linear program for HiGHS whose solution is then made whole.

The first variables are *flows* of samples. With links there is one for each route and cluster.
Without, there are two for each cell, what leaves and what arrives, and routes are chosen later.
The other variables cut each cell's final count into *segments* of rising cost.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from torchfedshard._core.arrays import FloatArray, IntArray
from torchfedshard.exchange._planner.even_table import even_counts
from torchfedshard.exchange._planner.limits import Limits

# The aims in their order: a sample of surplus, a move, a missing cluster, an uneven fill.
_SURPLUS_COST, _MOVE_COST, _MISSING_COST, _UNEVEN_COST = 1e6, 1e2, 5.0, 0.1
_MAX_FILL_SEGMENTS = 8_000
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
    least_surplus: float
    binding_limits: list[str]


def solve(held: IntArray, movable: IntArray, limits: Limits) -> Solution:
    network = _Network.of(held, movable, limits)
    whole, fraction = even_counts(held)
    whole, fraction = whole.ravel(), fraction.ravel()
    unbounded = np.full(held.size, np.inf)
    relaxed = _Programme.of(network, held, [(whole + fraction, 0.0), (unbounded, 1.0)], 0.0)
    least_surplus = max(relaxed.relax().fun - _TOLERANCE, 0.0)

    segments = [
        *_fill_segments(whole),
        (whole + 1, _SURPLUS_COST * (1 - fraction) - _MISSING_COST * (whole == 0)),
        (unbounded, _SURPLUS_COST),
    ]
    program = _Programme.of(network, held, segments, _MOVE_COST)
    result = program.relax()
    flows = _made_whole(result.x[: network.num_flows], network, program)

    # A limit binds if one more sample of it would buy skew, and not only save a move.
    is_binding = np.abs(result.ineqlin.marginals) > 10 * _MOVE_COST
    names = [name for name in dict.fromkeys(network.cap_names[is_binding].tolist()) if name]
    if not names and limits.routes is not None and least_surplus > 0:
        names = ["links"]
    changes = (network.changes @ flows).astype(np.int64).reshape(held.shape)
    return Solution(flows.reshape(-1, held.shape[1]), changes, least_surplus, names)


@dataclass(frozen=True, eq=False)
class _Network:
    """Flows must meet ``balances @ flows == 0`` and ``capped @ flows <= caps``."""

    moved: FloatArray
    """1 for each flow that counts as a move."""
    changes: Any
    """Cells x flows."""
    balances: Any
    capped: Any
    caps: IntArray
    cap_names: Any
    """The user's limit behind each cap, if any."""

    @classmethod
    def of(cls, held: IntArray, movable: IntArray, limits: Limits) -> "_Network":
        num_clients, num_clusters = held.shape
        cells = np.arange(held.size).reshape(held.shape)
        by_client = _summing(np.repeat(np.arange(num_clients), num_clusters), num_clients)
        if limits.routes is None:
            leaving = sparse.eye(held.size, 2 * held.size, format="csr")
            changes = sparse.eye(held.size, 2 * held.size, held.size, format="csr") - leaving
            by_cluster = _summing(cells.ravel() % num_clusters, num_clusters)
            balances = sparse.vstack([by_client, by_cluster]) @ changes
        else:
            leaving, arriving = (_summing(cells[end].ravel(), held.size) for end in limits.routes.T)
            changes = arriving - leaving
            balances = by_client @ changes

        moved = leaving.T @ np.ones(held.size)
        rows: list[tuple[Any, Any, Any]] = []
        if limits.max_moves is not None:
            rows.append((sparse.csr_matrix(moved), [limits.max_moves], ["max_moves"]))
        if limits.max_sent is not None:
            names = np.where(limits.max_sent < movable.sum(axis=1), "max_latency", "")
            rows.append((by_client @ leaving, limits.max_sent, names))
        rows.append((leaving, movable.ravel(), np.where(movable < held, "private", "").ravel()))
        capped, caps, cap_names = zip(*rows, strict=True)
        return cls(
            moved,
            changes,
            balances,
            sparse.vstack(capped, format="csr"),
            np.concatenate(caps),
            np.concatenate(cap_names),
        )

    @property
    def num_flows(self) -> int:
        return len(self.moved)

    def allows(self, flows: IntArray) -> bool:
        within = (self.capped @ flows <= self.caps).all() and (flows >= 0).all()
        return bool(within and not (self.balances @ flows).any())


@dataclass(frozen=True, eq=False)
class _Programme:
    costs: FloatArray
    upper: FloatArray
    equations: Any
    constants: FloatArray
    capped: Any
    caps: IntArray

    @classmethod
    def of(
        cls, network: _Network, held: IntArray, segments: list[tuple[Any, Any]], move_cost: float
    ) -> "_Programme":
        """``segments`` are pairs of where each cell's segment ends, and its cost a sample."""
        widths = np.diff([end for end, _ in segments], axis=0, prepend=0)
        costs = np.array([np.broadcast_to(cost, held.size) for _, cost in segments])
        exists = widths > 0
        counts = _summing(np.nonzero(exists)[1], held.size)
        no_caps = sparse.csr_matrix((len(network.caps), counts.shape[1]))
        return cls(
            np.concatenate([move_cost * network.moved, costs[exists]]),
            np.concatenate([np.full(network.num_flows, np.inf), widths[exists]]),
            sparse.bmat([[-network.changes, counts], [network.balances, None]], format="csr"),
            np.concatenate([held.ravel(), np.zeros(network.balances.shape[0])]),
            sparse.hstack([network.capped, no_caps], format="csr"),
            network.caps,
        )

    def relax(self) -> Any:
        bounds = np.column_stack([np.zeros_like(self.upper), self.upper])
        return _solved(
            linprog(self.costs, self.capped, self.caps, self.equations, self.constants, bounds)
        )

    def branch(self, lower: FloatArray, upper: FloatArray) -> Any:
        """Search for whole flows within these bounds. The result's ``x`` may be ``None``."""
        num_flows = len(lower)
        return milp(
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


def _made_whole(flows: FloatArray, network: _Network, program: _Programme) -> IntArray:
    lower, upper = np.floor(flows + _TOLERANCE), np.ceil(flows - _TOLERANCE)
    num_fractions = np.count_nonzero(lower < upper)
    searches = []
    if 0 < num_fractions <= _MAX_FRACTIONS:
        searches.append(program.branch(lower, upper))
    if num_fractions and len(flows) <= _SMALL_NETWORK and network.moved @ flows <= _SMALL_PLAN:
        searches.append(program.branch(np.zeros_like(flows), np.full_like(flows, np.inf)))
    if results := [result for result in searches if result.x is not None]:
        found = min(results, key=lambda result: result.fun).x[: len(flows)]
    else:
        found = _rounded_down(lower, upper, network) if num_fractions else lower
    whole: IntArray = np.rint(found).astype(np.int64)
    if not network.allows(whole):
        raise RuntimeError("HiGHS returned a plan that breaks a limit; please report this")
    return whole


def _rounded_down(lower: FloatArray, upper: FloatArray, network: _Network) -> FloatArray:
    """Round the flows so that the fewest samples move, which cannot be more than before.

    Apart from the total, the limits are those of a flow network, and so every vertex is whole.
    """
    local = network.cap_names != "max_moves"
    result = linprog(
        network.moved,
        network.capped[local],
        network.caps[local],
        network.balances,
        np.zeros(network.balances.shape[0]),
        np.column_stack([lower, upper]),
        method="highs-ds",
    )
    flows: FloatArray = _solved(result).x
    return flows


def _summing(groups: IntArray, num_groups: int) -> Any:
    """Return the matrix that sums a vector's entries by group."""
    entries = np.ones(len(groups)), (groups, np.arange(len(groups)))
    return sparse.csr_matrix(entries, shape=(num_groups, len(groups)))


def _solved(result: Any) -> Any:
    if not result.success:
        raise RuntimeError(f"HiGHS could not plan the exchange: {result.message}")
    return result
