"""Writes the files of an exchange's result: to memory, or to a store on disk.

A store is written under a draft's name and then renamed, so it exists whole or not at all.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import Draft
from torchfedshard.silo._storage.manifest import FINISHED, path_of, write_manifest
from torchfedshard.silo._storage.reading import StoredFiles

_DRAFT = re.compile(r"incomplete-[0-9a-f]{32}")


class StoreWriter(Protocol):
    """Takes the files of a result as they arrive."""

    def create(self, name: str, size: int | None = None) -> None:
        """Start a file that is written in any order, or, without a size, from front to back."""

    def write(self, name: str, offset: int, data: Array) -> None: ...

    def window(self, name: str, offset: int, size: int) -> Array | None:
        """Return the memory of this range, if it has any. Writing it there then costs nothing."""

    def finish(self, description: dict[str, Any]) -> None:
        """Finish everything that is slow or likely to fail, so that ``commit`` is neither."""

    def commit(self) -> Mapping[str, Array]: ...

    def clean_up(self, succeeded: bool) -> None:
        """Tidy up, once it is known whether all ranks succeeded. It never raises."""


class MemoryWriter:
    def __init__(self) -> None:
        self._files: dict[str, Any] = {}

    def create(self, name: str, size: int | None = None) -> None:
        self._files[name] = bytearray() if size is None else np.empty(size, np.uint8)

    def write(self, name: str, offset: int, data: Array) -> None:
        if isinstance(self._files[name], bytearray):
            self._files[name].extend(data)
        else:
            self._files[name][offset : offset + len(data)] = data

    def window(self, name: str, offset: int, size: int) -> Array | None:
        data = self._files[name]
        return data[offset : offset + size] if isinstance(data, np.ndarray) else None

    def finish(self, description: dict[str, Any]) -> None:
        pass

    def commit(self) -> Mapping[str, Array]:
        return {name: np.frombuffer(data, np.uint8) for name, data in self._files.items()}

    def clean_up(self, succeeded: bool) -> None:
        self._files = {}  # The traceback of a failure would keep them alive.


class DiskWriter:
    def __init__(self, store: Path, token: str) -> None:
        """Claim ``store``. The ranks pass the same ``token``, so two cannot claim one folder."""
        self._store, self._folder = store, store / f"incomplete-{token}"
        self._draft = Draft(self._folder, store / FINISHED)
        if os.path.lexists(store / FINISHED):
            raise ValueError(
                f"store={str(store)!r} already holds an exchange, which is never overwritten; "
                "pass a new folder, or read that exchange with open_store"
            )
        if store.exists() and not store.is_dir():
            raise ValueError(f"store={str(store)!r} is a file; pass a folder")
        store.mkdir(parents=True, exist_ok=True)
        try:
            self._folder.mkdir()
        except FileExistsError:
            raise ValueError(
                f"store={str(store)!r} is also the store of another rank; give each rank its own "
                "folder, such as f'arrivals/{rank}'"
            ) from None

    def create(self, name: str, size: int | None = None) -> None:
        with self._explaining_errors(path := path_of(self._folder, name)):
            path.touch(exist_ok=False)

    def write(self, name: str, offset: int, data: Array) -> None:
        path = path_of(self._folder, name)
        with self._explaining_errors(path), path.open("r+b") as file:
            file.seek(offset)
            file.write(data.data)

    def window(self, name: str, offset: int, size: int) -> Array | None:
        return None

    def finish(self, description: dict[str, Any]) -> None:
        with self._explaining_errors(self._folder):
            write_manifest(self._folder, description)
            self._draft.sync()

    def commit(self) -> Mapping[str, Array]:
        with self._explaining_errors(self._folder):
            self._draft.commit()
        self._folder = self._store / FINISHED
        return StoredFiles(self._store)

    def clean_up(self, succeeded: bool) -> None:
        if not succeeded:
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        with suppress(OSError):  # Drafts that killed jobs have left can now never be committed.
            for entry in self._store.iterdir():
                if _DRAFT.fullmatch(entry.name):
                    shutil.rmtree(entry, ignore_errors=True)

    @contextmanager
    def _explaining_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if os.path.lexists(self._store / FINISHED):
                raise ValueError(
                    f"another job has just written its exchange to store={str(self._store)!r}, "
                    "which is never overwritten; give each job its own folder"
                ) from error
            # The error of a failed write does not name the file.
            raise OSError(error.errno, error.strerror, str(path)) from error
