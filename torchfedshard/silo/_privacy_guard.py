"""Watches the reads of outgoing samples, so that no private sample leaves through a wrapper."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchfedshard.datasets._reading.silo_watch import num_private_opened, num_private_reads


class PrivacyGuard:
    """Notices whether a result's private samples have been read since the guard was made.

    The results count their own reads, and the guard compares those counts. So it also works if the
    user's class opens a store late, holds a result in a closure, or catches every error.

    Args:
        is_declared: Whether the user passed ``private``. If not, it is an error even to open a
            result with private samples, since the class may copy them and read the copy later.
    """

    def __init__(self, is_declared: bool) -> None:
        self._is_declared = is_declared
        self._num_reads, self._num_opened = num_private_reads(), num_private_opened()

    def check(self) -> None:
        """Raise if what has been read must not be sent."""
        if num_private_reads() != self._num_reads:
            problem = "read a private sample of an earlier result"
        elif not self._is_declared and num_private_opened() != self._num_opened:
            problem = "opened an earlier result that has private samples"
        else:
            return
        raise ValueError(
            f"while a sample was read to be sent, dataset {problem}, behind a wrapper or a "
            "transform; pass private= with an entry for each sample of dataset, True for every "
            "sample that uses a private one, or exchange the result itself"
        )


@contextmanager
def guarded(is_declared: bool) -> Iterator[None]:
    """Check the reads of a block when it ends, even if it ends with an error."""
    guard = PrivacyGuard(is_declared)
    try:
        yield
    finally:
        guard.check()
