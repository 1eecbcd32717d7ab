"""The flows of samples that a plan may have, and the limits on them, as sparse matrices.

With routes there is a flow for each route and cluster. Without, there are two for each cell, what
leaves and what arrives, and routes are chosen later.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard.exchange._planner.limits import Limits


class Optimum(NamedTuple):
    """The best flows, in fractions of samples."""

    flows: FloatArray
    cost: float
    prices: FloatArray
    """How much one more sample of each cap would lower the cost."""


@dataclass(frozen=True, eq=False)
class Network:
    """Flows must meet ``balances @ flows == growth`` and ``capped @ flows <= caps``."""

    moved: FloatArray
    """1 for each flow that counts as a move."""
    changes: sparse.sparray
    """Cells x flows."""
    sent: sparse.sparray
    """Clients x flows."""
    balances: sparse.sparray
    """A row for each client, and then, without routes, one for each group and cluster."""
    growth: IntArray
    capped: sparse.sparray
    caps: IntArray
    cap_names: Array
    """The user's limit behind each cap, if any."""

    @classmethod
    def of(cls, held: IntArray, movable: IntArray, limits: Limits) -> "Network":
        num_clients, num_clusters = held.shape
        cells = np.arange(held.size).reshape(held.shape)
        by_client = summing(np.repeat(np.arange(num_clients), num_clusters), num_clients)
        if limits.routes is None:
            leaving = sparse.eye(held.size, 2 * held.size, format="csr")
            changes = sparse.eye(held.size, 2 * held.size, held.size, format="csr") - leaving
            clusters = cells[limits.groups].ravel()  # Each group has clusters of its own.
            by_cluster = summing(clusters, int(clusters.max()) + 1)
            balances = sparse.vstack([by_client, by_cluster]) @ changes
        else:
            leaving, arriving = (summing(cells[end].ravel(), held.size) for end in limits.routes.T)
            changes = arriving - leaving
            balances = by_client @ changes

        moved, sent = leaving.T @ np.ones(held.size), by_client @ leaving
        rows: list[tuple[sparse.sparray, Array | list[float], Array | list[str]]] = []
        if limits.max_moves is not None:
            rows.append((sparse.csr_matrix(moved), [limits.max_moves], ["max_moves"]))
        if limits.max_sent is not None:
            names = np.where(limits.max_sent < movable.sum(axis=1), "max_latency", "")
            rows.append((sent, limits.max_sent, names))
        rows.append((leaving, movable.ravel(), np.where(movable < held, "private", "").ravel()))
        capped, caps, cap_names = zip(*rows, strict=True)
        return cls(
            moved,
            changes,
            sent,
            balances,
            np.pad(limits.sizes - held.sum(axis=1), (0, balances.shape[0] - num_clients)),
            sparse.vstack(capped, format="csr"),
            np.concatenate(caps),
            np.concatenate(cap_names),
        )

    @property
    def num_flows(self) -> int:
        return len(self.moved)

    def allows(self, flows: IntArray) -> bool:
        within = (self.capped @ flows <= self.caps).all() and (flows >= 0).all()
        return bool(within and (self.balances @ flows == self.growth).all())


def summing(groups: IntArray, num_groups: int) -> sparse.sparray:
    """Return the matrix that sums a vector's entries by group."""
    entries = np.ones(len(groups)), (groups, np.arange(len(groups)))
    return sparse.csr_matrix(entries, shape=(num_groups, len(groups)))
