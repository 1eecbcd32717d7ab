"""``epoch_size=`` alone: each epoch takes the next stretch of an endless round of the samples."""

from typing import ClassVar

from torchfedshard import _native
from torchfedshard.sampling._orders.base import Order, Step
from torchfedshard.sampling._source import Source


class SizedOrder(Order):
    keyword = "epoch_size"
    conflicts: ClassVar = {
        "num_padded": "both set the length of an epoch",
        "order": "only the native order can draw another number of samples",
    }

    def steps(self, source: Source, epoch: int) -> list[Step]:
        size, first = source.size, epoch * self.size(source) % source.size
        steps = super().steps(source, epoch)
        steps.append(lambda block: (block + (first - size)) % size)  # In range at any size.
        # Which samples share an epoch matters only if some are drawn more often than others.
        if self.options.shuffle and self.size(source) % size:
            steps.append(_native.Permutation(size, self.key("round", source, 0)).apply)
        return steps
