"""LEAF's JSON files: ``users`` in order, and for each a list ``y`` of labels in ``user_data``."""

import json
import reprlib
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.columns import ColumnKey, choose_column
from torchfedshard._formats.labels.text import open_text

_COLUMNS = ("y", "user")


def read_leaf(files: list[Path], column: ColumnKey) -> Array:
    """Return the labels or the user of each sample: file by file, then user by user."""
    wants_users = _COLUMNS[choose_column(column, _COLUMNS, files[0])] == "user"
    values: list[Any] = []
    for path in files:
        for user, labels in _labels_by_user(_parse(path), path):
            values += [user] * len(labels) if wants_users else labels
    return np.fromiter(values, dtype=object, count=len(values))


def _parse(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read()
    try:
        return json.loads(text, object_hook=_without_samples)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not one valid JSON document: {error}") from None


def _without_samples(entry: dict[str, Any]) -> dict[str, Any]:
    """Let go of each user's ``x`` as soon as it is parsed: it is nearly all of the file."""
    if isinstance(entry.get("x"), list) and isinstance(entry.get("y"), list):
        entry["x"] = range(len(entry["x"]))
    return entry


def _labels_by_user(document: Any, path: Path) -> list[tuple[Any, list[Any]]]:
    users = document.get("users") if isinstance(document, dict) else None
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
        counts = [stated[position]] if stated else []
        counts += [len(entry["x"])] if isinstance(entry.get("x"), range) else []
        for count in counts:
            if count != len(entry["y"]):
                raise ValueError(
                    f"{path} gives the user {reprlib.repr(user)} {reprlib.repr(count)} samples "
                    f"but {len(entry['y'])} labels, which would shift the rows after it"
                )
        found.append((user, entry["y"]))
    return found
