"""Carrying samples between ranks that share no storage."""

from torchfedshard.silo._dataset import ExchangedDataset, open_store
from torchfedshard.silo._exchange import exchange_samples

__all__ = ["ExchangedDataset", "exchange_samples", "open_store"]
