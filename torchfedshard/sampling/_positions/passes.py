"""One pass over an epoch, and how passes are counted."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard.sampling._positions.position import Batches, Position


class Passes(NamedTuple):
    """Tells the passes over an epoch apart, so that each gets its own random draws."""

    furthest: int
    """The highest epoch that has begun."""
    repeats: int = 0
    """How many passes have since read that epoch or an earlier one."""

    def after(self, epoch: int) -> "Passes":
        """Count one more pass, over ``epoch``."""
        return Passes(epoch) if epoch > self.furthest else Passes(self.furthest, self.repeats + 1)


class Point(NamedTuple):
    """A position, and the pass that it belongs to."""

    position: Position
    passes: Passes


class Span(NamedTuple):
    """A pass among the steps of its iterator."""

    start: Point
    first: int
    end: int


@dataclass(eq=False)
class Pass:
    start: Position
    passes: Passes
    batches: Batches
    endless: bool = False
    """It is a part of ``forever()``."""
    counter: IntArray = field(default_factory=lambda: np.zeros(1, np.int64))
    """Its one element is the number of steps taken. A native iterator can count there."""
    ended: bool = False
    is_open: bool = False
    """A loop is reading it: its iterator is alive, and has neither ended nor just failed."""
    follows_look: bool = False
    previous: "Pass | None" = None
    """The last pass before it that counts."""
    outer: "Pass | None" = None
    """The pass whose loop was open when it began."""
    earlier: tuple[Span, ...] = ()
    """The last passes that the same endless iterator has ended."""

    @property
    def steps(self) -> int:
        return int(self.counter[0])

    @property
    def took_one(self) -> bool:
        """Whether it has taken one batch out of several."""
        if self.steps > 1 or self.ended or self.endless:
            return False
        return self.steps == 0 or self.batches.steps(Position(self.start.epoch)).longest > 1

    @property
    def is_look(self) -> bool:
        """The next pass undoes a look. Looks in a row count, or they would never move on."""
        return not self.follows_look and self.took_one

    def span(self) -> Span:
        first = self.earlier[-1].end if self.earlier else 0
        return Span(Point(self.start, self.passes), first, first + self.steps)

    def point(self) -> Point:
        if self.ended:
            return Point(Position(self.start.epoch, finished=True), self.passes)
        return Point(self.batches.after(self.start, self.steps), self.passes)
