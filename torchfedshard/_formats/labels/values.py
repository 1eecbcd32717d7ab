"""Gives labels their type, without changing what tells two of them apart."""

import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Iterable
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
_FRACTION = re.compile(r"[-+]?[0-9]*\.0*[1-9][0-9]*")
MISSING_MARK = re.compile(
    r"n/?a|n\.a\.|[-+]?(nan|inf)|nat|<na>|none|nil|null|\\n|missing|unknown|undefined"
    r"|\?+|[-\u2013\u2014]+|\.|#(n/a|div/0!|value!|ref!|name\?|num!|null!)|__hive_default_partition__",
    re.IGNORECASE,
)
"""What people, statistics programs, databases and spreadsheets write for a missing value."""
_EXACT_FLOATS = 2.0**53  # Past it, a float no longer tells neighbouring integers apart.


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def from_texts(texts: list[str], place_of: Callable[[str], str]) -> Array:
    """Return numbers if every text is one, else strings. Codes such as 007 are not numbers.

    ``place_of`` says where a text first stands.
    """
    distinct = dict.fromkeys(texts)
    marks = list(filter(MISSING_MARK.fullmatch, distinct))
    words = list(islice((t for t in distinct if not (is_number(t) or t in marks)), 3))
    num_numbers = len(distinct) - len(marks) - len(words)
    if marks and num_numbers and not words:
        raise ValueError(
            f"{place_of(marks[0])}: {marks[0]!r} among numbers marks a missing label; fill it in "
            "or remove that sample. If it is a class, give it a number or another name"
        )
    if not words and not marks and not any(map(_LEADING_ZERO.match, distinct)):
        if not all(map(_INTEGER.fullmatch, distinct)):
            _refuse_merged_codes(distinct, place_of)
            _refuse_thousands(distinct, place_of)
            return np.array([float(text) for text in texts])
        with suppress(ValueError):  # They exceed 64 bits.
            return as_labels([int(text) for text in texts])
    elif 0 < len(words) < min(3, num_numbers):
        warn(
            f"{place_of(words[0])}: {words[0]!r} stands among numbers, so every label is read as "
            "text, and each distinct text is a class; fix that row if it is a typo"
        )
    # macOS stores an accent as a character of its own.
    return np.array([unicodedata.normalize("NFC", text) for text in texts], dtype=object)


def _refuse_merged_codes(texts: Iterable[str], place_of: Callable[[str], str]) -> None:
    """Section 1.10 is not section 1.1, whereas 2 and 2.0 are one class."""
    spellings: dict[str, str] = {}
    for text in filter(_FRACTION.fullmatch, texts):
        if (other := spellings.setdefault(text.rstrip("0"), text)) != text:
            raise ValueError(
                f"{place_of(text)}: {text} and the earlier {other} would be one number; write them "
                "alike if they are one class, or else put a letter before every label"
            )


def _refuse_thousands(texts: Collection[str], place_of: Callable[[str], str]) -> None:
    """Among whole numbers, 1.000 may be a thousand, as spreadsheets in many languages write it."""
    dotted = list(filterfalse(_INTEGER.fullmatch, texts))
    if len(dotted) < len(texts) and all(map(_THOUSANDS.fullmatch, dotted)):
        raise ValueError(
            f"{place_of(dotted[0])}: among whole numbers, the point of {dotted[0]} may separate "
            "thousands; save the numbers without it, or all of them with decimals"
        )


def _warn_of_spellings(labels: Iterable[str], path: Path) -> None:
    """Single letters are left alone, since A and a are two classes of handwriting."""
    by_word: dict[str, list[str]] = {}
    for label in dict.fromkeys(labels):
        if len(word := " ".join(label.casefold().rstrip(".,;:").split())) > 1:
            by_word.setdefault(word, []).append(label)
    if alike := next((spellings for spellings in by_word.values() if len(spellings) > 1), None):
        warn(
            f"{path} has the labels {listed(alike)}, which are read as {len(alike)} classes; write "
            "them alike if they are one class"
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
    if labels.dtype.kind in "OU":
        _warn_of_spellings(labels.tolist(), path)
    fits = labels.dtype.kind == "i" or (labels.dtype.kind == "u" and labels.max() < 2**63)
    return labels.astype(np.int64, copy=False) if fits else labels


def _as_floats(numbers: Array, path: Path) -> Array:
    try:
        return numbers.astype(np.float64)
    except OverflowError:
        largest = reprlib.repr(max(numbers, key=abs))
        raise ValueError(
            f"{path} has the number {largest}, which is too large for a float"
        ) from None
