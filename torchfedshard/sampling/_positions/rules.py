"""The rules that say where the next pass begins. Each is a pure function.

A *pass* is one iteration over a loader or a sampler. An ``Upcoming`` holds all that earlier events
mean for the next pass, and most rules turn one ``Upcoming`` into another.

| Event or question     | Rule                                          | Function              |
|-----------------------|-----------------------------------------------|-----------------------|
| A loader is built     | It begins at its sampler's last ``set_epoch`` | ``for_new_loader``    |
|                       | or load, and else at epoch 0                  |                       |
| A state is loaded     | The next pass reads the rest of that epoch,   | ``after_load``        |
|                       | or the next epoch if none is left             |                       |
| ... after set_epoch   | The load cancels an unused later epoch        | ``load_cancels``      |
| ``set_epoch(n)``      | The next pass reads epoch n, from the loaded  | ``after_set_epoch``   |
|                       | position if that lies in epoch n              |                       |
| ... before the loaded | n stands for the loaded epoch, n + 1 for the  | ``epoch_meant_by``    |
| epoch                 | one after it, and so on                       |                       |
| A pass takes a batch  | One batch out of several is a peek, unless    | ``is_peek``           |
|                       | the pass before took one batch too            |                       |
| A peek                | The next pass begins where the peek began     | ``after_peek``        |
| ... that goes on      | It gets other draws than the pass beside it   | ``beside``            |
| Any other pass        | The next pass reads the next epoch, or the    | ``after_pass``        |
|                       | same one once ``set_epoch`` has been called   |                       |
| ``forever()``         | It goes on where the last pass stopped        | ``going_on_from``     |
| A pass inside a loop  | Afterwards, the position is the loop's again  | ``returns_to_loop``   |
| ... that must not     | It reads the loop's epoch once more           | ``repeating``         |
| change the epoch      |                                               |                       |
| ``state_dict()``      | It saves the point reached, or the start of   | ``point_to_save``     |
|                       | another epoch that ``set_epoch`` has picked   |                       |

``cursor.py`` applies the rules. ``fabric.py`` and ``torchdata.py`` add what those libraries need.
"""

from typing import NamedTuple

from torchfedshard.sampling._positions.position import Position


class PassCount(NamedTuple):
    """Tells the passes over an epoch apart, so that each gets its own random draws."""

    furthest: int
    """The highest epoch that has begun."""
    repeats: int = 0
    """How many passes have since read that epoch or an earlier one."""

    def after(self, epoch: int) -> "PassCount":
        """Count one more pass, over ``epoch``."""
        if epoch > self.furthest:
            return PassCount(epoch)
        return PassCount(self.furthest, self.repeats + 1)


class Point(NamedTuple):
    """A position, and the pass that it belongs to. A loader's state holds one."""

    position: Position
    passes: PassCount


class Numbering(NamedTuple):
    """The number that ``set_epoch`` was last given, and the epoch that it stood for."""

    number: int
    epoch: int


class Upcoming(NamedTuple):
    """What the events so far mean for the next pass."""

    start: Point
    """Where the next pass begins."""
    counted: PassCount
    """The count of the passes so far, without peeks."""
    loaded: Point | None
    """The loaded point, until a pass has read from there to the end, or has begun elsewhere."""
    numbering: Numbering = Numbering(0, 0)
    has_read: bool = False
    """Whether a pass other than a peek has come since the last load."""
    follows_single_batch: bool = False
    """Whether the last pass took only one batch out of several."""


def after_load(point: Point) -> Upcoming:
    """Forget all earlier passes, and go on from ``point``."""
    return going_on_from(Upcoming(point, point.passes, point), point)


def for_new_loader(origin: Upcoming, last_reader: Upcoming) -> Upcoming:
    """Begin at ``origin``, which only the sampler's ``set_epoch`` and loads have changed.

    Earlier passes do not count, since one rank may have made more of them than the others. Only
    their numbering carries over, for a resumed job that builds a loader for each epoch.
    """
    return origin._replace(numbering=last_reader.numbering, has_read=last_reader.has_read)


def load_cancels(point: Point, number: int) -> bool:
    """Return whether loading ``point`` cancels a ``set_epoch(number)`` that no pass has used.

    The last call wins. A number up to the loaded epoch is kept, since it leads to ``point`` anyway.
    """
    return number > point.position.epoch


def epoch_meant_by(upcoming: Upcoming, number: int) -> int:
    """Return the epoch that ``set_epoch(number)`` picks.

    A resumed job may count its epochs from 0 again. After loading a state from epoch 5, the numbers
    0, 1 and 2 therefore stand for the epochs 5, 6 and 7.
    """
    last = upcoming.numbering
    if upcoming.has_read and last.epoch != last.number and number - last.number in (0, 1):
        return last.epoch + number - last.number
    if upcoming.loaded is not None and number < upcoming.loaded.position.epoch:
        return first_unfinished_epoch(upcoming.loaded.position)
    return number


def after_set_epoch(upcoming: Upcoming, number: int, epoch: int) -> Upcoming:
    """Make ``epoch``, for which ``set_epoch`` was given ``number``, that of the next pass."""
    return upcoming._replace(start=_start_of(upcoming, epoch), numbering=Numbering(number, epoch))


def is_peek(before: Upcoming, took_single_batch: bool) -> bool:
    """Return whether a pass only peeked, as ``next(iter(loader))`` does.

    Only the first of several such passes in a row is a peek. Otherwise a job that takes one step in
    each pass would never reach the next epoch.
    """
    return took_single_batch and not before.follows_single_batch


def after_peek(before: Upcoming) -> Upcoming:
    """Undo a peek that began with ``before``."""
    return before._replace(follows_single_batch=True)


def after_pass(
    before: Upcoming, *, advances: bool, reached_end: bool, took_single_batch: bool
) -> Upcoming:
    """Count a pass that began with ``before``, even if its loop was left early."""
    position, passes = before.start
    loaded = None
    if before.loaded is not None and before.loaded.position == position and not reached_end:
        loaded = Point(position, passes.after(position.epoch))
    after = Upcoming(before.start, passes, loaded, before.numbering, True, took_single_batch)
    return after._replace(start=_start_of(after, position.epoch + advances))


def going_on_from(upcoming: Upcoming, point: Point) -> Upcoming:
    """Begin the next pass at ``point``, or at the next epoch if ``point`` ends its epoch."""
    if point.position.finished:
        epoch = point.position.epoch + 1
        point = Point(Position(epoch), point.passes.after(epoch))
    return upcoming._replace(start=point)


def repeating(upcoming: Upcoming, other: Point) -> Upcoming:
    """Make the next pass read the whole epoch of ``other``, with random draws of its own."""
    epoch = other.position.epoch
    return upcoming._replace(start=Point(Position(epoch), other.passes.after(epoch)))


def beside(before: Upcoming) -> Upcoming:
    """Give new random draws to a pass that goes on after it was mistaken for a peek.

    The pass that began in the meantime has got the same draws, as in ``zip(loader, loader)``.
    """
    position, passes = before.start
    return before._replace(start=Point(position, passes.after(position.epoch)))


def returns_to_loop(num_inner_passes: int) -> bool:
    """Return whether the position goes back to an open loop, after passes that began inside it.

    ``num_inner_passes`` counts those since the loop's last step. After two of them, the "loop" is
    more likely an iterator that was forgotten in a variable.
    """
    return num_inner_passes < 2


def point_to_save(reached: Point, upcoming: Upcoming) -> Point:
    """Return what a state holds between a call of ``set_epoch`` and the next pass."""
    is_same_epoch = upcoming.start.position.epoch == reached.position.epoch
    return reached if is_same_epoch else upcoming.start


def first_unfinished_epoch(position: Position) -> int:
    return position.epoch + position.finished


def _start_of(upcoming: Upcoming, epoch: int) -> Point:
    if upcoming.loaded is not None and upcoming.loaded.position.epoch == epoch:
        return upcoming.loaded
    return Point(Position(epoch), upcoming.counted.after(epoch))


AT_EPOCH_ZERO = after_load(Point(Position(0), PassCount(0)))
"""What a new sampler starts with."""
