"""Bytes of files on any file system that fsspec opens, checked for length and version."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

_PAUSES = (0.25, 1.0)
"""Seconds before each further attempt. Most clients have retried too, but not a short answer."""
_READ_AHEAD = 16 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "Last-Modified", "last_modified", "created")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*")

Read = Callable[[int, int], bytes]
"""Returns the bytes from a start to a stop."""


class StorageError(OSError):
    """A file could not be read. Unlike other errors, it says nothing about the file's content."""


class Store:
    """The file system of one URL. Each process has its own client, as none survives a fork."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self._options = url, options
        # An inherited client stays in here, because its finalizer would close the parent's sockets.
        self._clients: dict[int, tuple[Any, str]] = {}

    @property
    def client(self) -> Any:
        return self._opened()[0]

    @property
    def path(self) -> str:
        return self._opened()[1]

    @property
    def is_local(self) -> bool:
        return isinstance(self.client, LocalFileSystem)

    def name_of(self, path: str) -> str:
        """Return a name that may be shown and stored."""
        return path if self.is_local else self.redacted(self.client.unstrip_protocol(path), False)

    def redacted(self, text: str, with_options: bool = True) -> str:
        secrets = re.split("[:@]", "".join(_USER.findall(self.url)))
        secrets += _strings_in(self._options)
        text = _QUERY.sub(r"\1", _USER.sub("", text))
        for secret in sorted(secrets if with_options else (), key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text

    def failure(self, name: str, error: Exception) -> StorageError:
        """Raise it ``from None``: the client's own message may quote credentials."""
        return StorageError(f"cannot read {name}: {self.redacted(repr(error))}")

    def _opened(self) -> tuple[Any, str]:
        if (pid := os.getpid()) not in self._clients:
            options = {**self._options, "use_listings_cache": False}  # It would hide a rewrite.
            self._clients[pid] = fsspec.core.url_to_fs(self.url, **options)
        return self._clients[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.url, self._options)


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return [text for part in parts for text in _strings_in(part)]
    return [value] if isinstance(value, str) else []


def version_of(info: Mapping[str, Any]) -> str:
    """Return what changes when a file is written again."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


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
    compression: str | None
    folder_columns: dict[str, Any]
    """The values that folders named ``key=value`` give to all its rows."""

    @property
    def address(self) -> str:
        """Tells it from all other files. A query stays, since it may be what names the file."""
        return self.name + self.path.partition("?")[2]

    def read(self, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self.size:
            raise ValueError(f"{self.name} is truncated or damaged: it has no byte {stop:,}")
        if self.store.is_local:
            with self.local_reads() as read:
                return read(start, stop)
        for pause in _PAUSES:
            try:
                return self._fetch(start, stop)
            except StorageError:
                time.sleep(pause)
        return self._fetch(start, stop)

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

        file: BinaryIO
        try:
            with open(self.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_size, str(status.st_mtime or "")) != (self.size, self.version):
                    raise self._changed()
                yield read
        except OSError as error:
            raise self.store.failure(self.name, error) from None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Name this file in what Arrow raises."""
        try:
            yield
        except (StorageError, MemoryError):
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise ValueError(f"{self.name} is truncated or damaged: {error}") from None

    def unpacked(self) -> Any:
        """Return a stream of the file's bytes, decompressed."""
        stream = pa.PythonFile(Stream(self), "r")
        return pa.CompressedInputStream(stream, self.compression) if self.compression else stream

    def _fetch(self, start: int, stop: int) -> bytes:
        client = self.store.client
        try:
            # By position, s3fs takes a start for a version id.
            data: bytes = client.cat_file(self.path, start=start, end=stop)
            info = client.info(self.path)
        except Exception as error:  # Each client has errors of its own.
            raise self.store.failure(self.name, error) from None
        if (info["size"], version_of(info)) != (self.size, self.version):
            raise self._changed()
        if len(data) != stop - start:
            raise StorageError(
                f"cannot read {self.name}: {len(data):,} bytes came where {stop - start:,} were "
                "asked for"
            )
        return data

    def _changed(self) -> ValueError:
        return ValueError(f"{self.name} has changed since the dataset was built; build it again")


class Stream:
    """A file object for Arrow that makes few requests. A default ``open`` fetches far too much."""

    closed = False

    def __init__(self, file: File, spans: list[tuple[int, int]] | None = None) -> None:
        self._file, self._position = file, 0
        self._spans = [(start, memoryview(file.read(start, stop))) for start, stop in spans or ()]

    def read(self, size: int) -> memoryview:
        start, stop = self._position, min(self._position + size, self._file.size)
        self._position = stop
        for first, data in self._spans:
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        if start >= stop:
            return memoryview(b"")
        data = memoryview(self._file.read(start, min(stop + _READ_AHEAD, self._file.size)))
        self._spans = [(start, data)]
        return data[: stop - start]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self._file.size)[whence]

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self.closed = True
