"""Shifts units between the rows of a large table with SciPy's maximum flow.

A table has far more arcs than a flow needs, and building the graph takes most of the time. So each
flow gets a sample of the arcs. That also bounds its memory, and how long Ctrl-C has to wait.
"""

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_flow

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray

_MAX_ARCS = 750_000
"""In each direction."""
_FEW_CELLS = 1_000
"""Once a flow changes fewer, another would cost more than the paths that it saves."""
_MAX_CAPACITY = 2**29
"""SciPy counts in 32 bits."""


def level_by_flows(table: Array, lower: Array, upper: Array, excess: IntArray) -> None:
    """Shift nearly all of the rows' ``excess`` that the bounds allow. In place."""
    # A flow fills the first arcs that it finds. Small steps spread it over the columns.
    step = 1
    while excess.any():
        wanted = 8.0 * step * (np.abs(excess) + 4)
        giving = _arcs(table - lower, wanted, step)
        taking = _arcs(upper - table, wanted, step)
        row, column, change = _flow(giving, taking, excess, table.shape[1])
        table[row, column] += change.astype(table.dtype)
        np.add.at(excess, row, change)
        if len(change) < _FEW_CELLS:
            return
        step = min(2 * step, _MAX_CAPACITY)


def _arcs(room: Array, wanted: Array, step: int) -> tuple[Array, Array, Array]:
    """Return the row, column and capacity of about ``wanted`` cells with room in each row."""
    has_room = room > 0
    present = np.maximum(np.count_nonzero(has_room, axis=1), 1)
    wanted = np.minimum(wanted, present)
    chances = wanted / present * min(_MAX_ARCS / wanted.sum(), 1)
    # The draws repeat, but with a prime period, which no row lines up with.
    draws = np.resize((256 * _native.uniforms(65_537, step)).astype(np.uint8), room.shape)
    cells = np.flatnonzero(has_room & (draws <= (255 * chances).astype(np.uint8)[:, None]))
    return *np.divmod(cells, room.shape[1]), np.minimum(room.take(cells).astype(np.int64), step)


def _flow(
    giving: tuple[Array, ...], taking: tuple[Array, ...], excess: IntArray, width: int
) -> tuple[Array, Array, Array]:
    """Return the cells that change. The nodes are the rows, the columns, a source and a sink."""
    height = len(excess)
    source, sink = height + width, height + width + 1
    over, short = np.flatnonzero(excess > 0), np.flatnonzero(excess < 0)
    tails = [giving[0], height + taking[1], np.full_like(over, source), short]
    heads = [height + giving[1], taking[0], over, np.full_like(short, sink)]
    room = np.concatenate([giving[2], taking[2], excess[over], -excess[short]])
    graph = csr_matrix(
        (np.minimum(room, _MAX_CAPACITY), (np.concatenate(tails), np.concatenate(heads))),
        shape=(sink + 1, sink + 1),
        dtype=np.int32,
    )
    flow = maximum_flow(graph, source, sink).flow
    flow.eliminate_zeros()
    given = flow[:height, height:source].tocoo()
    return given.row, given.col, -given.data
