"""From paths, folders, globs and URLs to the files that they name."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from braceexpand import braceexpand

from torchfedshard._formats.files import limits
from torchfedshard._formats.files.background import map_requests
from torchfedshard._formats.files.file import File, FolderColumns
from torchfedshard._formats.files.folders import (
    check_one_split,
    check_outside_tables,
    hive_columns,
)
from torchfedshard._formats.files.storage import Info, Store

_FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "Parquet"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "JSON Lines"),
    "tar": "tar",
}
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4"}
_NOT_DATA = re.compile(r"/[._]|/(README|LICEN[CS]E)[^/]*$")
"""Such as Spark's ``_SUCCESS``, ``_temporary/`` and ``.part-0.crc``."""
_MAX_EXPANDED_NAMES = 1_000_000


class _Found(NamedTuple):
    store: Store
    path: str
    size: int
    version: str
    below_root: str
    """The part of the path that a search found. It is empty for a file that the user named."""


def list_files(files: object, options: Mapping[str, object]) -> list[File]:
    """Return at least one file. All have one format."""
    if isinstance(files, Set | Mapping):  # A set's order differs between ranks.
        raise TypeError(f"files is a {type(files).__name__}; pass a list of names, in their order")
    entries = files if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    stores = [store for entry in entries for store in _stores_of(_as_url(entry), options)]
    if not stores:
        raise ValueError("files is empty; name at least one file, folder or glob")
    is_remote = any("://" in store.url for store in stores)
    if options and not is_remote:
        raise ValueError("storage_options is for URLs, but all files are local; leave it out")
    if is_remote:
        map_requests(_forget_listings, stores, is_remote)
    found = [each for part in map_requests(_files_in, stores, is_remote) for each in part]

    # A list has no root folder, so all the folders that its names spell out give columns.
    is_list = entries is files or len(stores) > 1
    inner = hive_columns([each.below_root for each in found])
    outer = hive_columns([_as_written(each) for each in found]) if is_list else inner
    listed = []
    for each, inner_columns, columns in zip(found, inner, outer, strict=True):
        listed.append(file := _file(each, inner_columns, columns))
        if file.format != listed[0].format:
            raise ValueError(
                f"files mixes formats: {listed[0].name} is {listed[0].format}, and {file.name} is "
                f"{file.format}; pass a glob such as '*.parquet' that matches only one"
            )
    return listed


def _as_url(entry: object) -> str:
    url = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
    if not isinstance(url, str):
        raise TypeError(
            f"files must be a path, a URL or a list of them, not {type(entry).__name__}"
        )
    if not url:
        raise ValueError("files has an empty name; name a file, folder or glob")
    return url


def _stores_of(url: str, options: Mapping[str, object]) -> list[Store]:
    """Expand braces, as in ``shard-{000..009}.tar``, unless a file has that very name."""
    store, urls = Store(url, options), [url]
    with suppress(ValueError):  # A name may have a brace without a partner.
        urls = list(islice(braceexpand(url, escape=False), _MAX_EXPANDED_NAMES + 1))
    if urls == [url] or store.request(_shown(store), lambda: store.client.exists(store.path)):
        return [store]
    if len(urls) > _MAX_EXPANDED_NAMES:
        raise ValueError(
            f"files has {_shown(store)!r}, which expands to over {_MAX_EXPANDED_NAMES:,} names; "
            "check its braces"
        )
    return [Store(each, options) for each in urls]


def _shown(store: Store) -> str:
    return store.redacted(store.url, with_options=False)


def _forget_listings(store: Store) -> None:
    """Hugging Face's client keeps listings, although it is told not to."""
    store.request(_shown(store), lambda: store.client.invalidate_cache())


def _files_in(store: Store) -> list[_Found]:
    name = _shown(store)
    info = store.request(name, partial(_info_if_any, store))
    if info is not None and info["type"] != "directory":
        return [_found(store, store.path, info, "")]
    if info is not None:  # A name that exists is no glob, even with brackets in it.
        root, search = store.path, _below
    elif magic := re.search(r"[*?[]", store.name_of(store.path)):
        root, search = store.path[: store.path.index(magic[0])].rpartition("/")[0], _matches
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    infos = store.request(name, partial(search, store, store.path), limits.MAX_LISTING_SECONDS)
    below = {path: "/" + path[len(root) :].lstrip("/") for path in sorted(infos)}
    below = {path: rest for path, rest in below.items() if not _NOT_DATA.search(rest)}
    if not below:
        raise ValueError(f"files has {name!r}, which matches no data file")
    check_outside_tables(store, name, [path for path in below if path.endswith(".parquet")])
    found = [_found(store, path, infos[path], rest) for path, rest in below.items()]
    check_one_split(name, store.name_of(root), list(below.values()))
    return found


def _info_if_any(store: Store) -> Info | None:
    with suppress(FileNotFoundError):
        return store.info(store.path)
    return None


def _matches(store: Store, pattern: str, /) -> dict[str, Info]:
    infos = {}
    for match, info in _glob(store, pattern).items():
        if info["type"] != "directory":
            infos[match] = info
        elif "**" not in pattern.rpartition("/")[2]:  # Spark writes a folder named train.parquet.
            infos |= _below(store, match)
    return infos


def _glob(store: Store, pattern: str) -> dict[str, Info]:
    if store.is_local:  # fsspec would pass over folders that are symbolic links.
        infos = map(store.client.info, glob.glob(pattern, recursive=True))
        return {info["name"]: info for info in infos}
    return dict(store.client.glob(pattern, detail=True))


def _below(store: Store, folder: str, /) -> dict[str, Info]:
    if store.is_local:
        infos = _glob(store, f"{glob.escape(folder)}/**")
    else:
        infos = store.client.find(folder, detail=True)
    # An object whose name ends in a slash stands for a folder.
    return {at: info for at, info in infos.items() if info["type"] != "directory" and at[-1] != "/"}


def _found(store: Store, path: str, info: Info, below_root: str) -> _Found:
    name = store.full_name_of(path)
    _endings_of(store, path)  # A file of another format is refused before any request for it.
    if info.get("size") is None and below_root:  # A listing over HTTP has only names.
        info = store.request(name, partial(store.info, path))
    if info["type"] != "file" or info["size"] is None:
        raise ValueError(f"{name} is a stream of unknown size; copy it to a file")
    return _Found(store, path, info["size"], store.version_of(info), below_root)


def _as_written(found: _Found) -> str:
    """Return a file's path without the working directory, whose folders the user did not name."""
    written = _shown(found.store).partition("::")[0].replace(os.sep, "/")
    if not found.below_root:
        return written
    magic = re.search(r"[^/]*[*?[]", written)
    return written[: magic.start() if magic else None] + found.below_root


def _endings_of(store: Store, path: str) -> tuple[str, str | None]:
    """Return the ending that tells a file's format, and the compression that its name states."""
    *_, before, last = ["", *store.name_of(path).lower().replace(".tgz", ".tar.gz").split(".")]
    compression = _COMPRESSIONS.get(last)
    ending = before if compression else last
    if ending == "arrow":
        raise ValueError(
            f"{store.full_name_of(path)} is an Arrow file, such as Hugging Face's save_to_disk "
            "writes, which FileDataset does not read; open its folder with "
            "datasets.load_from_disk, and give that Dataset to the loader"
        )
    if ending not in _FORMATS or (_FORMATS[ending] == "Parquet" and compression):
        raise ValueError(
            f"{store.full_name_of(path)} does not end in .parquet, or in .jsonl, .json or .tar "
            "with or without .gz, .bz2, .zst or .lz4; rename it, or pass a glob that leaves it out"
        )
    return ending, compression


def _file(found: _Found, inner_columns: FolderColumns, columns: FolderColumns) -> File:
    store, path = found.store, found.path
    ending, compression = _endings_of(store, path)
    if ending == "tar":
        inner_columns = columns = {}
    return File(
        store=store,
        path=path,
        name=store.full_name_of(path),
        size=found.size,
        version=found.version,
        format=_FORMATS[ending],
        ending=ending,
        compression=compression,
        folder_columns=columns,
        place=(store.name_of(path).rpartition("/")[2], inner_columns),
    )
