"""JSON Lines, a JSON list, and LEAF's files of ``users`` with their ``user_data``."""

import json
import reprlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.columns import ColumnKey, choose_column, numbered_column
from torchfedshard._formats.labels.text import open_text, suffix_of

_LEAF_COLUMNS = ("y", "user")


def read_json(path: Path, column: ColumnKey) -> Array:
    documents = _documents(path)
    first: Any = next(documents, [])
    if isinstance(first, dict) and "user_data" in first:
        if next(documents, None) is not None:
            raise ValueError(f"{path} has several of LEAF's documents; save each as a file")
        wants_users = _LEAF_COLUMNS[choose_column(column, _LEAF_COLUMNS, path)] == "user"
        values: list[object] = []
        for user, labels in _labels_by_user(first, path):
            values += [user] * len(labels) if wants_users else labels
    elif (second := next(documents, documents)) is not documents:
        values = _column_of(chain([first, second], documents), column, path)
    elif isinstance(first, list) or suffix_of(path) == ".jsonl":
        values = _column_of(first if isinstance(first, list) else [first], column, path)
    else:
        raise ValueError(
            f'{path} is JSON, but not LEAF\'s, which has "users" and "user_data", nor a list or '
            "lines of samples; save the labels as one of those"
        )
    return np.fromiter(values, dtype=object, count=len(values))


def _documents(path: Path) -> Iterator[Any]:
    """Yield the one document of the file, or else one for each line."""
    with open_text(path) as file:
        where = ""
        try:
            if suffix_of(path) != ".jsonl":
                try:
                    yield json.load(file, object_hook=_without_samples)
                    return
                except json.JSONDecodeError as error:
                    if error.msg != "Extra data":
                        raise
                    file.seek(0)
            for number, line in enumerate(file, 1):
                where = f", line {number},"
                if line.strip():
                    yield json.loads(line, object_hook=_without_samples)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}{where} is not valid JSON: {error}") from None


def _column_of(samples: Iterable[Any], column: ColumnKey, path: Path) -> list[object]:
    """The first sample's keys are the columns. A sample that is no object is its own label."""
    values: list[object] = []
    key = None
    for row, sample in enumerate(samples):
        if row == 0 and isinstance(sample, dict):
            key = list(sample)[choose_column(column, list(sample), path)]
        elif row == 0:
            numbered_column(column, 1, path)
        if key is not None and not (isinstance(sample, dict) and sample.get(key) is not None):
            raise ValueError(f"{path} has no {key!r} in row {row}; fix or remove that sample")
        values.append(sample if key is None else sample[key])
    return values


def _without_samples(entry: dict[str, object]) -> dict[str, object]:
    """Let go of each user's ``x`` as soon as it is parsed: it is nearly all of the file."""
    if entry.keys() == {"x", "y"} and isinstance(entry["x"], list) and isinstance(entry["y"], list):
        entry["x"] = range(len(entry["x"]))
    return entry


def _labels_by_user(document: Any, path: Path) -> list[tuple[object, list[object]]]:
    users = document.get("users")
    if not isinstance(users, list) or not isinstance(document.get("user_data"), dict):
        raise ValueError(
            f'{path} is JSON, but not LEAF\'s, which has a list "users" and an object "user_data"'
        )
    data, found = document["user_data"], []
    if sorted(map(str, users)) != sorted(data):
        raise ValueError(f'{path} must list each user of "user_data" once in "users", and no other')
    stated = document.get("num_samples")
    if stated is not None and (not isinstance(stated, list) or len(stated) != len(users)):
        raise ValueError(f'{path} must have one number in "num_samples" for each user')
    for position, user in enumerate(users):
        entry = data[str(user)]
        if not isinstance(entry, dict) or not isinstance(entry.get("y"), list):
            raise ValueError(f'{path} has no list "y" for the user {reprlib.repr(user)}')
        # LEAF's own scripts overstate num_samples, so it counts only where there is no x.
        count = stated[position] if stated else len(entry["y"])
        count = len(entry["x"]) if isinstance(entry.get("x"), list | range) else count
        if count != len(entry["y"]):
            raise ValueError(
                f"{path} gives the user {reprlib.repr(user)} {reprlib.repr(count)} samples "
                f"but {len(entry['y'])} labels, which would shift the rows after it"
            )
        found.append((user, entry["y"]))
    return found
