"""Hands loaded blocks from one process of a rank to the others, through temporary files."""

import atexit
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from torchfedshard._core.temporary import Temporary
from torchfedshard._core.warn import warn
from torchfedshard._formats.files.storage import StorageError
from torchfedshard._formats.memory_map import map_file

_roots: dict[int, Path] = {}
"""Each process that builds datasets has one folder for all, since each holds a file open."""


class Spool:
    """A file that is removed stays whole for those who have mapped it, so nobody waits for room."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        if folder is None or not folder.is_dir():
            self._folder = None
            with suppress(OSError):  # Only workers need it, and they warn.
                self._folder = folder = _root() / secrets.token_hex(8)
                folder.mkdir()
                weakref.finalize(self, _in_process, os.getpid(), shutil.rmtree, folder, True)

    def share(
        self, rank: int, number: int, load: Callable[[int], pa.RecordBatch], keep: int
    ) -> pa.RecordBatch:
        """Return a block, which only the first process to ask for it loads.

        Args:
            rank: The id of the loader's process. Ranks that were forked have one spool.
            number: The block.
            load: Loads it.
            keep: How many other blocks stay.
        """
        batch = None
        try:
            if self._folder is None:
                raise FileNotFoundError("no temporary folder can be written")
            path = self._folder / str(rank) / f"{number}.arrow"
            path.parent.mkdir(exist_ok=True)
            with FileLock(path.with_suffix(".lock")).acquire(poll_interval=0.002):
                with suppress(FileNotFoundError):
                    os.utime(path)
                    return _mapped(path)
                _prune(path.parent, keep)
                batch = load(number)
                return _written(batch, path)
        except StorageError:
            raise
        except OSError as error:
            warn(
                "each worker reads every block, as the blocks cannot be shared "
                f"({error.strerror or error}); set TMPDIR to a local folder that has room"
            )
        return load(number) if batch is None else batch

    def __reduce__(self) -> tuple[type, tuple[Path | None]]:
        return Spool, (self._folder,)


def _mapped(path: Path) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(map_file(path)[0])).read_next_batch()


def _written(batch: pa.RecordBatch, path: Path) -> pa.RecordBatch:
    """Not ``atomic_write``: it would send to the disk what is removed again within seconds."""
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        with pa.OSFile(str(draft), "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)
        draft.replace(path)  # Windows cannot rename a file once it is mapped.
    finally:
        draft.unlink(missing_ok=True)
    with suppress(FileNotFoundError):  # Another process may have pruned it already.
        return _mapped(path)
    return batch


def _prune(folder: Path, keep: int) -> None:
    """Remove all but the blocks that were asked for last."""
    with suppress(OSError):  # Another process is at it.
        paths = sorted(folder.glob("*.arrow"), key=os.path.getmtime, reverse=True)
        for path in paths[keep:]:
            with suppress(PermissionError):  # On Windows it goes later, when nobody maps it.
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)


def _root() -> Path:
    if (pid := os.getpid()) not in _roots:
        temporary = Temporary.within(Path(tempfile.gettempdir()), "-blocks")
        atexit.register(_in_process, pid, temporary.close)
        temporary.path.mkdir(0o700)
        _roots[pid] = temporary.path
    return _roots[pid]


def _in_process(pid: int, clean_up: Callable[..., object], *arguments: object) -> None:
    """A forked process inherits finalizers."""
    if os.getpid() == pid:
        clean_up(*arguments)
