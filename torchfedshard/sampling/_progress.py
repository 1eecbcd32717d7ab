"""Where a sampler stands, and how ``set_epoch``, loading and iterating move it."""

from dataclasses import dataclass
from typing import NamedTuple

from torchfedshard._core.arrays import IntArray


class Mark(NamedTuple):
    """A point in training, the same on all ranks."""

    epoch: int
    position: int = 0
    """How many indices all ranks together have taken in the epoch."""
    finished: bool = False


@dataclass
class Pass:
    """One iterator that has begun."""

    start: Mark
    counter: IntArray
    """Its one element is how many indices the iterator has yielded."""
    ended: bool = False


class Progress:
    """Reconciles ``set_epoch`` with loaded state.

    Loaders and frameworks make the two calls in either order, so the order does not matter: they
    are weighed against each other when a pass begins.
    """

    def __init__(self) -> None:
        self.current_pass: Pass | None = None
        self._epoch = 0
        self._epoch_was_named = False
        self._loaded: Mark | None = None
        self._last_read_to_end: int | None = None

    def name_epoch(self, epoch: int) -> None:
        if self.current_pass is not None:
            self._loaded = None
            if epoch != self.current_pass.start.epoch:
                self.current_pass = None
        self._epoch, self._epoch_was_named = epoch, True

    def load(self, mark: Mark) -> None:
        self._loaded = mark
        self.current_pass = self._last_read_to_end = None

    def overrides(self, mark: Mark) -> bool:
        """Whether ``set_epoch`` has named a later epoch than ``mark``'s."""
        return self._epoch_was_named and self._epoch > mark.epoch

    def resting_mark(self) -> Mark:
        """Return the point reached, when no pass has begun."""
        loaded = self._loaded
        return Mark(self._epoch) if loaded is None or self.overrides(loaded) else loaded

    def next_mark(self) -> Mark:
        """Return where the next pass will start."""
        mark = self.resting_mark()
        if mark.finished and not (self._epoch_was_named and self._epoch == mark.epoch):
            return Mark(mark.epoch + 1)
        return mark

    def begin(self, counter: IntArray) -> Pass:
        start = self.next_mark()
        # A finished epoch stays finished until the next set_epoch: StatefulDataLoader begins a pass
        # and discards it when it restores one, and its second pass must not replay the epoch.
        if not start.finished:
            self._epoch, self._epoch_was_named, self._loaded = start.epoch, False, None
        self.current_pass = Pass(start, counter)
        return self.current_pass

    def end(self, finished_pass: Pass) -> bool:
        """Note that a pass was read to its end, and return whether its epoch was so before."""
        finished_pass.ended = True
        if finished_pass.counter[0] == 0:
            return False
        earlier, self._last_read_to_end = self._last_read_to_end, finished_pass.start.epoch
        return earlier == finished_pass.start.epoch
