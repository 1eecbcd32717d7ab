"""A sampler's own position, for loaders that are not ours."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.warn import warn
from torchfedshard.sampling._positions.cursor import Cursor, Cursors, Request
from torchfedshard.sampling._positions.passes import Pass, Passes, Point
from torchfedshard.sampling._positions.position import Batches, Position

_LATE_LOAD = (
    "the state was loaded after the loader's iterator had begun, which did not go on from the "
    "loaded position; load it before iter(loader), or use ShardLoader"
)


class SamplerCursor(Cursor):
    """It also hands what the sampler is told to the cursors of all loaders over it."""

    advances = False

    def __init__(self, shuffles: bool) -> None:
        super().__init__(Cursors())
        self.is_restored_by_torchdata = False
        self._shuffles, self._num_requests = shuffles, 0
        self._last_read: Pass | None = None
        self._is_load_late = self._has_warned = False

    @property
    def leader(self) -> Cursor:
        """The cursor that moved last. The sampler's epoch and state are its."""
        return self.cursors.all()[-1]

    def branch(self) -> Cursor:
        """Return a new loader's cursor, which begins where this one's next pass would."""
        leader, position = self.leader, self.upcoming().position
        cursor = Cursor(self.cursors)
        cursor.request = self.request if self.latest is None else Request(position.epoch)
        cursor.is_steered = self.is_steered
        if self.latest is None or position.is_midway:
            cursor.load(self._loaded)
        self.cursors.note_move(leader)
        return cursor

    def set_all(self, epoch: int) -> None:
        is_count, self._num_requests = epoch == self._num_requests, self._num_requests + 1
        for cursor in self.cursors.all():
            cursor.set_epoch(Request(epoch, is_count=is_count and cursor is not self))

    def load_all(self, position: Position) -> None:
        self._is_load_late = self.latest is not None and position.is_midway
        self._last_read = None
        for cursor in self.cursors.all():
            cursor.load(Point(position, Passes(position.epoch)))

    def copy(self) -> "SamplerCursor":
        duplicate, leader = SamplerCursor(self._shuffles), self.leader
        state = vars(leader) | {"cursors": duplicate.cursors, "unchanged": None}
        vars(duplicate).update(state, latest=copy.copy(leader.latest))
        if duplicate.latest is not None:
            duplicate.latest.counter = duplicate.latest.counter.copy()
        return duplicate

    @contextmanager
    def reading(self, batches: Batches, counter: IntArray) -> Iterator[Position]:
        """Yield the start of a pass, which counts its steps in ``counter``."""
        if (leader := self.leader) is not self:
            self.request = Request(leader.epoch)
        if (last := self.latest) is not None and not last.ended and last.steps:
            self._note_unended(last)
        request, (start, passes) = self.request, self.upcoming()
        resumes = start.finished or start.is_midway
        if self._is_load_late and not resumes:
            self._warn_once(_LATE_LOAD)
        may_be_discarded = self.is_restored_by_torchdata and resumes
        self._is_load_late = self.is_restored_by_torchdata = False
        # How far a stock loader has read ahead is unknown, so no pass is taken for a look.
        self.begin(this := Pass(start, passes, batches, counter=counter))
        this.follows_look = True

        yield start
        this.ended = True
        if may_be_discarded and this is self.latest:
            # StatefulDataLoader with workers reads a pass to its end and throws it away when it
            # restores a loader that had ended. Its next pass must find the epoch finished.
            self.load(this.point())
            if request is not None and request.number == start.epoch:
                self.request = self.request or request
        elif self._is_load_late and self.latest is None:
            self._warn_once(_LATE_LOAD)
        elif this.steps:
            self._note_read(this)

    def _note_unended(self, last: Pass) -> None:
        """A loop that counts its steps, as the transformers Trainer does, never ends a pass."""
        # Workers may read that far ahead of a look, which therefore must not count against a pass.
        if last.batches.after(last.start, 2 * last.steps).finished:
            self._note_read(last)

    def _note_read(self, this: Pass) -> None:
        before, self._last_read = self._last_read, this
        is_alike = before is not None and before is not this and before.ended == this.ended
        if before is not None and is_alike and before.start.epoch == this.start.epoch:
            if before.start.is_midway and not this.start.is_midway:
                self._warn_once(
                    f"epoch {this.start.epoch} was read from its beginning, since an earlier "
                    "iterator, such as that of next(iter(loader)), used up the loaded position; "
                    "load the state just before the loop, or use ShardLoader"
                )
            elif self._shuffles:
                self._warn_once(
                    f"epoch {this.start.epoch} was read twice, in the same order; call "
                    "set_epoch(epoch) before each epoch, or use ShardLoader"
                )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)


class SeesTorchdata:
    """For a sampler's iterator. Only torchdata calls these, so they show that it is restoring."""

    cursor: SamplerCursor

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor.is_restored_by_torchdata = True
