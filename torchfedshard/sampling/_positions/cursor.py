"""The cursor: one reader's position. It applies the rules that ``rules.py`` lists."""

import copy
from typing import Literal

from torchfedshard._core.arguments import as_int
from torchfedshard.sampling._positions import rules
from torchfedshard.sampling._positions.calls import EpochCall, SamplerCalls
from torchfedshard.sampling._positions.fabric import FabricCount
from torchfedshard.sampling._positions.passes import Pass, Span
from torchfedshard.sampling._positions.position import Batches
from torchfedshard.sampling._positions.rules import Point, Upcoming


class Cursor:
    """Each of our loaders has a cursor, and a sampler has one for all other loaders.

    The next pass follows from two things: the latest pass (or the load, if no pass has come since),
    and a call of ``set_epoch`` which that pass has not used.
    """

    def __init__(self, calls: SamplerCalls) -> None:
        self.role: Literal["sampler", "training", "evaluation"] = "sampler"
        """Whose cursor it is: a sampler's, or that of a loader with ``train`` true or false."""
        self.latest: Pass | None = None
        """The pass that took the last step, since the last load."""
        self.num_loads = 0
        self.epoch_was_set = False
        """Whether ``set_epoch`` has been called, after which passes stay in their epoch."""
        self._after_load = rules.AT_EPOCH_ZERO
        self._call: EpochCall | None = None
        self._outer: Pass | None = None
        """The loop inside which the latest pass began."""
        self._num_longer_inner = 0
        """How many passes of several batches lie between that loop's last step and the latest."""
        self._sampler_calls, self._num_calls_read = calls, 0

    def for_new_loader(self, last_reader: "Cursor", *, trains: bool) -> "Cursor":
        """Return a cursor for a new loader. It begins at this cursor, which no pass has moved."""
        self.read_sampler_calls()
        cursor = copy.copy(self)
        cursor.role = "training" if trains else "evaluation"
        cursor._after_load = rules.for_new_loader(self._after_load, last_reader._after_latest())
        return cursor

    def for_copied_sampler(self, calls: SamplerCalls) -> "Cursor":
        """Return an independent cursor at the same position."""
        running = self.running()
        cursor = copy.copy(self)
        cursor._sampler_calls, cursor._num_calls_read = calls, calls.count
        cursor.role, cursor._outer = "sampler", None
        if (current := self.current) is not None:
            cursor.latest = copy.copy(current)
            cursor.latest.counter = current.counter.copy()
            if current is running:  # The copy then stays in the epoch that is being read.
                cursor.latest.kind = "stock"
        return cursor

    # Events

    def read_sampler_calls(self) -> None:
        """Apply the ``set_epoch`` and the load that the sampler has got in the meantime."""
        if self._num_calls_read == self._sampler_calls.count:
            return
        calls = self._sampler_calls.since(self._num_calls_read)
        self._num_calls_read = self._sampler_calls.count
        for call in calls:
            if isinstance(call, Point):
                self.load(call)
            elif self.role == "sampler":  # The rules for Fabric apply only to our loaders.
                self.set_epoch(EpochCall(call.number))
            else:
                self.set_epoch(call)

    def set_epoch(self, call: EpochCall) -> None:
        if not FabricCount.gives_way(call, self.unused_call()):
            self._call = call
        self.epoch_was_set = True

    def load(self, point: Point) -> None:
        call = self.unused_call()
        self._call = None if call is None or rules.load_cancels(point, call.number) else call
        self._after_load, self.latest, self._outer = rules.after_load(point), None, None
        self.num_loads += 1

    def begin(self, this: Pass) -> None:
        """Follow a new pass, which was made from ``upcoming()``."""
        outer = None if this.kind == "endless" else self.open_loop()
        if outer is self._outer and self.latest is not None:
            self._num_longer_inner += self.latest.steps > 1
        else:
            self._num_longer_inner = 0
        self.latest, self._outer = this, outer
        self.use_call(this)

    def resume(self, this: Pass) -> None:
        """Follow an earlier pass again, since it takes another step."""
        if this is not self.latest:
            self.latest, self._outer = this, None

    def use_call(self, this: Pass) -> None:
        """Note that the pass ``this`` has used the last call of ``set_epoch``."""
        this.call = self._call

    # Questions

    def unused_call(self) -> EpochCall | None:
        """Return the call of ``set_epoch`` that waits for the next pass, if there is one."""
        self.read_sampler_calls()
        is_used = self.latest is not None and self.latest.call is self._call
        return None if is_used else self._call

    def upcoming(self, *, endless: bool = False) -> Upcoming:
        """Return what the next pass begins with. An ``endless`` pass is one of ``forever()``."""
        call, upcoming = self.unused_call(), self._after_latest()
        if call is not None:
            epoch = FabricCount.resumed_epoch(call, upcoming)
            if epoch is None:
                epoch = rules.epoch_meant_by(upcoming, call.number)
            return rules.after_set_epoch(upcoming, call.number, epoch)
        if endless and (current := self.current) is not None and not current.is_peek:
            return rules.going_on_from(upcoming, current.point())
        return upcoming

    @property
    def current(self) -> Pass | None:
        """The pass that the position follows: the latest, or the loop that it was inside."""
        self.read_sampler_calls()
        latest, outer = self.latest, self._outer
        if latest is None or latest.is_open or outer is None or not outer.is_open:
            return latest
        num_longer = self._num_longer_inner + (latest.steps > 1)
        return outer if rules.returns_to_loop(num_longer) else latest

    def running(self) -> Pass | None:
        """Return the pass that gives the next batch, or ``None`` if a new pass will."""
        current = self.current
        if current is None or self.unused_call() is not None:
            return None
        can_go_on = current.kind == "endless" and not current.point().position.finished
        return current if current.is_open or can_go_on else None

    def open_loop(self) -> Pass | None:
        """Return the pass inside whose loop a new pass would begin."""
        running = self.running()
        return running if running is not None and running.is_open and not running.is_peek else None

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or else that of the next pass."""
        running = self.running()
        return (self.upcoming().start.position if running is None else running.start).epoch

    def point(self) -> Point:
        """Return the point that a state holds."""
        current = self.current
        if current is None:
            reached = self._after_load.loaded or self._after_load.start
        else:
            reached = current.point()
        # A loop reads its epoch to the end, whatever `set_epoch` is given meanwhile.
        is_in_loop = current is not None and current.kind == "loop" and current.is_open
        if is_in_loop or self.unused_call() is None:
            return reached
        return rules.point_to_save(reached, self.upcoming())

    def point_after(self, consumed: int | None, batches: Batches) -> Point:
        """Return the point after the current iterator's first ``consumed`` steps of ``batches``."""
        point, current = self.point(), self.current
        if consumed is None:
            return point
        consumed = as_int(consumed, "consumed")
        if current is not None and point.position.epoch == current.start.epoch:
            # A sampler counts samples, where the pass of its loader counts batches.
            spans, scale = [*current.earlier, current.span()], current.batches.size // batches.size
        elif consumed:
            start = self.upcoming().start
            spans, scale = [Span(start, 0, batches.steps(start.position).own)], 1
        else:
            return point
        for (position, passes), first, end in spans:
            if first * scale <= consumed <= end * scale:
                return Point(batches.after(position, consumed - first * scale), passes)
        raise ValueError(
            f"consumed={consumed} is not among the {spans[-1].end * scale} that this pass has "
            "given; count what your loop has finished since the current iterator began: samples "
            "for a DistributedShardSampler, and batches otherwise"
        )

    def _after_latest(self) -> Upcoming:
        self.read_sampler_calls()
        return self._after_load if self.latest is None else self.latest.upcoming(self.epoch_was_set)
