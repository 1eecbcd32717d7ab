"""The iterator that a sampler class_sets to a loader."""

from typing import Any

from torchfedshard import _native
from torchfedshard.sampling._tracker import EpochTracker


class IndexIterator(_native.BlockIterator):
    """Yields blocks of indices as Python ints. The position is saved by the sampler, not here."""

    tracker: EpochTracker

    # Only torchdata calls these two, which is how the sampler learns that it is being restored.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tracker.note_torchdata_restore()
