"""Opens a finished store, and checks it against its manifest."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import size_of_file
from torchfedshard.silo._storage import manifest
from torchfedshard.silo._storage.manifest import FINISHED, damaged, file_crc32, path_of

_FILE_NAME = re.compile(r"[a-z]+(-[0-9]+)?")


class StoredFiles(Mapping[str, Array]):
    """The files of a store, mapped into memory. A pickle holds only the store's path."""

    def __init__(self, store: Path, expected_crc32: int | None = None) -> None:
        self.store = store
        self._crc32, self.description = manifest.read_manifest(store)
        if expected_crc32 not in (None, self._crc32):
            raise ValueError(f"{store} now holds another exchange than this dataset was read from")
        self._maps = {name: self._map(name, size) for name, (size, _) in self._listed().items()}

    def verify(self) -> None:
        """Read every file, and compare it with its checksum."""
        for name, (_, checksum) in self._listed().items():
            if file_crc32(path_of(self.store / FINISHED, name)) != checksum:
                raise damaged(self.store, f"{name}.bin does not match its checksum")

    def __getitem__(self, name: str) -> Array:
        return self._maps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._maps)

    def __len__(self) -> int:
        return len(self._maps)

    def __reduce__(self) -> tuple[object, ...]:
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
        path = path_of(self.store / FINISHED, name)
        if not path.is_file():
            raise damaged(self.store, f"{path.name} is missing")
        if (found := size_of_file(path)) != size:
            raise damaged(self.store, f"{path.name} has {found} bytes, not {size}")
        return np.asarray(np.memmap(path, np.uint8, "r")) if found else np.empty(0, np.uint8)
