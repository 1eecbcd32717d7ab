"""Where a sampler stands, and how ``set_epoch``, loading and iterating move it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.warn import warn
from torchfedshard.sampling._point import PointAfter, ResumePoint

_LATE_LOAD = (
    "the state was loaded after the loader's iterator had begun, which did not go on from the "
    "loaded position; load it before iter(loader), or use ShardLoader"
)


@dataclass
class Pass:
    """One iterator that has begun."""

    start: ResumePoint
    counter: IntArray
    """Its one element is how many indices, or batches, the iterator has yielded."""
    point_after: PointAfter
    may_be_discarded: bool
    ended: bool = False


@dataclass
class LoaderPass:
    """One iterator of a ``ShardLoader``. It counts what the loop has received, not what is read."""

    start: ResumePoint
    point_after: PointAfter
    num_loads: int
    """How many states had been loaded when it began."""
    steps: int = 0
    ended: bool = False

    def point(self) -> ResumePoint:
        if self.ended:
            return ResumePoint(self.start.epoch, finished=True)
        return self.point_after(self.start, self.steps)


class EpochTracker:
    """Reconciles ``set_epoch`` with loaded state.

    Loaders and frameworks make the two calls in either order, so they are compared only when a
    pass begins.
    """

    def __init__(self, shuffles: bool) -> None:
        self._shuffles = shuffles
        self.current_pass: Pass | None = None
        self.loader_pass: LoaderPass | None = None
        self.loaded: ResumePoint | None = None
        self.num_loads = 0
        self.requested_epoch: int | None = None
        """What ``set_epoch`` was last given since a loader's pass began."""
        self._epoch = 0
        self._epoch_was_set = False
        self._restored_by_torchdata = False
        self._last_read_to_end: int | None = None
        self._last_left_unended: int | None = None
        self._resumed_epoch: int | None = None
        self._is_load_late = self._warned = False

    def set_epoch(self, epoch: int) -> None:
        if self.current_pass is not None:
            self.loaded = None
            if epoch != self.current_pass.start.epoch:
                self.current_pass = None
        if self.loader_pass is not None and epoch != self.loader_pass.start.epoch:
            self.loader_pass = None
        self._epoch, self._epoch_was_set, self.requested_epoch = epoch, True, epoch

    def unset_epoch(self) -> None:
        """Let the loaded state alone decide the epoch."""
        self._epoch_was_set = False

    def load(self, point: ResumePoint) -> None:
        self.loaded = point
        self.num_loads += 1
        self._is_load_late = self.current_pass is not None and point.is_midway
        self.current_pass = self.loader_pass = self._last_read_to_end = self._resumed_epoch = None

    def copy(self) -> "EpochTracker":
        duplicate = copy.copy(self)
        if self.current_pass is not None:
            counter = self.current_pass.counter.copy()
            duplicate.current_pass = replace(self.current_pass, counter=counter)
        duplicate.loader_pass = copy.copy(self.loader_pass)
        return duplicate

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
        loaded = self.loaded
        return ResumePoint(self._epoch) if loaded is None or self.overrides(loaded) else loaded

    def next_point(self) -> ResumePoint:
        """Return where the next pass will start."""
        point = self.current_point()
        if point.finished and not (self._epoch_was_set and self._epoch == point.epoch):
            return ResumePoint(point.epoch + 1)
        return point

    def point_after(
        self, consumed: int | None, point_after: PointAfter, length: Callable[[ResumePoint], int]
    ) -> ResumePoint:
        """Return the point that training has reached after ``consumed`` steps of this pass.

        ``point_after`` and ``length``, the steps left from a point, serve if no pass has begun.
        """
        current, loader_pass = self.current_pass, self.loader_pass
        if consumed is not None:
            consumed = as_int(consumed, "consumed")
        elif loader_pass is not None:
            return loader_pass.point()
        if current is None and not consumed:
            return self.current_point()
        start = self.next_point() if current is None else current.start
        if start.finished or (consumed is None and current is not None and current.ended):
            return ResumePoint(start.epoch, finished=True)
        if current is None:
            available = length(start)
        else:
            available, point_after = int(current.counter[0]), current.point_after
        if consumed is not None and consumed > available:
            raise ValueError(
                f"consumed={consumed} exceeds the {available} that this pass has given; count the "
                "samples (for a TokenBatchSampler, the batches) that were finished since the "
                "current iterator began"
            )
        return point_after(start, available if consumed is None else consumed)

    def begin(self, counter: IntArray, point_after: PointAfter) -> Pass:
        self._note_unended_pass()
        start = self.next_point()
        resumes = start.finished or start.is_midway
        if not resumes and start.epoch == self._resumed_epoch:
            self._warn_once(
                f"epoch {start.epoch} starts from its beginning, since an earlier iterator, such "
                "as that of next(iter(loader)), used up the loaded position; load the state just "
                "before the loop, or use ShardLoader"
            )
        if self._is_load_late and not resumes:
            self._warn_once(_LATE_LOAD)
        self._is_load_late = False
        self._resumed_epoch = start.epoch if start.is_midway else None
        self.loader_pass = None
        self.current_pass = Pass(
            start, counter, point_after, self._restored_by_torchdata and resumes
        )
        self._epoch_was_set &= self.current_pass.may_be_discarded and self._epoch == start.epoch
        self._epoch, self.loaded, self._restored_by_torchdata = start.epoch, None, False
        return self.current_pass

    def end(self, finished_pass: Pass) -> None:
        """Note that a pass was read to its end."""
        finished_pass.ended = True
        if finished_pass.may_be_discarded and finished_pass is self.current_pass:
            self.loaded = ResumePoint(finished_pass.start.epoch, finished=True)
        if self._is_load_late and self.current_pass is None:
            self._warn_once(_LATE_LOAD)
        elif finished_pass.counter[0]:
            self._note_read_to_end(finished_pass.start.epoch)

    def begin_loader_pass(self, point_after: PointAfter) -> LoaderPass:
        """Unlike ``begin``, keep a loaded point, so that a peek does not use it up."""
        start = self.next_point()
        resumes = self.loaded is not None and not self.overrides(self.loaded)
        self.loaded = start if resumes else None
        self._epoch, self._epoch_was_set, self.requested_epoch = start.epoch, False, None
        self.current_pass, self.loader_pass = None, LoaderPass(start, point_after, self.num_loads)
        return self.loader_pass

    def end_loader_pass(self, finished_pass: LoaderPass) -> None:
        finished_pass.ended = True
        if self.loaded == finished_pass.start:
            # An empty pass may have been a peek, so the next must not replay the epoch.
            self.loaded = None if finished_pass.steps else finished_pass.point()
        if finished_pass.steps:
            self._note_read_to_end(finished_pass.start.epoch)

    def _note_unended_pass(self) -> None:
        """A loop that counts its steps, as the transformers Trainer does, never ends a pass."""
        last, epoch = self.current_pass, None
        if last is not None and not last.ended and (count := int(last.counter[0])):
            was_half_read = last.point_after(last.start, 2 * count).finished
            epoch = last.start.epoch if was_half_read else None
        # It takes two such passes, since workers may read that far ahead of a peek.
        if epoch is not None and epoch == self._last_left_unended:
            self._warn_of_same_order(epoch)
        self._last_left_unended = epoch

    def _note_read_to_end(self, epoch: int) -> None:
        if epoch == self._last_read_to_end:
            self._warn_of_same_order(epoch)
        self._last_read_to_end = epoch

    def _warn_of_same_order(self, epoch: int) -> None:
        if self._shuffles:
            self._warn_once(
                f"epoch {epoch} was read twice, in the same order; call set_epoch(epoch) before "
                "each epoch"
            )

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)
