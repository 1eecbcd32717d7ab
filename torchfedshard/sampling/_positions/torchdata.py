"""What a position needs only for torchdata's ``StatefulDataLoader``."""

from collections.abc import Callable, Mapping

from torchfedshard.sampling._positions.calls import EpochCall
from torchfedshard.sampling._positions.position import Position


class TorchdataRestore:
    """Remembers a sampler's last load, in case it turns out to be torchdata's.

    ``StatefulDataLoader`` differs from a user in two ways:

    - It delays a load until it is next iterated. So a ``set_epoch`` that the user called after the
      load reaches the sampler first, and the load must not cancel it.
    - If it has workers and its saved pass had ended, it reads one pass to the end and throws that
      away. The pass after that must still find the loaded epoch finished.
    """

    def __init__(self) -> None:
        self.cancelled: EpochCall | None = None
        """The call that the last load cancelled."""
        self.is_restoring = False

    def may_discard(self, start: Position) -> bool:
        """Return whether torchdata may throw away the pass that now begins at ``start``."""
        was_restoring, self.is_restoring = self.is_restoring, False
        return was_restoring and (start.finished or start.is_midway)


class TorchdataIterator:
    """Gives a sampler's iterator the two methods that only torchdata calls.

    torchdata loads the iterator's state right after the sampler's, which shows who has loaded it.
    """

    on_restore: Callable[[], None]

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self.on_restore()
