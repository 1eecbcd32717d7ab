"""Finds a text table's separator, and has the csv module cut its lines into cells."""

import csv
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import TypeAlias

from torchfedshard._formats.labels.limits import MAX_LINE_LENGTH
from torchfedshard._formats.labels.text import lines_of, open_text, suffix_of
from torchfedshard._formats.labels.values import is_number

Row: TypeAlias = tuple[int, list[str]]
"""The number of the row's last line, and its cells. A blank line has none."""

PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]")

_SEPARATORS = "\t,;|"
_PATH_LIST = " after a path"  # Cut at the last space only, since a path may have spaces.
_EXCEL_HINT = re.compile(r'"?sep=([\t,;| ])"?\s*')
# As np.savetxt writes them. A line that ends in a numeric cell may be a sample instead.
_COMMENT = re.compile(r"# +[^\s,;|](?!.*[\t,;|] *[-+.\d]+$)")
_SAMPLE_LINES, _SAMPLE_LENGTH = 200, 2**20
_ROW_NUMBER = re.compile(r'"[0-9]+"([ \t,;])')


_CELL_LIMIT_LOCK = threading.RLock()


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """Lift the csv module's limit on a cell, which a column of documents exceeds, for a block."""
    with _CELL_LIMIT_LOCK:  # The limit is the whole process's.
        before = csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        try:
            yield
        finally:
            csv.field_size_limit(before)


@contextmanager
def open_rows(path: Path, ignore: str = "") -> Iterator[tuple[list[Row], Iterator[Row]]]:
    """Yield the opening comments and the rows below them. What matches ``ignore`` is left out."""
    with open_text(path) as file, _long_cells_allowed():

        def lines(start: int) -> Iterator[str]:
            file.seek(0)
            rest = islice(lines_of(file, path), start, None)
            return (re.sub(ignore, "", line) for line in rest) if ignore else rest

        hint = _EXCEL_HINT.fullmatch(next(lines(0), ""))
        comments = [line[1:].strip() for line in takewhile(_COMMENT.match, lines(bool(hint)))]
        start = bool(hint) + len(comments)
        of_r = _separator_of_r(list(islice(lines(start), 3)))
        separator = hint[1] if hint else of_r or _find_separator(lines(start), path)
        names = csv.reader(comments[-1:], delimiter=separator[0])
        if of_r:
            header = f'""{of_r}{next(lines(start))}'
            rows: Iterator[Row] = _parse(chain([header], lines(start + 1)), of_r, start, path)
        elif separator == _PATH_LIST:
            rows = enumerate(map(_cut_path_line, lines(start)), start + 1)
        # With equally many tabs in every line, no quote can join two rows.
        elif separator == "\t" and len({s.count("\t") for s in lines(start) if s.strip()}) < 2:
            rows = enumerate(map(_cut_tabbed_line, lines(start)), start + 1)
        else:
            rows = _parse(lines(start), separator, start, path)
        yield list(enumerate(names, start)), rows


def most_common_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """Return the most common number of cells, and how many rows have it."""
    return max(Counter(map(len, rows)).items(), key=lambda item: item[::-1], default=(0, 0))


def row_error(path: Path, line: int, problem: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {problem}")


def _separator_of_r(top: list[str]) -> str | None:
    """R quotes its header and its row numbers, and gives those no name."""
    number = _ROW_NUMBER.match(top[1]) if top[1:] and top[0].startswith('"') else None
    if number is None:
        return None
    header, *rows = filter(None, csv.reader(top, delimiter=number[1]))
    return number[1] if {len(row) for row in rows} == {len(header) + 1} else None


def _find_separator(lines: Iterator[str], path: Path) -> str:
    """Return the one that gives most rows one width. csv.Sniffer would cut "cat" at the "a"."""
    sample: list[str] = []
    for line in islice(filter(str.strip, lines), _SAMPLE_LINES):
        sample.append(line)
        if len(sample) > 2 and sum(map(len, sample)) > _SAMPLE_LENGTH:
            break
    suffix = suffix_of(path)
    scores = {separator: _regular_rows(sample, separator) for separator in _SEPARATORS}
    if best := max(scores.values()):
        first, *others = (separator for separator in _SEPARATORS if scores[separator] == best)
        if others in ([], ["|"]) or (first == "\t" and suffix != ".csv"):
            return first
        raise ValueError(
            f"{path} could be separated by {first!r} or by {others[0]!r}; say which in a first "
            "line such as sep=;"
        )
    # Spaces separate cells too, unless they are part of labels like "sea lion".
    rows, is_list = [line.split() for line in sample], suffix not in (".csv", ".tsv")
    numbers = [is_number(word) for words in rows for word in words]
    is_even = len(set(map(len, rows))) == 1
    num_paths = sum(len(words) > 1 and bool(PATH_LIKE.search(words[-2])) for words in rows)
    if 2 * num_paths >= len(rows) > 0 and (is_list or any(numbers)):
        is_table = (is_even and len(rows[0]) > 2) or any('"' in line for line in sample)
        return " " if is_table else _PATH_LIST
    is_spaced = (is_even or any(numbers)) if is_list else all(numbers)
    if is_spaced and _regular_rows([line.strip() for line in sample], " "):
        return " "
    return "\t" if suffix == ".tsv" or any("\t" in line.strip() for line in sample) else ","


def _regular_rows(sample: list[str], separator: str) -> int:
    try:
        rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
        width, count = most_common_width(rows)
    except csv.Error:
        return 0
    return count if width > 1 else 0


def _cut_path_line(line: str) -> list[str]:
    words = line.split()
    # Without a path before the last word, the odd width gets the row refused.
    return line.rsplit(None, 1) if len(words) > 2 and PATH_LIKE.search(words[-2]) else words


def _cut_tabbed_line(line: str) -> list[str]:
    """Cut at every tab: text in TSV files, GLUE's among them, often has unpaired quotes."""
    cells = line.removesuffix("\n").split("\t") if line.strip(" \n") else []
    return [c[1:-1].replace('""', '"') if c[1:] and c[0] == c[-1] == '"' else c for c in cells]


def _parse(lines: Iterator[str], separator: str, skipped: int, path: Path) -> Iterator[Row]:
    padding = " \n" if separator == "\t" else " \t\n"
    trimmed = (line.rstrip(padding) + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped
    try:
        for cells in reader:
            yield (line := skipped + reader.line_num), cells
    except csv.Error as error:
        remedy = "close its quotes, and double any quote within them"
        raise row_error(path, line + 1, f"the row cannot be read ({error}); {remedy}") from None
