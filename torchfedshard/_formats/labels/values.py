"""Gives labels their type, without changing what tells two of them apart."""

import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import filterfalse, islice
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.labels import as_labels
from torchfedshard._core.warn import warn
from torchfedshard._formats.labels.columns import check_shape, listed

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9]")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_EXACT_FLOATS = 2.0**53  # Past it, a float no longer tells neighbouring integers apart.


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def from_texts(texts: list[str], path: Path) -> Array:
    """Return numbers if every text is one, else strings. Codes such as 007 are not numbers."""
    distinct = dict.fromkeys(texts)
    words = list(islice(filterfalse(is_number, distinct), 3))
    if not words and not any(map(_LEADING_ZERO.match, distinct)):
        if not all(map(_INTEGER.fullmatch, distinct)):
            _warn_of_merged_codes(distinct, path)
            _warn_of_thousands(distinct, path)
            return np.array([float(text) for text in texts])
        try:
            return as_labels([int(text) for text in texts])
        except ValueError:
            pass  # They exceed 64 bits.
    elif 0 < len(words) < min(3, len(distinct) - len(words)):
        warn(  # A lone "n/a" among numbers is more often a missing value than a class.
            f"{path} has {listed(words)} among numbers, so every label is read as text, and each "
            "distinct text is a class; fix those rows if their labels are missing"
        )
    # macOS stores an accent as a character of its own.
    return np.array([unicodedata.normalize("NFC", text) for text in texts], dtype=object)


def _warn_of_merged_codes(texts: Iterable[str], path: Path) -> None:
    """Section 1.10 is not section 1.1, whereas 2 and 2.0 are one class."""
    spellings: dict[float, str] = {}
    for text in (re.sub(r"^\+|\.0*$", "", text) for text in texts):
        if (other := spellings.setdefault(float(text or 0), text)) != text:
            warn(
                f"{path} has both {other} and {text}, which are read as one number; if they are "
                "different classes, put a letter before every label"
            )
            return


def _warn_of_thousands(texts: Collection[str], path: Path) -> None:
    """Among whole numbers, 1.000 may be a thousand, as spreadsheets in many languages write it."""
    dotted = list(filterfalse(_INTEGER.fullmatch, texts))
    if len(dotted) < len(texts) and all(map(_THOUSANDS.fullmatch, dotted)):
        warn(
            f"{path} has {dotted[0]} among whole numbers, and its point is read as a decimal "
            "point; if it separates thousands, save the numbers without it"
        )


def joined(parts: list[Array], paths: list[Path]) -> Array:
    """Return the values of several files end to end, with vectors as the rows of a matrix."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"{paths[0]} and the other files have labels of different shapes")
    # NumPy would turn numbers beside strings into strings, and large integers into floats.
    dtype = None if len({part.dtype for part in parts}) == 1 else object
    values = np.concatenate(parts, dtype=dtype) if len(parts) > 1 else parts[0]
    if values.dtype == object and len(values) and isinstance(values[0], list | np.ndarray):
        with suppress(ValueError):  # They are ragged, which as_labels reports with the row.
            if (rows := np.array(values.tolist())).ndim == 2 and rows.shape[1] > 1:
                return rows
    return values[:, 0] if values.shape[1:] == (1,) else values


def one_hot_classes(rows: Array, path: Path) -> Array:
    """Return the column of the 1 in each row, and refuse any other matrix."""
    check_shape(rows.shape, path)
    is_binary = rows.dtype.kind in "biuf" and ((rows == 0) | (rows == 1)).all()
    if is_binary and (rows.sum(axis=1) == 1).all():
        return np.asarray(rows.argmax(axis=1))
    multi_hot = (
        ". For multi-hot rows, use --scheme multilabel_dirichlet or --multilabel, or load them "
        "yourself for partition.multilabel_dirichlet"
    )
    raise ValueError(
        f"{path} has {rows.shape[1]} values for each sample, and they are not one-hot. In a .npy "
        f"or IDX file, pick one with column= or --column, from 0 to {rows.shape[1] - 1}"
        f"{multi_hot if is_binary else ''}"
    )


def typed_labels(values: Array, path: Path) -> Array:
    """Return int64 for whole numbers, float64 for fractions, and other labels as they are."""
    if len(values) == 0:
        raise ValueError(f"{path} has no labels")
    if values.dtype.kind == "O":
        types = set(map(type, values))
        if float in types and types <= {int, float}:
            values = _as_floats(values, path)
    if values.dtype.kind == "f":
        values = values.astype(np.float64, copy=False)
        if not (finite := np.isfinite(values)).all():
            row = int(finite.argmin())
            raise ValueError(f"{path} has {values[row]} in row {row}; fix or remove that sample")
        if (np.floor(values) != values).any() or np.abs(values).max() > _EXACT_FLOATS:
            return values
    labels = as_labels(values, str(path))
    fits = labels.dtype.kind == "i" or (labels.dtype.kind == "u" and labels.max() < 2**63)
    return labels.astype(np.int64, copy=False) if fits else labels


def _as_floats(numbers: Array, path: Path) -> Array:
    try:
        return numbers.astype(np.float64)
    except OverflowError:
        largest = reprlib.repr(max(numbers, key=abs))
        raise ValueError(f"{path} has the number {largest}, which no float holds") from None
