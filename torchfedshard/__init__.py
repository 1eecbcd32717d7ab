"""Exact, reproducible federated sharding, reshuffling and sampling for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

# _core comes first, because it explains a missing extension.
from torchfedshard import _core, partition  # noqa: F401
from torchfedshard._core.cluster_index import ClusterIndex
from torchfedshard.exchange import Exchange
from torchfedshard.partition import Partition

if TYPE_CHECKING:
    from torchfedshard.data._array_dataset import ArrayDataset
    from torchfedshard.data._labels import read_labels
    from torchfedshard.data._loader import make_loader
    from torchfedshard.data._mindrecord import MindRecordDataset
    from torchfedshard.data._padded import PaddedDataset
    from torchfedshard.data._preprocess import preprocess
    from torchfedshard.exchange import plan_exchange
    from torchfedshard.sampling import ClientSchedule, DistributedShardSampler
    from torchfedshard.silo import exchange_samples, open_store

__version__ = "0.1.0"

__all__ = [
    "ArrayDataset",
    "ClientSchedule",
    "ClusterIndex",
    "DistributedShardSampler",
    "Exchange",
    "MindRecordDataset",
    "PaddedDataset",
    "Partition",
    "exchange_samples",
    "make_loader",
    "open_store",
    "partition",
    "plan_exchange",
    "preprocess",
    "read_labels",
]

# Loaded on first use, so that working with labels and partitions does not import torch.
_LAZY_MODULES = {
    "ArrayDataset": "data._array_dataset",
    "ClientSchedule": "sampling",
    "DistributedShardSampler": "sampling",
    "MindRecordDataset": "data._mindrecord",
    "PaddedDataset": "data._padded",
    "exchange_samples": "silo",
    "open_store": "silo",
    "make_loader": "data._loader",
    "preprocess": "data._preprocess",
    "read_labels": "data._labels",
    "plan_exchange": "exchange",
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
