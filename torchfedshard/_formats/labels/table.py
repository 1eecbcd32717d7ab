"""CSV, TSV and text lists. A row's number is a sample's index, so none may be lost or added."""

import array
import re
import reprlib
from collections.abc import Iterable
from itertools import chain, dropwhile, islice
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.columns import ColumnKey, listed
from torchfedshard._formats.labels.header import (
    HASH_COMMENT,
    Layout,
    column_kinds,
    find_layout,
    stands_out,
    width_error,
    widths,
)
from torchfedshard._formats.labels.rows import Row, most_common_width, open_rows, row_error
from torchfedshard._formats.labels.values import from_texts, is_number

_TOP_ROWS = 100
_NAME = re.compile(r"(?!(na|n/a|nan|none|null|inf|unknown|missing)$)[^\W\d]", re.IGNORECASE)
_OPPOSITES = {"y": ("n",), "target": ("nontarget", "non-target", "non_target")}
_SAY_WHICH = "pass header=True or --header if there is a header, else header=False or --no-header"


def read_table(paths: list[Path], column: ColumnKey, header: bool | None) -> Array:
    texts: list[str] = []
    parts, lines_by_path = [], {}
    for path in paths:
        with open_rows(path) as (comments, rows):
            layout = find_layout(comments, list(islice(rows, _TOP_ROWS)), column, header, path)
            names = _unrepeatable_header(layout, column, header)
            lines, codes, last = _read_column(chain(layout.rows, rows), layout, names, path)
        own, lines_by_path[path] = list(lines), lines
        _check_for_totals(last, layout, codes[-1] in codes[:-1], path)
        if header is None and layout.header is not None:
            _check_header(layout.header, own, layout, column, path)
        elif header is None and _starts_with_header(own, not codes[1:].all(), layout, path):
            own, codes = own[1:], codes[1:] - 1
        parts.append(codes + len(texts))
        texts += own

    def place_of(text: str) -> str:
        path = next(path for path, lines in lines_by_path.items() if text in lines)
        return f"{path}, line {lines_by_path[path][text]}"

    return np.take(from_texts(texts, place_of), np.concatenate(parts))


def read_cells(path: Path, header: bool | None) -> tuple[list[str] | None, list[Row]]:
    """Return the header, if any, and the rows of a table of numbers, such as counts."""
    with open_rows(path, ignore=HASH_COMMENT) as (_, lines):
        rows = [(line, [c.strip() for c in cells]) for line, cells in lines if any(cells)]
    width = most_common_width(cells for _, cells in rows)[0]
    rows = list(dropwhile(lambda row: _is_title(row[1], width), rows))
    if odd := [row for row in rows if len(row[1]) != width]:
        raise width_error(odd[0], width, path)
    used = widths(rows)[1]  # Each row may end in separators.
    rows = [(line, cells[:used]) for line, cells in rows]
    if not any(is_number(cell) for _, cells in rows for cell in cells):
        raise ValueError(f"{path} has no rows of numbers")
    line, first = rows[0]
    if header is None:
        numbers = list(map(is_number, first))
        header = not any(numbers) or (not first[0] and _is_numbered(first[1:]))
        if not header and (_is_numbered(first) or not all(numbers)):
            remedy = "fix the row, or pass --counts-header or --no-counts-header"
            raise row_error(path, line, f"{listed(first)} may be a header or a client; {remedy}")
    return (first, rows[1:]) if header else (None, rows)


def _unrepeatable_header(layout: Layout, key: ColumnKey, header: bool | None) -> list[str] | None:
    """Return the header, unless a row like it may be a sample rather than from a joined file."""
    if layout.header is None:
        return None
    names = layout.header[1]
    may_be_label = not header or key is not None or names[0].strip().casefold() in _OPPOSITES
    return None if layout.is_single_column and not isinstance(key, str) and may_be_label else names


def _read_column(
    rows: Iterable[Row], layout: Layout, names: list[str] | None, path: Path
) -> tuple[dict[str, int], Array, Row]:
    """Return each distinct label's first line, each row's position among them, and the last row."""
    position, width = layout.position, layout.width
    lines: dict[str, int] = {}
    code_of: dict[str, int] = {}
    codes, last, gap = array.array("I"), None, 0  # An empty row matters only before a sample.
    for row in rows:
        line, cells = row
        text = cells[position].strip() if len(cells) == width else ""
        if not text:
            # A lone "" is how pandas writes a missing value.
            if len(cells) != 1 and not any(map(str.strip, cells)):
                gap = gap or line * bool(cells or layout.is_single_column)
                continue
            if len(cells) != width:
                raise width_error(row, width, path)
            raise row_error(path, line, "the label is empty; fill it in, or remove that row")
        if gap:
            problem = "the row is empty, so it may be a sample without a label"
            raise row_error(path, gap, f"{problem}; remove it, or give it a label")
        if cells == names:
            keep = ". If it is a label, pass column=0 and header=True" * layout.is_single_column
            raise row_error(path, line, f"the header is repeated; remove that row{keep}")
        if (code := code_of.get(text)) is None:
            _check_text(text, line, path)
            code = code_of[text] = len(code_of)
            lines[text] = line
        codes.append(code)
        last = row
    if last is None:
        raise ValueError(f"{path} has no labels")
    return lines, np.frombuffer(codes, dtype=np.uintc), last


def _check_text(text: str, line: int, path: Path) -> None:
    if re.search("[\udc80-\udcff]", text):
        raise row_error(path, line, "the label is not UTF-8; save the file as UTF-8")
    if re.search("[\n\0\ufeff]", text):
        problem = f"the label {reprlib.repr(text)} has a line break, a NUL or a byte-order mark"
        raise row_error(path, line, f"{problem}; look for a stray quote, or for joined files")


def _check_for_totals(last: Row, layout: Layout, label_recurs: bool, path: Path) -> None:
    line, cells = last
    is_total = cells[0].strip(" :").casefold() in ("total", "totals", "grand total")
    is_class = label_recurs and not is_number(cells[layout.position].strip())
    is_alone = all(row[1][:1] != cells[:1] for row in layout.rows if row is not last)
    if is_total and is_alone and layout.position and not is_class:
        remedy = "remove it, or give it another name if it is a sample"
        raise row_error(path, line, f"{cells[0]!r} looks like a row of totals; {remedy}")


def _check_header(row: Row, texts: list[str], layout: Layout, key: ColumnKey, path: Path) -> None:
    """Refuse a header that was found by a name, if the rows below put it in doubt."""
    (line, cells), below = row, [cells for _, cells in layout.rows if cells]
    name, labels = cells[layout.position].strip(), {text.casefold() for text in texts}
    has_opposite = not labels.isdisjoint(_OPPOSITES.get(name.casefold(), ()))
    is_label = name in texts or (has_opposite and not stands_out(cells, below))
    names_a_file = column_kinds([cells, *below])[0][:1] == "."
    if not isinstance(key, str) and (is_label or names_a_file):
        raise row_error(path, line, f"{name!r} may be a column name or a label; {_SAY_WHICH}")
    if len(texts) > 1 and not is_number(texts[0]) and all(map(is_number, texts[1:])):
        raise ValueError(
            f"{path}, below line {line}: {reprlib.repr(texts[0])} stands between the header and a "
            "column of numbers; remove it if it is not a sample, else pass header=True or --header"
        )


def _starts_with_header(texts: list[str], label_recurs: bool, layout: Layout, path: Path) -> bool:
    """Judge the first row where no column name was recognised. ``texts`` has its label first."""
    (line, first), *rest = [row for row in layout.rows if row[1]]
    # Files that were joined repeat their header.
    below = [cells for _, cells in rest if cells != first or layout.is_single_column]
    numbers = list(map(is_number, texts))
    # pandas names a lone column 0, and people name one by its year.
    may_be_name = re.fullmatch(r"0|\d{4}", texts[0]) and numbers[1:] and not any(numbers[1:])
    if label_recurs or (numbers[0] and not may_be_name):
        if not _is_numbered(first) and not (len(below) > 1 and stands_out(first, below)):
            return False
    elif len(texts) > 1 and all(numbers[1:]):
        if _NAME.match(texts[0]):
            return True
    elif first[1:] and column_kinds([first, *below])[0][:1] == ".":
        return False
    raise row_error(path, line, f"{listed(first)} may be a header or a sample; {_SAY_WHICH}")


def _is_title(cells: list[str], width: int) -> bool:
    return bool(_NAME.match(cells[0])) and sum(map(bool, cells)) < min(width, 3)


def _is_numbered(cells: list[str]) -> bool:
    """Spot the ``0,1,2`` that pandas writes for columns without names."""
    return len(cells) > 1 and cells == [str(number) for number in range(len(cells))]
