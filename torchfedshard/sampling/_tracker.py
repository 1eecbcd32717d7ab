"""Where a sampler stands, and how ``set_epoch``, loading and iterating move it."""

from dataclasses import dataclass
from typing import NamedTuple

from torchfedshard._core.arrays import IntArray


class ResumePoint(NamedTuple):
    """A point in training, the same on all ranks."""

    epoch: int
    position: int = 0
    """How many indices all ranks together have taken in the epoch."""
    finished: bool = False


@dataclass
class Pass:
    """One iterator that has begun."""

    start: ResumePoint
    counter: IntArray
    """Its one element is how many indices the iterator has yielded."""
    may_be_discarded: bool
    ended: bool = False


class EpochTracker:
    """Reconciles ``set_epoch`` with loaded state.

    Loaders and frameworks make the two calls in either order, so they are compared only when a
    pass begins.
    """

    def __init__(self) -> None:
        self.current_pass: Pass | None = None
        self._epoch = 0
        self._epoch_was_set = False
        self._loaded: ResumePoint | None = None
        self._restored_by_torchdata = False
        self._last_read_to_end: int | None = None

    def set_epoch(self, epoch: int) -> None:
        if self.current_pass is not None:
            self._loaded = None
            if epoch != self.current_pass.start.epoch:
                self.current_pass = None
        self._epoch, self._epoch_was_set = epoch, True

    def load(self, point: ResumePoint) -> None:
        self._loaded = point
        self.current_pass = self._last_read_to_end = None

    def note_torchdata_restore(self) -> None:
        """Prepare for a pass that is read to its end only to be thrown away.

        StatefulDataLoader with workers does so when it restores a loader that had ended. Its next
        pass must find the epoch finished, or it would replay all of it.
        """
        self._restored_by_torchdata = True

    def overrides(self, point: ResumePoint) -> bool:
        """Whether ``set_epoch`` has set a later epoch than ``point``'s."""
        return self._epoch_was_set and self._epoch > point.epoch

    def current_point(self) -> ResumePoint:
        """Return the point reached, when no pass has begun."""
        loaded = self._loaded
        return ResumePoint(self._epoch) if loaded is None or self.overrides(loaded) else loaded

    def next_point(self) -> ResumePoint:
        """Return where the next pass will start."""
        point = self.current_point()
        if point.finished and not (self._epoch_was_set and self._epoch == point.epoch):
            return ResumePoint(point.epoch + 1)
        return point

    def begin(self, counter: IntArray) -> Pass:
        start = self.next_point()
        resumes = start.finished or start.position > 0
        self.current_pass = Pass(start, counter, self._restored_by_torchdata and resumes)
        self._epoch_was_set &= self.current_pass.may_be_discarded and self._epoch == start.epoch
        self._epoch, self._loaded, self._restored_by_torchdata = start.epoch, None, False
        return self.current_pass

    def end(self, finished_pass: Pass) -> bool:
        """Note that a pass was read to its end, and return whether its epoch was so before."""
        finished_pass.ended = True
        if finished_pass.may_be_discarded and finished_pass is self.current_pass:
            self._loaded = ResumePoint(finished_pass.start.epoch, finished=True)
        if finished_pass.counter[0] == 0:
            return False
        earlier, self._last_read_to_end = self._last_read_to_end, finished_pass.start.epoch
        return earlier == finished_pass.start.epoch
