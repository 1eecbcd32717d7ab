"""From the bytes of a text file to its lines."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from torchfedshard._formats.gzip import open_decompressed
from torchfedshard._formats.labels.limits import MAX_LINE_LENGTH, check_rows, check_text_bytes


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file, gzipped or not, as UTF-8 or as its byte-order mark says.

    Bytes that are not UTF-8 become lone surrogates, so that they matter only in a label.
    """
    check_text_bytes(path.stat().st_size, path)
    with open_decompressed(path) as file:
        head = file.read(4096)
        encoding = json.detect_encoding(head)  # It knows every byte-order mark.
        if b"\0" in head and encoding not in ("utf-16", "utf-32"):
            raise ValueError(
                f"{path} has NUL bytes, so it is not text, or is UTF-16 without a byte-order mark; "
                "save the labels as UTF-8 CSV, .npy or Parquet"
            )
        # Measuring first is far quicker than parsing up to a limit.
        num_bytes, num_lines = len(head), head.count(b"\n")
        while block := file.read(2**22):
            num_bytes, num_lines = num_bytes + len(block), num_lines + block.count(b"\n")
            check_text_bytes(num_bytes, path)
            check_rows(num_lines, path)
        file.seek(0)
        errors = "surrogateescape" if "utf-8" in encoding else "strict"
        try:
            with io.TextIOWrapper(file, encoding, errors) as text:
                yield text
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is damaged: it is not {encoding} ({error.reason})") from None


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, looking past ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"{path} has a line over the limit of {MAX_LINE_LENGTH:,} characters")
        yield line
