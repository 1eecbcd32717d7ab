"""Exact, reproducible federated sharding, reshuffling and sampling for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

# _core comes first, because it explains a missing extension.
from torchfedshard import _core, partition  # noqa: F401
from torchfedshard._core.cluster_index import ClusterIndex
from torchfedshard.exchange import Exchange, plan_exchange
from torchfedshard.exchange._reshuffle import Reshuffle
from torchfedshard.partition import Partition
from torchfedshard.partition._report import Spread, Summary

if TYPE_CHECKING:
    from torchfedshard._formats.labels.read import read_labels
    from torchfedshard.data._array_dataset import ArrayDataset
    from torchfedshard.data._audited import AuditedDataset, AuditReport
    from torchfedshard.data._labels_of import labels_of
    from torchfedshard.data._loading.loader import make_loader
    from torchfedshard.data._loading.shard_loader import ShardLoader
    from torchfedshard.data._mindrecord_dataset import MindRecordDataset
    from torchfedshard.data._padded import PaddedDataset
    from torchfedshard.data._preprocessing.preprocess import preprocess
    from torchfedshard.data._preprocessing.preprocessed import Preprocessed
    from torchfedshard.sampling import (
        ClientSchedule,
        ClientTurn,
        CohortStep,
        DistributedShardSampler,
        TokenBatchSampler,
    )
    from torchfedshard.silo import ExchangedDataset, exchange_samples, open_store
    from torchfedshard.silo._reshuffling.dataset import ReshuffledDataset

__version__ = "0.1.0"

__all__ = [
    "ArrayDataset",
    "AuditReport",
    "AuditedDataset",
    "ClientSchedule",
    "ClientTurn",
    "ClusterIndex",
    "CohortStep",
    "DistributedShardSampler",
    "Exchange",
    "ExchangedDataset",
    "MindRecordDataset",
    "PaddedDataset",
    "Partition",
    "Preprocessed",
    "Reshuffle",
    "ReshuffledDataset",
    "ShardLoader",
    "Spread",
    "Summary",
    "TokenBatchSampler",
    "exchange_samples",
    "labels_of",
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
    "AuditReport": "data._audited",
    "AuditedDataset": "data._audited",
    "ClientSchedule": "sampling",
    "ClientTurn": "sampling",
    "CohortStep": "sampling",
    "DistributedShardSampler": "sampling",
    "ExchangedDataset": "silo",
    "MindRecordDataset": "data._mindrecord_dataset",
    "PaddedDataset": "data._padded",
    "Preprocessed": "data._preprocessing.preprocessed",
    "ReshuffledDataset": "silo._reshuffling.dataset",
    "ShardLoader": "data._loading.shard_loader",
    "TokenBatchSampler": "sampling",
    "exchange_samples": "silo",
    "labels_of": "data._labels_of",
    "make_loader": "data._loading.loader",
    "open_store": "silo",
    "preprocess": "data._preprocessing.preprocess",
    "read_labels": "_formats.labels.read",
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
