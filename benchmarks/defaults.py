"""What the loader's defaults cost: seeded draws, a concatenation, and turns over a long subset."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split

import torchfedshard as tfs
from benchmarks.harness import Row, agree, import_peer, measure
from benchmarks.loading import fashion_mnist
from benchmarks.training import drain, random_samples

STOCK = "a stock `DataLoader`"


def run(scale: float) -> Iterator[Row]:
    yield _seeded_draws(max(32, round(2_000 * scale)))
    yield from _cheap_samples(random_samples(max(64, round(6_400 * scale)), 20))
    data = random_samples(round(10**6 * scale), 16)
    yield from _concatenation(data)
    yield _turns(data)


def _seeded_draws(size: int) -> Row:
    images, transforms = fashion_mnist(size), import_peer("torchvision.transforms")
    steps = transforms.Compose([transforms.RandomRotation(10), transforms.ToTensor()])
    images.transform = lambda image: steps(image)  # The lambda keeps the steps from being fused.
    ours, stock = tfs.ShardLoader(images, 32), DataLoader(images, 32, shuffle=True)
    work = {"ours": lambda: drain(ours), "stock": lambda: drain(stock)}
    times = measure(work, repeats=41, budget=15)
    name = "An epoch of 2,000 rotated Fashion-MNIST images at batch 32, with seeded draws"
    return Row(name, STOCK, times["ours"], times["stock"], within=1.03)


class _OwnTensors(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """About the cheapest class that a user writes. A loader cannot know that it draws nothing."""

    def __init__(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index], self.labels[index]


def _cheap_samples(data: tuple[torch.Tensor, torch.Tensor]) -> Iterator[Row]:
    dataset = _OwnTensors(*data)
    for size in (64, 10):
        ours, stock = tfs.ShardLoader(dataset, size), DataLoader(dataset, size, shuffle=True)
        times = measure({"ours": partial(drain, ours), "stock": partial(drain, stock)}, repeats=41)
        name = f"An epoch of your own class that only indexes two tensors, batch {size}"
        yield Row(name, STOCK, times["ours"], times["stock"])


def _concatenation(data: tuple[torch.Tensor, torch.Tensor]) -> Iterator[Row]:
    first, second = map(tfs.ArrayDataset, zip(*(column.chunk(2) for column in data), strict=True))
    joined = tfs.ShardLoader(first + second, 64, seed=0)
    one = tfs.ShardLoader(tfs.ArrayDataset(data), 64, seed=0)
    pairs = zip(joined, one, strict=True)
    agree(all(all(map(torch.equal, *pair)) for pair in pairs), "the batches")
    times = measure({"joined": lambda: drain(joined), "one": lambda: drain(one)})
    name = "An epoch of a `ConcatDataset` of two arrays, 10^6 x 16 floats, batch 64"
    yield Row(name, "one array", times["joined"], times["one"], within=3)


def _turns(data: tuple[torch.Tensor, torch.Tensor]) -> Row:
    ours, _ = random_split(tfs.ArrayDataset(data), [0.9, 0.1])
    theirs = Subset(TensorDataset(*data), ours.indices)
    schedule = tfs.ClientSchedule(tfs.partition.iid(len(ours), max(30, len(ours) // 100)), 30)

    def feed(loader: type[DataLoader[Any]], dataset: Any) -> None:
        for turn in schedule.round(0):
            drain(loader(dataset, 10, sampler=turn.sampler))

    times = measure(
        {"ours": lambda: feed(tfs.ShardLoader, ours), "stock": lambda: feed(DataLoader, theirs)}
    )
    name = "30 turns of 100 samples over a `random_split` of 10^6 rows, batch 10"
    return Row(name, f"{STOCK} over a `TensorDataset`", times["ours"], times["stock"], faster_by=1)
