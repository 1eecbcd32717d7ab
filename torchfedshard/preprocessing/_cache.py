"""A cache entry: a folder of ``.npy`` files, and a manifest with the checksum of each.

An entry is written under another name and then renamed, and all of it is checked before each use.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from torchfedshard._core.files import Draft, keep_private, make_private_folder
from torchfedshard._core.temporary import remove
from torchfedshard._formats.memory_map import map_file
from torchfedshard.preprocessing._conversion import ChunkedArray

VERSION = 2
"""Part of every key. Raise it when the same call would write other files."""

_MANIFEST = "manifest.json"


def find_entry(
    cache_dir: Path, version: int, settings: dict[str, object], names: list[str]
) -> Path | None:
    """Return the folder of an intact entry. It takes no lock, so a read-only cache serves too."""
    folder, identity = _locate(cache_dir, version, settings)
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        checksums = {name: _checksum(folder / name) for name in names}
    except (OSError, ValueError, RecursionError):
        return None
    return folder if manifest == identity | {"sha256": checksums} else None


def build_entry(
    cache_dir: Path,
    settings: dict[str, object],
    names: list[str],
    contents: Iterable[ChunkedArray],
) -> tuple[Path, bool]:
    """Return the entry's folder, and whether another process built it first.

    Args:
        cache_dir: Holds the entries.
        settings: All that shapes the files, as plain values.
        names: The files' paths within the entry.
        contents: What they hold, in that order.
    """
    folder, identity = _locate(cache_dir, VERSION, settings)
    make_private_folder(cache_dir)
    with FileLock(folder.with_suffix(".lock")):  # The system releases it if its holder is killed.
        if find_entry(cache_dir, VERSION, settings, names):
            return folder, True
        draft = folder.with_suffix(".partial")
        remove(draft)
        with Draft(draft, folder):
            make_private_folder(draft)
            checksums = {
                name: _write_array(draft / name, chunks)
                for name, chunks in zip(names, contents, strict=True)
            }
            (draft / _MANIFEST).write_text(json.dumps(identity | {"sha256": checksums}, indent=1))
            keep_private(draft)
            remove(folder)
    return folder, False


def _locate(
    cache_dir: Path, version: int, settings: dict[str, object]
) -> tuple[Path, dict[str, object]]:
    """Return an entry's folder, and what its manifest says beside the checksums."""
    identity = {"format": "torchfedshard-cache", "version": version, "settings": settings}
    text = json.dumps(identity, sort_keys=True)
    return cache_dir / f"v{version}-{hashlib.sha256(text.encode()).hexdigest()[:32]}", identity


def _checksum(path: Path) -> str:
    return hashlib.sha256(map_file(path)[0]).hexdigest()


def _write_array(path: Path, array: ChunkedArray) -> str:
    """Write a ``.npy`` file, and return its checksum."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(chunk.tobytes() for chunk in array.chunks)
    return _checksum(path)
