"""The linear program in which sizes may change, and with them what an even mix is.

Its variables are the flows of a ``Network``, each client's growth, each cell's surplus, and the
steps by which that growth misses an aim.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from torchfedshard._core.arrays import FloatArray, IntArray, concatenated_ranges, group_numbers
from torchfedshard.exchange._planner.costs import (
    BINDING_PRICE,
    MOVE_COST,
    RESIZE_COST,
    SURPLUS_COST,
)
from torchfedshard.exchange._planner.network import Network, summing
from torchfedshard.exchange._planner.problem import Problem
from torchfedshard.exchange._planner.solver import Solver, solved
from torchfedshard.exchange._planner.tables import even_counts

_STEPS = np.array([0, 1, 4, 16, 64, 256, 1024, 4096, 16384, np.inf])
"""Each step away from the aim costs more a sample than the last, so clients share a miss."""
MAX_COST_OF_A_MOVE = MOVE_COST + 2 * RESIZE_COST * len(_STEPS)
_MAX_SIMPLEX_CELLS = 4_000
"""For a larger group, an interior point method is many times quicker. Simplex is the surer."""
_MAX_NODES = 500
"""A limit on nodes, unlike one on time, gives the same plan on every run."""
_MARGIN = 1e-5
"""More than HiGHS may overstep a limit by, in samples."""


class Relaxation(NamedTuple):
    """The best plan in fractions of samples."""

    sizes: FloatArray
    moves: float
    cost: float
    price: float
    """How much one more move would lower the cost."""
    binding_limits: set[str]
    """``"least"`` and ``"most"`` stand for the bounds on the sizes."""


class WholePlan(NamedTuple):
    flows: IntArray
    changes: IntArray
    sizes: IntArray
    moves: int


class SizeProgram:
    def __init__(
        self, problem: Problem, solver: Solver, aim: tuple[IntArray, IntArray] | None = None
    ) -> None:
        """Sizes come as near to the range ``aim`` as they can. Without one, they change little."""
        self.problem, self.solver = problem, solver
        held, sizes, mix = problem.held, problem.sizes, problem.totals / problem.totals.sum()
        network = self.network = Network.of(held, problem.movable, problem.limits(None))
        clients = sparse.eye(len(held), format="csr")

        # A client's growth is a part within the aim, plus steps above it, less steps below it.
        low, high = aim or 2 * (np.clip(sizes, problem.least, problem.most),)
        room = np.stack([problem.most - high, low - problem.least])
        step, is_below, client = np.nonzero(_STEPS[:-1, None, None] <= room)
        steps = summing(client, len(held)).multiply(1 - 2 * is_below)

        # Only with a downlink does latency limit more than what a client sends.
        uplink, downlink, limit = problem.latency
        timed = self.timed = np.flatnonzero((downlink > 0) & np.isfinite(limit))
        swap = (uplink + downlink)[timed]
        growing = clients[timed].multiply((downlink[timed] / swap)[:, None])

        surpluses, evens = sparse.eye(held.size), sparse.kron(clients, mix[:, None])
        rows = [
            [network.balances, -sparse.eye(len(network.growth), len(held)), None, None, None],
            [None, clients, None, -clients, -steps],
            [network.sent[timed], growing, None, None, None],
            [network.capped, None, None, None, None],
            [network.changes, -evens, -surpluses, None, None],
        ]
        matrix, num_equations = sparse.bmat(rows, format="csr"), len(network.growth) + len(held)
        self.equations, self.capped = matrix[:num_equations], matrix[num_equations:]
        self.caps = np.concatenate(
            [limit / swap, network.caps, (np.outer(sizes, mix) - held).ravel()]
        )
        self.cap_names = np.concatenate([np.full(len(timed), "max_latency"), network.cap_names])

        step_cost = RESIZE_COST if aim is None else SURPLUS_COST
        self.costs, self.lower, self.upper = np.hstack(
            [
                np.broadcast_arrays(MOVE_COST * network.moved, 0, np.inf),
                np.broadcast_arrays(0, problem.least - sizes, problem.most - sizes),
                np.broadcast_arrays(np.full(held.size, SURPLUS_COST), 0, np.inf),
                np.broadcast_arrays(0, low - sizes, high - sizes),
                np.broadcast_arrays(step_cost * (step + 1), 0, np.diff(_STEPS)[step]),
            ]
        )

    def relax(self, price: float = 0.0) -> Relaxation:
        """Each move costs ``price`` more, which the result's cost leaves out."""
        moved = np.pad(self.network.moved, (0, len(self.costs) - self.network.num_flows))
        is_large = self.problem.held.size > _MAX_SIMPLEX_CELLS
        for method in ("highs-ipm", "highs-ds") if is_large else ("highs-ds",):
            result = self.solver(
                linprog,
                self.costs + price * moved,
                A_ub=self.capped,
                b_ub=self.caps,
                A_eq=self.equations,
                b_eq=np.zeros(self.equations.shape[0]),
                bounds=np.column_stack([self.lower, self.upper]),
                method=method,
                options={"presolve": is_large},
            )
            if result.success:
                break
        growth = self.network.num_flows + np.arange(len(self.problem.held))
        prices = -solved(result).ineqlin.marginals[: len(self.cap_names)]
        names = self.cap_names[prices > BINDING_PRICE].tolist()
        for name, bounds in (("least", result.lower), ("most", result.upper)):
            if (np.abs(bounds.marginals[growth]) > BINDING_PRICE).any():
                names.append(name)
        sizes = self.problem.sizes + result.x[growth]
        price += prices[self.cap_names == "max_moves"].sum()
        return Relaxation(sizes, moved @ result.x, self.costs @ result.x, price, set(names))

    def branch(self) -> WholePlan | None:
        """Search for the best plan in whole samples. It may find none."""
        network, caps, choices = self.network, self.caps.copy(), self._size_choices()
        extra = (0, choices.A.shape[1] - len(self.costs))
        widened = sparse.eye(len(self.costs), choices.A.shape[1])
        is_whole = np.arange(len(self.costs)) < network.num_flows + len(self.problem.held)
        while True:
            result = self.solver(
                milp,
                np.pad(self.costs, extra),
                integrality=np.pad(is_whole, extra, constant_values=True),
                bounds=Bounds(
                    np.pad(self.lower, extra), np.pad(self.upper, extra, constant_values=1)
                ),
                constraints=[
                    LinearConstraint(self.equations @ widened, 0, 0),
                    LinearConstraint(self.capped @ widened, ub=caps),
                    choices,
                ],
                options={"node_limit": _MAX_NODES, "mip_rel_gap": 0},
            )
            if result.x is None:
                return None
            flows = np.rint(result.x[: network.num_flows])
            changes = (network.changes @ flows).astype(np.int64).reshape(self.problem.held.shape)
            sent, growth = network.sent @ flows, changes.sum(axis=1)
            # HiGHS takes 3 * 0.1 to be within 0.3, and floating point does not.
            is_late = ~self.problem.latency.allows(sent, sent + growth)[self.timed]
            if not is_late.any():
                flows = flows.astype(np.int64).reshape(-1, changes.shape[1])
                return WholePlan(flows, changes, self.problem.sizes + growth, int(sent.sum()))
            caps[np.flatnonzero(is_late)] -= _MARGIN

    def _size_choices(self) -> LinearConstraint:
        """Add variables by which each client picks a size, and has the surplus that it forces.

        Fractions can have the even mix at any size, so without this the search would rule out none.
        """
        problem, first = self.problem, self.network.num_flows
        num_clients, num_clusters = problem.held.shape
        if num_clusters == 1:
            return LinearConstraint(sparse.csr_matrix((1, len(self.costs))))
        counts = np.minimum(problem.most, problem.held.sum()) - problem.least + 1
        sizes = concatenated_ranges(problem.least, counts)
        whole, fraction = even_counts(sizes, problem.totals)
        is_rounded_up = np.arange(num_clusters) < (sizes - whole.sum(axis=1))[:, None]
        least_surplus = (np.sort(1 - fraction) * is_rounded_up).sum(axis=1)

        picks = summing(group_numbers(counts), num_clients)
        growth = sparse.eye(num_clients, len(self.costs), first)
        cells = sparse.eye(problem.held.size, len(self.costs), first + num_clients)
        surplus = sparse.kron(sparse.eye(num_clients), np.ones((1, num_clusters))) @ cells
        rows = [
            [None, picks],
            [-growth, picks.multiply(sizes)],
            [surplus, -picks.multiply(least_surplus)],
        ]
        lower = np.concatenate([np.ones(num_clients), problem.sizes, np.zeros(num_clients)])
        return LinearConstraint(
            sparse.bmat(rows),
            lower,
            np.where(np.arange(len(lower)) < 2 * num_clients, lower, np.inf),
        )
