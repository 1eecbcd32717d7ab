"""Writes the files of an exchange's result: to memory, or to a store on disk.

A store is written under a draft's name and then renamed, so it exists whole or not at all.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import Draft, keep_private, make_private_folder
from torchfedshard._core.temporary import Temporary
from torchfedshard.silo._storage.files import DiskFile, MemoryFile, WritableFile
from torchfedshard.silo._storage.manifest import FINISHED, path_of, write_manifest
from torchfedshard.silo._storage.reading import StoredFiles


class StoreWriter(Protocol):
    """Takes the files of a result as they arrive."""

    def create(self, name: str, size: int | None = None) -> WritableFile:
        """Start a file. With a size, it is written in any order, and else from front to back."""

    def finish(self, description: dict[str, object]) -> None:
        """Finish everything that is slow or likely to fail, so that ``commit`` is neither."""

    def commit(self) -> Mapping[str, Array]: ...

    def clean_up(self, succeeded: bool) -> None:
        """Tidy up, once it is known whether all ranks succeeded. It never raises."""


class MemoryWriter:
    def __init__(self) -> None:
        self._files: dict[str, MemoryFile] = {}

    def create(self, name: str, size: int | None = None) -> WritableFile:
        return self._files.setdefault(name, MemoryFile(size))

    def finish(self, description: dict[str, object]) -> None:
        pass

    def commit(self) -> Mapping[str, Array]:
        return {name: np.frombuffer(file.data, np.uint8) for name, file in self._files.items()}

    def clean_up(self, succeeded: bool) -> None:
        for file in self._files.values():  # The traceback of a failure would keep them alive.
            file.data = bytearray()


class DiskWriter:
    def __init__(self, store: Path, token: str) -> None:
        """Claim ``store``. The ranks pass the same ``token``, so two cannot claim one folder."""
        if os.path.lexists(store / FINISHED):
            raise ValueError(
                f"store={str(store)!r} already holds an exchange, which is never overwritten; "
                "pass a new folder, or read that exchange with open_store"
            )
        if store.exists() and not store.is_dir():
            raise ValueError(f"store={str(store)!r} is a file; pass a folder")
        make_private_folder(store)
        self._store, self._temporary = store, Temporary.within(store, token)
        self._folder = self._temporary.path
        self._draft = Draft(self._folder, store / FINISHED)
        try:
            make_private_folder(self._folder)
            if len(list(store.glob(f"*{token}*.tmp"))) > 1:
                raise ValueError(
                    f"store={str(store)!r} is also the store of another rank; give each rank its "
                    "own folder, such as f'arrivals/{rank}'"
                )
        except BaseException:
            self._temporary.close()
            raise

    def create(self, name: str, size: int | None = None) -> WritableFile:
        return DiskFile(path_of(self._folder, name)).create()

    def finish(self, description: dict[str, object]) -> None:
        with self._explaining_errors():
            write_manifest(self._folder, description)
            keep_private(self._folder)
            self._draft.sync()

    def commit(self) -> Mapping[str, Array]:
        with self._explaining_errors():
            self._draft.commit()
        self._folder = self._store / FINISHED
        return StoredFiles(self._store)

    def clean_up(self, succeeded: bool) -> None:
        if not succeeded:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._temporary.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if os.path.lexists(self._store / FINISHED):
                raise ValueError(
                    f"another job has just written its exchange to store={str(self._store)!r}, "
                    "which is never overwritten; give each job its own folder"
                ) from error
            # The error of a failed write does not name the file.
            raise OSError(error.errno, error.strerror, str(self._folder)) from error
