"""Marks the datasets that hold one client's samples, so that no sampler splits one by default."""

from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._reading.search import datasets_within

_MARK = "_client_number"


def as_client_dataset(dataset: ArrayDataset, client: int) -> ArrayDataset:
    setattr(dataset, _MARK, client)
    return dataset


def holds_one_client(dataset: object) -> bool:
    arrays = (each for each in datasets_within(dataset) if isinstance(each, ArrayDataset))
    clients = {getattr(each, _MARK, None) for each in arrays}
    return len(clients) == 1 and None not in clients
