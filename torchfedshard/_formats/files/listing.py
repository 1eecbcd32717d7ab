"""From paths, folders, globs and URLs to the files that they name."""

import errno
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote

from torchfedshard._formats.files.storage import File, Store, version_of

_FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "Parquet"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "JSON Lines"),
    "tar": "tar",
}
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4"}
_NOT_DATA = re.compile(r"/[._]|/(README|LICEN[CS]E)[^/]*$")
"""Such as Spark's ``_SUCCESS``, ``_temporary/`` and ``.part-0.crc``."""
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_REQUESTS_AT_ONCE = 16

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def list_files(files: Any, options: Mapping[str, Any]) -> list[File]:
    """Return at least one file. All have one format."""
    if isinstance(files, Set | Mapping):  # A set's order differs between ranks.
        raise TypeError(f"files is a {type(files).__name__}; pass a list of names, in their order")
    entries = files if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    stores = [Store(_as_url(entry), options) for entry in entries]
    if not stores:
        raise ValueError("files is empty; name at least one file, folder or glob")
    is_remote = any("://" in store.url for store in stores)
    if options and not is_remote:
        raise ValueError("storage_options is for URLs, but all files are local; leave it out")
    found = [file for each in map_requests(_files_in, stores, is_remote) for file in each]
    if other := next((file for file in found if file.format != found[0].format), None):
        raise ValueError(
            f"files mixes formats: {found[0].name} is {found[0].format}, and {other.name} is "
            f"{other.format}; pass a glob such as '*.parquet' that matches only one"
        )
    _type_folder_columns(found)
    return found


def map_requests(work: Callable[[_In], _Out], items: Sequence[_In], is_remote: bool) -> list[_Out]:
    """Like ``map``, but overlaps the waits for remote storage."""
    if not is_remote or len(items) == 1:
        return list(map(work, items))
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _as_url(entry: Any) -> str:
    url = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
    if not isinstance(url, str):
        raise TypeError(
            f"files must be a path, a URL or a list of them, not {type(entry).__name__}"
        )
    if not url:
        raise ValueError("files has an empty name; name a file, folder or glob")
    return url


def _files_in(store: Store) -> list[File]:
    name = store.redacted(store.url, with_options=False)
    try:
        root, infos = _search(store)
    except ImportError:
        raise  # fsspec says which package the protocol needs.
    except Exception as error:
        raise store.failure(name, error) from None
    files = [
        _file(store, path, info, path[len(root) :])
        for path, info in sorted(infos.items())
        if not _NOT_DATA.search(path[len(root) :])
    ]
    if files:
        return files
    if root:
        raise ValueError(f"files has {name!r}, which matches no data file")
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


def _search(store: Store) -> tuple[str, dict[str, Any]]:
    """Return where the search began, if that exists or is a glob, and the details of each file."""
    client, path = store.client, store.path
    with suppress(FileNotFoundError):  # A name that exists is no glob, even with brackets in it.
        info = client.info(path)
        return path, _below(store, path) if info["type"] == "directory" else {path: info}
    if not (magic := re.search(r"[*?[]", store.name_of(path))):
        return "", {}
    infos = {}
    for match, info in _matches(store, path).items():
        if info["type"] != "directory":
            infos[match] = info
        elif "**" not in path.rpartition("/")[2]:  # Spark writes a folder named train.parquet.
            infos |= _below(store, match)
    return path[: path.index(magic[0])].rpartition("/")[0] or "/", infos


def _matches(store: Store, pattern: str) -> dict[str, Any]:
    if not store.is_local:
        return dict(store.client.glob(pattern, detail=True))
    # fsspec would pass over folders that are symbolic links.
    infos = map(store.client.info, glob.glob(pattern, recursive=True))
    return {info["name"]: info for info in infos}


def _below(store: Store, folder: str) -> dict[str, Any]:
    if store.is_local:
        infos = _matches(store, f"{glob.escape(folder)}/**")
    else:
        infos = store.client.find(folder, detail=True)
    # An object whose name ends in a slash stands for a folder.
    return {at: info for at, info in infos.items() if info["type"] != "directory" and at[-1] != "/"}


def _file(store: Store, path: str, info: Mapping[str, Any], below_root: str) -> File:
    name = store.name_of(path)
    *_, ending, last = ["", *name.lower().replace(".tgz", ".tar.gz").split(".")]
    compression = _COMPRESSIONS.get(last)
    file_format = _FORMATS.get(ending if compression else last)
    if file_format is None or (file_format == "Parquet" and compression):
        raise ValueError(
            f"{name} does not end in .parquet, or in .jsonl or .tar with or without .gz, .bz2, "
            ".zst or .lz4; rename it, or pass a glob that leaves it out"
        )
    if info.get("size") is None and below_root:  # A listing over HTTP has only names.
        info = store.client.info(path)
    if info["type"] != "file" or info["size"] is None:
        raise ValueError(f"{name} is a stream of unknown size; copy it to a file")
    folders = (folder.partition("=") for folder in below_root.split("/")[:-1])
    columns = {
        unquote(key): None if value == _HIVE_NULL else unquote(value)
        for key, equals, value in folders
        if equals and file_format != "tar"
    }
    return File(
        store, path, name, info["size"], version_of(info), file_format, compression, columns
    )


def _type_folder_columns(files: list[File]) -> None:
    """As in Spark and Arrow, a column is integers if all its folders' values are."""
    texts = {
        key
        for file in files
        for key, value in file.folder_columns.items()
        if value is not None and not re.fullmatch(r"-?[0-9]{1,18}", value)
    }
    for columns in (file.folder_columns for file in files):
        columns |= {key: int(it) for key, it in columns.items() if it and key not in texts}
