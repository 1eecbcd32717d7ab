"""The limits on a plan, checked and turned into whole numbers of samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_floats, as_int, as_number
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard.exchange._holdings import as_uplink


@dataclass(frozen=True, eq=False)
class Limits:
    """A limit that no plan could break is ``None``."""

    max_moves: int | None
    max_sent: IntArray | None
    """How many samples each client can send within ``max_latency``."""
    routes: IntArray | None
    """Sorted rows of (sender, receiver)."""

    @classmethod
    def of(
        cls, movable: IntArray, max_moves: Any, max_latency: Any, uplink: Any, links: Any
    ) -> "Limits":
        sendable = movable.sum(axis=1)
        seconds = as_uplink(uplink, len(movable))
        if max_moves is not None:
            max_moves = as_int(max_moves, "max_moves")
        max_sent = sendable
        if max_latency is not None:
            max_sent = _in_time(sendable, seconds, as_number(max_latency, "max_latency", minimum=0))
        allowed = None if links is None else as_links(links, len(movable))
        return cls(
            None if max_moves is None or max_moves >= sendable.sum() else max_moves,
            None if np.array_equal(max_sent, sendable) else max_sent,
            None if allowed is None else _routes(allowed),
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
    table = as_floats(links, "links", (num_clients, num_clients), "senders x receivers")
    invalid = (table != 0) & (table != 1)
    if invalid.any():
        sender, receiver = np.argwhere(invalid)[0]
        raise ValueError(
            f"links[{sender}][{receiver}] is {table[sender, receiver]}; it must be True or False. "
            "For the speed of a link, use uplink"
        )
    return table.astype(np.bool_)


def _routes(allowed: Array) -> IntArray | None:
    np.fill_diagonal(allowed, True)
    if allowed.all():
        return None
    np.fill_diagonal(allowed, False)
    return np.argwhere(allowed)
