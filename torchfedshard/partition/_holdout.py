"""Chooses the samples that each client holds out."""

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import (
    Array,
    IntArray,
    concatenated_ranges,
    group_numbers,
    offsets_of,
)
from torchfedshard._core.draws import shuffled_within
from torchfedshard._core.grouping import group
from torchfedshard._core.seeds import derive_key
from torchfedshard.partition._cells import Cells


def choose_held_out(
    offsets: IntArray, member_codes: Array | None, fraction: float, seed: int
) -> Array:
    """Return a mask over the members of all clients.

    The members are sorted by client, then label, then at random, and picked at even steps. So
    each label of a client, each client and the whole all hold out their share within one sample.
    """
    total = int(offsets[-1])
    order = shuffled_within(np.arange(total, dtype=np.int64), offsets, derive_key(seed, "split"))
    if member_codes is not None and total:
        order = _by_label(order, offsets, member_codes, derive_key(seed, "split labels"))
    phase = _native.uniforms(1, derive_key(seed, "split phase"))[0]
    picked = np.floor(np.arange(total + 1) * fraction + phase)
    held_out = np.zeros(total, dtype=np.bool_)
    held_out[order[np.diff(picked) > 0]] = True
    return held_out


def _by_label(order: IntArray, offsets: IntArray, member_codes: Array, key: int) -> IntArray:
    """Bring each client's labels together, in an order of its own so that none is favoured."""
    order = order[group(member_codes[order]).order]
    order = order[group(group_numbers(np.diff(offsets))[order]).order]
    cells = Cells.tally(member_codes, offsets, int(member_codes.max()) + 1)
    cells_by_client = offsets_of(np.bincount(cells.client, minlength=cells.shape[0]))
    cell_order = shuffled_within(np.arange(len(cells.count), dtype=np.int64), cells_by_client, key)
    return order[concatenated_ranges(offsets_of(cells.count)[cell_order], cells.count[cell_order])]
