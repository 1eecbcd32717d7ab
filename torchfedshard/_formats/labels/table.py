"""CSV, TSV and text lists. A row's number is a sample's index, so none may be lost or added."""

import array
import re
import reprlib
import warnings
from collections.abc import Iterable
from itertools import chain, filterfalse, islice
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.columns import ColumnKey, listed
from torchfedshard._formats.labels.header import (
    Layout,
    check_inferred_header,
    find_layout,
    starts_with_header,
    width_error,
)
from torchfedshard._formats.labels.rows import Row, long_cells_allowed, rows_of
from torchfedshard._formats.labels.text import open_text
from torchfedshard._formats.labels.values import from_texts, is_number

_TOP_ROWS = 100
_UNDECODED = re.compile("[\udc80-\udcff]")
_TOTALS = ("total", "totals", "grand total")


def read_table(path: Path, column: ColumnKey, header: bool | None) -> Array:
    with open_text(path) as file, long_cells_allowed():
        rows = rows_of(file, path)
        layout = find_layout(list(islice(rows, _TOP_ROWS)), column, header, path)
        texts, codes = _read_column(chain(layout.rows, rows), layout, path)
    if header is None and layout.header is not None:
        check_inferred_header(texts, layout, column, path)
    elif header is None and starts_with_header(texts, not codes[1:].all(), layout, path):
        texts, codes = texts[1:], codes[1:] - 1
    _warn_of_text_among_numbers(texts, path)
    labels: Array = from_texts(texts)[codes]
    return labels


def _read_column(rows: Iterable[Row], layout: Layout, path: Path) -> tuple[list[str], Array]:
    """Return the distinct labels in order of appearance, and each row's position among them."""
    position, width = layout.position, layout.width
    names = layout.header[1] if layout.header and not layout.is_single_column else None
    code_of: dict[str, int] = {}
    codes = array.array("I")
    last: Row = (0, [""])
    gap = None  # The line of an empty row, which only matters if a sample follows it.
    for row in rows:
        line, cells = row
        text = cells[position].strip() if len(cells) == width else ""
        if not text:
            if _is_empty_row(row, layout, path):
                gap = gap or line
            continue
        if gap:
            raise ValueError(
                f"{path}, line {gap}: the row is empty, so it may be a sample without a label; "
                "remove it, or give it a label"
            )
        if cells == names:
            raise ValueError(f"{path}, line {line}: the header is repeated; remove that row")
        code = code_of.get(text)
        if code is None:
            _check_text(text, line, path)
            code = code_of[text] = len(code_of)
        codes.append(code)
        last = row
    _check_last_row(last, layout, path)
    return list(code_of), np.frombuffer(codes, dtype=np.uintc)


def _is_empty_row(row: Row, layout: Layout, path: Path) -> bool:
    """Judge a row without a label: False if it cannot be a sample, and an error if it is one."""
    line, cells = row
    if not cells:
        return layout.is_single_column
    # A lone "" is how pandas writes a missing value.
    if len(cells) > 1 and not any(map(str.strip, cells)):
        return True
    if len(cells) != layout.width:
        raise width_error(row, layout.width, path)
    raise ValueError(f"{path}, line {line}: the label is empty; fill it in, or remove that row")


def _check_text(text: str, line: int, path: Path) -> None:
    if text.isprintable():
        return
    if _UNDECODED.search(text):
        raise ValueError(f"{path}, line {line}: the label is not UTF-8; save the file as UTF-8")
    if "\n" in text or "\0" in text or "\ufeff" in text:
        raise ValueError(
            f"{path}, line {line}: the label {reprlib.repr(text)} has a line break, a NUL or a "
            "byte-order mark; look for a stray quote, or for files that were joined"
        )


def _warn_of_text_among_numbers(texts: list[str], path: Path) -> None:
    """A lone "n/a" among numbers is more often a missing value than a class."""
    words = list(islice(filterfalse(is_number, texts), 3))
    if 0 < len(words) < min(3, len(texts) - len(words)):
        warnings.warn(
            f"{path} has {listed(words)} among numbers, so every label is read as text, and each "
            "distinct text is a class; fix those rows if their labels are missing",
            stacklevel=4,
        )


def _check_last_row(row: Row, layout: Layout, path: Path) -> None:
    line, cells = row
    if layout.position == 0 or cells[0].strip(" :").casefold() not in _TOTALS:
        return
    if not any(above[1][:1] == cells[:1] for above in layout.rows if above is not row):
        raise ValueError(
            f"{path}, line {line}: {cells[0]!r} looks like a row of totals, not a sample; remove it"
        )
