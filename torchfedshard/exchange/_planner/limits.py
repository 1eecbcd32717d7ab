"""The limits on a plan, checked and turned into whole numbers of samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_floats, as_int, as_number
from torchfedshard._core.arrays import Array, FloatArray, IntArray, to_numpy
from torchfedshard.exchange._holdings import as_uplink

MAX_CELLS = 100_000_000
"""The most clients x clusters of any plan."""
MAX_SOLVER_CELLS = 20_000
"""The most clients x clusters that the solver is given."""
MAX_LINK_FLOWS = 50_000
"""The most links x clusters that the solver is given."""


@dataclass(frozen=True, eq=False)
class Limits:
    """A limit that no plan could break is ``None``."""

    max_moves: int | None
    max_sent: IntArray | None
    """How many samples each client can send within ``max_latency``."""
    has_private: bool
    num_routes: int | None
    routes: IntArray | None
    """Sorted rows of (sender, receiver). They are not listed if ``check_size`` must refuse."""

    @classmethod
    def of(
        cls,
        num_samples: int,
        sendable: IntArray,
        max_moves: Any,
        max_latency: Any,
        uplink: Any,
        links: Any,
    ) -> "Limits":
        """``sendable`` counts each client's samples that are not private."""
        seconds = as_uplink(uplink, len(sendable))
        if max_moves is not None:
            max_moves = as_int(max_moves, "max_moves")
        max_sent = sendable
        if max_latency is not None:
            max_sent = _in_time(sendable, seconds, as_number(max_latency, "max_latency", minimum=0))
        return cls(
            None if max_moves is None or max_moves >= sendable.sum() else max_moves,
            None if np.array_equal(max_sent, sendable) else max_sent,
            int(sendable.sum()) < num_samples,
            *((None, None) if links is None else _routes(as_links(links, len(sendable)))),
        )

    @property
    def needs_solver(self) -> bool:
        return self.max_sent is not None or self.num_routes is not None or self.has_private

    def check_size(self, num_clients: int, num_clusters: int) -> None:
        """Refuse a problem that is too large, before any table of its size is made."""
        too_many = f"clients x clusters, not {num_clients:,} x {num_clusters:,}"
        remedy = "use fewer clusters, or plan groups of clients apart, such as partition[:100]"
        if num_clients * num_clusters > (MAX_SOLVER_CELLS if self.needs_solver else MAX_CELLS):
            if not self.needs_solver:
                raise ValueError(f"a plan can have at most {MAX_CELLS:,} {too_many}; {remedy}")
            alone = "pass max_moves alone, " if num_clients * num_clusters <= MAX_CELLS else ""
            raise ValueError(
                f"max_latency, links and private can be planned for at most {MAX_SOLVER_CELLS:,} "
                f"{too_many}; {alone}{remedy}"
            )
        if (self.num_routes or 0) * num_clusters > MAX_LINK_FLOWS:
            raise ValueError(
                f"links can be planned for at most {MAX_LINK_FLOWS:,} links x clusters, not "
                f"{self.num_routes:,} x {num_clusters:,}; allow fewer links, or use fewer clusters"
            )


def _in_time(sendable: IntArray, uplink: FloatArray, max_latency: float) -> IntArray:
    """Return the largest counts whose product with ``uplink``, as rounded, is in time."""
    with np.errstate(over="ignore"):
        quotient = np.divide(max_latency, uplink, out=sendable * 1.0, where=uplink > 0)
        # The rounded quotient may fall on either side of the count that the product allows.
        counts: IntArray = np.minimum(quotient + 1, sendable).astype(np.int64)
        while (late := counts * uplink > max_latency).any():
            counts -= late
    return counts


def as_links(links: Any, num_clients: int) -> Array:
    table, shape = to_numpy(links), (num_clients, num_clients)
    # A table of booleans would take eight times its memory as floats.
    if not (isinstance(table, np.ndarray) and table.shape == shape and table.dtype.kind in "biuf"):
        table = as_floats(links, "links", shape, "senders x receivers")
    table = np.asarray(table)
    for sender, row in enumerate(table):
        for receiver in np.flatnonzero((row != 0) & (row != 1))[:1]:
            raise ValueError(
                f"links[{sender}][{receiver}] is {row[receiver]}; it must be True or False. "
                "For the speed of a link, use uplink"
            )
    return table.astype(np.bool_)


def _routes(allowed: Array) -> tuple[int | None, IntArray | None]:
    np.fill_diagonal(allowed, False)
    count = int(np.count_nonzero(allowed))
    if count == allowed.size - len(allowed):
        return None, None
    return count, np.argwhere(allowed) if count <= MAX_LINK_FLOWS else None
