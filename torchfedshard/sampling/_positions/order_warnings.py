"""Warns when a sampler's passes are probably not the ones that the user meant."""

from torchfedshard._core.warn import warn
from torchfedshard.sampling._positions.passes import Pass
from torchfedshard.sampling._positions.position import Position

_LATE_LOAD = (
    "the state was loaded after the loader's iterator had begun, and that iterator did not go on "
    "from the loaded position; load the state before iter(loader), or use ShardLoader"
)


class OrderWarnings:
    """Watches the passes over one sampler, and warns at most once. It never changes a position."""

    def __init__(self, shuffles: bool) -> None:
        self.shuffles, self._has_warned = shuffles, False
        self._last_read: Pass | None = None
        """The last stock pass that has read its whole epoch, or most of it."""
        self._is_load_late = False
        self._first_passes: list[Pass] = []
        """The first pass of the last two new loaders, since the last ``set_epoch`` or load."""

    def note_call(self) -> None:
        """Note that the user has picked an epoch or a position."""
        self._first_passes = []

    def note_sampler_load(self, position: Position, has_stock_pass: bool) -> None:
        self._is_load_late, self._last_read = has_stock_pass and position.is_midway, None

    def note_new_loader(self, this: Pass) -> None:
        """Note the first pass of one of our training loaders."""
        earlier = [each for each in self._first_passes if each.start.epoch == this.start.epoch]
        self._first_passes = [*earlier[-1:], this]
        is_read = len(earlier) > 1 or not all(each.is_peek for each in earlier)
        if is_read and self.shuffles:
            self._warn_once(
                f"epoch {this.start.epoch} was read twice, in the same order, since each new "
                "loader starts at the sampler's last set_epoch; call the sampler's "
                "set_epoch(epoch) before you build a loader, or keep one loader"
            )

    def note_side_by_side(self, this: Pass) -> None:
        if self.shuffles:
            self._warn_once(
                f"two iterators of one loader are reading epoch {this.start.epoch} in the same "
                "order, as in zip(loader, loader), since the first looked like a peek; for two "
                "orders, build two loaders"
            )

    def note_stock_begin(self, this: Pass, previous: Pass | None) -> None:
        # A loop that counts its steps, as the transformers Trainer does, never ends its pass. Such
        # a pass counts as a read once it has taken half of the epoch. Workers rarely read that far
        # ahead during a peek.
        if previous is not None and not previous.ended and previous.steps:
            doubled = previous.batches.after(previous.start, 2 * previous.steps)
            if doubled.finished:
                self._note_read(previous)
        if self._is_load_late and not (this.start.finished or this.start.is_midway):
            self._warn_once(_LATE_LOAD)
        self._is_load_late = False

    def note_stock_end(self, this: Pass) -> None:
        if self._is_load_late:
            self._warn_once(_LATE_LOAD)
        elif this.steps:
            self._note_read(this)

    def _note_read(self, this: Pass) -> None:
        before, self._last_read = self._last_read, this
        if before is None or before is this or before.ended != this.ended:
            return
        if before.start.epoch != this.start.epoch:
            return
        if before.start.is_midway and not this.start.is_midway:
            self._warn_once(
                f"epoch {this.start.epoch} was read from its beginning, since an earlier "
                "iterator, such as that of next(iter(loader)), used up the loaded position; "
                "load the state just before the loop, or use ShardLoader"
            )
        elif self.shuffles:
            self._warn_once(
                f"epoch {this.start.epoch} was read twice, in the same order; call "
                "set_epoch(epoch) before each epoch, or use ShardLoader"
            )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)
