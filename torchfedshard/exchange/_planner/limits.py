"""The limits on a plan in whole samples, and on the size of a problem."""

from dataclasses import dataclass

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard.exchange._planner.links import Links

MAX_CELLS = 100_000_000
"""The most clients x clusters of any plan."""
MAX_SOLVER_CELLS = 20_000
"""The most clients x clusters that the solver is given."""
MAX_LINK_FLOWS = 50_000
"""The most links x clusters that the solver is given."""


@dataclass(frozen=True, eq=False)
class Limits:
    """A limit that no plan could break is ``None``."""

    sizes: IntArray
    """Each client's size afterwards."""
    totals: IntArray
    """The size of each cluster, also counting the clients that are planned apart."""
    max_moves: int | None
    max_sent: IntArray | None
    """How many samples each client can send within ``max_latency``."""
    groups: IntArray
    routes: IntArray | None
    """Sorted rows of (sender, receiver). Without them, anyone may send to its whole group."""


def is_solvable_at_once(links: Links, num_clusters: int) -> bool:
    num_flows = 0 if links.allow_all else links.counts().sum() * num_clusters
    return len(links.groups) * num_clusters <= MAX_SOLVER_CELLS and num_flows <= MAX_LINK_FLOWS


def check_size(links: Links, num_clusters: int, needs_solver: bool) -> None:
    """Refuse a problem that is too large, before any table of its size is made."""
    num_clients, num_linked = len(links.groups), int(np.bincount(links.groups).max())
    if needs_solver and num_linked * num_clusters > MAX_SOLVER_CELLS:
        alone = "pass max_moves alone, " if num_clients * num_clusters <= MAX_CELLS else ""
        raise ValueError(
            "max_latency, links, private, compute and sizes can be planned for groups of at most "
            f"{MAX_SOLVER_CELLS:,} clients x clusters, not {num_linked:,} x {num_clusters:,}; "
            f"{alone}use fewer clusters, or give links a label for each client, to form groups"
        )
    if num_clients * num_clusters > MAX_CELLS:
        raise ValueError(
            f"a plan can have at most {MAX_CELLS:,} clients x clusters, not {num_clients:,} x "
            f"{num_clusters:,}; use fewer clusters, or plan parts apart, such as partition[:100]"
        )
    if links.table is not None and links.counts().max() * num_clusters > MAX_LINK_FLOWS:
        raise ValueError(
            f"links can be planned for groups of at most {MAX_LINK_FLOWS:,} links x clusters, not "
            f"{links.counts().max():,} x {num_clusters:,}; allow fewer links, or use fewer clusters"
        )
