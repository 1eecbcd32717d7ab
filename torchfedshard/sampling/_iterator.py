"""The iterator that a sampler hands to a loader."""

from typing import Any

from torchfedshard import _native
from torchfedshard.sampling._progress import Progress


class IndexIterator(_native.BlockIterator):
    """Yields blocks of indices as Python ints. The position is saved by the sampler, not here."""

    progress: Progress

    # Only torchdata calls these two, which is how the sampler learns that it is being restored.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress.note_torchdata_restore()
