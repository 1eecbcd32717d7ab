"""Finds a text table's header and label column, and asks where a sample could be lost or added."""

import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from torchfedshard._formats.labels.columns import (
    ColumnKey,
    choose_column,
    listed,
    numbered_column,
    positions_of,
)
from torchfedshard._formats.labels.rows import PATH_LIKE, Row, most_common_width, row_error
from torchfedshard._formats.labels.values import is_number

HASH_COMMENT = r"#(?![A-Z/0#]+[!?]?(?:[,;|\t]|$)).*"
"""Not a spreadsheet's #N/A or #DIV/0!, which stands for a value."""
_ROW_NAMES = re.compile(r"\W*(file|image|img|path|name|id\b|index)", re.IGNORECASE)


class Layout(NamedTuple):
    position: int
    width: int
    is_single_column: bool
    header: Row | None
    rows: list[Row]
    """The rest of the table's top, from the first sample on."""


def find_layout(
    comments: list[Row], top: list[Row], column: ColumnKey, header: bool | None, path: Path
) -> Layout:
    width, used = widths(top)
    if not width:
        raise ValueError(f"{path} has no labels: it is empty, or starts with blank lines only")
    notes = list(takewhile(lambda row: _is_note(row[1], top, width), top))
    top, notes = top[len(notes) :], [row for row in comments + notes if len(row[1]) == width]
    names = None if header is False else _find_header(notes, top, used, column, bool(header))
    rows = [row for row in top if not names or row[0] > names[0]]
    width = widths(rows)[0]
    if not width:
        raise ValueError(f"{path} has no labels below its header")
    if names is None:
        position = _position_without_header(rows, column, header, path)
        rows = _below_titles(rows, position, path) if header is False and used > 1 else rows
        return Layout(position, width, used == 1, None, rows)

    cells = names[1]
    if len(cells) == used - 1 and not _ROW_NAMES.match(cells[0]) and _has_row_names(rows):
        cells = ["", *cells]  # As R writes it, and CelebA.
    if _used_width(cells) > width or len(cells) < used:
        raise width_error(names, width, path)
    position = choose_column(column, [name.strip() for name in cells[:used]], path)
    above = [row for row in top if row[0] == names[0] - 1 and len(row[1]) == 2 and any(row[1])]
    if above and isinstance(column, int) and used == 2 and not positions_of(None, cells):
        remedy = "name both columns, or put a blank line below the title"
        problem = f"{listed(above[0][1])} may be a title or the header; {remedy}"
        raise row_error(path, above[0][0], problem)
    return Layout(position, width, used == 1, (names[0], cells), rows)


def kind_of(cell: str) -> str:
    """Return "number", a file name's suffix, or "" for other text."""
    suffix = re.search(r"\.[A-Za-z]\w*$", cell := cell.strip())
    return "number" if is_number(cell) else suffix[0] if suffix else ""


def column_kinds(rows: list[list[str]]) -> list[str]:
    """Return the kind that all cells of each column have, or "" where they differ."""
    kinds = (set(map(kind_of, cells)) for cells in zip(*rows, strict=False))
    return [found.pop() if len(found) == 1 else "" for found in kinds]


def stands_out(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row has plain text above a column of numbers or of file names."""
    pairs = zip(cells, column_kinds(below), strict=False)
    return any(kind and not kind_of(cell) for cell, kind in pairs)


def width_error(row: Row, width: int, path: Path) -> ValueError:
    problem = (
        f"expected {width} cell{'s' * (width != 1)} as in the other rows, but found {len(row[1])}: "
        f"{listed(row[1])}; fix the row, or put text with separators in double quotes. Below a "
        "title, name the column, or pass header=False or --no-header if there is no header"
    )
    return row_error(path, row[0], problem)


def _used_width(cells: list[str]) -> int:
    """Count the cells up to the last that has text."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def widths(rows: list[Row]) -> tuple[int, int]:
    """Return how many cells most rows have, and how many of those are in use."""
    width = most_common_width(cells for _, cells in rows if _used_width(cells))[0]
    return width, max((_used_width(cells) for _, cells in rows if len(cells) == width), default=0)


def _is_note(cells: list[str], top: list[Row], width: int) -> bool:
    """Whether a row starts with # and is unlike the samples, which may start with # too."""
    samples = [each for _, each in top if len(each) == width and each[0][:1] != "#"]
    is_comment = bool(cells and samples and re.match(HASH_COMMENT, cells[0]))
    is_plain = not any(kind_of(cell.lstrip("#")) for cell in cells)
    return is_comment and (len(cells) != width or (is_plain and stands_out(cells, samples)))


def _has_row_names(rows: list[Row]) -> bool:
    names = [cells[0] for _, cells in rows if cells]
    return len(set(names)) == len(names) and (names[0] == "1" or not any(map(is_number, names)))


def _find_header(
    notes: list[Row], top: list[Row], used: int, column: ColumnKey, has_header: bool
) -> Row | None:
    """Return the row that names the column, looking past nothing but titles."""
    if used == 1:  # A title looks like a label here, so it needs a blank line below it.
        pairs = zip([(0, []), *top], top, strict=False)
        rows = [row for above, row in pairs if any(row[1]) and not _used_width(above[1])][:2]
    else:
        is_full = (sum(map(bool, map(str.strip, cells))) >= used for _, cells in top)
        end = next((n for n, full in enumerate(is_full, 1) if full), len(top))
        rows = [row for row in top[:end] if _used_width(row[1]) > 1]
    first, *below = [cells for _, cells in top if cells] or [[]]
    is_sample = any(map(kind_of, first)) and not stands_out(first, below)
    if notes and (is_sample or (has_header and notes[-1][1][0].startswith("#"))):
        rows = notes  # As np.savetxt writes a header.
    for row in rows + notes:
        cells = row[1][column : column + 1] if isinstance(column, int) else row[1]
        if positions_of(column if isinstance(column, str) else None, cells):
            return row
    return rows[0] if has_header and rows else None


def _position_without_header(
    rows: list[Row], column: ColumnKey, header: bool | None, path: Path
) -> int:
    (width, used), filled = widths(rows), [cells for _, cells in rows if _used_width(cells)]
    if column is None and (used == 1 or (used == 2 and PATH_LIKE.search(filled[-1][0]))):
        return used - 1
    if isinstance(column, int) or header is False:
        return numbered_column(column, width, path)
    choose_column(column, next(cells for cells in filled if len(cells) == width), path)
    raise ValueError(f"{path} has no header among its first rows; pick a column by number from 0")


def _below_titles(rows: list[Row], position: int, path: Path) -> list[Row]:
    """Skip the opening rows without a label, unless they start as the samples do."""
    width = widths(rows)[0]
    has_label = [len(cells) == width and bool(cells[position].strip()) for _, cells in rows]
    start = has_label.index(True) if any(has_label) else 0
    kind = column_kinds([cells for _, cells in rows[start:] if any(cells)])[0]
    titles = [row for row in rows[:start] if _used_width(row[1])]
    if not titles or any(kind and kind_of(cells[0]) == kind for _, cells in titles):
        return rows
    if not kind and _used_width(rows[start - 1][1]):
        remedy = "give it a label if it is a sample, or else put a blank line below it"
        raise row_error(path, titles[-1][0], f"{listed(titles[-1][1])} may be a title; {remedy}")
    return rows[start:]
