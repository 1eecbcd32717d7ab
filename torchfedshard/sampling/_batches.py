"""A sampler's epochs as batches, and the saving and loading of a position in them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.grouping import gather
from torchfedshard._core.seeds import as_seed
from torchfedshard.sampling._positions.position import Batches, Position, Steps
from torchfedshard.sampling._positions.state import Settings, State, read_state, write_state
from torchfedshard.sampling._sharding import Sharding


class ShardBatches(Batches):
    """The batches of torch's ``BatchSampler``, as arrays. A bare sampler has batches of 1."""

    def __init__(self, sharding: Sharding, size: int = 1, drop_last: bool = False) -> None:
        self.sharding, self.size, self._drop_last = sharding, size, drop_last
        self.world_size = sharding.ranks.world_size

    def read(self, start: Position) -> Iterator[IntArray]:
        pending, count = [], 0
        for places, table in self.sharding.chunks(start):
            pending.append(places if table is None else gather(table, places))
            count += len(places)
            if count >= self.size:
                indices, count = np.concatenate(pending), count % self.size
                whole = len(indices) - count
                pending = [indices[whole:]]
                yield from indices[:whole].reshape(-1, self.size)
        if count and not self._drop_last:
            yield np.concatenate(pending)

    def steps(self, start: Position) -> Steps:
        _, own, longest = self.sharding.lengths(start)
        slack = 0 if self._drop_last else self.size - 1
        return Steps((own + slack) // self.size, (longest + slack) // self.size)

    def settings(self, epoch: int) -> Settings:
        return self.sharding.settings(epoch)

    def saved(self, position: Position) -> dict[str, Any]:
        return write_state(position, self.world_size, self.settings(position.epoch))

    def load(self, state: State) -> Position:
        """Return the position in ``state``, and adopt its seed if the user has not chosen one."""
        sharding, adopted = self.sharding, {}
        if isinstance(state, Mapping):
            # An evaluation loader has replaced the default tail of its sampler.
            is_default = isinstance(tail := state.get("tail"), str) and tail == "repeat"
            if is_default and sharding.options.is_tail_default:
                state = {**state, "tail": sharding.options.tail}
            if sharding.adopts_seed and "seed" in state:
                adopted["seed"] = as_seed(state["seed"])
        # Release 0.1.0 shuffled a silo's dataset in full, and its states go on in that order.
        drops_blocks = sharding.order.has_silo_blocks and "blocks" not in state

        def settings_at(epoch: int) -> Settings:
            dropped = ("blocks", "block_window") if drops_blocks else ()
            settings = self.settings(epoch) | adopted
            return {name: value for name, value in settings.items() if name not in dropped}

        position = read_state(state, settings_at, self.world_size)
        if position.is_midway and self._lies_beyond(position):
            raise ValueError(f"state is damaged: position {position.taken} lies beyond the epoch")
        if adopted:
            sharding.adopt_seed(adopted["seed"])
        if drops_blocks:
            sharding.drop_blocks()
        return position

    def _lies_beyond(self, position: Position) -> bool:
        """Return whether ``position`` lies past the end of its epoch.

        Having no steps left does not show that. On another number of ranks, ``tail="drop"`` may
        drop all the samples that were left.
        """
        sizes = self.sharding.plan(position.epoch).sizes
        if len(sizes) == 1 and not position.segments:
            return position.taken >= int(sizes[0])
        return self.sharding.lengths(position).longest == 0 < position.taken
