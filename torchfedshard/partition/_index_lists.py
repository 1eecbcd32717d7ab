"""Checks the lists that users pass, of indices or of clients, and inverts them."""

import reprlib
from collections.abc import Iterable, Mapping, Set

import numpy as np

from torchfedshard._core.arguments import as_client
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray, group_numbers, offsets_of
from torchfedshard._core.labels import as_labels


def flatten_index_lists(clients: object, *, allow_overlap: bool) -> tuple[IntArray, IntArray]:
    """Return all clients' indices end to end, and the offsets between the clients."""
    lists = [_as_indices(members, f"client {key!r}") for key, members in _in_order(clients)]
    if not lists:
        raise ValueError("a partition needs at least one client, but got none")
    indices = np.concatenate(lists)
    offsets = offsets_of(np.array([len(members) for members in lists]))
    if not allow_overlap:
        _refuse_overlap(indices, offsets)
    return indices, offsets


def as_selection(clients: object, num_clients: int) -> IntArray:
    """Return the numbers of the clients that a slice, a list or a mask selects."""
    if isinstance(clients, slice):
        chosen = np.arange(*clients.indices(num_clients))
    else:
        chosen = as_labels(clients, "clients")
    if chosen.dtype.kind == "b":
        if len(chosen) != num_clients:
            raise IndexError(f"the mask has {len(chosen)} entries for {num_clients} clients")
        chosen = np.flatnonzero(chosen)
    if len(chosen) == 0:
        shown = clients if isinstance(clients, slice) else reprlib.repr(clients)
        raise ValueError(f"{shown} selects none of the {num_clients} clients")
    if chosen.dtype.kind not in "iu":
        raise TypeError(f"clients must be integers or a mask, not {reprlib.repr(clients)}")
    for extreme in (chosen.min(), chosen.max()):
        as_client(extreme, num_clients)
    chosen = chosen.astype(np.int64) % num_clients
    if len(repeated := _repeated(chosen)):
        raise ValueError(
            f"client {repeated[0]} is selected twice; to repeat its samples, use "
            "Partition.from_indices(..., allow_overlap=True)"
        )
    return chosen


def owners_of(indices: IntArray, sizes: IntArray, n: int) -> IntArray:
    """Return the client of each of ``n`` samples, or -1."""
    if indices.max(initial=-1) >= n:
        raise ValueError(
            f"n={n}, but the partition has the index {indices.max()}; "
            "pass the length of the whole dataset"
        )
    owners, clients = np.full(n, -1, dtype=np.int64), group_numbers(sizes)
    owners[indices] = clients
    if len(shared := np.flatnonzero(owners[indices] != clients)):
        index = indices[shared[0]]
        raise ValueError(
            f"sample {index} has no single owner: clients {clients[shared[0]]} and {owners[index]} "
            "both have it; select clients that share no sample"
        )
    return owners


def _in_order(clients: object) -> Iterable[tuple[object, object]]:
    if not isinstance(clients, Iterable) or isinstance(clients, str | bytes | Set):
        raise TypeError(
            f"a partition is made from a list or dict of index lists, not {reprlib.repr(clients)}"
        )
    if not isinstance(clients, Mapping):
        return enumerate(clients)
    if all(isinstance(key, str) and key.isdecimal() for key in clients):
        return sorted(clients.items(), key=lambda item: (int(item[0]), item[0]))
    try:
        return sorted(clients.items(), key=lambda item: item[0])
    except TypeError as error:
        raise TypeError(
            f"the clients' keys {reprlib.repr(list(clients))} cannot be sorted; use one type"
        ) from error


def _as_indices(members: object, name: str) -> IntArray:
    indices = as_labels(sorted(members) if isinstance(members, Set) else members, name)
    if len(indices) == 0:
        return np.empty(0, dtype=np.int64)
    if indices.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must list integer indices, not values like {indices[:1].tolist()[0]!r}; "
            "for a mask, pass np.flatnonzero(mask)"
        )
    for extreme in (int(indices.min()), int(indices.max())):
        if not 0 <= extreme < MAX_INDEX:
            raise ValueError(f"{name} has the index {extreme}; indices run from 0 to 2**63 - 2")
    return indices.astype(np.int64, copy=False)


def _repeated(values: Array) -> Array:
    ascending = np.sort(values)
    return ascending[1:].compress(ascending[1:] == ascending[:-1])


def _refuse_overlap(indices: IntArray, offsets: IntArray) -> None:
    if len(repeated := _repeated(indices)):
        places = np.flatnonzero(indices == repeated[0])[:2]
        first, second = np.searchsorted(offsets, places, side="right") - 1
        raise ValueError(
            f"index {repeated[0]} is listed twice, by client {first} and by client {second}; pass "
            "allow_overlap=True if you intend that"
        )
