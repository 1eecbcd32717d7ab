"""A loader's iterator, which counts the batches that the loop receives."""

from collections.abc import Iterator
from typing import Any, Protocol

from torchfedshard.sampling._positions.cursor import Cursor
from torchfedshard.sampling._positions.passes import Pass

_EPOCHS_AHEAD = 64
"""So many epochs may lie between what a wrapper has fetched and what its loop has finished."""

Numbered = Iterator[tuple[int, Any]]
"""Batches, each with how many steps its pass has taken once it is received."""


class Loader(Protocol):
    """What an iterator needs of its loader."""

    def __len__(self) -> int: ...
    def _begin(self, endless: bool) -> Pass: ...
    def _end(self, this: Pass) -> None: ...
    def _read(self, this: Pass, skipped: int) -> Numbered: ...
    def _can_go_on(self, error: BaseException | None) -> bool:
        """Whether batches that are being read go on after ``error``, or after another pass."""


class BatchIterator(Iterator[Any]):
    """It begins at the first ``next``, since frameworks set the epoch and load after ``iter``."""

    def __init__(self, loader: Loader, cursor: Cursor, *, endless: bool) -> None:
        self._loader, self._cursor, self._endless = loader, cursor, endless
        self._pass: Pass | None = None
        self._batches: Numbered | None = None
        self._num_loads = self._failed = 0

    def __next__(self) -> Any:
        this, batches = self._pass, self._batches
        if this is None or batches is None or this is not self._cursor.unchanged:
            this, batches = self._take_over()
        try:
            this.counter[0], batch = next(batches)
        except StopIteration:
            this.ended, this.is_open, self._batches = True, False, None
            self._loader._end(this)
            if not self._endless:
                raise
        except BaseException as error:
            this.is_open, self._cursor.unchanged = False, None
            if not self._loader._can_go_on(error):
                # As in any DataLoader, a loop that goes on has skipped the batch that failed.
                self._failed = max(self._failed, this.steps) + isinstance(error, Exception)
                self._batches = None
            raise
        else:
            return batch
        if this.steps == 0 and not (this.start.is_midway or this.start.finished):
            raise ValueError("this rank has no batches, so forever() would never yield one")
        return next(self)

    def __del__(self) -> None:
        if self._pass is not None:
            self._pass.is_open = False

    def _take_over(self) -> tuple[Pass, Numbered]:
        """Become the pass that the state follows: at first, or after anything else has happened."""
        this, cursor = self._pass, self._cursor
        if this is not None and this.ended and not self._endless:
            raise StopIteration
        if this is None or self._num_loads != cursor.num_loads or self._has_moved_on(this):
            before, self._pass, self._batches = this, None, None
            if before is not None:
                before.is_open = False
            self._pass = this = self._loader._begin(self._endless)
            if before is not None and before.ended:
                this.earlier = (*before.earlier[-_EPOCHS_AHEAD:], before.span())
            self._num_loads, self._failed = cursor.num_loads, 0
        elif (other := cursor.latest) is not None and other is not this:
            if other.is_open and other.passes == this.passes:
                # This was taken for a look, but the two are read side by side.
                this.passes, self._batches = other.passes.after(this.start.epoch), None
            elif not self._loader._can_go_on(None):
                self._batches = None
        cursor.resume(this)
        if self._batches is None:
            self._batches = self._loader._read(this, max(this.steps, self._failed))
        this.is_open = True
        return this, self._batches

    def _has_moved_on(self, this: Pass) -> bool:
        """Whether an endless iterator must begin anew, from the loader's position."""
        cursor = self._cursor
        if not self._endless:
            return False
        other = None if cursor.latest is this else cursor.latest
        if this.ended or (other is not None and other.endless):
            return True
        if cursor.request is not None and cursor.epoch == this.start.epoch:
            cursor.request = None
        return cursor.request is not None


class SizedBatchIterator(BatchIterator):
    """A stock loader's iterator has a length too."""

    def __len__(self) -> int:
        return len(self._loader)
