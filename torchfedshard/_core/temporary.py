"""Hidden files and folders that do not pile up when their owners are killed."""

import hashlib
import os
import platform
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

_PREFIX = ".torchfedshard-"
_ABANDONED_AFTER = 24 * 3600  # Seconds.


class Temporary:
    """Reserves ``path``, at which its owner may create a file or a folder.

    The owner holds a lock, which the system releases however the owner ends. It is on a file of its
    own, because SMB refuses writes to a locked file.
    """

    def __init__(self, path: Path) -> None:
        from filelock import FileLock  # It takes as long to import as all the rest without torch.

        self.path = path
        self._lock = FileLock(path.with_suffix(".lock"), thread_local=False)

    @classmethod
    def within(cls, folder: Path, tag: str = "") -> "Temporary":
        """Reserve a new name that has ``tag`` in it. First remove what killed owners have left."""
        folder.stat()  # The lock would create a missing folder.
        suffix = f"-{hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:8]}.tmp"
        with suppress(OSError):
            for old in folder.glob(f"{_PREFIX}{'[0-9a-f]' * 16}*.tmp"):
                with suppress(OSError):
                    cls(old)._remove_if_abandoned(is_local=old.name.endswith(suffix))
        temporary = cls(folder / f"{_PREFIX}{secrets.token_hex(8)}{tag}{suffix}")
        temporary._try_lock()
        return temporary

    def close(self) -> None:
        """Remove whatever is still at ``path``. It never raises."""
        with suppress(OSError):
            remove(self.path)
        self._lock.release()
        with suppress(OSError):
            os.remove(self._lock.lock_file)

    def _remove_if_abandoned(self, is_local: bool) -> None:
        # A lock may not show on other machines, so their files go by age. Their folders stay,
        # since a job may read one for weeks.
        is_old = self.path.is_file() and time.time() - self.path.stat().st_mtime > _ABANDONED_AFTER
        if is_old or (is_local and self._try_lock()):
            self.close()

    def _try_lock(self) -> bool:
        with suppress(OSError, NotImplementedError):  # It is held, or the file system has no locks.
            self._lock.acquire(timeout=0)
        return self._lock.is_locked


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
