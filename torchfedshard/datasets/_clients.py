"""Marks the datasets that hold one client's samples, which a sampler must not split unasked."""

from typing import Any

from torchfedshard._core.wrappers import datasets_within
from torchfedshard.datasets._array_dataset import ArrayDataset

_MARK = "_client_number"


def as_client_dataset(dataset: ArrayDataset, client: int) -> ArrayDataset:
    setattr(dataset, _MARK, client)
    return dataset


def holds_one_client(dataset: Any) -> bool:
    within = datasets_within(dataset, stop=lambda each: isinstance(each, ArrayDataset))
    clients = {getattr(each, _MARK, None) for each in within if isinstance(each, ArrayDataset)}
    return len(clients) == 1 and None not in clients
