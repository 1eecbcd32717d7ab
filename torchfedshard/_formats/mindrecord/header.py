"""Parses and checks a file's header. Nothing that it says is trusted."""

import json
import os
import reprlib
import stat
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_VERSIONS = ("2.0", "3.0")
_MAX_HEADER_BYTES = 2**27  # MindSpore's own limit.
_MAX_BLOB_FIELDS = 2**16 - 1
_LENGTH_BYTES = 8


class Column(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...] | None
    """With at most one -1."""
    field: int | None
    """Its position in a blob record; ``None`` if it is in the raw record."""


class RowGroup(NamedTuple):
    """``num_rows`` records of one kind lie back to back from ``start``, and end by ``stop``."""

    start: int
    stop: int
    num_rows: int


@dataclass(frozen=True)
class Header:
    path: Path
    file_size: int
    version: str
    columns: dict[str, Column]
    """Sorted by name."""
    set_names: list[str]
    """What the files of the set were called when they were written."""
    set_position: int
    raw_groups: list[RowGroup]
    blob_groups: list[RowGroup]

    @property
    def num_rows(self) -> int:
        return sum(group.num_rows for group in self.blob_groups)


class _BadHeaderError(Exception):
    """Says what is wrong with a header."""


def damage_error(path: object, problem: object) -> ValueError:
    return ValueError(f"{path} is damaged: {problem}. Copy or write it again")


def read_header(path: Path) -> Header:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would block.
        raise ValueError(f"{path} is not a regular file; pass the path of a MindRecord file")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        fields, end = _read_json(file, path, size)
    if fields["version"] not in _VERSIONS:
        raise ValueError(
            f"{path} has the MindRecord version {reprlib.repr(fields['version'])}; only "
            f"{' and '.join(_VERSIONS)} can be read"
        )
    try:
        columns = _columns(fields)
        names = _entry(fields, "shard_addresses", list)
        position = _entry(fields, "shard_id", int)
        if position >= len(names) or not all(isinstance(name, str) for name in names):
            raise _BadHeaderError("its header does not list it among the files of its set")
        raw_groups, blob_groups = _groups(fields, end)
    except _BadHeaderError as error:
        raise damage_error(path, error) from None
    if (needed := max((group.stop for group in raw_groups + blob_groups), default=0)) > size:
        raise _truncation_error(path, size, needed)
    return Header(path, size, fields["version"], columns, names, position, raw_groups, blob_groups)


def _read_json(file: BinaryIO, path: Path, size: int) -> tuple[dict[str, Any], int]:
    """Return the header's fields, and where it ends."""
    opening = file.read(16)
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    end = _LENGTH_BYTES + length
    is_plausible = opening[_LENGTH_BYTES:].startswith(b"{") and length <= _MAX_HEADER_BYTES
    fields = None
    if is_plausible and end <= size:
        file.seek(_LENGTH_BYTES)
        try:
            fields = json.loads(file.read(length).decode())
        except (ValueError, RecursionError):
            fields = None
        if fields is not None and {"version", "header_size", "page_size"} <= fields.keys():
            return fields, end

    file.seek(max(0, size - len(b"ENCRYPT")))
    if file.read() == b"ENCRYPT":
        raise ValueError(
            f"{path} is encrypted; read it with MindSpore and its key, and write a plain copy"
        )
    if not any(opening):
        raise ValueError(
            f"{path} is incomplete: it has no header, which MindSpore writes in "
            "FileWriter.commit(); write it again"
        )
    if opening.startswith(b"SQLite format 3"):
        raise ValueError(f"{path} is not a MindRecord file but an index; leave out the '.db'")
    if is_plausible and end > size:
        raise _truncation_error(path, size, end)
    if is_plausible and fields is None:
        raise damage_error(path, "its header is not valid JSON")
    raise ValueError(f"{path} is not a MindRecord file; pass one that MindSpore's FileWriter wrote")


def _truncation_error(path: Path, size: int, needed: int) -> ValueError:
    return ValueError(
        f"{path} is truncated: it has {size:,} bytes, but its header describes {needed:,}. "
        "Copy it again"
    )


def _entry(owner: object, key: str, kind: type) -> Any:
    value = owner.get(key) if isinstance(owner, dict) else None
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63):
        raise _BadHeaderError(f"its header has {reprlib.repr(value)} for {reprlib.repr(key)}")
    return value


def _columns(fields: dict[str, Any]) -> dict[str, Column]:
    schema: Any = (_entry(fields, "schema", list) or [None])[0]
    specs = _entry(schema, "schema", dict)
    blob_names = _entry(schema, "blob_fields", list) if schema.get("blob_fields") else []
    positions = {name: field for field, name in enumerate(blob_names) if isinstance(name, str)}
    if not specs or len(positions) != len(blob_names) or not positions.keys() <= specs.keys():
        raise _BadHeaderError("its header's blob_fields do not match its columns")
    if len(positions) > _MAX_BLOB_FIELDS:
        raise _BadHeaderError(f"its header lists {len(positions):,} blob_fields")
    columns = {}
    for name in sorted(specs):
        spec = _entry(specs, name, dict)
        shape = _shape(_entry(spec, "shape", list)) if "shape" in spec else None
        columns[name] = Column(name, _entry(spec, "type", str), shape, positions.get(name))
    return columns


def _shape(sizes: list[int]) -> tuple[int, ...]:
    valid = all(type(size) is int and -1 <= size < 2**31 for size in sizes)
    if not valid or sizes.count(-1) > 1 or len(sizes) > 31:
        raise _BadHeaderError(f"its header has the shape {reprlib.repr(sizes)}")
    return tuple(sizes)


def _groups(fields: dict[str, Any], header_end: int) -> tuple[list[RowGroup], list[RowGroup]]:
    """Return where the raw and the blob records of each row group lie."""
    first_page, page_size = _entry(fields, "header_size", int), _entry(fields, "page_size", int)
    if first_page < header_end:
        raise _BadHeaderError("its pages begin within its header")
    pages = [] if fields.get("page", 0) is None else _entry(fields, "page", list)
    raw_spans: dict[int, tuple[int, int]] = {}
    blobs: dict[int, RowGroup] = {}
    starts, num_rows = set(), 0
    for page in pages:
        start = first_page + _entry(page, "page_id", int) * page_size
        stop = start + _entry(page, "page_size", int)
        if start in starts or stop > start + page_size:
            raise _BadHeaderError("its pages overlap")
        starts.add(start)
        kind = _entry(page, "page_type", str)
        if kind == "RAW_DATA":
            raw_spans |= _raw_spans(page, start, stop)
        elif kind == "BLOB_DATA":
            group, end = _entry(page, "page_type_id", int), _entry(page, "end_row_id", int)
            if _entry(page, "start_row_id", int) != num_rows or group in blobs:
                raise _BadHeaderError("its row groups do not follow one another")
            blobs[group], num_rows = RowGroup(start, stop, end - num_rows), end
        else:
            raise _BadHeaderError(f"its header has the page type {reprlib.repr(kind)}")

    if raw_spans.keys() != blobs.keys():
        raise _BadHeaderError("its raw and blob pages list different row groups")
    raw_groups = [RowGroup(*raw_spans[number], blob.num_rows) for number, blob in blobs.items()]
    blob_groups = list(blobs.values())
    # No two row groups overlap, so this bounds the memory for offsets by the size of the file.
    for group in raw_groups + blob_groups:
        if not 0 <= group.num_rows * _LENGTH_BYTES <= group.stop - group.start:
            raise _BadHeaderError(f"a page cannot hold the {group.num_rows:,} rows it is said to")
    return raw_groups, blob_groups


def _raw_spans(page: dict[str, Any], start: int, stop: int) -> dict[int, tuple[int, int]]:
    """Each of a raw page's row groups reaches to the next, and the last to the page's end."""
    groups = _entry(page, "row_group_ids", list) if page.get("row_group_ids") else []
    bounds = [start + _entry(group, "offset", int) for group in groups] + [stop]
    if bounds != sorted(bounds):
        raise _BadHeaderError("the row groups of a page overlap")
    numbers = [_entry(group, "id", int) for group in groups]
    return dict(zip(numbers, pairwise(bounds), strict=True))
