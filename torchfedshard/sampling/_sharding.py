"""All that defines a sampler's epochs. It does not know where anyone stands in them."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np

from torchfedshard._core.lazy import lazy_property
from torchfedshard.sampling._frameworks import refuse_misuse
from torchfedshard.sampling._plan import Chunk, Plan
from torchfedshard.sampling._positions.position import Leg, Position
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._rest import Rest
from torchfedshard.sampling._stages.order import Order
from torchfedshard.sampling._stages.source import Sources, partition_at
from torchfedshard.sampling._stages.split import CHUNK_SIZE
from torchfedshard.sampling._stages.tail import Lengths

_PLAIN_SETTINGS = ("shuffle", "seed", "order", "tail", "offset", "num_padded", "num_samples")


class Sharding:
    """Gives this rank's indices from any position. ``files`` names those of the dataset."""

    def __init__(self, order: Order, files: str) -> None:
        self.order, self.options, self.data = order, order.options, order.draw.data
        self.ranks, self._files = self.data.ranks, files
        self._latest = 0, self._make_plan(0)
        self._rest: tuple[tuple[int, tuple[Leg, ...]], Rest] | None = None

    def without_repeats(self) -> "Sharding":
        """Return the same order under ``tail="uneven"``."""
        order = copy.copy(self.order)
        order.options = copy.copy(self.options)
        order.options.tail = "uneven"
        return Sharding(order, self._files)

    def plan(self, epoch: int) -> Plan:
        if callable(self.data.partition) and epoch != self._latest[0]:
            self._latest = epoch, self._make_plan(epoch)
        return self._latest[1]

    def sources_on(self, epoch: int, world_size: int) -> Sources:
        return self.data.sources(self.plan(epoch).sources.partition, world_size)

    def check(self, epoch: int) -> None:
        """Raise if ``epoch`` cannot be read as intended."""
        self.data.check()
        refuse_misuse(self.ranks)
        self.plan(epoch)

    def lengths(self, start: Position) -> Lengths:
        """Return the lengths of the rest of an epoch."""
        return self._plan_from(start).lengths(start.taken)

    def chunks(self, start: Position) -> Iterator[Chunk]:
        """Yield the rest of an epoch."""
        if start.finished:
            return
        read, total, _ = self.lengths(start)
        for chunk in self._plan_from(start).read(start.epoch, start.taken, read):
            self.data.check_length()
            yield chunk
        for done in range(read, total, CHUNK_SIZE):
            yield np.full(min(CHUNK_SIZE, total - done), self.data.size, dtype=np.int64), None

    def settings(self, epoch: int) -> Settings:
        partition = self.plan(epoch).sources.partition
        fingerprint = None if partition is None else partition.fingerprint
        return self._fixed_settings | {"partition": fingerprint}

    @lazy_property
    def _fixed_settings(self) -> Settings:
        options, blocks = self.options, self.order.blocks
        files = None if self.data.is_local else self._files
        optional: Settings = {"epoch_size": options.epoch_size, "files": files}
        return {
            **{name: getattr(options, name) for name in _PLAIN_SETTINGS},
            "layout": options.layout or "stride",
            "max_repeats": None,
            **self.data.settings(),
            **self.order.draw.settings(),
            **({} if blocks is None else blocks.settings()),
            **{name: value for name, value in optional.items() if value},
        }

    def _plan_from(self, start: Position) -> Plan | Rest:
        start.check_unit(in_batches=False)
        epoch, legs = key = start.epoch, start.legs
        if not legs:
            return self.plan(epoch)
        if self._rest is None or self._rest[0] != key:
            self._rest = key, Rest(self.plan(epoch), partial(self.sources_on, epoch), *key)
        return self._rest[1]

    def _make_plan(self, epoch: int) -> Plan:
        given = self.data.partition
        partition = None if given is None else partition_at(given, epoch)
        return Plan(self.data.sources(partition, self.ranks.world_size), self.order, self.ranks)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_rest": None}  # It holds functions, and can be made again.
