"""A sampler's epochs as batches, and the saving and loading of a position in them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.grouping import gather
from torchfedshard.sampling._positions.position import Batches, Position, Steps
from torchfedshard.sampling._positions.state import Settings, read_state, write_state
from torchfedshard.sampling._sharding import Sharding


class ShardBatches(Batches):
    """The batches of torch's ``BatchSampler``, as arrays. A sampler's own steps have size 1."""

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

    def loaded(self, state: Mapping[str, Any], least_epoch: int) -> Position:
        options = self.sharding.options
        # An evaluation loader ignores the default tail of its sampler.
        if options.is_tail_default and isinstance(state, Mapping):
            is_default = isinstance(tail := state.get("tail"), str) and tail == "repeat"
            state = {**state, "tail": options.tail} if is_default else state
        position = read_state(state, self.settings, self.world_size, least_epoch)
        if position.is_midway and self._lies_beyond(position):
            raise ValueError(f"state is damaged: position {position.taken} lies beyond the epoch")
        return position

    def _lies_beyond(self, position: Position) -> bool:
        """On other ranks, ``tail="drop"`` can leave nothing of a rest that is not empty."""
        sizes = self.sharding.plan(position.epoch).sizes
        if len(sizes) == 1 and not position.legs:
            return position.taken >= int(sizes[0])
        return self.sharding.lengths(position).longest == 0 < position.taken
