"""Finds a text table's header and label column, and refuses where a sample could be lost."""

import re
import reprlib
from dataclasses import dataclass
from pathlib import Path

from torchfedshard._formats.labels.columns import (
    ColumnKey,
    choose_column,
    listed,
    numbered_column,
    positions_of,
)
from torchfedshard._formats.labels.rows import PATH_LIKE, Row, most_common_width
from torchfedshard._formats.labels.values import is_number

_MISSING = frozenset(("na", "n/a", "nan", "none", "null", "inf", "unknown", "missing"))
_NAME = re.compile(r"[^\W\d]")
_SAY_WHICH = (
    "pass header=True or --header if the file has a header, else header=False or --no-header"
)


@dataclass(frozen=True)
class Layout:
    """What the top of a table shows."""

    position: int
    width: int
    is_single_column: bool
    header: Row | None
    rows: list[Row]  # The rest of the top, below the header.


def find_layout(top: list[Row], column: ColumnKey, header: bool | None, path: Path) -> Layout:
    filled = [row for row in top if _used_width(row[1])]
    if not filled:
        raise ValueError(f"{path} has no labels: it is empty, or starts with blank lines only")
    usual = most_common_width(cells for _, cells in filled)[0]
    used = max(_used_width(cells) for _, cells in filled if len(cells) == usual)
    names = None if header is False else _find_header(top, used, column, bool(header))
    rows = top[top.index(names) + 1 :] if names else top
    width = most_common_width(cells for _, cells in rows if _used_width(cells))[0]
    if names:
        cells = names[1]
        if not width:
            raise ValueError(f"{path} has no labels below its header")
        if _used_width(cells) > width or len(cells) < used:
            raise width_error(names, width, path)
        position = choose_column(column, [name.strip() for name in cells[:used]], path)
        if isinstance(column, int) and used == 2 and not positions_of(None, cells):
            _refuse_half_named_header(top[: top.index(names)], path)
    else:
        position = _position_without_header(filled, column, header, used, width, path)
    return Layout(position, width, used == 1, names, rows)


def starts_with_header(texts: list[str], first_recurs: bool, layout: Layout, path: Path) -> bool:
    """Judge the first row of a table where no column name was recognised.

    Args:
        texts: The distinct cells of the label column, the first row's first.
        first_recurs: Whether another row has the first row's label.
        layout: The top of the table.
        path: The file, for errors.
    """
    (line, first), *below = [row for row in layout.rows if row[1]]
    if first_recurs or is_number(texts[0]):
        if not _looks_like_numbered_names(first, [cells for _, cells in below]):
            return False
    elif _is_name_above_numbers(texts):
        if texts[0].casefold() not in _MISSING and _NAME.match(texts[0]):
            return True
    elif len(first) > 1 and _is_file_name_like(first[0], [cells[0] for _, cells in below]):
        return False
    raise ValueError(
        f"{path}, line {line}: {listed(first)} may be a header or a sample; {_SAY_WHICH}"
    )


def check_inferred_header(texts: list[str], layout: Layout, column: ColumnKey, path: Path) -> None:
    """Refuse a header that the labels below it put in doubt."""
    assert layout.header is not None
    line, names = layout.header
    name = names[layout.position].strip()
    if not isinstance(column, str) and name in texts:
        raise ValueError(
            f"{path}, line {line}: {name!r} may be a column name or a label; {_SAY_WHICH}"
        )
    if _is_name_above_numbers(texts):
        raise ValueError(
            f"{path}, below line {line}: {reprlib.repr(texts[0])} stands between the header and a "
            "column of numbers; remove it if it is no sample, else pass header=True or --header"
        )


def _is_name_above_numbers(texts: list[str]) -> bool:
    return len(texts) > 1 and not is_number(texts[0]) and all(map(is_number, texts[1:]))


def width_error(row: Row, width: int, path: Path) -> ValueError:
    line, cells = row
    return ValueError(
        f"{path}, line {line}: expected {width} cell{'s' * (width != 1)} as in the other rows, "
        f"but found {len(cells)}: {listed(cells)}; fix the row, or put text with separators in "
        "double quotes. Below a title, name the column"
    )


def _used_width(cells: list[str]) -> int:
    """Count the cells up to the last that has text."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _find_header(top: list[Row], used: int, column: ColumnKey, has_header: bool) -> Row | None:
    """Return the row that names the column, looking past nothing but titles."""
    candidates = _possible_headers(top, used)
    for row in candidates:
        cells = row[1][column : column + 1] if isinstance(column, int) else row[1]
        if positions_of(column if isinstance(column, str) else None, cells):
            return row
    return candidates[0] if has_header and candidates else None


def _possible_headers(top: list[Row], used: int) -> list[Row]:
    if used == 1:  # A title looks like a label here, so it needs a blank line below it.
        starts = [
            row
            for above, row in zip([(0, []), *top], top, strict=False)
            if _used_width(row[1]) and not _used_width(above[1])
        ]
        return starts[:2]
    candidates = []
    for row in top:
        if _used_width(row[1]) > 1:
            candidates.append(row)
        if sum(bool(cell.strip()) for cell in row[1]) >= used:  # A full row is not a title.
            break
    return candidates


def _refuse_half_named_header(above: list[Row], path: Path) -> None:
    """Right above two columns, ``name,`` may be the header, and the next row a sample."""
    if above and len(above[-1][1]) > 1 and _used_width(above[-1][1]):
        line, cells = above[-1]
        raise ValueError(
            f"{path}, line {line}: {listed(cells)} may be a title or the header; name both "
            "columns, or put a blank line below the title"
        )


def _position_without_header(
    filled: list[Row], column: ColumnKey, header: bool | None, used: int, width: int, path: Path
) -> int:
    if isinstance(column, int) or (column is None and used == 1):
        return numbered_column(column or 0, width, path)
    if column is None and used == 2 and PATH_LIKE.search(filled[-1][1][0]):
        return 1
    if header is False:
        return numbered_column(column, width, path)
    first = next((cells for _, cells in filled if len(cells) == width), filled[0][1])
    choose_column(column, first, path)
    raise ValueError(f"{path} has no header among its first rows; pick a column by number from 0")


def _is_file_name_like(name: str, others: list[str]) -> bool:
    suffix = Path(name).suffix
    return bool(PATH_LIKE.match(suffix)) and all(Path(other).suffix == suffix for other in others)


def _looks_like_numbered_names(first: list[str], below: list[list[str]]) -> bool:
    """Spot headers such as ``id,2024``, and the ``,0`` or ``0,1,2`` that pandas writes."""
    if len(first) > 1 and first == [str(number) for number in range(len(first))]:
        return True
    return len(below) > 1 and any(
        not is_number(name.strip()) and all(is_number(cell.strip()) for cell in cells)
        for name, *cells in zip(first, *below, strict=False)
    )
