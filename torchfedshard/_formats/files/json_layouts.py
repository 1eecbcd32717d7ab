"""Finds the rows of a JSON file: one on each line, the items of an array, or indented objects."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import partial

from torchfedshard._formats.files.limits import MAX_LINE_BYTES, check_size
from torchfedshard._formats.files.records import Scan

_BUFFER_BYTES = 1 << 20
_NOT_BLANK = re.compile(r"[^ \t\r\n]")

Rows = Iterator[tuple[int, bytes, int]]
"""Each row's start in the file, its text, and the number of the line on which it starts."""


def layout_of(scan: Scan) -> tuple[str, Rows]:
    """Return "lines", "array" or "indented", and the rows. Reading those ends the scan."""
    stream, name = io.BufferedReader(scan, _BUFFER_BYTES), scan.file.name
    head = stream.peek().removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith(b"["):
        return "array", _array_items(_Text(stream, name))
    if re.match(rb"\{[ \t\r]*\n", head):
        return "indented", _objects(_Text(stream, name))
    return "lines", _lines(stream, name)


def _lines(stream: "io.BufferedReader[Scan]", name: str) -> Rows:
    stop = 0
    for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            _check_row_size(len(line), number, name)
        stop += len(line)
        # Files that were joined have a byte-order mark in the middle.
        if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
            yield stop - len(line), line, number


def _objects(text: "_Text") -> Rows:
    while text.peek():
        yield text.value()


def _array_items(text: "_Text") -> Rows:
    text.skip("[")
    if not text.skip("]"):
        yield text.value()
        while text.skip(","):
            if text.peek() == "]":
                raise text.error("a comma follows the array's last item", "remove it")
            yield text.value()
        if not text.skip("]"):
            raise text.error("a comma or the array's end is missing", "fix the file")
    if text.peek():
        raise text.error(
            "more follows the array",
            'write one array of objects, or an object such as {"messages": [...]} on each line',
        )


class _Text:
    """Reads JSON a value at a time. Each byte is one character, so positions count bytes."""

    def __init__(self, stream: "io.BufferedReader[Scan]", name: str) -> None:
        self._stream, self._name, self._decode = stream, name, json.JSONDecoder().raw_decode
        self._text, self._position, self._line = "", 0, 1
        self._start = 0
        """Where ``_text`` starts in the file."""
        if stream.peek().startswith(codecs.BOM_UTF8):
            self._start = len(stream.read(len(codecs.BOM_UTF8)))

    def peek(self) -> str:
        """Pass over blanks, and return the next character, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        """Pass over ``character`` if it comes next, and return whether it did."""
        if is_next := self.peek() == character:
            self._position += 1
        return is_next

    def value(self) -> tuple[int, bytes, int]:
        self.peek()
        while True:
            try:
                _, stop = self._decode(self._text, self._position)
                break
            except RecursionError:
                raise self.error("it is nested too deeply", "fix the file") from None
            except json.JSONDecodeError as error:
                # Only a value that the buffer's end has cut may be completed by more text.
                is_cut = "Unterminated" in error.msg or len(self._text) - error.pos < 16
                _check_row_size(len(self._text) - self._position, self._line, self._name)
                if not (is_cut and self._read_more()):
                    self._move_to(error.pos)
                    raise self.error(error.msg.removesuffix(" at"), "fix the file") from None
        _check_row_size(stop - self._position, self._line, self._name)
        text = self._text[self._position : stop].encode("latin-1")
        row = self._start + self._position, text, self._line
        self._move_to(stop)
        return row

    def error(self, cause: str, remedy: str) -> ValueError:
        return ValueError(
            f"{self._name} is truncated or not JSON in line {self._line:,}: {cause}; {remedy}"
        )

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long value is parsed only a few times."""
        unread = self._text[self._position :]
        if more := self._stream.read(max(_BUFFER_BYTES, len(unread))):
            self._start += self._position
            self._text, self._position = unread + more.decode("latin-1"), 0
        return bool(more)


def _check_row_size(size: int, line: int, name: str) -> None:
    remedy = "write an array of samples, or one on each line, with no object around them"
    check_size(size, MAX_LINE_BYTES, f"line {line:,} of {name}", remedy)
