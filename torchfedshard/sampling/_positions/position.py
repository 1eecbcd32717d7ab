"""A position in training, and the protocol of what can be read from one."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol


class Segment(NamedTuple):
    """A part of an epoch that an earlier job read, on its number of ranks."""

    world_size: int
    steps: int

    def check_unread(self, count: int) -> int:
        """Return ``count``, the draws left after this segment, or raise if there are none."""
        if count == 0:
            raise ValueError(
                f"state is damaged: {self.steps} steps on {self.world_size} ranks lie beyond the "
                "epoch"
            )
        return count


class Position(NamedTuple):
    """A place in an epoch, which is the same on all ranks that have taken equally many steps."""

    epoch: int
    taken: int = 0
    """How many indices all ranks together have taken in the epoch, after the last segment."""
    segments: tuple[Segment, ...] = ()
    """What jobs with other numbers of ranks read of the epoch, if ``taken`` cannot express it."""
    finished: bool = False
    in_batches: bool = False
    """Whether ``taken`` counts the batches of a ``TokenBatchSampler`` instead of indices."""

    @property
    def is_midway(self) -> bool:
        return bool(self.taken or self.segments)

    def check_unit(self, in_batches: bool) -> None:
        """Raise if the position counts batches and its reader counts indices, or the reverse."""
        if self.is_midway and self.in_batches != in_batches:
            units = "batches, not samples" if self.in_batches else "samples, not batches"
            raise ValueError(
                f"the sampler's position in this epoch counts {units}; once a sampler has a "
                "TokenBatchSampler, read, save and load only through that TokenBatchSampler or "
                "its ShardLoader"
            )


class Steps(NamedTuple):
    """How many steps are left of an epoch, on this rank and on the rank with the most."""

    own: int
    longest: int


class Batches(Protocol):
    """A rank's batches of indices in all epochs. Reading them changes nothing."""

    size: int
    """How far one rank's step advances ``Position.taken``."""
    world_size: int
    in_batches: bool = False

    def read(self, start: Position) -> Iterator[Any]:
        """Yield the rest of an epoch. A sampler of the user's may yield any kind of key."""

    def steps(self, start: Position) -> Steps:
        """Count what is left from a position that is not finished."""

    def after(self, start: Position, steps: int) -> Position:
        """Return the position ``steps`` after ``start``.

        A short last batch counts as a whole one, so that all ranks reach the same position.
        """
        if start.finished or steps >= self.steps(start).longest:
            return Position(start.epoch, finished=True)
        taken = start.taken + steps * self.size * self.world_size
        return start._replace(taken=taken, in_batches=self.in_batches)

    def step_at(self, position: Position) -> int:
        """Return the number of the step at ``position``.

        Steps are counted back from the epoch's end, so the last step has the same number in a
        resumed epoch as in an unbroken one, also on another number of ranks.
        """
        if not (position.is_midway or position.finished):
            return 0
        whole = self.steps(Position(position.epoch)).longest
        return whole if position.finished else whole - self.steps(position).longest
