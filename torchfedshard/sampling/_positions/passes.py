"""One pass over an epoch, and how far it has got."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard.sampling._positions import rules
from torchfedshard.sampling._positions.calls import EpochCall
from torchfedshard.sampling._positions.position import Batches, Position
from torchfedshard.sampling._positions.rules import PassCount, Point, Upcoming


class Span(NamedTuple):
    """A pass that took the steps from ``first`` to ``end`` of its iterator."""

    start: Point
    first: int
    end: int


@dataclass(eq=False)
class Pass:
    """One iteration over an epoch. Its iterator updates ``counter``, ``ended`` and ``is_open``."""

    before: Upcoming
    """What the pass began with."""
    batches: Batches
    kind: Literal["loop", "endless", "stock"]
    """A loop over our loader, an epoch of ``forever()``, or another loader's use of the sampler.

    Another loader reads ahead by an unknown number of steps, and never moves to a new epoch.
    """
    counter: IntArray = field(default_factory=lambda: np.zeros(1, np.int64))
    """Its one element is the number of steps taken. A native iterator can count there."""
    ended: bool = False
    is_open: bool = False
    """Whether our loader's iterator is alive, and has neither ended nor just failed."""
    call: EpochCall | None = None
    """The last call of ``set_epoch`` before the pass began."""
    earlier: tuple[Span, ...] = ()
    """The last passes that the same endless iterator has ended."""

    @property
    def start(self) -> Position:
        return self.before.start.position

    @property
    def passes(self) -> PassCount:
        return self.before.start.passes

    @property
    def steps(self) -> int:
        return int(self.counter[0])

    @property
    def took_single_batch(self) -> bool:
        """Whether a loop has taken at most one batch of an epoch that has several."""
        if self.steps > 1 or self.ended or self.kind != "loop":
            return False
        return self.steps == 0 or self.batches.steps(Position(self.start.epoch)).longest > 1

    @property
    def is_peek(self) -> bool:
        return rules.is_peek(self.before, self.took_single_batch)

    def point(self) -> Point:
        """Return the point after the steps so far."""
        if self.ended:
            return Point(Position(self.start.epoch, finished=True), self.passes)
        return Point(self.batches.after(self.start, self.steps), self.passes)

    def upcoming(self, epoch_was_set: bool) -> Upcoming:
        """Return what the next pass begins with, if this one takes no further step."""
        if self.is_peek:
            return rules.after_peek(self.before)
        is_stock = self.kind == "stock"
        return rules.after_pass(
            self.before,
            advances=not (is_stock or epoch_was_set),
            reached_end=self.ended if is_stock else self.point().position.finished,
            took_single_batch=self.took_single_batch,
        )

    def span(self) -> Span:
        first = self.earlier[-1].end if self.earlier else 0
        return Span(self.before.start, first, first + self.steps)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"is_open": False}  # A copy has no iterator.
