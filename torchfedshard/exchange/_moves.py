"""Turns what a user asks for, as rows or as fractions, into checked moves."""

import reprlib

import numpy as np

from torchfedshard._core.arguments import as_floats
from torchfedshard._core.arrays import IntArray, sums_by, to_numpy
from torchfedshard.exchange._holdings import Holdings
from torchfedshard.exchange._transition import SenderRows, even_totals


def checked_moves(moves: object, holdings: Holdings) -> IntArray:
    """Return sorted rows of (sender, receiver, cluster, count > 0), with repeated routes merged."""
    rows = _as_rows(moves)
    sender, receiver, cluster, count = rows.T
    clients, clusters = holdings.num_clients, holdings.num_clusters
    for invalid, problem in (
        ((rows < 0).any(axis=1), "has a negative entry"),
        (
            (sender >= clients) | (receiver >= clients),
            f"names a client beyond the {clients} clients",
        ),
        (cluster >= clusters, f"names a cluster number beyond the {clusters} clusters"),
        ((sender == receiver) & (count > 0), "has a client send to itself"),
        (count > len(holdings.movable_codes), "sends more than all clients hold"),
    ):
        if invalid.any():
            row = int(invalid.argmax())
            raise ValueError(f"moves[{row}] = {rows[row].tolist()} {problem}")

    rows = merged(rows[count > 0])
    _refuse_overdraft(rows, holdings)
    return rows


def merged(moves: IntArray) -> IntArray:
    """Sort the rows, and add up those of the same route and cluster."""
    if len(moves) == 0:
        return moves
    moves = moves[np.lexsort(moves.T[2::-1])]
    starts = np.flatnonzero(np.append(True, (moves[1:, :3] != moves[:-1, :3]).any(axis=1)))
    return np.column_stack([moves[starts, :3], np.add.reduceat(moves[:, 3], starts)])


def transition_moves(
    transition: object, holdings: Holdings, rounding: str
) -> tuple[IntArray, IntArray]:
    """Return the moves, and the pool's offers as rows of (client, client, cluster, count)."""
    clients = holdings.num_clients
    shape = (clients, holdings.num_clusters, clients)
    meaning = "senders x clusters x receivers; pass keys= if a cluster has no sample"
    fractions, held = as_floats(transition, "transition", shape, meaning), holdings.held.dense()
    senders = [SenderRows.of(d, fractions[d], held[d], clients) for d in range(clients)]
    if rounding == "even":
        asked = np.array([rows.asked() for rows in senders])
        parts = list(map(SenderRows.rounded_to, senders, even_totals(asked)))
    else:
        parts = [rows.rounded_down() for rows in senders]
    moves, offers = map(np.concatenate, zip(*parts, strict=True))
    return moves, offers


def _as_rows(moves: object) -> IntArray:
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
