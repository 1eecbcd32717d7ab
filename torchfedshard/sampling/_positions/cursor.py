"""The owner of a position. Each loader has one, and a sampler has one for other loaders."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torchfedshard._core.arguments import as_int
from torchfedshard.sampling._positions.passes import Pass, Passes, Point, Span
from torchfedshard.sampling._positions.position import Batches, Position


class Request(NamedTuple):
    """A call of ``set_epoch`` that no pass has used yet."""

    number: int
    on_loader: bool = False
    is_count: bool = False
    """The sampler has been given 0, 1, 2, ..., as by a framework that counts its passes."""


class Cursors:
    """The cursors over one sampler, for as long as their loaders live."""

    def __init__(self) -> None:
        self._by_last_move: WeakKeyDictionary[Cursor, None] = WeakKeyDictionary()

    def all(self) -> list["Cursor"]:
        """The one that moved last comes last."""
        return list(self._by_last_move)

    def note_move(self, cursor: "Cursor") -> None:
        self._by_last_move.pop(cursor, None)
        self._by_last_move[cursor] = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, ()  # Each cursor that is copied too adds itself.


class Cursor:
    """Frameworks load and set the epoch in either order, so both count when a pass begins."""

    advances = True
    """Each pass reads a new epoch, until ``set_epoch`` is called."""

    def __init__(self, cursors: Cursors) -> None:
        self.cursors, self.is_steered, self.num_loads = cursors, False, 0
        self.request: Request | None = None
        self.latest: Pass | None = None
        """The pass that took the last step, since the last load."""
        self.unchanged: Pass | None = None
        """That pass, if nothing else has happened since. Its next step needs no further check."""
        self._loaded = Point(Position(0), Passes(0))
        self._number = self._shift = 0
        cursors.note_move(self)

    def set_epoch(self, request: Request) -> None:
        # Fabric sets its count just before the pass, which must not undo the user's choice.
        if not (request.is_count and self.request is not None and self.request.on_loader):
            self.request = request
        self.is_steered, self.unchanged = True, None

    def load(self, point: Point) -> None:
        self._loaded, self._shift, self.latest, self.unchanged = point, 0, None, None
        self.num_loads += 1

    @property
    def least_epoch(self) -> int:
        """A state of an earlier epoch is not used."""
        return 0 if self.request is None else self.request.number

    @property
    def current(self) -> Pass | None:
        """The pass that the position follows. One inside a loop hands back to that loop."""
        latest = self.latest
        if latest is None or latest.is_open or latest.outer is None or not latest.outer.is_open:
            return latest
        # After several long passes, the outer iterator is rather a forgotten one.
        return latest.outer if latest.steps <= 1 or latest.previous is latest.outer else latest

    def running(self) -> Pass | None:
        """Return the pass that is read on, or ``None`` if a new one comes next."""
        current = self.current
        if current is None or self.request is not None:
            return None
        goes_on = current.endless and not current.point().position.finished
        return current if current.is_open or goes_on else None

    def enclosing(self) -> Pass | None:
        """Return the pass within whose loop a new one would begin."""
        running = self.running()
        return running if running is not None and running.is_open and not running.is_look else None

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or else that of the next pass."""
        running = self.running()
        return (self.upcoming().position if running is None else running.start).epoch

    def point(self) -> Point:
        """Return where training stands."""
        current = self.current
        if self.request is not None and (current is None or current.endless or not current.is_open):
            upcoming, now = self.upcoming(), self._loaded if current is None else current.point()
            return now if upcoming.position.epoch == now.position.epoch else upcoming
        return self._loaded if current is None else current.point()

    def point_after(self, consumed: Any, batches: Batches) -> Point:
        """Return the point after ``consumed`` steps of ``batches`` by the current iterator."""
        point, current = self.point(), self.current
        if consumed is None:
            return point
        consumed = as_int(consumed, "consumed")
        if current is not None and point.position.epoch == current.start.epoch:
            spans, scale = [*current.earlier, current.span()], current.batches.size // batches.size
        elif consumed:
            start = self.upcoming()
            spans, scale = [Span(start, 0, batches.steps(start.position).own)], 1
        else:
            return point
        for (position, passes), first, end in spans:
            if first * scale <= consumed <= end * scale:
                return Point(batches.after(position, consumed - first * scale), passes)
        raise ValueError(
            f"consumed={consumed} is not among the {spans[-1].end * scale} that this pass has "
            "given; count what was finished since the current iterator began: samples for a "
            "DistributedShardSampler, and batches otherwise"
        )

    def upcoming(self, endless: bool = False) -> Point:
        """Return where the next pass begins."""
        latest, (loaded, loaded_passes) = self.latest, self._loaded
        read = latest.previous if latest is not None and latest.is_look else latest
        # A loaded position holds until a pass has read all from there, or has gone elsewhere.
        is_held = read is None or (read.start == loaded and not (read.ended and read.steps))
        if self.request is not None:
            epoch = self._epoch_for(self.request, read, is_held)
        elif latest is None:
            epoch = loaded.epoch + loaded.finished
        elif endless and (current := self.current) is not None and not current.is_look:
            position, passes = point = current.point()
            if not position.finished:
                return point
            return Point(Position(position.epoch + 1), passes.after(position.epoch + 1))
        elif latest.is_look:
            return Point(latest.start, latest.passes)
        else:
            epoch = latest.start.epoch + (self.advances and not self.is_steered)

        resumes = is_held and epoch == loaded.epoch and not (loaded.finished and not self.request)
        position = loaded if resumes else Position(epoch)
        if resumes and (read is None or loaded.finished):
            return self._loaded
        return Point(position, (loaded_passes if read is None else read.passes).after(epoch))

    def begin(self, this: Pass) -> None:
        """Make ``this``, which starts at the upcoming point, the pass that is read."""
        latest, this.outer = self.latest, None if this.endless else self.enclosing()
        if latest is not None:
            this.previous, this.follows_look = latest, latest.took_one
            if latest.is_look:
                this.previous = latest.previous
        for earlier in (this.previous, this.outer):  # Or each pass would keep all before it.
            if earlier is not None:
                earlier.previous, earlier.outer, earlier.follows_look = None, None, True
        if self.request is not None:
            self._number, self._shift = self.request.number, this.start.epoch - self.request.number
        self.request = None
        self.resume(this)

    def resume(self, this: Pass) -> None:
        self.latest = self.unchanged = this
        self.cursors.note_move(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.cursors.note_move(self)

    def _epoch_for(self, request: Request, read: Pass | None, is_held: bool) -> int:
        """A caller that reads a loaded epoch under an earlier number counts from its own start."""
        number, loaded = request.number, self._loaded.position
        if read is not None and self._shift and number - self._number in (0, 1):
            return number + self._shift
        # Such a count has restarted with the job, and may have counted a look.
        was_looked_at = read is None and self.latest is not None and loaded.is_midway
        has_restarted = request.is_count and (number == 0 or was_looked_at)
        if is_held and (number < loaded.epoch or has_restarted):
            return loaded.epoch + loaded.finished
        return number
