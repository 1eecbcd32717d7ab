"""What a sampler and the loaders over it tell each other about their positions."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchfedshard._core.arrays import IntArray
from torchfedshard.sampling._positions import rules
from torchfedshard.sampling._positions.calls import EpochCall, SamplerCalls
from torchfedshard.sampling._positions.cursor import Cursor
from torchfedshard.sampling._positions.fabric import FabricCount
from torchfedshard.sampling._positions.order_warnings import OrderWarnings
from torchfedshard.sampling._positions.passes import Pass
from torchfedshard.sampling._positions.position import Batches, Position
from torchfedshard.sampling._positions.rules import PassCount, Point
from torchfedshard.sampling._positions.torchdata import TorchdataRestore


class Tracker:
    """A sampler has one tracker, which its loaders share.

    The sampler records its calls of ``set_epoch`` and its loads here, and each cursor reads them
    from here. In return, a loader leaves its cursor here whenever it moves, so that the sampler's
    ``epoch`` and ``state_dict`` describe the last position read, also once the loader is gone.
    """

    def __init__(self, shuffles: bool) -> None:
        self.undisturbed: Pass | None = None
        """The pass that took the last step, unless anything else has happened since."""
        self._calls = SamplerCalls()
        self._origin = Cursor(self._calls)
        """Where a new loader begins. No pass moves this cursor."""
        self._stock = Cursor(self._calls)
        """The cursor of all loaders that are not ours."""
        self._last_moved = self._stock
        self._interrupted: Cursor | None = None
        """A cursor whose loop was open when another one moved."""
        self._num_inner_passes = 0
        """How many passes other cursors have begun since that loop's last step."""
        self._has_training_loader = False
        self._warnings = OrderWarnings(shuffles)
        self._fabric, self._torchdata = FabricCount(), TorchdataRestore()

    @property
    def reported(self) -> Cursor:
        """The cursor whose epoch and state the sampler reports.

        That is normally the cursor that moved last. But if that cursor only moved inside another
        loader's loop, and has stopped reading, the outer loop's cursor is reported.
        """
        cursor, interrupted = self._last_moved, self._interrupted
        if interrupted is None or interrupted.open_loop() is None:
            return cursor
        latest = cursor.latest
        if latest is not None and (latest.is_open or (latest.kind == "stock" and not latest.ended)):
            return cursor
        return interrupted if rules.returns_to_loop(self._num_inner_passes) else cursor

    def copy(self) -> "Tracker":
        duplicate = Tracker(self._warnings.shuffles)
        duplicate._origin = self._origin.for_copied_sampler(duplicate._calls)
        duplicate._stock = self.reported.for_copied_sampler(duplicate._calls)
        duplicate._last_moved = duplicate._stock
        return duplicate

    # The sampler's side

    def set_epoch(self, number: int) -> None:
        """Pick the epoch of every cursor's next pass."""
        self._record(self._fabric.call_for(number))

    def load(self, position: Position) -> None:
        """Move every cursor to ``position``."""
        point, call = Point(position, PassCount(position.epoch)), self._stock.unused_call()
        is_cancelled = call is not None and rules.load_cancels(point, call.number)
        self._torchdata.cancelled = call if is_cancelled else None
        self._warnings.note_sampler_load(position, self._stock.latest is not None)
        self._record(point)

    def note_torchdata_restore(self) -> None:
        """Note that the last load came from torchdata, which had delayed it."""
        self._torchdata.is_restoring = True
        if self._torchdata.cancelled is not None:
            self._record(self._torchdata.cancelled)

    @contextmanager
    def stock_pass(self, batches: Batches, counter: IntArray) -> Iterator[Position]:
        """Yield where a pass over the sampler itself begins. It counts its steps in ``counter``."""
        cursor = self._stock
        if (reported := self.reported) is not cursor:
            cursor.set_epoch(EpochCall(reported.epoch))
        call = cursor.unused_call()
        this = Pass(cursor.upcoming(), batches, "stock", counter)
        may_be_discarded = self._torchdata.may_discard(this.start)
        self._warnings.note_stock_begin(this, cursor.latest)
        self.begin(cursor, this)

        yield this.start
        this.ended = True
        if may_be_discarded and this is cursor.current:
            cursor.load(this.point())
            if cursor.unused_call() is None and call and call.number == this.start.epoch:
                cursor.set_epoch(call)
        else:
            self._warnings.note_stock_end(this)

    # A loader's side

    def new_cursor(self, *, trains: bool) -> Cursor:
        """Return the cursor of a new loader."""
        cursor = self._origin.for_new_loader(self.reported, trains=trains)
        if trains:
            self._has_training_loader = True
            self._note_move(cursor)
        return cursor

    def set_loader_epoch(self, cursor: Cursor, number: int) -> None:
        """Pick the epoch of one loader's next pass, and that of loaders that are built later."""
        self._origin.set_epoch(EpochCall(number))
        cursor.set_epoch(EpochCall(number, on_loader=True))
        self._warnings.note_call()
        self._note_move(cursor)

    def load_loader(self, cursor: Cursor, point: Point) -> None:
        """Move one loader to ``point``."""
        cursor.load(point)
        self._warnings.note_call()
        self._note_move(cursor)
        if cursor is self._last_moved:
            self._interrupted = None

    def begin(self, cursor: Cursor, this: Pass) -> None:
        """Note that a pass begins."""
        if cursor.role == "training" and cursor.latest is None:
            self._warnings.note_new_loader(this)
        cursor.begin(this)
        self._note_move(cursor)
        self._num_inner_passes += cursor is self._last_moved

    def count_beside(self, cursor: Cursor, this: Pass) -> None:
        """Note that ``this`` goes on beside a later pass, which took it for a peek."""
        this.before = rules.beside(this.before)
        if not cursor.epoch_was_set:
            self._warnings.note_side_by_side(this)

    def resume(self, cursor: Cursor, this: Pass) -> None:
        """Note that ``this`` takes its loader's next step."""
        cursor.resume(this)
        self._note_move(cursor)
        self.undisturbed = this

    def _record(self, call: EpochCall | Point) -> None:
        self._calls.add(call)
        self._warnings.note_call()
        self.undisturbed = None

    def _note_move(self, cursor: Cursor) -> None:
        self.undisturbed = None
        # Evaluating over the training sampler must not change what a checkpoint says.
        if cursor is self._last_moved or (
            cursor.role == "evaluation" and self._has_training_loader
        ):
            return
        if self._last_moved.open_loop() is not None:
            self._interrupted, self._num_inner_passes = self._last_moved, 0
        self._last_moved = cursor
