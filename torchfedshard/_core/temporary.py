"""Hidden files beside an output, which do not pile up when their writers are killed."""

import hashlib
import os
import platform
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX = ".torchfedshard-"
_PATTERN = f"{_PREFIX}{'[0-9a-f]' * 16}*.tmp"
_ABANDONED_AFTER = 24 * 3600  # Seconds.


@contextmanager
def temporary_file_in(folder: Path) -> Iterator[Path]:
    """Create an empty file, for the block to rename or remove. First remove abandoned ones.

    Its writer holds a lock, which the system releases however the writer ends. Some network file
    systems do not show a lock to other machines, so those go by the file's age.
    """
    suffix = f"-{hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:8]}.tmp"
    with suppress(OSError):
        for old in folder.glob(_PATTERN):
            with suppress(OSError):
                _remove_if_abandoned(old, is_local=old.name.endswith(suffix))
    while True:
        path = folder / f"{_PREFIX}{secrets.token_hex(8)}{suffix}"
        with path.open("xb") as file:
            if sys.platform == "win32":
                file.close()  # An open file could not be renamed.
            else:
                with suppress(OSError):  # The file system has no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():  # Another writer can remove it just before it is locked.
                yield path
                return


def _remove_if_abandoned(path: Path, *, is_local: bool) -> None:
    if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
        path.unlink()
    elif sys.platform != "win32" and is_local and path.is_file():
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Raises while its writer lives.
            path.unlink()
