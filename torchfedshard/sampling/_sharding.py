"""All that defines a sampler's epochs. The position within them is kept elsewhere."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from torchfedshard.sampling._elastic_resume import ElasticRest
from torchfedshard.sampling._misuse_guards import refuse_misuse
from torchfedshard.sampling._plan import EpochPlan, IndexChunk
from torchfedshard.sampling._positions.position import Position, Segment
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._stages.data import Data
from torchfedshard.sampling._stages.draws.base import Draw
from torchfedshard.sampling._stages.options import Options
from torchfedshard.sampling._stages.order import Order
from torchfedshard.sampling._stages.source import Sources, partition_at
from torchfedshard.sampling._stages.split import CHUNK_SIZE
from torchfedshard.sampling._stages.tail import Lengths

_PLAIN_SETTINGS = ("shuffle", "seed", "order", "tail", "offset", "num_padded", "num_samples")


class TurnLabel(NamedTuple):
    """Says whose turn a sampler reads, and the seed of the schedule that made it."""

    client: int
    round: int
    schedule_seed: int


class Sharding:
    """Gives this rank's indices from any position."""

    turn: TurnLabel | None = None
    follows_dataset = False
    """Whether the epochs follow the dataset's length, as those of a loader's default sampler do."""
    adopts_seed = False
    """Whether a loaded state replaces the seed, since the user has not chosen one."""
    is_order_drawn = False
    """Whether this process drew the seed of a shuffle, so that other processes may differ."""

    def __init__(self, order: Order) -> None:
        self._latest: tuple[int, EpochPlan]
        self._rest: tuple[tuple[int, tuple[Segment, ...]], ElasticRest] | None
        self._fixed_settings: Settings | None
        self._define(order)

    def without_repeats(self) -> "Sharding":
        """Return the same order under ``tail="uneven"``."""
        order = copy.copy(self.order)
        order.options = copy.copy(self.options)
        order.options.tail = "uneven"
        return Sharding(order)

    def adopt_seed(self, seed: int) -> None:
        """Change the seed, if the user has not chosen it."""
        if self.adopts_seed and seed != self.options.seed:
            options = copy.copy(self.options)
            options.seed = seed
            self._rebuild_default_order(options)

    def drop_blocks(self) -> None:
        """Shuffle all samples together from now on, and not block by block."""
        order = copy.copy(self.order)
        order.blocks = None
        self._define(order)

    def plan(self, epoch: int) -> EpochPlan:
        if self.follows_dataset and len(self.data.dataset) != self.data.size:
            self._rebuild_default_order(self.options)
        if callable(self.data.partition) and epoch != self._latest[0]:
            self._latest = epoch, self._make_plan(epoch)
        return self._latest[1]

    def sources_on(self, epoch: int, world_size: int) -> Sources:
        return self.data.sources(self.plan(epoch).sources.partition, world_size)

    def check(self, epoch: int) -> None:
        """Raise if ``epoch`` cannot be read as intended."""
        self.plan(epoch)
        self.data.check()
        self.check_framework()

    def check_framework(self) -> None:
        """Raise if the framework that is calling would lose or mismatch samples."""
        refuse_misuse(self.ranks, self.is_order_drawn)

    def lengths(self, start: Position) -> Lengths:
        """Return the lengths of the rest of an epoch."""
        return self._plan_from(start).lengths(start.taken)

    def chunks(self, start: Position) -> Iterator[IndexChunk]:
        """Yield the rest of an epoch."""
        if start.finished:
            return
        read, total, _ = self.lengths(start)
        for chunk in self._plan_from(start).read(start.epoch, start.taken, read):
            if not self.follows_dataset:
                self.data.check_length()
            yield chunk
        for done in range(read, total, CHUNK_SIZE):
            yield np.full(min(CHUNK_SIZE, total - done), self.data.size, dtype=np.int64), None

    def settings(self, epoch: int) -> Settings:
        partition = self.plan(epoch).sources.partition
        if self._fixed_settings is None:
            self._fixed_settings = self._settings_of_all_epochs()
        fingerprint = None if partition is None else partition.fingerprint
        return self._fixed_settings | {"partition": fingerprint}

    def _define(self, order: Order) -> None:
        self.order, self.options, self.data = order, order.options, order.draw.data
        self.ranks = self.data.ranks
        self._latest = 0, self._make_plan(0)
        self._rest = self._fixed_settings = None

    def _rebuild_default_order(self, options: Options) -> None:
        """Define the epochs of a loader's default sampler anew, which has no further option."""
        data = Data(self.data.dataset, self.ranks, options, None, None)
        data.is_split_unasked = self.data.is_split_unasked
        self._define(Order(Draw(data, options)))

    def _settings_of_all_epochs(self) -> Settings:
        options = self.options
        settings: Settings = {name: getattr(options, name) for name in _PLAIN_SETTINGS}
        settings |= {"layout": options.layout or "stride", "max_repeats": None}
        settings |= self.data.settings()
        settings |= self.order.draw.settings()
        if self.order.blocks is not None:
            settings |= self.order.blocks.settings()
        if options.epoch_size is not None:
            settings["epoch_size"] = options.epoch_size
        if self.order.files and not self.data.is_local:
            settings["files"] = self.order.files
        if self.turn is not None:
            settings |= {"client": self.turn.client, "round": self.turn.round}
        return settings

    def _plan_from(self, start: Position) -> EpochPlan | ElasticRest:
        start.check_unit(in_batches=False)
        epoch, segments, whole = start.epoch, start.segments, self.plan(start.epoch)
        if not segments:
            return whole
        if self._rest is None or self._rest[0] != (epoch, segments):
            rest = ElasticRest(whole, partial(self.sources_on, epoch), epoch, segments)
            self._rest = (epoch, segments), rest
        return self._rest[1]

    def _make_plan(self, epoch: int) -> EpochPlan:
        given = self.data.partition
        partition = None if given is None else partition_at(given, epoch)
        return EpochPlan(
            self.data.sources(partition, self.ranks.world_size), self.order, self.ranks
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_rest": None}  # Its functions cannot be pickled.
