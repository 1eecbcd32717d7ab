"""Requests to any file system that fsspec opens, with retries and a limit on the wait."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from torchfedshard._formats.files import limits
from torchfedshard._formats.files.background import finished_within

_PAUSES = (0.25, 1.0)
"""Seconds before each further attempt. Most clients have retried too, but not a short answer."""
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "xet_hash",
    "CRC",
    "mtime",
    "Last-Modified",
    "last_modified",
    "created",
)
"""Where the file systems report a file's version. The first key that a file has counts."""
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*")

_T = TypeVar("_T")

Info = Mapping[str, Any]
"""fsspec's details of a file or folder."""


class StorageError(OSError):
    """A file could not be read. Unlike other errors, it says nothing about the file's content."""


class _Opened(NamedTuple):
    client: AbstractFileSystem
    path: str
    lock: AbstractContextManager[object]
    """Held while reading from an archive, whose members share one open file."""


class Store:
    """The file system of one URL. Each process has its own client, as none survives a fork."""

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self.url, self._options = url, options
        # An inherited client stays in here, because its finalizer would close the parent's sockets.
        self._clients: dict[int, _Opened] = {}
        self._container: Store | None = None
        """For a chain such as ``zip://train.tar::a.zip``, the store of ``a.zip``."""
        if "::" in url:
            first, _, rest = url.partition("::")
            self._refuse_cache(first.partition("://")[0])
            protocols = [link.partition("://")[0] for link in rest.split("::")]
            self._container = Store(rest, {it: options[it] for it in protocols if it in options})
        elif "://" in url:
            self._refuse_cache(url.partition("://")[0])

    @property
    def client(self) -> AbstractFileSystem:
        return self._opened().client

    @property
    def path(self) -> str:
        return self._opened().path

    @property
    def is_local(self) -> bool:
        return isinstance(self.client, LocalFileSystem)

    @property
    def is_http(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    def name_of(self, path: str) -> str:
        """Return a name that may be shown and stored. In a chain it is the first link's."""
        return path if self.is_local else self.redacted(self.client.unstrip_protocol(path), False)

    def full_name_of(self, path: str) -> str:
        """Return ``name_of(path)``, followed by the other links of a chain."""
        if (container := self._container) is None:
            return self.name_of(path)
        return f"{self.name_of(path)}::{container.full_name_of(container.path)}"

    def address_of(self, path: str) -> list[str]:
        """Return what tells this file from all others, without the URL's user and password."""
        # Some clients, such as sftp's, leave the host out of a path. A query may name the file.
        host = self.redacted(self.url, False).partition("::")[0].partition("://")[2]
        own = ["" if self.is_local else host.partition("/")[0]]
        own.append(self.name_of(path) + path.partition("?")[2])
        container = self._container
        return own if container is None else own + container.address_of(container.path)

    def version_of(self, info: Info) -> str:
        """Return what changes when a file is written again, or "" if the store tells nothing."""
        own = next((str(info[key]) for key in _VERSION_KEYS if info.get(key) not in (None, "")), "")
        container = self._container
        if not (container and isinstance(self.client, AbstractArchiveFileSystem)) or "CRC" in info:
            return own
        # Tools often give all members of a tar archive one time, so the archive's version counts.
        name = container.full_name_of(container.path)
        return container.version_of(container.request(name, lambda: container.info(container.path)))

    def info(self, path: str) -> Info:
        try:
            details: Info = self.client.info(path)
        except FileNotFoundError as error:
            # fsspec reports every failure of HTTP as a missing file, and keeps the true cause.
            if self.is_http and error.__cause__ and getattr(error.__cause__, "status", 0) != 404:
                raise error.__cause__ from None
            raise
        return details

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        client, _, lock = self._opened()
        data: bytes
        if getattr(client.cat_file, "__func__", None) is not AbstractFileSystem.cat_file:
            data = client.cat_file(path, start=start, end=stop)  # s3fs needs the keywords.
            return data
        with lock, client.open(path, "rb") as file:
            if isinstance(file, AbstractBufferedFile):  # Its `read` would fetch 5 MiB further.
                data = file.cache.fetcher(start, stop)
            else:
                file.seek(start)
                data = file.read(stop - start)
        return data

    def request(self, name: str, work: Callable[[], _T], seconds: float | None = None) -> _T:
        """Return ``work()``, which uses the client. After a failure it is called again.

        Args:
            name: The file, for errors.
            work: Makes the request.
            seconds: How long to wait for it, if that is not the usual limit.
        """
        if "://" not in self.url and self._container is None:
            try:
                return work()
            except OSError as error:
                raise self.failure(name, error) from None
        seconds = seconds or limits.MAX_REQUEST_SECONDS
        pauses = list(_PAUSES)
        while (attempt := finished_within(seconds, work)) is not None:
            if (failure := attempt.exception()) is None:
                return attempt.result()
            if isinstance(failure, ImportError):
                raise failure  # fsspec says which package the protocol needs.
            if not pauses:
                raise self.failure(name, failure) from None
            time.sleep(pauses.pop(0))
        raise StorageError(
            f"cannot read {name}: the storage has not answered a request in {seconds:g} seconds"
        )

    def redacted(self, text: str, with_options: bool = True) -> str:
        secrets = re.split("[:@]", "".join(_USER.findall(self.url)))
        secrets += _strings_in(self._options)
        text = _QUERY.sub(r"\1", _USER.sub("", text))
        for secret in sorted(secrets if with_options else (), key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text

    def failure(self, name: str, error: BaseException) -> StorageError:
        """Raise it ``from None``: the client's own message may quote credentials."""
        cause = self.redacted(f"{type(error).__name__}: {error}")
        return StorageError(f"cannot read {name}: {cause}")

    def _refuse_cache(self, protocol: str) -> None:
        """fsspec's caches let one thread read a file that another is still downloading."""
        if protocol in fsspec.available_protocols() and issubclass(
            fsspec.get_filesystem_class(protocol), CachingFileSystem
        ):
            raise ValueError(
                f"files has a URL with {protocol}, a cache that can give wrong or outdated bytes "
                f"when it is read in parallel; remove '{protocol}::' from the URL, or download "
                "the files first"
            )

    def _opened(self) -> _Opened:
        if (pid := os.getpid()) not in self._clients:
            options = {**self._options, "use_listings_cache": False}  # It would hide a rewrite.
            client, path = fsspec.core.url_to_fs(self.url, **options)
            is_archive = isinstance(client, AbstractArchiveFileSystem)
            lock = threading.Lock() if is_archive else nullcontext()
            self._clients.setdefault(pid, _Opened(client, path, lock))
        return self._clients[pid]

    def __reduce__(self) -> tuple[type["Store"], tuple[str, Mapping[str, object]]]:
        return Store, (self.url, self._options)


def _strings_in(value: object) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return [text for part in parts for text in _strings_in(part)]
    return [value] if isinstance(value, str) else []
