"""The bytes of one listed file, checked for their length and the file's version."""

import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from torchfedshard._formats.files.storage import StorageError, Store

READ_AHEAD = 16 << 20
_REQUEST_BYTES = 8 << 20
"""A longer range takes several requests, so that one limit on the wait suits every size."""

Read = Callable[[int, int], bytes]
"""Returns the bytes from a start to a stop."""
FolderColumns = dict[str, int | str | None]


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True, repr=False, eq=False)
class File:
    """A file as it was when it was listed."""

    store: Store
    path: str
    name: str
    """For messages. Unlike ``path``, it has no credentials."""
    size: int
    version: str
    format: str
    ending: str
    """Such as ``jsonl``, without the ending of the compression."""
    compression: str | None
    """The compression that the name states."""
    folder_columns: FolderColumns
    """The values that folders named ``key=value`` give to all its rows."""
    place: tuple[str, FolderColumns]
    """Its base name, and the columns of the folders below the one that the user named.

    Neither changes when the data is moved or copied.
    """

    def read(self, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self.size:
            raise ValueError(f"{self.name} is truncated or damaged: it ends before byte {stop:,}")
        if self.store.is_local:
            with self.local_reads() as read:
                return read(start, stop)
        pieces = [
            self._fetch(first, min(first + _REQUEST_BYTES, stop))
            for first in range(start, stop, _REQUEST_BYTES)
        ]
        if self.store.request(self.name, self._has_changed):
            raise self._changed()
        return b"".join(pieces)

    @contextmanager
    def open_for_arrow(self, spans: Iterable[tuple[int, int]] = ()) -> Iterator[pa.NativeFile]:
        """Open the file to read these spans. Arrow reads a local one without calling Python."""
        if not self.store.is_local:
            yield pa.PythonFile(Stream(self, spans), "r")
            return
        try:
            file = pa.OSFile(self.path)
            status = os.stat(self.path)  # In pyarrow 21, `file.fileno()` raises.
        except OSError as error:
            raise self.store.failure(self.name, error) from None
        with file:
            self._check_unchanged(status)
            yield file

    @contextmanager
    def local_reads(self) -> Iterator[Read]:
        """Open a local file for many small reads."""

        def read(start: int, stop: int) -> bytes:
            file.seek(start)
            data = file.read(stop - start)
            while len(data) < stop - start:  # One call reads 2 GiB at most.
                if not (more := file.read(stop - start - len(data))):
                    raise self._changed()
                data += more
            return data

        file: io.FileIO
        try:
            with open(self.path, "rb", buffering=0) as file:
                self._check_unchanged(os.fstat(file.fileno()))
                yield read
        except OSError as error:
            raise self.store.failure(self.name, error) from None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Name this file in what Arrow and the decompressors raise."""
        try:
            yield
        except (StorageError, MemoryError):
            raise
        except (pa.ArrowException, OSError, UnicodeError, EOFError) as error:
            raise ValueError(f"{self.name} is truncated or damaged: {error}") from None

    def _check_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, str(status.st_mtime)) != (self.size, self.version):
            raise self._changed()

    def _fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes | None:
            """Return ``None`` if the request failed because the file has changed."""
            try:
                data = self.store.read_range(self.path, start, stop)
                if len(data) != stop - start and len(data) != self.size:
                    raise OSError(f"{len(data):,} bytes came where {stop - start:,} were asked for")
            except Exception:
                if self._has_changed():
                    return None
                raise
            return data

        if (data := self.store.request(self.name, request)) is None:
            raise self._changed()
        if len(data) != stop - start:
            raise StorageError(
                f"cannot read {self.name}: its server ignores requests for a range of bytes, and "
                "sends the whole file; download the file, or use a server that supports ranges"
            )
        return data

    def _has_changed(self) -> bool:
        def differs() -> bool:
            info = self.store.info(self.path)
            return (info["size"], self.store.version_of(info)) != (self.size, self.version)

        with suppress(FileNotFoundError):
            if not differs():
                return False
        self.store.client.invalidate_cache()  # This process may have kept an older listing.
        return differs()

    def _changed(self) -> ValueError:
        return ValueError(f"{self.name} has changed since the dataset was built; build it again")


class Stream(io.RawIOBase):
    """A file object that makes few requests. It fetches ``spans`` at once, and else reads ahead."""

    def __init__(self, file: File, spans: Iterable[tuple[int, int]] = ()) -> None:
        self._file, self._position = file, 0
        self._spans = {start: pa.py_buffer(file.read(start, stop)) for start, stop in spans}
        self._starts = sorted(self._spans)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        data: bytes = self.read_buffer(self._file.size if size < 0 else size).to_pybytes()
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read_buffer(len(buffer))
        buffer[: len(data)] = memoryview(data).cast("B")
        return len(data)

    def read_buffer(self, size: int) -> pa.Buffer:
        """Read without a copy. Arrow calls this instead of ``read``."""
        start, stop = self._position, min(self._position + size, self._file.size)
        if start >= stop:
            return pa.py_buffer(b"")
        self._position = stop
        if (place := bisect_right(self._starts, start)) > 0:
            first = self._starts[place - 1]
            if stop <= first + len(self._spans[first]):
                return self._spans[first][start - first : stop - first]
        data = pa.py_buffer(self._file.read(start, min(stop + READ_AHEAD, self._file.size)))
        self._spans, self._starts = {start: data}, [start]
        return data[: stop - start]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position
