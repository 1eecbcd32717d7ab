"""Levels the rows of a large table with SciPy's maximum flow."""

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_flow

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.exchange._planner.child_process import ChildProcess

_MAX_ARCS_IN_PROCESS = 1_500_000
"""A larger flow would keep Ctrl-C waiting."""
_MAX_CAPACITY = 2**29
"""SciPy counts in 32 bits."""


def levelling_changes(giving: Array, taking: Array, excess: IntArray) -> Array:
    """Return changes from ``-giving`` to ``taking`` that shift the most ``excess`` between rows."""
    if np.count_nonzero(giving) + np.count_nonzero(taking) <= _MAX_ARCS_IN_PROCESS:
        return _in_steps(giving, taking, excess)
    with ChildProcess() as child:
        changes: Array = child.call(_in_steps, giving, taking, excess)
    return changes


def _in_steps(giving: Array, taking: Array, excess: IntArray) -> Array:
    """A flow fills the first arcs that it finds. Small steps spread it over the columns."""
    changes, step = np.zeros_like(giving), 1
    while excess.any() and (more := _flow(giving + changes, taking - changes, step, excess)).nnz:
        changes += more.astype(changes.dtype).toarray()
        excess = excess + np.ravel(more.sum(axis=1))
        step = min(2 * step, _MAX_CAPACITY)
    return changes


def _flow(giving: Array, taking: Array, step: int, excess: IntArray) -> csr_matrix:
    """Return each cell's change. The nodes are the rows, the columns, a source and a sink."""
    height, width = giving.shape
    source, sink = height + width, height + width + 1
    giver, given = np.nonzero(giving)
    taker, taken = np.nonzero(taking)
    over, short = np.flatnonzero(excess > 0), np.flatnonzero(excess < 0)
    tails = np.concatenate([giver, height + taken, np.full_like(over, source), short], dtype="i4")
    heads = np.concatenate([height + given, taker, over, np.full_like(short, sink)], dtype="i4")
    room = np.concatenate([giving[giver, given], taking[taker, taken]], dtype=np.int64)
    del giver, given, taker, taken
    ends = np.minimum(np.concatenate([excess[over], -excess[short]]), _MAX_CAPACITY)
    room = np.concatenate([np.minimum(room, step), ends], dtype=np.int32)
    graph = csr_matrix((room, (tails, heads)), shape=(sink + 1, sink + 1))
    flow = maximum_flow(graph, source, sink).flow
    flow.eliminate_zeros()
    return -flow[:height, height:source]
