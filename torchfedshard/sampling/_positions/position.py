"""A position in training, and the protocol of what can be read from one."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol


class Leg(NamedTuple):
    """A part of an epoch that was read on one number of ranks."""

    world_size: int
    steps: int

    def check_unread(self, count: int) -> int:
        """An epoch that goes on after this leg has something left."""
        if count == 0:
            raise ValueError(
                f"state is damaged: {self.steps} steps on {self.world_size} ranks lie beyond the "
                "epoch"
            )
        return count


class Position(NamedTuple):
    """It is the same on all ranks that have taken equally many steps."""

    epoch: int
    taken: int = 0
    """How many indices all ranks together have taken in the epoch, since the last of ``legs``."""
    legs: tuple[Leg, ...] = ()
    """What earlier jobs have read of the epoch, where a count alone cannot say."""
    finished: bool = False
    in_batches: bool = False
    """It counts the batches of a ``TokenBatchSampler``, not indices."""

    @property
    def is_midway(self) -> bool:
        return bool(self.taken or self.legs)

    def check_unit(self, in_batches: bool) -> None:
        if self.is_midway and self.in_batches != in_batches:
            units = "batches, not samples" if self.in_batches else "samples, not batches"
            raise ValueError(
                f"the sampler's position in this epoch counts {units}; once it has a "
                "TokenBatchSampler, read, save and load only through that or its ShardLoader"
            )


class Steps(NamedTuple):
    """How many steps are left of an epoch."""

    own: int
    longest: int


class Batches(Protocol):
    """A rank's batches of indices in all epochs. Reading them changes nothing."""

    size: int
    """How much a step takes on each rank."""
    world_size: int
    in_batches: bool = False

    def read(self, start: Position) -> Iterator[Any]:
        """Yield the rest of an epoch."""

    def steps(self, start: Position) -> Steps:
        """Count what is left from a position that is not finished."""

    def after(self, start: Position, steps: int) -> Position:
        """A short last batch counts as a whole one, so that all ranks reach the same position."""
        if start.finished or steps >= self.steps(start).longest:
            return Position(start.epoch, finished=True)
        taken = start.taken + steps * self.size * self.world_size
        return start._replace(taken=taken, in_batches=self.in_batches)

    def step_at(self, position: Position) -> int:
        """Return how many steps lie behind, so that the rest ends with a whole epoch's last."""
        if not (position.is_midway or position.finished):
            return 0
        whole = self.steps(Position(position.epoch)).longest
        return whole if position.finished else whole - self.steps(position).longest
