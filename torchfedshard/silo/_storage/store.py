"""Where the files of an exchange's result are kept: in memory, or in a store on disk.

A store is written under a draft's name and then renamed, so it exists whole or not at all.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import Draft, size_of_file
from torchfedshard.silo._checksum import crc32

_FORMAT, _VERSION = "torchfedshard-store", 1
_FINISHED, _MANIFEST = "exchanged", "manifest.json"
_DRAFT = re.compile(r"incomplete-[0-9a-f]{32}")
_FILE_NAME = re.compile(r"[a-z]+(-[0-9]+)?")
_BLOCK_BYTES = 2**18


class StoreWriter(Protocol):
    """Takes the files of a result as they arrive."""

    def create(self, name: str, size: int | None = None) -> None:
        """Start a file that is written in any order, or, without a size, from front to back."""

    def write(self, name: str, offset: int, data: Array) -> None: ...

    def window(self, name: str, offset: int, size: int) -> Array | None:
        """Return the memory of this range, if it has any. Writing it there then costs nothing."""

    def write_manifest(self, description: dict[str, Any]) -> None:
        """Do all that is slow or likely to fail, short of :meth:`commit`."""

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

    def write_manifest(self, description: dict[str, Any]) -> None:
        pass

    def commit(self) -> Mapping[str, Array]:
        return {name: np.frombuffer(data, np.uint8) for name, data in self._files.items()}

    def clean_up(self, succeeded: bool) -> None:
        self._files = {}  # The traceback of a failure would keep them alive.


class DiskWriter:
    def __init__(self, store: Path, token: str) -> None:
        """Claim ``store``. All ranks of an exchange pass one ``token``, so only one of them can."""
        self._store, self._folder = store, store / f"incomplete-{token}"
        self._draft = Draft(self._folder, store / _FINISHED)
        self._names: list[str] = []
        if os.path.lexists(store / _FINISHED):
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
        self._names.append(name)
        _path_of(self._folder, name).touch(exist_ok=False)

    def write(self, name: str, offset: int, data: Array) -> None:
        path = _path_of(self._folder, name)
        try:
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(data.data)
        except OSError as error:  # That of a failed write names no file.
            raise OSError(error.errno, error.strerror, str(path)) from error

    def window(self, name: str, offset: int, size: int) -> Array | None:
        return None

    def write_manifest(self, description: dict[str, Any]) -> None:
        paths = {name: _path_of(self._folder, name) for name in self._names}
        files = {name: [size_of_file(path), _file_crc32(path)] for name, path in paths.items()}
        content = description | {"files": files}
        manifest = {"format": _FORMAT, "version": _VERSION, "crc32": _json_crc32(content)}
        (self._folder / _MANIFEST).write_text(json.dumps(manifest | {"content": content}) + "\n")
        self._draft.sync()

    def commit(self) -> Mapping[str, Array]:
        self._draft.commit()
        self._folder = self._store / _FINISHED
        return StoredFiles(self._store)

    def clean_up(self, succeeded: bool) -> None:
        if not succeeded:
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        with suppress(OSError):  # Drafts that killed jobs have left can now never be committed.
            for entry in self._store.iterdir():
                if _DRAFT.fullmatch(entry.name):
                    shutil.rmtree(entry, ignore_errors=True)


class StoredFiles(Mapping[str, Array]):
    """The files of a store, mapped into memory. It is pickled as its place on disk."""

    def __init__(self, store: Path, expected_crc32: int | None = None) -> None:
        self.store = store
        self._crc32, self.description = _read_manifest(store)
        if expected_crc32 not in (None, self._crc32):
            raise ValueError(f"{store} now holds another exchange than this dataset was read from")
        self._maps = {name: self._map(name, size) for name, (size, _) in self._listed().items()}

    def verify(self) -> None:
        """Read every file, and compare it with its checksum."""
        for name, (_, checksum) in self._listed().items():
            if _file_crc32(_path_of(self.store / _FINISHED, name)) != checksum:
                raise damaged(self.store, f"{name}.bin does not match its checksum")

    def __getitem__(self, name: str) -> Array:
        return self._maps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._maps)

    def __len__(self) -> int:
        return len(self._maps)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredFiles, (self.store, self._crc32)

    def _listed(self) -> dict[str, list[int]]:
        files = self.description.get("files")
        if not isinstance(files, dict) or not all(
            _FILE_NAME.fullmatch(name) and isinstance(entry, list) and len(entry) == 2
            for name, entry in files.items()
        ):
            raise damaged(self.store, "its manifest does not list its files")
        return files

    def _map(self, name: str, size: int) -> Array:
        path = _path_of(self.store / _FINISHED, name)
        if not path.is_file():
            raise damaged(self.store, f"{path.name} is missing")
        if (found := size_of_file(path)) != size:
            raise damaged(self.store, f"{path.name} has {found} bytes, not {size}")
        return np.asarray(np.memmap(path, np.uint8, "r")) if found else np.empty(0, np.uint8)


def damaged(store: Path, problem: str) -> ValueError:
    return ValueError(f"the store {store} is damaged: {problem}; restore it, or exchange again")


def _read_manifest(store: Path) -> tuple[int, dict[str, Any]]:
    path = store / _FINISHED / _MANIFEST
    if not path.is_file():
        raise FileNotFoundError(
            f"{store} holds no finished exchange; pass the store that exchange_samples was given"
        )
    try:
        manifest = json.loads(path.read_bytes())
        kind, version = manifest["format"], manifest["version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(store, "its manifest cannot be read") from error
    if (kind, version) != (_FORMAT, _VERSION):
        raise ValueError(
            f"{store} is a {kind} of version {version}, but this release reads a {_FORMAT} of "
            f"version {_VERSION}; upgrade torchfedshard"
        )
    content = manifest.get("content")
    if not isinstance(content, dict) or manifest.get("crc32") != _json_crc32(content):
        raise damaged(store, "its manifest does not match its checksum")
    return manifest["crc32"], content


def _path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.bin"


def _json_crc32(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _file_crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value = crc32(np.frombuffer(block, np.uint8), value)
    return value
