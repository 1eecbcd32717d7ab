"""Paths that users pass, who may read them, and writes that happen whole or not at all."""

import errno
import os
import reprlib
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from torchfedshard._core.temporary import Temporary, remove

PathLike: TypeAlias = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a Path, not {reprlib.repr(path)}")
    if path == "":
        raise ValueError(f"{name} is empty; name a file or folder")
    return Path(os.path.expanduser(path))


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchfedshard"


def size_of_file(path: Path) -> int:
    """Return the size of a regular file. Readers check what a header claims against it."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError(f"{path} is {'a folder' if path.is_dir() else 'a stream'}, not a file")
    return size


def make_private_folder(path: Path) -> None:
    """Create what is missing of ``path``, for samples: see ``keep_private``."""
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
            keep_private(folder)


def keep_private(folder: Path) -> None:
    """Leave ``folder`` and its content to their owner, and to a group that shares the one above.

    A group shares a folder that is setgid, or that it may write to while others may not.
    """
    above = folder.parent.stat()
    setgid = above.st_mode & stat.S_ISGID
    is_shared = setgid or above.st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP
    mode = stat.S_IRWXU | setgid | (above.st_mode & stat.S_IRWXG if is_shared else 0)
    for path in [*folder.rglob("*"), folder]:
        with suppress(OSError):  # The file system has no modes, or the owner is not in the group.
            if is_shared:
                os.chown(path, -1, above.st_gid)
            path.chmod(mode if path.is_dir() else mode & 0o660)


class Draft:
    """A file or folder that is written at ``path``, and then takes the place of ``target``.

    As a context, it is committed if the block ends without error, and discarded otherwise.
    """

    def __init__(self, path: Path, target: Path) -> None:
        self.path, self._target = path, target

    def sync(self) -> None:
        """Flush it to disk, so that a power cut cannot leave the new name on missing bytes."""
        for path in [*self.path.rglob("*"), self.path]:
            _sync(path)

    def commit(self) -> None:
        """Rename it. That fails rather than replace a folder with files in it."""
        os.replace(self.path, self._target)
        _sync(self._target.parent)

    def discard(self) -> None:
        with suppress(OSError):
            remove(self.path)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                self.sync()
                self.commit()
        except OSError as failure:
            _name_path(failure, self._target)
            raise
        finally:
            self.discard()
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            _name_path(error, self._target)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of ``path`` only if the block ends without error.

    A symbolic link is written through, and a file that is replaced keeps its permissions.
    """
    path = as_path(path)
    target = Path(os.path.realpath(path))
    try:
        if path.exists() and not path.is_file():  # A rename would destroy a device or a pipe.
            with path.open("wb") as stream:
                yield stream
            return
        with (
            closing(Temporary.within(target.parent)) as temporary,
            Draft(temporary.path, target) as draft,
            draft.open("xb") as file,
        ):
            with suppress(OSError):  # There is no old file, or the file system has no modes.
                shutil.copymode(target, draft)
            yield file
    except OSError as error:
        place = Path(error.filename or target)
        if error.errno is None or target.parent not in (place, place.parent):
            raise  # It is not about this write.
        raise OSError(error.errno, error.strerror, str(path)) from None


def _name_path(error: OSError, path: Path) -> None:
    """A failed write or flush says why it failed, but not where."""
    if error.errno is not None and error.filename is None:
        error.filename = str(path)


def _sync(path: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
