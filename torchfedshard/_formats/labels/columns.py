"""Picks the column that the user asked for, or the one that evidently holds the labels."""

import math
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.limits import check_rows

ColumnKey: TypeAlias = str | int | None

_USUAL_NAMES = ("label", "labels", "target", "targets", "class", "y")
_HOW = "column= or --column"


def positions_of(column: str | None, names: Sequence[str]) -> list[int]:
    """Return where ``names`` has the column or, for None, a name that is usual for labels."""
    if column in names:
        return [position for position, name in enumerate(names) if name == column]
    wanted = _USUAL_NAMES if column is None else (column.strip().casefold(),)
    return [position for position, name in enumerate(names) if name.strip().casefold() in wanted]


def choose_column(column: ColumnKey, names: Sequence[str], path: Path) -> int:
    if isinstance(column, int) or (column is None and len(names) == 1):
        return numbered_column(column, len(names), path)
    positions = positions_of(column, names)
    if len(positions) == 1:
        if column is None and names[positions[0]].strip().casefold() == "y":
            _check_for_coordinates(names, path)
        return positions[0]
    if positions:
        matches = listed([names[position] for position in positions])
        raise ValueError(
            f"{path} has several columns that fit: {matches}; pick one with {_HOW}, by its exact "
            "name or its number from 0"
        )
    problem = (
        "no column with a usual name for labels" if column is None else f"no column {column!r}"
    )
    raise ValueError(
        f"{path} has {problem} among {listed(names)}; pick one with {_HOW}, by name or by "
        "number from 0"
    )


def _check_for_coordinates(names: Sequence[str], path: Path) -> None:
    """Beside an ``x`` and further columns, ``y`` may be a position and not the label."""
    found = {name.strip().casefold() for name in names} - {""}
    if "x" in found and len(found) > 2:
        raise ValueError(
            f"{path} has {listed(names)}, so y may be a coordinate; name the label's column with "
            f"{_HOW}, even if it is y"
        )


def numbered_column(column: ColumnKey, width: int, path: Path) -> int:
    if column is None and width == 1:
        return 0
    if not isinstance(column, int) or column >= width:
        asked = "" if column is None else f", not {column!r}"
        raise ValueError(
            f"{path} has {width} column{'s' * (width != 1)}; {_HOW} must be a number from 0 to "
            f"{width - 1}{asked}"
        )
    return column


def column_of_array(array: Array, column: ColumnKey, path: Path) -> Array:
    """Return a copy of one column of a table or a structured array, or by default of it all."""
    if array.dtype.names:
        array = array[array.dtype.names[choose_column(column, array.dtype.names, path)]]
        column = None
    check_shape(array.shape, path)
    if column is None:
        return np.array(array)
    position = numbered_column(column, math.prod(array.shape[1:]), path)
    return np.array(array if array.ndim == 1 else array[:, position])


def check_shape(shape: tuple[int, ...], path: Path) -> None:
    if len(shape) not in (1, 2):
        raise ValueError(
            f"{path} holds an array of shape {shape}, but labels have one or two dimensions; "
            "pass the file of labels, not of samples"
        )
    check_rows(shape[0], path)
    if math.prod(shape[1:]) == 0:
        raise ValueError(f"{path} has no labels: its array has the shape {shape}")


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(reprlib.repr, names[:20]))
    return shown if len(names) <= 20 else f"{shown} and {len(names) - 20} more"
