"""Measures clients x clusters tables, and turns their changes into moves and back."""

from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import FloatArray, IntArray

LEAST_GAIN = 1e-3
"""A move that lowers the surplus by less may be passed over."""


class Plan(NamedTuple):
    moves: IntArray
    surplus: float
    least_surplus: float
    binding_limits: list[str]


def even_counts(sizes: IntArray, totals: IntArray) -> tuple[IntArray, FloatArray]:
    """Return the whole and the fractional part of what each cell would hold at a skew of 0."""
    total = max(int(totals.sum()), 1)
    whole, remainder = np.divmod(np.outer(sizes, totals), total)
    return whole, remainder / total


def surplus(table: IntArray, totals: IntArray | None = None) -> float:
    """Return the skew times the number of samples. For some of the clients, pass all's totals."""
    whole, fraction = even_counts(
        table.sum(axis=1), table.sum(axis=0) if totals is None else totals
    )
    return float(np.maximum(table - whole - fraction, 0).sum())


def changes_of(moves: IntArray, held: IntArray) -> IntArray:
    sender, receiver, cluster, count = moves.T
    changes = np.zeros_like(held)
    np.add.at(changes, (receiver, cluster), count)
    np.subtract.at(changes, (sender, cluster), count)
    return changes


def moves_of(flows: IntArray, changes: IntArray, routes: IntArray | None) -> IntArray:
    """Return the sorted moves of a plan. With ``routes``, ``flows`` is routes x clusters."""
    if routes is None:
        return paired_off(changes)
    route, cluster = np.nonzero(flows)
    return np.column_stack([routes[route], cluster, flows[route, cluster]])


def paired_off(changes: IntArray) -> IntArray:
    """Return sorted moves that carry each cluster from the cells that lose to those that gain.

    No move leaves a run of clients whose changes sum to zero, such as a group.
    """
    num_clients = len(changes)
    by_cluster = changes.T.ravel()
    losing, gaining = np.flatnonzero(by_cluster < 0), np.flatnonzero(by_cluster > 0)
    # With all moving samples in one line, a move ends wherever a sender's or receiver's run does.
    sent, received = np.cumsum(-by_cluster[losing]), np.cumsum(by_cluster[gaining])
    ends = np.sort(np.concatenate([sent, received]))
    counts = np.diff(ends, prepend=0)
    ends, counts = ends[counts > 0], counts[counts > 0]
    cluster, sender = np.divmod(losing[np.searchsorted(sent, ends)], num_clients)
    receiver = gaining[np.searchsorted(received, ends)] % num_clients
    order = np.argsort(sender * num_clients + receiver, kind="stable")
    return np.column_stack([sender, receiver, cluster, counts])[order]
