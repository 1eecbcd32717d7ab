"""What a position needs only for Lightning Fabric."""

from torchfedshard.sampling._positions.calls import EpochCall
from torchfedshard.sampling._positions.rules import Upcoming, first_unfinished_epoch


class FabricCount:
    """Fabric calls the sampler's ``set_epoch`` before each pass, with its own count of passes.

    That count starts at 0 again in a resumed job, and it includes peeks. Fabric does not identify
    itself, so any caller that passes exactly 0, 1, 2, ... is treated in the same way.
    """

    def __init__(self) -> None:
        self._num_calls = 0

    def call_for(self, number: int) -> EpochCall:
        """Describe a call of the sampler's ``set_epoch``."""
        is_count = number == self._num_calls
        self._num_calls += 1
        return EpochCall(number, is_count=is_count)

    @staticmethod
    def gives_way(call: EpochCall, unused: EpochCall | None) -> bool:
        """Return whether to ignore ``call``, which would undo the user's ``loader.set_epoch``."""
        return call.is_count and unused is not None and unused.on_loader

    @staticmethod
    def resumed_epoch(call: EpochCall, upcoming: Upcoming) -> int | None:
        """Return the loaded epoch if ``call`` is Fabric counting from 0 again in a resumed job.

        Without this, a count of 0 would name a finished epoch 0 and get an empty pass. And a count
        of 1 after a peek would skip the rest of a loaded epoch 0.
        """
        if not call.is_count or upcoming.loaded is None:
            return None
        loaded = upcoming.loaded.position
        has_only_peeked = upcoming.follows_single_batch and not upcoming.has_read
        if call.number == 0 or (has_only_peeked and loaded.is_midway):
            return first_unfinished_epoch(loaded)
        return None
