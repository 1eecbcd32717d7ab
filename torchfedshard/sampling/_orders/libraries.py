"""The shuffles of torch and MindSpore. Both add the epoch to the seed, so these do too."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from torchfedshard import _native
from torchfedshard.sampling._orders.base import Order, Step
from torchfedshard.sampling._source import Source, Sources

_MINDSPORE_MAX_SIZE = 2**31 - 3


class TorchOrder(Order):
    @classmethod
    def is_asked_for(cls, keywords: Mapping[str, Any]) -> bool:
        return bool(keywords["order"] == "torch")

    def shuffle(self, source: Source, epoch: int) -> Step:
        generator = torch.Generator(device="cpu").manual_seed((self.options.seed + epoch) % 2**64)
        table = torch.randperm(source.size, generator=generator, device="cpu").numpy()
        return partial(_native.gather, table, threads=1)


class MindSporeOrder(Order):
    @classmethod
    def is_asked_for(cls, keywords: Mapping[str, Any]) -> bool:
        return bool(keywords["order"] == "mindspore")

    def check(self, sources: Sources) -> None:
        if self.options.shuffle and sources.sizes.max() > _MINDSPORE_MAX_SIZE:
            raise ValueError(
                f"order='mindspore' shuffles at most {_MINDSPORE_MAX_SIZE} samples, not "
                f"{sources.sizes.max()}; use order='native'"
            )

    def shuffle(self, source: Source, epoch: int) -> Step:
        table = _native.mindspore_order(source.size, (self.options.seed + epoch + 1) % 2**32)
        return partial(_native.gather, table, threads=1)
