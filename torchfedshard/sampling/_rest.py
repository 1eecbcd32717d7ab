"""The rest of an epoch over a partition, once the number of ranks has changed."""

from collections.abc import Callable, Iterator

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.draws import shuffled
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._epoch import Block, EpochPlan, items_drawn, placeholders
from torchfedshard.sampling._point import Leg
from torchfedshard.sampling._source import Sources
from torchfedshard.sampling._tail import Lengths, lengths_of


class RestPlan:
    """Replays the earlier legs, and gives each unread draw to the ranks that now have its client.

    Its positions count from the last change. ``sources_on`` gives the sources at any world size.
    """

    def __init__(
        self,
        whole: EpochPlan,
        sources_on: Callable[[int], Sources],
        epoch: int,
        legs: tuple[Leg, ...],
    ) -> None:
        self._whole, order = whole, whole.order
        sources = sources_on(legs[0].world_size)
        queues = [
            items_drawn(sources, number, order, epoch, np.arange(draws, dtype=np.int64))
            for number, draws in enumerate(order.draws(sources.sizes).tolist())
        ]
        world_sizes = [leg.world_size for leg in legs[1:]] + [whole.ranks.world_size]
        for change, (leg, world_size) in enumerate(zip(legs, world_sizes, strict=True)):
            unread = leg.unread(
                queue[leg.steps * readers :]
                for queue, readers in zip(queues, sources.readers.tolist(), strict=True)
            )
            if order.options.shuffle:
                unread = shuffled(unread, derive_key(order.options.seed, "rest", epoch, change))
            sources = sources_on(world_size)
            queues = sources.deal(unread)

        number, reader = sources.locate(whole.ranks.rank)
        self._own: IntArray = sources.indices_of(queues[number][reader :: whole.source.readers])
        sizes = np.array([len(queue) for queue in queues], dtype=np.int64)
        self._lengths = lengths_of(len(self._own), sizes, sources.readers, order.options.tail)

    def lengths(self, position: int = 0) -> Lengths:
        return self._lengths.after(position // self._whole.ranks.world_size)

    def blocks(self, epoch: int, position: int, placeholder: int) -> Iterator[Block]:
        """A short rank repeats from its whole source, since it may have nothing unread."""
        world_size = self._whole.ranks.world_size
        steps_taken, (read, total, _) = position // world_size, self.lengths(position)
        yield (own := self._own[steps_taken : steps_taken + read]), None
        repeated = max(0, steps_taken - len(self._own))
        yield from self._whole.read(epoch, repeated * world_size, read - len(own))
        yield from placeholders(total - read, placeholder)
