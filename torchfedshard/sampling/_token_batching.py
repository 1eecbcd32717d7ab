"""A sampler's epochs as batches under a budget of tokens, from any point."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.draws import shuffled
from torchfedshard._core.grouping import Encoding
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._batching import Steps
from torchfedshard.sampling._epoch import EpochPlan, items_drawn
from torchfedshard.sampling._packing import LIMIT, Budget
from torchfedshard.sampling._point import Leg, ResumePoint
from torchfedshard.sampling._sharding import Sharding
from torchfedshard.sampling._source import Sources
from torchfedshard.sampling._split import slice_of
from torchfedshard.sampling._state import Settings, check_unit, digest
from torchfedshard.sampling._tail import lengths_of
from torchfedshard.sampling._token_steps import RankBatches, TokenSteps

_NONE: IntArray = np.zeros(0, dtype=np.int64)


class TokenBatches:
    """Its positions count the batches that all ranks together have taken."""

    def __init__(
        self, sharding: Sharding, lengths: Encoding, max_tokens: int, padded: bool
    ) -> None:
        self._sharding, self._ranks = sharding, sharding.ranks
        self._lengths, self._codes = lengths.keys[::-1], len(lengths.keys) - 1 - lengths.codes
        # An empty sample counts as one token, or a batch could take any number of them.
        self._budget = Budget(np.maximum(self._lengths.astype(np.int64), 1), max_tokens, padded)
        self._packed: dict[tuple[int, tuple[Leg, ...]], RankBatches] = {}
        _refuse_too_many(sharding.plan(0))

    def read(self, start: ResumePoint) -> Iterator[IntArray]:
        if not start.finished:
            yield from self._batches(start).from_step(start.position // self._ranks.world_size)

    def steps(self, start: ResumePoint) -> Steps:
        batches, taken = self._batches(start), start.position // self._ranks.world_size
        return Steps(max(0, len(batches.starts) - taken), max(0, batches.longest - taken))

    def point_after(self, start: ResumePoint, steps: int) -> ResumePoint:
        if start.finished or steps >= self.steps(start).longest:
            return ResumePoint(start.epoch, finished=True)
        position = start.position + steps * self._ranks.world_size
        return start._replace(position=position, in_batches=True)

    def lies_beyond(self, point: ResumePoint) -> bool:
        return self.steps(point).longest == 0 < point.position

    def settings(self, epoch: int) -> Settings:
        return self._sharding.settings(epoch) | self._own_settings

    @lazy_property
    def _own_settings(self) -> dict[str, Any]:
        lengths = self._sharding.is_local or digest(self._budget.lengths[self._codes])
        _, max_tokens, padded = self._budget
        return {"lengths": lengths, "max_tokens": max_tokens, "padded": padded}

    def _batches(self, start: ResumePoint) -> RankBatches:
        check_unit(start, in_batches=True)
        epoch, legs = start.epoch, start.legs
        if (batches := self._packed.get((epoch, legs))) is None:
            batches = self._pack(epoch, legs)
            # Two are kept, since `len` asks for the whole of an epoch while its rest is read.
            self._packed = dict([*self._packed.items(), ((epoch, legs), batches)][-2:])
        return batches

    def _pack(self, epoch: int, legs: tuple[Leg, ...]) -> RankBatches:
        sharding, options = self._sharding, self._sharding.options
        plan = sharding.plan(epoch)
        _refuse_too_many(plan)
        key = derive_key(options.seed, "token batches", epoch if options.shuffle else 0)
        all_sources = [sharding.sources_on(epoch, leg.world_size) for leg in legs] + [plan.sources]
        queues = self._queues(all_sources[0], epoch)
        for change, sources in enumerate(all_sources):
            change_key = derive_key(key, "change", change)
            steps = TokenSteps(sources, queues, self._codes, self._budget, options.tail, change_key)
            if change < len(legs):
                unread = legs[change].unread(steps.unread(legs[change].steps))
                queues = all_sources[change + 1].deal(shuffled(unread, change_key))

        own = steps.of_rank(self._ranks.rank)
        if sharding.is_local and self._ranks.world_size > 1:
            # The others' lengths are unknown, but no rank has more batches than samples.
            return own._replace(longest=plan.lengths().longest)
        if options.tail == "repeat" and len(own.starts) < own.longest:
            # This rank's clients have nothing unread, so it repeats from their whole epoch.
            indices, starts, ends, _ = self._batches(ResumePoint(epoch))
            starts, ends = np.resize(starts, own.longest), np.resize(ends, own.longest)
            return RankBatches(indices, starts, ends, own.longest)
        return own

    def _queues(self, sources: Sources, epoch: int) -> list[IntArray]:
        """Return the items that the sampler's ranks read from each source, as far as is known."""
        order, options = self._sharding.order, self._sharding.options
        draws = order.draws(sources.sizes)
        longest = lengths_of(0, draws, sources.readers, options.tail).capped(options.num_samples)[2]
        queues = []
        for number, (size, readers) in enumerate(np.stack([draws, sources.readers], 1).tolist()):
            count = longest * readers
            if options.tail != "repeat" or count < size + readers:
                count = min(count, size)  # Such repeats only even out the source's own readers.
            if count == 0 or (self._sharding.is_local and number != self._ranks.rank):
                positions = _NONE
            elif options.layout == "block" and options.num_samples is not None:
                slices = (slice_of(size, readers, r, options, 0) for r in range(readers))
                runs = [own.first + np.arange(min(own.length, longest)) for own in slices]
                positions = np.concatenate(runs, dtype=np.int64)
            else:
                positions = _native.positions(0, 1, size, count)
            queues.append(items_drawn(sources, number, order, epoch, positions))
        return queues


def _refuse_too_many(plan: EpochPlan) -> None:
    ranks = 1 if plan.order.is_local else plan.ranks.world_size
    if (draws := plan.lengths().longest * ranks) > LIMIT:
        raise ValueError(
            f"sampler has {draws:,} draws an epoch, and at most 2**31 can be packed; give it a "
            "smaller epoch_size"
        )
