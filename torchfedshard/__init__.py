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
    from torchfedshard.clients._schedule import ClientSchedule, ClientTurn
    from torchfedshard.clients._stacking import CohortStep
    from torchfedshard.datasets._array_dataset import ArrayDataset
    from torchfedshard.datasets._audited import AuditedDataset, AuditReport
    from torchfedshard.datasets._file_dataset import FileDataset
    from torchfedshard.datasets._labels_of import labels_of
    from torchfedshard.datasets._mindrecord_dataset import MindRecordDataset
    from torchfedshard.datasets._padded import PaddedDataset
    from torchfedshard.datasets._transformed import TransformedDataset
    from torchfedshard.images._fuse import fuse
    from torchfedshard.loading._loader import make_loader
    from torchfedshard.loading._shard_loader import ShardLoader
    from torchfedshard.preprocessing._preprocess import preprocess
    from torchfedshard.preprocessing._preprocessed import Preprocessed
    from torchfedshard.sampling._sampler import DistributedShardSampler
    from torchfedshard.sampling._token_sampler import TokenBatchSampler
    from torchfedshard.silo import ExchangedDataset, exchange_samples, open_store
    from torchfedshard.silo._reshuffling.dataset import ReshuffledDataset

__version__ = "0.2.0"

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
    "FileDataset",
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
    "TransformedDataset",
    "exchange_samples",
    "fuse",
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
    "ArrayDataset": "datasets._array_dataset",
    "AuditReport": "datasets._audited",
    "AuditedDataset": "datasets._audited",
    "ClientSchedule": "clients._schedule",
    "ClientTurn": "clients._schedule",
    "CohortStep": "clients._stacking",
    "DistributedShardSampler": "sampling._sampler",
    "ExchangedDataset": "silo",
    "FileDataset": "datasets._file_dataset",
    "MindRecordDataset": "datasets._mindrecord_dataset",
    "PaddedDataset": "datasets._padded",
    "Preprocessed": "preprocessing._preprocessed",
    "ReshuffledDataset": "silo._reshuffling.dataset",
    "ShardLoader": "loading._shard_loader",
    "TokenBatchSampler": "sampling._token_sampler",
    "TransformedDataset": "datasets._transformed",
    "exchange_samples": "silo",
    "fuse": "images._fuse",
    "labels_of": "datasets._labels_of",
    "make_loader": "loading._loader",
    "open_store": "silo",
    "preprocess": "preprocessing._preprocess",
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
