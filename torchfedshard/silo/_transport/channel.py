"""Carries streams of bytes between ranks, in checksummed rounds of bounded size."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._distributed.communicator import Communicator
from torchfedshard.silo._checksum import crc32
from torchfedshard.silo._encoding.raw import Piece, pieces_of

# Before each round, each rank tells each other rank these numbers.
_SIZE, _CHECKSUM, _BUSY, _FAILED, _PROGRESS = _HEADER = range(5)


class RowSelection(NamedTuple):
    """A piece of a stream that is some rows of a table of bytes, to be copied only once."""

    table: Array
    rows: IntArray


class Sink(Protocol):
    """Takes one sender's stream."""

    def window(self, size: int) -> Array | None:
        """Return where the next bytes will end up, if they can be received right there."""

    def write(self, data: Array) -> None:
        """Take the next bytes. Unless they are in the window, they are soon overwritten."""


class Channel:
    """In one round a rank sends at most ``chunk_bytes``, and receives at most as many."""

    def __init__(self, communicator: Communicator, chunk_bytes: int) -> None:
        self.communicator = communicator
        self._chunk_bytes = chunk_bytes

    def transfer(
        self,
        routes: Array,
        streams: Mapping[int, Iterable[Piece | RowSelection]],
        sinks: Mapping[int, Sink],
        count_sent: Callable[[], int] = int,
        show_sent: Callable[[int], object] = int,
    ) -> None:
        """Pour each stream into a sink of its receiver. If either raises, all ranks raise.

        Args:
            routes: Whether there is a stream, by sender and receiver. The same on all ranks.
            streams: This rank's, by receiver.
            sinks: This rank's, by sender.
            count_sent: Says how far this rank is.
            show_sent: Gets the sum of that over the ranks, in each round.
        """
        communicator, error = self.communicator, None
        sharers = np.maximum(routes.sum(axis=1)[:, None], routes.sum(axis=0)).clip(min=1)
        quotas = routes * (self._chunk_bytes // sharers).clip(min=1)
        out_quotas, in_quotas = quotas[communicator.rank], quotas[:, communicator.rank]
        with communicator.together():
            inbox = np.empty(in_quotas.sum(), np.uint8)
            outbox, spare = np.empty((2, out_quotas.sum()), np.uint8)
            readers = {receiver: _Reader(streams[receiver]) for receiver in sorted(streams)}
            told = _pack(readers, out_quotas, outbox)

        def swap_headers() -> IntArray:
            told[:, _BUSY], told[:, _FAILED] = told[:, _SIZE].any(), error is not None
            told[:, _PROGRESS] = count_sent()
            return communicator.swap_rows(told)

        heard = swap_headers()
        while heard[:, _BUSY].any() and not heard[:, _FAILED].any():
            in_sizes, out_sizes = heard[:, _SIZE], told[:, _SIZE]
            if ((in_sizes < 0) | (in_sizes > in_quotas)).any():
                raise RuntimeError(f"chunks of {in_sizes} bytes were announced, beyond the limit")
            arrived, sent = _receive_buffer(inbox, in_sizes, sinks), outbox[: out_sizes.sum()]
            outbox, spare = spare, outbox
            # An error waits for the next header, since the other ranks are in mid-round.
            with communicator.all_to_all(arrived, sent, in_sizes.tolist(), out_sizes.tolist()):
                try:
                    told = _pack(readers, out_quotas, outbox)
                except Exception as caught:
                    error = error or caught
                upcoming = swap_headers()  # Behind the data, its round trip costs nothing.
            try:
                if error is None:
                    _unpack(arrived, heard, sinks)
                show_sent(int(heard[:, _PROGRESS].sum()))
            except Exception as caught:
                error = error or caught
            heard = upcoming
        communicator.raise_together(error)

    def swap(self, routes: Array, tables: Mapping[int, IntArray]) -> dict[int, IntArray]:
        """Send a table of integers along each route, and return those that came, flattened."""
        came = {
            sender: _Collector()
            for sender in routes[:, self.communicator.rank].nonzero()[0].tolist()
        }
        streams = {receiver: pieces_of(table.astype("<i8")) for receiver, table in tables.items()}
        self.transfer(routes, streams, came)
        return {sender: np.frombuffer(each.data, "<i8") for sender, each in came.items()}


class _Collector:
    def __init__(self) -> None:
        self.data = bytearray()

    def window(self, size: int) -> Array | None:
        return None

    def write(self, data: Array) -> None:
        self.data += data.data


class _Reader:
    """Cuts a stream where asked, whatever pieces it comes in."""

    def __init__(self, stream: Iterable[Piece | RowSelection]) -> None:
        self._pieces = iter(stream)
        self._put_back: list[Piece | RowSelection] = []

    def read_into(self, target: memoryview) -> int:
        """Return how many bytes there were: fewer than fit only at the end of the stream."""
        room = target
        while len(room):
            piece = self._put_back.pop() if self._put_back else next(self._pieces, None)
            if piece is None:
                break
            size = (
                self._pick(piece, room)
                if isinstance(piece, RowSelection)
                else self._copy(piece, room)
            )
            room = room[size:]
            del piece  # Or two samples would be in memory while the next is loaded.
        return len(target) - len(room)

    def _copy(self, piece: Piece, room: memoryview) -> int:
        data = piece.data if isinstance(piece, np.ndarray) else memoryview(piece)
        size = min(len(data), len(room))
        room[:size] = data[:size]
        if size < len(data):
            self._put_back.append(np.asarray(data[size:]))
        return size

    def _pick(self, piece: RowSelection, room: memoryview) -> int:
        table, rows = piece
        width: int = table.shape[1]
        count = min(len(rows), len(room) // width)
        _native.copy_rows(table, rows[:count], np.asarray(room))
        if count < len(rows):
            self._put_back += [RowSelection(table, rows[count + 1 :]), table[rows[count]]]
        return count * width


def _receive_buffer(inbox: Array, sizes: IntArray, sinks: Mapping[int, Sink]) -> Array:
    """Return where a round is received. It is one array, so only a lone sender saves the copy."""
    senders, total = np.flatnonzero(sizes).tolist(), int(sizes.sum())
    window = sinks[senders[0]].window(total) if len(senders) == 1 else None
    return inbox[:total] if window is None else window


def _pack(readers: dict[int, _Reader], quotas: IntArray, outbox: Array) -> IntArray:
    """Fill ``outbox`` with the next round, and return the header for each rank."""
    told, start = np.zeros((len(quotas), len(_HEADER)), np.int64), 0
    for receiver, reader in readers.items():
        size = reader.read_into(outbox[start : start + quotas[receiver]].data)
        told[receiver, [_SIZE, _CHECKSUM]] = size, crc32(outbox[start : start + size])
        start += size
    return told


def _unpack(arrived: Array, heard: IntArray, sinks: Mapping[int, Sink]) -> None:
    for sender, chunk in enumerate(np.split(arrived, heard[:-1, _SIZE].cumsum())):
        if crc32(chunk) != heard[sender, _CHECKSUM]:
            raise RuntimeError(f"a chunk from rank {sender} was damaged on the way; try again")
        if len(chunk):
            sinks[sender].write(chunk)
