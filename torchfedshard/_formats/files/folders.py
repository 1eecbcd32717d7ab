"""What the names of folders and files say: Hive's columns, splits, and tables with a log."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

import pyarrow as pa

from torchfedshard._formats.files.background import map_requests
from torchfedshard._formats.files.file import FolderColumns
from torchfedshard._formats.files.storage import Store

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
"""The words by which Hugging Face's ``load_dataset`` also tells the splits of a folder."""
_SPLIT_WORD = re.compile(f"(?<![a-z])(?:{'|'.join(_SPLITS)})(?![a-z])", re.IGNORECASE | re.ASCII)
_LIVE_FILES = {
    "Delta": "deltalake.DeltaTable(path).file_uris()",
    "Iceberg": "[task.file.file_path for task in table.scan().plan_files()] in PyIceberg",
    "Hudi": "HudiTable(path).get_file_slices() in the package hudi",
}


def hive_columns(paths: list[str]) -> list[FolderColumns]:
    """Return the values that the folders named ``key=value`` give to the file at each path."""
    keys = (key for path in paths for key in re.findall("(?:^|/)([^/=]+)=[^/]*(?=/)", path))
    if not (names := list(dict.fromkeys(map(unquote, keys)))):
        return [{} for _ in paths]
    from pyarrow import dataset  # It takes a while to import.

    hive = dataset.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    found = [dataset.get_partition_keys(hive.parse(path)) for path in paths]
    texts = {
        name
        for columns in found
        for name, value in columns.items()
        if value is not None and not re.fullmatch(r"-?[0-9]{1,18}", value)
    }
    # As in Spark, a column is integers if all its values are.
    return [
        {
            name: columns[name] if name in texts or columns[name] is None else int(columns[name])
            for name in names
            if name in columns
        }
        for columns in found
    ]


def check_one_split(name: str, root: str, paths: list[str]) -> None:
    """Refuse the files that a search found below ``root`` if some are held out from the others."""
    splits = {path: {_SPLITS[word.lower()] for word in _SPLIT_WORD.findall(path)} for path in paths}
    held_out = set.union(*splits.values()) - {"train"}
    if not held_out or set.intersection(*splits.values()):
        return
    first = next(path for path in paths if min(held_out) in splits[path])
    training = [path for path in paths if splits[path] == {"train"}]
    other = (training or [path for path in paths if min(held_out) not in splits[path]])[0]
    # The glob that is suggested ends after the split's word, and is for training if it can be.
    example = other if training else first
    pattern = root + example[: next(_SPLIT_WORD.finditer(example)).end()] + "*"
    raise ValueError(
        f"files has {name!r}, which holds several splits, such as {other[1:]} and {first[1:]}; "
        f"pass a glob for one of them, such as {pattern!r}, or a list of globs or files to read "
        "them together"
    )


def check_outside_tables(store: Store, name: str, paths: list[str]) -> None:
    """Refuse Parquet files that a search found within a table that keeps its earlier versions."""
    folders: set[str] = set()
    for path in paths:
        folder = path.rpartition("/")[0]
        while folder and folder not in folders and not folder.endswith(":/"):
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    # A table's own folder is never a partition, and there may be thousands of those.
    candidates = sorted(it for it in folders if "=" not in it.rpartition("/")[2])

    def table_in(folder: str) -> str | None:
        return store.request(name, partial(_kind_of_table, store, folder, folders))

    kinds = map_requests(table_in, candidates, not store.is_local)
    for folder, kind in zip(candidates, kinds, strict=True):
        if kind is not None:
            raise ValueError(
                f"files has {name!r}, which lies in the {kind} table at {store.name_of(folder)}. "
                "That folder also keeps deleted and replaced rows; pass a list of the live files, "
                f"such as {_LIVE_FILES[kind]}, or export the table if it marks deleted rows "
                "within those files"
            )


def _kind_of_table(store: Store, folder: str, data_folders: set[str]) -> str | None:
    client = store.client
    if _succeeds(lambda: client.isdir(f"{folder}/_delta_log")):
        return "Delta"
    if _succeeds(lambda: client.isdir(f"{folder}/.hoodie")):
        return "Hudi"

    def has_iceberg_metadata() -> bool:
        names = client.ls(f"{folder}/metadata", detail=False)
        return any(".metadata.json" in name for name in names)

    has_data = f"{folder}/data" in data_folders
    return "Iceberg" if has_data and _succeeds(has_iceberg_metadata) else None


def _succeeds(check: Callable[[], bool]) -> bool:
    """A folder may be missing or closed to this user, and each client has its own errors."""
    with suppress(Exception):
        return check()
    return False
