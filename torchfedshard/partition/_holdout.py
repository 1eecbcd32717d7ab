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
from torchfedshard._core.draws import random_order, shuffled_within
from torchfedshard._core.grouping import Grouping, code_type, encode, group
from torchfedshard._core.seeds import derive_key
from torchfedshard.partition._cells import Cells


def choose_held_out(
    offsets: IntArray, member_codes: Array | None, fraction: float, seed: int
) -> Array:
    """Return a mask over the members of all clients.

    The members are sorted by client, then label, then at random, and picked at even steps. So each
    label of a client, each client and the whole all hold out ``fraction`` to within one sample.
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


def choose_held_out_groups(
    offsets: IntArray, member_ids: Array, member_codes: Array | None, fraction: float, seed: int
) -> Array:
    """Like ``choose_held_out``, with all members of one id on the same side.

    The groups that have the same main client and main label form a stratum. Each stratum holds out
    random groups until it has reached ``fraction``. If only 30% of the last group would fit, that
    group is held out with a probability of 30%. These draws use systematic sampling, so that the
    strata do not all round in the same direction.
    """
    held_out = np.zeros(len(member_ids), dtype=np.bool_)
    if len(member_ids) == 0:
        return held_out
    groups, num_clients = group(member_ids), len(offsets) - 1
    clients = group_numbers(np.diff(offsets)).astype(code_type(num_clients))
    client_places = random_order(num_clients, derive_key(seed, "split group clients"))
    stratum = client_places[_most_common(clients, groups)]
    if member_codes is not None:
        stratum = stratum * (int(member_codes.max()) + 1) + _most_common(member_codes, groups)
    strata = group(stratum)
    order = shuffled_within(strata.order, strata.offsets, derive_key(seed, "split groups"))

    sizes = groups.counts[order]
    starts = offsets_of(sizes)
    bounds = starts[strata.offsets]
    share_ends = np.repeat(bounds[:-1] + fraction * np.diff(bounds), strata.counts)
    chances = np.clip((share_ends - starts[:-1]) / sizes, 0, 1)
    phase = _native.uniforms(1, derive_key(seed, "split group phase"))
    picked = np.empty(len(order), dtype=np.bool_)
    picked[order] = np.diff(np.floor(np.cumsum(chances) + phase), prepend=0) > 0
    held_out[groups.order] = np.repeat(picked, groups.counts)
    return held_out


def with_both_sides(offsets: IntArray, member_ids: Array, held_out: Array, seed: int) -> Array:
    """Mend the clients that lack a side. Members of one id change sides together.

    A client with one id only trains on it. No client loses a side, so one whose every id is needed
    elsewhere stays as it is.
    """
    sizes, num_held = np.diff(offsets), np.diff(offsets_of(held_out)[offsets])
    if not ((num_held == sizes) & (sizes > 0) | (num_held == 0) & (sizes > 1)).any():
        return held_out
    member_ids, clients = encode(member_ids).codes, group_numbers(sizes)
    is_out = np.zeros(len(member_ids), dtype=np.bool_)
    is_out[member_ids] = held_out
    ids = shuffled_within(member_ids.astype(np.int64), offsets, derive_key(seed, "split sides"))

    def first_of_each_client(is_eligible: Array) -> IntArray:
        return ids[is_eligible][np.diff(clients[is_eligible], prepend=-1) > 0]

    firsts = ids[offsets[clients]]
    has_one_id = np.bincount(clients[ids != firsts], minlength=len(sizes)) == 0
    is_out[ids[has_one_id[clients]]] = False
    for side in (False, True):
        is_there = is_out[ids] == side
        is_lacking = np.bincount(clients[is_there], minlength=len(sizes)) == 0
        is_spare = ~np.isin(ids, first_of_each_client(~is_there))
        is_out[first_of_each_client(is_lacking[clients] & is_spare)] = side
    return is_out[member_ids]


def _most_common(codes: Array, groups: Grouping) -> IntArray:
    """Return the code that most members of each group have, the lowest of equals."""
    cells = Cells.tally(codes[groups.order], groups.offsets, int(codes.max()) + 1)
    first_cells = offsets_of(np.bincount(cells.client))[:-1]
    width = cells.shape[1]
    return np.minimum.reduceat(cells.code - cells.count * width, first_cells) % width


def _by_label(order: IntArray, offsets: IntArray, member_codes: Array, key: int) -> IntArray:
    """Bring each client's labels together, in an order of its own so that none is favoured."""
    order = order[group(member_codes[order]).order]
    order = order[group(group_numbers(np.diff(offsets))[order]).order]
    cells = Cells.tally(member_codes, offsets, int(member_codes.max()) + 1)
    cells_by_client = offsets_of(np.bincount(cells.client, minlength=cells.shape[0]))
    cell_order = shuffled_within(np.arange(len(cells.count), dtype=np.int64), cells_by_client, key)
    return order[concatenated_ranges(offsets_of(cells.count)[cell_order], cells.count[cell_order])]
