"""Opens a file that may be gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchfedshard._core.files import size_of_file

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Yield the file's bytes, decompressed if need be. A bad archive is a ``ValueError``."""
    size_of_file(path)  # A pipe could be read only once, or block for ever.
    with path.open("rb") as file:
        if not file.peek(2).startswith(_GZIP_MAGIC):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as decompressed:
                yield decompressed
        except EOFError:
            raise ValueError(f"{path} is truncated: its gzip stream has no end") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged: gzip reports {error}") from None
