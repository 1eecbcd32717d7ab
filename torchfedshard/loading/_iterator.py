"""A loader's iterator, which counts the batches that the loop receives."""

from collections.abc import Iterator
from typing import Protocol

from torchfedshard.sampling._positions.cursor import Cursor
from torchfedshard.sampling._positions.passes import Pass
from torchfedshard.sampling._positions.tracker import Tracker

_EPOCHS_AHEAD = 64
"""How many epochs may lie between what a wrapper has fetched and what its loop has finished."""

Numbered = Iterator[tuple[int, object]]
"""Batches, each with how many steps its pass has taken once it is received."""


class PassReader(Protocol):
    """What an iterator needs of its loader."""

    _cursor: Cursor
    _tracker: Tracker

    def __len__(self) -> int: ...
    def _begin(self, endless: bool) -> Pass: ...
    def _end(self, this: Pass) -> None: ...
    def _read(self, this: Pass, skipped: int) -> Numbered: ...
    def _survives_error(self, error: BaseException) -> bool: ...
    def _survives_other_pass(self) -> bool: ...


class BatchIterator(Iterator[object]):
    """Begins its pass at the first ``next``, since frameworks set the epoch after ``iter``."""

    def __init__(self, loader: PassReader, *, endless: bool) -> None:
        self._loader, self._endless = loader, endless
        self._cursor, self._tracker = loader._cursor, loader._tracker
        self._pass: Pass | None = None
        self._batches: Numbered | None = None
        self._num_loads = 0
        """How many loads the cursor had seen when the pass began."""
        self._num_tried = 0
        """How many batches of the pass had been received or had failed, at its last error."""

    def __next__(self) -> object:
        this, batches = self._pass, self._batches
        if this is None or batches is None or this is not self._tracker.undisturbed:
            this, batches = self._prepare_step()
        try:
            this.counter[0], batch = next(batches)
        except StopIteration:
            this.ended, this.is_open, self._batches = True, False, None
            self._loader._end(this)
            if not self._endless:
                raise
        except BaseException as error:
            this.is_open, self._tracker.undisturbed = False, None
            if not self._loader._survives_error(error):
                # As in any DataLoader, a loop that goes on skips the batch that failed. After
                # Ctrl-C, which is no Exception, the same batch is read again.
                self._num_tried = max(self._num_tried, this.steps) + isinstance(error, Exception)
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

    def _prepare_step(self) -> tuple[Pass, Numbered]:
        """Return the pass and its batches, at the first step or after any other event."""
        this = self._pass
        if this is not None and this.ended and not self._endless:
            raise StopIteration
        self._cursor.read_sampler_calls()
        if this is None or self._must_begin_anew(this):
            this = self._begin()
        elif (other := self._cursor.latest) is not None and other is not this:
            if other.is_open and other.passes == this.passes:
                # The other pass took this one for a peek, but both go on, as in a zip.
                self._tracker.count_beside(self._cursor, this)
                self._batches = None
            elif not self._loader._survives_other_pass():
                self._batches = None
        self._tracker.resume(self._cursor, this)
        if self._batches is None:
            self._batches = self._loader._read(this, max(this.steps, self._num_tried))
        this.is_open = True
        return this, self._batches

    def _begin(self) -> Pass:
        before, self._pass, self._batches = self._pass, None, None
        if before is not None:
            before.is_open = False
        self._pass = this = self._loader._begin(self._endless)
        if before is not None and before.ended:
            this.earlier = (*before.earlier[-_EPOCHS_AHEAD:], before.span())
        self._num_loads, self._num_tried = self._cursor.num_loads, 0
        return this

    def _must_begin_anew(self, this: Pass) -> bool:
        """Return whether to give up ``this`` for a new pass from the loader's position."""
        cursor = self._cursor
        if self._num_loads != cursor.num_loads:
            return True
        if not self._endless:
            return False
        other = None if cursor.latest is this else cursor.latest
        if this.ended or (other is not None and other.kind == "endless"):
            return True
        if cursor.unused_call() is not None and cursor.epoch != this.start.epoch:
            return True
        cursor.use_call(this)  # Setting the epoch that is being read does not restart it.
        return False


class SizedBatchIterator(BatchIterator):
    """An iterator with a length, as that of a stock loader has."""

    def __len__(self) -> int:
        return len(self._loader)
