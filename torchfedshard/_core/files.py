"""Paths that users pass, and writes that happen whole or not at all."""

import os
import reprlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: Any, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a Path, not {reprlib.repr(path)}")
    if path == "":
        raise ValueError(f"{name} is empty; name a file or folder")
    return Path(os.path.expanduser(path))


def size_of_file(path: Path) -> int:
    """Return the size of a regular file. Readers check what a header claims against it."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError(f"{path} is {'a folder' if path.is_dir() else 'a stream'}, not a file")
    return size


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of ``path`` only if the block ends without error.

    A symbolic link is written through, and a file that is replaced keeps its permissions.
    """
    path = as_path(path)
    if path.exists() and not path.is_file():  # A rename would destroy a device or a pipe.
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".torchfedshard-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # There is no old file, or the file system has no modes.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.filename == str(draft):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
