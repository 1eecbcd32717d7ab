"""The type that a column has in all the rows of a dataset. It decides the column's form in a batch.

``optional`` means that some row has ``None`` there. Such a column is a list in every batch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Numbers:
    """A number in each row, or a tensor of numbers."""

    dtype: np.dtype[Any]
    ndim: int = 0
    optional: bool = False
    """It is false for single floats, since a batch has NaN for one that is missing."""


@dataclass(frozen=True)
class Struct:
    """A dict with the same keys in each row. A whole sample is one too."""

    fields: dict[str, "ColumnType"]
    optional: bool = False


@dataclass(frozen=True)
class Objects:
    """Any other Python values, such as text, times, or lists of messages."""

    classes: frozenset[type] = frozenset()
    """Which of ``bool``, ``int``, ``float``, ``list`` and ``dict`` the values may be."""


ColumnType = Numbers | Struct | Objects


class PerSample(list[Any]):
    """A batch's column with one Python value for each sample. A plain list would hold columns."""


LARGEST_EXACT_INTEGER = 2**53
"""float64 holds every integer up to this one."""


def inexact_error(path: tuple[str, ...], file_name: str) -> ValueError:
    return ValueError(
        f"the column {'.'.join(path)!r} has floats, and in {file_name} also an integer that would "
        "lose digits as a float; write the column with one type, or leave it out with "
        "columns=[...]"
    )
