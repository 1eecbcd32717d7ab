"""Reads a partition that a user wrote as lists of indices."""

import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from torchfedshard._core.arrays import MAX_INDEX, IntArray, offsets_of
from torchfedshard._core.labels import as_labels


def flatten_index_lists(clients: Any, *, allow_overlap: bool) -> tuple[IntArray, IntArray]:
    """Return all clients' indices end to end, and the offsets between the clients."""
    lists = [_as_indices(members, f"client {key!r}") for key, members in _in_order(clients)]
    if not lists:
        raise ValueError("a partition needs at least one client, but got none")
    indices = np.concatenate(lists)
    offsets = offsets_of(np.array([len(members) for members in lists]))
    if not allow_overlap:
        _refuse_overlap(indices, offsets)
    return indices, offsets


def _in_order(clients: Any) -> Iterable[tuple[Any, Any]]:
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


def _as_indices(members: Any, name: str) -> IntArray:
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


def _refuse_overlap(indices: IntArray, offsets: IntArray) -> None:
    ascending = np.sort(indices)
    repeated = ascending[1:][ascending[1:] == ascending[:-1]]
    if len(repeated):
        places = np.flatnonzero(indices == repeated[0])[:2]
        first, second = np.searchsorted(offsets, places, side="right") - 1
        raise ValueError(
            f"index {repeated[0]} is listed twice, by client {first} and by client {second}; "
            "pass allow_overlap=True if that is meant"
        )
