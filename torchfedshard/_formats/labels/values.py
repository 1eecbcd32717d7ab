"""Gives labels their type, without changing what tells two of them apart."""

import re
import reprlib
import unicodedata
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.labels import as_labels

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9]")
_EXACT_FLOATS = 2.0**53  # Past it, a float no longer tells neighbouring integers apart.


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def from_texts(texts: list[str]) -> Array:
    """Return numbers if every text is one, else strings. Codes such as 007 are not numbers."""
    if all(map(is_number, texts)) and not any(map(_LEADING_ZERO.match, texts)):
        if not all(map(_INTEGER.fullmatch, texts)):
            return np.array([float(text) for text in texts])
        try:
            return as_labels([int(text) for text in texts])
        except ValueError:
            pass  # They exceed 64 bits.
    # macOS stores an accent as a character of its own.
    return np.array([unicodedata.normalize("NFC", text) for text in texts], dtype=object)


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
