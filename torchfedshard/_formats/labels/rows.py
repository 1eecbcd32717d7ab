"""Cuts a text table into rows of cells, at whichever separator it uses."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import TextIO, TypeAlias

from torchfedshard._formats.labels.limits import MAX_LINE_LENGTH
from torchfedshard._formats.labels.text import lines_of, suffix_of
from torchfedshard._formats.labels.values import is_number

Row: TypeAlias = tuple[int, list[str]]
"""The number of the row's last line, and its cells. A blank line has none."""

PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]")

_SEPARATORS = "\t,;|"
_PATH_LIST = "path list"  # Cut at the last space only, since a path may have spaces.
_EXCEL_HINT = re.compile(r'"?sep=([\t,;| ])"?\s*')
# As np.savetxt writes them. A line that ends in a numeric cell may be a sample instead.
_COMMENT = re.compile(r"# +[^\s,;|](?!.*[\t,;|] *[-+.\d]+$)")
_SAMPLE_LINES, _SAMPLE_LENGTH = 200, 2**20


@contextmanager
def long_cells_allowed() -> Iterator[None]:
    """Lift the csv module's global limit, which a column of documents exceeds."""
    previous = csv.field_size_limit(max(MAX_LINE_LENGTH, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def rows_of(file: TextIO, path: Path) -> Iterator[Row]:
    """Yield the rows below any opening comments."""
    hint, skipped = _read_preamble(lines_of(file, path))

    def body() -> Iterator[str]:
        file.seek(0)
        return islice(lines_of(file, path), skipped, None)

    separator = hint or _find_separator(_sample(body()), path)
    if separator == _PATH_LIST:
        return enumerate(map(_cut_path_line, body()), skipped + 1)
    if separator == "\t" and _has_a_row_a_line(body()):
        return enumerate(map(_cut_tabbed_line, body()), skipped + 1)
    return _parse(body(), separator, skipped, path)


def most_common_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """Return the most common number of cells, and how many rows have it."""
    widths = Counter(map(len, rows))
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _read_preamble(lines: Iterator[str]) -> tuple[str | None, int]:
    """Return the separator that a first line such as ``sep=;`` names, and the lines to skip."""
    first = next(lines, "")
    if hint := _EXCEL_HINT.fullmatch(first):
        return hint[1], 1
    return None, sum(1 for _ in takewhile(_COMMENT.match, chain([first], lines)))


def _sample(lines: Iterator[str]) -> list[str]:
    sample, length = [], 0
    for line in islice(filter(str.strip, lines), _SAMPLE_LINES):
        sample.append(line)
        length += len(line)
        if length > _SAMPLE_LENGTH and len(sample) > 2:
            break
    return sample


def _find_separator(sample: list[str], path: Path) -> str:
    """Return the separator that gives the most rows one width of two or more."""
    suffix = suffix_of(path)
    scores = {separator: _regular_rows(sample, separator) for separator in _SEPARATORS}
    if best := max(scores.values()):
        matches = [separator for separator in _SEPARATORS if scores[separator] == best]
        if len(matches) == 1 or matches[1] == "|" or (matches[0] == "\t" and suffix != ".csv"):
            return matches[0]
        raise ValueError(
            f"{path} could be separated by {matches[0]!r} or by {matches[1]!r}; say which in a "
            "first line such as sep=;"
        )
    default = "\t" if suffix == ".tsv" or any("\t" in line.strip() for line in sample) else ","
    return _find_spacing(sample, is_text_list=suffix not in (".csv", ".tsv")) or default


def _find_spacing(sample: list[str], *, is_text_list: bool) -> str | None:
    """Return how spaces separate the cells, or None if they are part of labels like "sea lion"."""
    rows = [line.split() for line in sample]
    has_numbers = any(is_number(word) for words in rows for word in words)
    is_even = len(set(map(len, rows))) == 1
    num_paths = sum(len(words) > 1 and bool(PATH_LIKE.search(words[-2])) for words in rows)
    if 2 * num_paths >= len(rows) > 0 and (is_text_list or has_numbers):
        is_table = (is_even and len(rows[0]) > 2) or any('"' in line for line in sample)
        return " " if is_table else _PATH_LIST
    if is_text_list and (is_even or has_numbers):
        return " " if _regular_rows([line.strip() for line in sample], " ") else None
    return None


def _regular_rows(sample: list[str], separator: str) -> int:
    try:
        rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0
    width, count = most_common_width(rows)
    return count if width > 1 else 0


def _cut_path_line(line: str) -> list[str]:
    words = line.split()
    if len(words) > 2 and not PATH_LIKE.search(words[-2]):
        return words  # Its odd width gets it refused: the label may be missing or in two words.
    return line.rsplit(None, 1)


def _has_a_row_a_line(lines: Iterator[str]) -> bool:
    """Tell whether all lines have equally many tabs, so that no quote can join two rows."""
    counts = (line.count("\t") for line in lines if not line.isspace())
    first = next(counts, 0)
    return all(count == first for count in counts)


def _cut_tabbed_line(line: str) -> list[str]:
    """Cut at every tab: text in TSV files, GLUE's among them, often has unpaired quotes."""
    if not line.strip(" \n"):
        return []
    cells = line.removesuffix("\n").split("\t")
    if '"' not in line:
        return cells
    return [
        cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
        for cell in cells
    ]


def _parse(lines: Iterator[str], separator: str, skipped: int, path: Path) -> Iterator[Row]:
    padding = " \n" if separator == "\t" else " \t\n"
    trimmed = (line.rstrip(padding) + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped
    try:
        for cells in reader:
            line = skipped + reader.line_num
            yield line, cells
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line + 1}: the row cannot be read ({error}); close its quotes, and "
            "double any quote within them"
        ) from None
