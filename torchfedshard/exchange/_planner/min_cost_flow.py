"""The linear program without links, in the form that HiGHS solves quickest.

It is a minimum-cost flow: clients and clusters are the nodes, and each segment of a cell is an arc
on which samples leave or arrive. So it needs no constraint for each cell.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from torchfedshard._core.arrays import IntArray
from torchfedshard.exchange._planner.costs import MOVE_COST, Segments
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.exchange._planner.network import Network, Optimum, summing
from torchfedshard.exchange._planner.solver import Solver, solved


def min_cost_flow(
    held: IntArray,
    movable: IntArray,
    limits: Limits,
    network: Network,
    segments: Segments,
    solver: Solver,
) -> Optimum:
    ends, costs = segments
    starts = np.vstack([np.zeros(held.size), ends[:-1]])
    now, least = held.ravel(), (held - movable).ravel()
    # Segments x flows: what may leave each cell, and then what may arrive.
    room = np.hstack(
        [np.minimum(ends, now) - np.maximum(starts, least), ends - np.maximum(starts, now)]
    )
    arc_costs = np.hstack([MOVE_COST - costs, costs])
    to_flows = summing(np.nonzero(room > 0)[1], network.num_flows)
    # The last caps, on what leaves each cell, are in the room. One balance follows from the others.
    capped, balances = network.capped[: -held.size], network.balances[:-1]
    problem = {
        "A_ub": sparse.csr_matrix(capped @ to_flows),
        "b_ub": network.caps[: -held.size],
        "A_eq": balances @ to_flows,
        "b_eq": network.growth[:-1],
        "bounds": np.column_stack([np.zeros(to_flows.shape[1]), room[room > 0]]),
        "options": {"presolve": False},
    }
    # A budget ties all arcs together, which slows simplex down unless they fall into small groups.
    # It is the surer method, though.
    is_tied = limits.max_moves is not None and 2 * np.bincount(limits.groups).max() > len(held)
    for method in ("highs-ipm", "highs-ds") if is_tied else ("highs-ds",):
        if (result := solver(linprog, arc_costs[room > 0], method=method, **problem)).success:
            break
    prices = solved(result).ineqlin.marginals

    # A cell's cap is worth what its first private sample would gain by leaving.
    first_private = arc_costs[(ends < least).sum(axis=0), np.arange(held.size)]
    paid = capped.T @ prices + balances.T @ result.eqlin.marginals
    cell_prices = np.maximum(paid[: held.size] - first_private, 0)
    cost_before = (costs * (np.clip(now, starts, ends) - starts)).sum()
    return Optimum(to_flows @ result.x, cost_before + result.fun, np.append(-prices, cell_prices))
