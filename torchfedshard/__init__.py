"""Exact, reproducible federated sharding, reshuffling and sampling for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from torchfedshard import partition
from torchfedshard._core.cluster_index import ClusterIndex
from torchfedshard.exchange import Exchange
from torchfedshard.partition import Partition

if TYPE_CHECKING:
    from torchfedshard.data._padded import PaddedDataset
    from torchfedshard.sampling import ClientSchedule, DistributedShardSampler

__version__ = "0.1.0"

__all__ = [
    "ClientSchedule",
    "ClusterIndex",
    "DistributedShardSampler",
    "Exchange",
    "PaddedDataset",
    "Partition",
    "partition",
]

# Loaded on first use, so that working with labels and partitions does not import torch.
_LAZY_MODULES = {
    "ClientSchedule": "sampling",
    "DistributedShardSampler": "sampling",
    "PaddedDataset": "data._padded",
}

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
