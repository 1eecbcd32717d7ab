"""A sampler's epochs as batches under a budget of tokens."""

from collections.abc import Iterator

import numpy as np

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.draws import shuffled
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._batches import ShardBatches
from torchfedshard.sampling._plan import EpochPlan
from torchfedshard.sampling._positions.position import Position, Segment, Steps
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._sharding import Sharding
from torchfedshard.sampling._stages.order import MAX_LISTED
from torchfedshard.sampling._stages.source import Sources
from torchfedshard.sampling._stages.tail import lengths_of
from torchfedshard.sampling._stages.tokens.packing import Budget
from torchfedshard.sampling._stages.tokens.steps import Queue, RankBatches, TokenSteps


class TokenBatches(ShardBatches):
    """Positions in these count batches. Sample ``i`` has length ``budget.lengths[codes[i]]``."""

    in_batches = True

    def __init__(self, sharding: Sharding, codes: Array, budget: Budget) -> None:
        super().__init__(sharding)
        self.codes, self.budget = codes, budget
        self._packed: dict[tuple[int, int, tuple[Segment, ...]], RankBatches] = {}
        self._check(sharding.plan(0))

    def read(self, start: Position) -> Iterator[IntArray]:
        if not start.finished:
            yield from self._batches(start).from_step(start.taken // self.world_size)

    def steps(self, start: Position) -> Steps:
        batches, taken = self._batches(start), start.taken // self.world_size
        return Steps(max(0, len(batches.starts) - taken), max(0, batches.longest - taken))

    def settings(self, epoch: int) -> Settings:
        return self.sharding.settings(epoch) | self._own_settings

    @lazy_property
    def _own_settings(self) -> Settings:
        lengths, max_tokens, padded = self.budget
        named = self.sharding.data.digest(lengths[self.codes])
        return {"lengths": named, "max_tokens": max_tokens, "padded": padded}

    def _check(self, plan: EpochPlan) -> None:
        """Raise, on every rank alike, if the epochs of ``plan`` cannot be packed."""
        _refuse_too_many(plan)
        lengths, max_tokens, _ = self.budget
        if len(lengths) == 0 or lengths[0] <= max_tokens:
            return
        too_long = np.flatnonzero((lengths > max_tokens)[self.codes])
        if (partition := plan.sources.partition) is not None:
            too_long = too_long[np.isin(too_long, partition.indices)]
        if len(too_long := too_long[plan.order.draw.may_draw(too_long)]):
            longest = too_long[self.codes[too_long].argmin()]
            raise ValueError(
                f"lengths[{longest}] is {lengths[self.codes[longest]]}, more than "
                f"max_tokens={max_tokens}; raise max_tokens, truncate the long samples, or give "
                "them a weight of 0"
            )

    def _lies_beyond(self, position: Position) -> bool:
        return self.steps(position).longest == 0 < position.taken

    def _batches(self, start: Position) -> RankBatches:
        start.check_unit(in_batches=True)
        key = self.sharding.options.seed, start.epoch, start.segments
        if (batches := self._packed.get(key)) is None:
            batches = self._pack(start.epoch, start.segments)
            # Two are kept, since `len` asks for the whole of an epoch while its rest is read.
            self._packed = dict([*self._packed.items(), (key, batches)][-2:])
        return batches

    def _pack(self, epoch: int, segments: tuple[Segment, ...]) -> RankBatches:
        sharding, options = self.sharding, self.sharding.options
        plan = sharding.plan(epoch)
        self._check(plan)
        key = options.key("token batches", epoch if options.shuffle else 0)
        all_sources = [sharding.sources_on(epoch, segment.world_size) for segment in segments] + [
            plan.sources
        ]
        by_source = list(self._read_items(all_sources[0], epoch))
        for change, sources in enumerate(all_sources):
            change_key = derive_key(key, "change", change)
            queues = list(self._queues(sources, by_source, epoch))
            steps = TokenSteps(sources, queues, self.codes, self.budget, options.tail, change_key)
            if change < len(segments):
                unread = np.concatenate(list(steps.unread(segments[change].steps)))
                segments[change].check_unread(len(unread))
                by_source = all_sources[change + 1].deal(shuffled(unread, change_key))

        own = steps.of_rank(sharding.ranks.rank)
        if sharding.data.is_local and self.world_size > 1:
            # The other ranks' lengths are unknown, but no rank has more batches than samples.
            return own._replace(longest=plan.lengths().longest)
        if options.tail == "repeat" and len(own.starts) < own.longest:
            # This rank has no sample to pack, so it repeats from its source.
            indices, starts, ends, _ = (
                self._batches(Position(epoch)) if segments else _first(plan, epoch)
            )
            starts, ends = np.resize(starts, own.longest), np.resize(ends, own.longest)
            return RankBatches(indices, starts, ends, own.longest)
        return own

    def _read_items(self, sources: Sources, epoch: int) -> Iterator[IntArray]:
        """Yield the items that the sampler's ranks read from each source, as far as is known."""
        sharding, order, options = self.sharding, self.sharding.order, self.sharding.options
        sizes = order.draw.sizes(sources)
        longest = lengths_of(0, sizes, sources.readers, options.tail).capped(options.num_samples)[2]
        is_cut_by_rank = options.layout == "block" and options.num_samples is not None
        for number, size in enumerate(sizes.tolist()):
            source = sources.source(number)
            count = longest * source.readers
            if options.tail != "repeat" or count < size + source.readers:
                count = min(count, size)  # Packing evens out a source's ranks without repeats.
            if sharding.data.is_local and number != sharding.ranks.rank:
                count = 0
            if count and (is_cut_by_rank or order.blocks is not None):
                shares = map(order.shares(sources, source, epoch), range(source.readers))
                yield np.concatenate(
                    [
                        own.joined(
                            0, longest if count > size else min(own.positions.length, longest)
                        )
                        for own in shares
                    ]
                )
            else:
                yield order.items(sources, source, epoch, count)

    def _queues(self, sources: Sources, by_source: list[IntArray], epoch: int) -> Iterator[Queue]:
        blocks = self.sharding.order.blocks
        for number, (items, readers) in enumerate(zip(by_source, sources.readers, strict=True)):
            if blocks is None or blocks.are_single:
                yield Queue([items], int(readers))
            else:
                arranged = blocks.arranged(sources, sources.source(number), epoch, items)
                yield from (Queue(arranged.windows(reader), 1) for reader in range(readers))


def _first(plan: EpochPlan, epoch: int) -> RankBatches:
    """Return one batch, of the first sample that the sampler gives this rank."""
    [(places, table)] = plan.read(epoch, 0, 1)
    return RankBatches(places if table is None else table[places], np.array([0]), np.array([1]), 1)


def _refuse_too_many(plan: EpochPlan) -> None:
    ranks = 1 if plan.order.draw.data.is_local else plan.ranks.world_size
    if (draws := plan.lengths().longest * ranks) > MAX_LISTED:
        raise ValueError(
            f"sampler has {draws:,} draws per epoch, and at most 2**31 can be packed; give it a "
            "smaller epoch_size"
        )
