"""Carrying samples between ranks that share no storage."""

from torchfedshard.silo._dataset import ExchangedDataset
from torchfedshard.silo._exchange import exchange_samples
from torchfedshard.silo._open_store import open_store

__all__ = ["ExchangedDataset", "exchange_samples", "open_store"]
