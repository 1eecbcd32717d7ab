"""The manifest of a store, which describes the result and lists each file's size and checksum."""

import json
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from torchfedshard._core.arguments import check_version
from torchfedshard.silo._digests import checksum_of

FINISHED = "exchanged"
_FORMAT, _VERSION = "torchfedshard-store", 3
_MANIFEST = "manifest.json"
_BLOCK_BYTES = 2**18


def write_manifest(folder: Path, description: dict[str, object]) -> None:
    paths = sorted(folder.glob("*.bin"))
    files = {path.stem: [path.stat().st_size, file_crc32(path)] for path in paths}
    content = description | {"files": files}
    manifest = {"format": _FORMAT, "version": _VERSION, "crc32": _json_crc32(content)}
    (folder / _MANIFEST).write_text(json.dumps(manifest | {"content": content}) + "\n")


def damaged(store: Path, problem: str) -> ValueError:
    return ValueError(f"the store {store} is damaged: {problem}; restore it, or exchange again")


def read_manifest(store: Path) -> tuple[int, dict[str, Any]]:
    path = store / FINISHED / _MANIFEST
    if not path.is_file():
        raise FileNotFoundError(
            f"{store} holds no finished exchange; pass the store that exchange_samples was given"
        )
    try:
        manifest = json.loads(path.read_bytes())
        kind, version = manifest["format"], manifest["version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(store, "its manifest cannot be read") from error
    if kind != _FORMAT or type(version) is not int:
        raise damaged(store, "its manifest is not that of a store")
    check_version(version, _VERSION, f"the store {store}")
    content = manifest.get("content")
    if not isinstance(content, dict) or manifest.get("crc32") != _json_crc32(content):
        raise damaged(store, "its manifest does not match its checksum")
    return manifest["crc32"], content


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.bin"


def file_crc32(path: Path) -> int:
    with path.open("rb") as file:
        return checksum_of(iter(lambda: file.read(_BLOCK_BYTES), b""))


def _json_crc32(content: dict[str, object]) -> int:
    return crc32(json.dumps(content, sort_keys=True).encode())
