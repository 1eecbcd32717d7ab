"""Turns what a user asks for, as rows or as fractions, into checked moves."""

import reprlib
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_weights
from torchfedshard._core.arrays import IntArray, sums_by, to_numpy
from torchfedshard.exchange._holdings import Holdings

ROW_SUM_TOLERANCE = 1e-6


def checked_moves(moves: Any, holdings: Holdings) -> IntArray:
    """Return sorted rows of (sender, receiver, cluster, count > 0), with repeated routes merged."""
    rows = _as_rows(moves)
    sender, receiver, cluster, count = rows.T
    clients, clusters = holdings.num_clients, holdings.num_clusters
    for invalid, problem in (
        ((rows < 0).any(axis=1), "has a negative entry"),
        ((sender >= clients) | (receiver >= clients), f"names a client beyond the {clients}"),
        (cluster >= clusters, f"names a cluster number beyond the {clusters}"),
        ((sender == receiver) & (count > 0), "has a client send to itself"),
        (count > len(holdings.movable_codes), "sends more than all clients hold"),
    ):
        if invalid.any():
            row = int(invalid.argmax())
            raise ValueError(f"moves[{row}] = {rows[row].tolist()} {problem}")

    rows = rows[count > 0]
    if len(rows):
        rows = rows[np.lexsort(rows.T[2::-1])]
        starts = np.flatnonzero(np.append(True, (rows[1:, :3] != rows[:-1, :3]).any(axis=1)))
        rows = np.column_stack([rows[starts, :3], np.add.reduceat(rows[:, 3], starts)])
        _refuse_overdraft(rows, holdings)
    return rows


def transition_moves(transition: Any, holdings: Holdings) -> tuple[IntArray, IntArray]:
    """Return the moves, and the pool's offers as rows of (client, client, cluster, count)."""
    clients = holdings.num_clients
    shape = (clients, holdings.num_clusters, clients)
    meaning = "senders x clusters x receivers; pass keys= if a cluster has no member"
    fractions = as_weights(transition, "transition", shape, meaning)
    overfull = fractions.sum(axis=2) > 1 + ROW_SUM_TOLERANCE
    if overfull.any():
        d, k = np.argwhere(overfull)[0]
        raise ValueError(
            f"transition[{d}][{k}] sums to {fractions[d, k].sum()}: client {d} cannot give away "
            f"more than all of its cluster {k}; scale the row to a sum of at most 1"
        )

    held = holdings.held.dense()
    counts = np.floor(fractions * held[:, :, None]).astype(np.int64)
    everyone = np.arange(clients)
    offered = counts[everyone, :, everyone]
    counts[everyone, :, everyone] = 0
    cut = np.minimum(np.cumsum(counts, axis=2), held[:, :, None])
    offered = np.minimum(offered, held - cut[:, :, -1])

    sent = np.diff(cut, axis=2, prepend=0).transpose(0, 2, 1)
    routes = np.nonzero(sent)
    client, cluster = np.nonzero(offered)
    return (
        np.column_stack([*routes, sent[routes]]),
        np.column_stack([client, client, cluster, offered[client, cluster]]),
    )


def _as_rows(moves: Any) -> IntArray:
    expected = "moves must be integer rows of (sender, receiver, cluster number, count)"
    try:
        rows = np.asarray(to_numpy(moves))
    except ValueError as error:
        raise ValueError(f"{expected}, not {reprlib.repr(moves)}") from error
    if rows.ndim and len(rows) == 0:
        return np.empty((0, 4), dtype=np.int64)
    if rows.ndim != 2 or rows.shape[1] != 4:
        raise ValueError(f"{expected}, not of shape {rows.shape}")
    if rows.dtype.kind not in "iu":
        raise TypeError(f"{expected}, not of {rows.dtype}")
    return rows.astype(np.int64)


def _refuse_overdraft(moves: IntArray, holdings: Holdings) -> None:
    width = holdings.num_clusters
    cells, cell_of_move = np.unique(moves[:, 0] * width + moves[:, 2], return_inverse=True)
    sent = sums_by(cell_of_move, moves[:, 3], len(cells))
    sender, cluster = np.divmod(cells, width)
    movable = holdings.movable.at(sender, cluster)
    if (sent > movable).any():
        at = int((sent > movable).argmax())
        private = "" if holdings.movable is holdings.held else " that are not private"
        raise ValueError(
            f"moves has client {sender[at]} send {sent[at]} samples of cluster {cluster[at]}, "
            f"but it holds {movable[at]}{private}; send fewer"
        )
