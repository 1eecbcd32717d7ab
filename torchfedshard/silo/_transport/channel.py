"""Carries streams of bytes between ranks, in checksummed rounds of bounded size."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from zlib_ng.zlib_ng import crc32

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._distributed.communicator import Communicator
from torchfedshard.silo._encoding.raw import Piece, pieces_of

CHUNK_BYTES = 2**23
_BLOCK_BYTES = 2**19
"""A chunk is filled in blocks, each checksummed while it is still in the cache of its core."""

# Before each round, each rank sends each other rank a header: the size and the checksum of the
# chunk for that rank, whether the sender has a chunk for anyone, and whether it has met an error.
_SIZE, _CHECKSUM, _BUSY, _FAILED = _HEADER = range(4)


class RowSelection(NamedTuple):
    """Some rows of a table of bytes. They are copied straight into the buffer that is sent."""

    table: Array
    rows: IntArray

    @property
    def nbytes(self) -> int:
        return len(self.rows) * int(self.table.shape[1])


Stream = Iterable[Piece | RowSelection]
"""The bytes for one receiver."""


class Sink(Protocol):
    """Takes one sender's stream."""

    def window(self, size: int) -> Array | None:
        """Return the memory for the next ``size`` bytes, if they can be received into it."""

    def write(self, data: Array) -> None:
        """Take the next bytes. Unless ``data`` is the window, copy it: its buffer is reused."""


class Channel:
    """Sends in rounds. In one round a rank sends at most ``chunk_bytes``, and receives as many."""

    def __init__(self, communicator: Communicator, chunk_bytes: int) -> None:
        self.communicator = communicator
        self._chunk_bytes = chunk_bytes

    def send(
        self,
        streams: Mapping[int, Stream],
        sinks: Mapping[int, Sink],
        after_round: Callable[[], object] = int,
    ) -> None:
        """Write each stream to its receiver's sink. An error in either is raised on all ranks.

        Args:
            streams: What this rank sends, by the receiver's rank.
            sinks: Where this rank puts what it receives, by the sender's rank.
            after_round: Called after each round, to show progress.
        """
        communicator, error = self.communicator, None
        own = np.full((communicator.size, 2), [len(streams), len(sinks)], np.int64)
        num_out, num_in = communicator.swap_rows(own).T
        out_quotas = self._quotas(streams, np.maximum(num_out[communicator.rank], num_in))
        in_quotas = self._quotas(sinks, np.maximum(num_out, num_in[communicator.rank]))
        with communicator.together():
            in_buffer = np.empty(in_quotas.sum(), np.uint8)
            out_buffer, next_buffer = np.empty((2, out_quotas.sum()), np.uint8)
            readers = {receiver: _StreamReader(streams[receiver]) for receiver in sorted(streams)}
            out_headers = _pack(readers, out_quotas, out_buffer)

        def swap_headers() -> IntArray:
            out_headers[:, _BUSY] = out_headers[:, _SIZE].any()
            out_headers[:, _FAILED] = error is not None
            return communicator.swap_rows(out_headers)

        in_headers = swap_headers()
        while in_headers[:, _BUSY].any() and not in_headers[:, _FAILED].any():
            in_sizes, out_sizes = in_headers[:, _SIZE], out_headers[:, _SIZE]
            if ((in_sizes < 0) | (in_sizes > in_quotas)).any():
                raise RuntimeError(f"chunks of {in_sizes} bytes were announced, beyond the limit")
            received = _receive_buffer(in_buffer, in_sizes, sinks)
            sent = out_buffer[: out_sizes.sum()]
            out_buffer, next_buffer = next_buffer, out_buffer
            # The next round is packed while this one travels. An error is not raised here, where
            # the other ranks are in a collective. The next header tells them of it.
            with communicator.all_to_all(received, sent, in_sizes.tolist(), out_sizes.tolist()):
                try:
                    out_headers = _pack(readers, out_quotas, out_buffer)
                except Exception as caught:
                    error = error or caught
                next_headers = swap_headers()  # The headers travel beside the chunks.
            try:
                if error is None:
                    _unpack(received, in_headers, sinks)
                after_round()
            except Exception as caught:
                error = error or caught
            in_headers = next_headers
        communicator.raise_together(error)

    def send_tables(
        self, tables: Mapping[int, IntArray], senders: Iterable[int]
    ) -> dict[int, IntArray]:
        """Send each receiver its table of integers, and return those of ``senders``, flattened."""
        collectors = {sender: _Collector() for sender in senders}
        streams = {
            receiver: pieces_of(table.astype("<i8", copy=False))
            for receiver, table in tables.items()
        }
        self.send(streams, collectors)
        return {sender: np.frombuffer(each.data, "<i8") for sender, each in collectors.items()}

    def _quotas(self, peers: Iterable[int], num_sharing: IntArray) -> IntArray:
        """Return how many bytes a round may carry between this rank and each other rank.

        A sender divides ``chunk_bytes`` among its receivers, and a receiver among its senders. For
        each pair, ``num_sharing`` is the larger of those two counts, so both ends agree.
        """
        quotas, ranks = np.zeros_like(num_sharing), list(peers)
        quotas[ranks] = (self._chunk_bytes // num_sharing[ranks].clip(min=1)).clip(min=1)
        return quotas


class _Collector:
    """A sink that keeps its bytes in memory."""

    def __init__(self) -> None:
        self.data = bytearray()

    def window(self, size: int) -> Array | None:
        return None

    def write(self, data: Array) -> None:
        self.data += data.data


class _StreamReader:
    """Reads a stream into buffers of any size, whatever the sizes of its pieces are."""

    def __init__(self, stream: Stream) -> None:
        self._pieces = iter(stream)
        self._unread: list[Piece | RowSelection] = []

    def read_into(self, target: memoryview) -> int:
        """Fill ``target``, unless the stream ends first, and return the number of bytes read."""
        room = target
        while len(room):
            piece = self._unread.pop() if self._unread else next(self._pieces, None)
            if piece is None:
                break
            size = (
                self._copy_rows(piece, room)
                if isinstance(piece, RowSelection)
                else self._copy(piece, room)
            )
            room = room[size:]
            del piece  # Free this sample before the next one is loaded.
        return len(target) - len(room)

    def _copy(self, piece: Piece, room: memoryview) -> int:
        data = piece.data if isinstance(piece, np.ndarray) else memoryview(piece)
        size = min(len(data), len(room))
        room[:size] = data[:size]
        if size < len(data):
            self._unread.append(np.asarray(data[size:]))
        return size

    def _copy_rows(self, piece: RowSelection, room: memoryview) -> int:
        table, rows = piece
        width: int = table.shape[1]
        count = min(len(rows), len(room) // width)
        _native.copy_rows(table, rows[:count], np.asarray(room))
        if count < len(rows):
            self._unread += [RowSelection(table, rows[count + 1 :]), table[rows[count]]]
        return count * width


def _receive_buffer(in_buffer: Array, sizes: IntArray, sinks: Mapping[int, Sink]) -> Array:
    """Return the array into which a round is received.

    If only one rank sends, that can be its sink's own memory, which saves a copy.
    """
    senders, total = np.flatnonzero(sizes).tolist(), int(sizes.sum())
    window = sinks[senders[0]].window(total) if len(senders) == 1 else None
    return in_buffer[:total] if window is None else window


def _pack(readers: dict[int, _StreamReader], quotas: IntArray, out_buffer: Array) -> IntArray:
    """Fill ``out_buffer`` with the next round, and return the header for each rank."""
    out_headers, start = np.zeros((len(quotas), len(_HEADER)), np.int64), 0
    for receiver, reader in readers.items():
        room, size, checksum = out_buffer[start : start + quotas[receiver]].data, 0, 0
        while filled := reader.read_into(room[size : size + _BLOCK_BYTES]):
            checksum = crc32(room[size : size + filled], checksum)
            size += filled
        out_headers[receiver, [_SIZE, _CHECKSUM]] = size, checksum
        start += size
    return out_headers


def _unpack(received: Array, in_headers: IntArray, sinks: Mapping[int, Sink]) -> None:
    for sender, chunk in enumerate(np.split(received, in_headers[:-1, _SIZE].cumsum())):
        if crc32(chunk.data) != in_headers[sender, _CHECKSUM]:
            raise RuntimeError(f"a chunk from rank {sender} was damaged on the way; try again")
        if len(chunk):
            sinks[sender].write(chunk)
