"""Shifts units between the rows of a wide table, so that every column keeps its sum.

The rows are the nodes of a small graph, with an arc from one row to another while some column can
give in the first and take in the second. One push along a path serves all such columns at once,
so the Python loops are over rows alone.
"""

from itertools import pairwise

import numpy as np

from torchfedshard._core.arrays import Array, IntArray

_MAX_ROWS_BY_PATHS, _MAX_EXCESS_BY_PATHS = 16, 1_500
"""Paths spread a shift more evenly than a maximum flow does, but their number grows with the
square of the rows. Past both of these limits, flows do the bulk and paths only the rest."""


def level_rows(table: Array, lower: Array, upper: Array, excess: IntArray) -> None:
    """Shift each row's ``excess`` to rows that are short, as far as the bounds allow. In place."""
    if len(table) > _MAX_ROWS_BY_PATHS and np.maximum(excess, 0).sum() > _MAX_EXCESS_BY_PATHS:
        from torchfedshard.exchange._planner.max_flow import level_by_flows  # It imports SciPy.

        level_by_flows(table, lower, upper, excess)
    while excess.any():
        arcs = _arcs(table, lower, upper)
        is_open = np.ones(len(table), dtype=np.bool_)
        before = excess.copy()
        for source in np.flatnonzero(excess > 0).tolist():
            while excess[source] > 0 and is_open[source]:
                unseen = is_open.copy()
                if not (path := _shortest_path(arcs, source, excess < 0, unseen)):
                    is_open = unseen  # Nothing that this search saw leads to a short row.
                    break
                wanted = int(min(excess[source], -excess[path[-1]]))
                amount = _push(table, lower, upper, arcs, path, wanted)
                excess[source] -= amount
                excess[path[-1]] += amount
        if np.array_equal(before, excess):
            return


def push_cycles(lower: Array, upper: Array, budget: int) -> Array:
    """Return a table within the bounds, with zero sums, that shifts up to ``budget`` units.

    No cell may have room both below and above zero.
    """
    table, lower, upper = np.zeros_like(lower), lower.copy(), upper.copy()
    if budget < 2:
        return table
    arcs = _arcs(table, lower, upper)
    rows = np.arange(len(table))
    for source in rows.tolist():
        while path := _shortest_path(arcs, source, rows == source, rows >= source):
            if (length := len(path) - 1) > budget:
                break
            budget -= length * _push(table, lower, upper, arcs, path, budget // length)
            # What has been shifted is never shifted back.
            lower[path] = np.where(table[path] > 0, table[path], lower[path])
            upper[path] = np.where(table[path] < 0, table[path], upper[path])
    return table


def share_out(room: Array, total: IntArray | int, phase: Array | float = 0.5) -> Array:
    """Split each column's ``total`` in proportion to ``room``. ``phase`` steers the rounding."""
    cuts = np.cumsum(room, axis=0, dtype=np.int64)
    whole = np.maximum(cuts[-1], 1)
    cuts *= total
    cuts += (phase * whole).astype(np.int64)
    cuts //= whole
    return np.diff(cuts, axis=0, prepend=0).astype(room.dtype)


def _arcs(table: Array, lower: Array, upper: Array) -> Array:
    # For each column, the rows that can take, as a set of bits. A row has arcs to their union.
    can_take = np.zeros((table.shape[1], -(-len(table) // 64) * 64), dtype=np.bool_)
    can_take[:, : len(table)] = (table < upper).T
    takers = np.packbits(can_take).view(np.uint64).reshape(table.shape[1], -1).T.copy()
    unions = [np.bitwise_or.reduce(takers.compress(row, axis=1), axis=1) for row in table > lower]
    arcs = np.unpackbits(np.array(unions).view(np.uint8), axis=1, count=len(table)).view(np.bool_)
    np.fill_diagonal(arcs, False)
    return arcs


def _shortest_path(arcs: Array, source: int, is_goal: Array, unseen: Array) -> list[int]:
    """Search breadth first among the ``unseen`` rows, which it strikes off. Empty if none."""
    layers = [np.array([source])]
    unseen[source] = is_goal[source]
    while len(layers[-1]):
        reached = arcs[layers[-1]].any(axis=0) & unseen
        if (reached & is_goal).any():
            path = [int((reached & is_goal).argmax())]
            for layer in reversed(layers):
                path.append(int(layer[arcs[layer, path[-1]].argmax()]))
            return path[::-1]
        unseen &= ~reached
        layers.append(np.flatnonzero(reached))
    return []


def _push(
    table: Array, lower: Array, upper: Array, arcs: Array, path: list[int], wanted: int
) -> int:
    """Shift up to ``wanted`` units along ``path``, close the arcs that fill, and say how many."""
    hops = []
    for giver, taker in pairwise(path):
        columns = np.flatnonzero((table[giver] > lower[giver]) & (table[taker] < upper[taker]))
        can_give = table[giver, columns] - lower[giver, columns]
        room = np.minimum(can_give, upper[taker, columns] - table[taker, columns])
        hops.append((giver, taker, columns, room))
        wanted = min(wanted, int(room.sum()))
    for giver, taker, columns, room in hops:
        arcs[giver, taker] = room.sum() > wanted
        if wanted:
            shares = share_out(room, wanted)
            table[giver, columns] -= shares
            table[taker, columns] += shares
    return wanted
