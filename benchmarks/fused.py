"""The fused path: a random crop, a flip and a normalisation of images that lie in memory.

All rows but one use one thread. The slow peers read a part of the epoch, and their time is scaled.
"""

import copy
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import torchfedshard as tfs
from benchmarks.harness import Measurement, Row, agree, import_peer, measure
from benchmarks.loading import fashion_mnist
from benchmarks.training import drain, train_epoch

STOCK = "a stock `DataLoader`"
MEAN, STD, PADDING = (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616), 4
PART = 1_280
"""How many samples a slow peer reads in one timing."""


def run(scale: float) -> Iterator[Row]:
    with on_one_thread():
        yield from _loading(round(50_000 * scale))
        yield from _more_steps(round(50_000 * scale))
        yield from _small(round(50_000 * scale), round(60_000 * scale))
        yield from _round(round(60_000 * scale))
    yield _training(round(50_000 * scale))


@contextmanager
def on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with mock.patch.dict(os.environ, TORCHFEDSHARD_NUM_THREADS="1"):
            yield
    finally:
        torch.set_num_threads(threads)


def augmentation(version: str, side: int, channels: int) -> Any:
    v = import_peer("torchvision.transforms" + ".v2" * (version == "v2"))
    floats = [v.ToTensor()] if version == "v1" else [v.ToImage(), v.ToDtype(torch.float32, True)]
    moves = [v.RandomCrop(side, PADDING), v.RandomHorizontalFlip()]
    return v.Compose([*moves, *floats, v.Normalize(MEAN[:channels], STD[:channels])])


def cifar(size: int, version: str = "v1") -> Any:
    """Return a ``CIFAR10`` of noise, laid out as its files would leave it."""
    dataset, rng = object.__new__(import_peer("torchvision.datasets").CIFAR10), _rng()
    dataset.data = rng.integers(256, size=(size, 3, 32, 32), dtype=np.uint8).transpose(0, 2, 3, 1)
    dataset.targets = rng.integers(10, size=size).tolist()
    dataset.transform, dataset.target_transform = augmentation(version, 32, 3), None
    return dataset


def augmented_fashion_mnist(size: int) -> Any:
    dataset = fashion_mnist(size)
    dataset.transform = augmentation("v1", 28, 1)
    return dataset


def lenet(channels: int, side: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5, padding=(32 - side) // 2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def _rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _ours(dataset: Any, batch_size: int, **options: Any) -> Callable[[], None]:
    real = copy.copy(dataset)
    real.transform = lambda image: dataset.transform(image)  # This hides the steps from the loader.
    fused, ordinary = (tfs.ShardLoader(each, batch_size, seed=0) for each in (dataset, real))
    pairs = islice(zip(fused, ordinary, strict=True), 3)
    agree(all(all(map(torch.equal, *pair)) for pair in pairs), "the batches")
    loader = tfs.ShardLoader(dataset, batch_size, **options)
    return lambda: drain(loader)


def _stock(dataset: Any, batch_size: int) -> Callable[[], None]:
    loader = DataLoader(dataset, batch_size, shuffle=True)
    return lambda: drain(islice(loader, PART // batch_size))


def _scaled(part: Measurement, size: int) -> Measurement:
    return Measurement(part.seconds * max(1, size / PART), part.peak_bytes)


def _loading(size: int) -> Iterator[Row]:
    first, second = cifar(size), cifar(size, "v2")
    images = torch.from_numpy(first.data).permute(0, 3, 1, 2)
    labels = torch.tensor(first.targets)
    padded, augment = nn.functional.pad(images, [PADDING] * 4), _kornia()
    on_this_thread = _ours(first, 128)

    def on_all_threads() -> None:
        with mock.patch.dict(os.environ, TORCHFEDSHARD_NUM_THREADS=str(os.cpu_count())):
            on_this_thread()

    def batches(count: int = size) -> Iterable[Tensor]:
        return torch.randperm(size)[:count].split(128)

    times = measure(
        {
            "v1": on_this_thread,
            "v2": _ours(second, 128),
            "workers": _ours(first, 128, num_workers=2),
            "threads": on_all_threads,
            "stock v1": _stock(first, 128),
            "stock v2": _stock(second, 128),
            "torch": lambda: drain((_by_hand(padded, rows), labels[rows]) for rows in batches()),
            "kornia": lambda: drain((augment(images[i] / 255), labels[i]) for i in batches(PART)),
            "fill": lambda: drain(torch.full((len(rows), 3, 32, 32), 0.5) for rows in batches()),
        },
        budget=2,
    )
    name, ours = "An epoch of 50,000 augmented CIFAR-10 images, batch 128", times["v1"]
    yield Row(name, STOCK, ours, _scaled(times["stock v1"], size), faster_by=100)
    yield Row(name, "batched torch", ours, times["torch"], faster_by=4)
    yield Row(name, "Kornia", ours, _scaled(times["kornia"], size), faster_by=4)
    yield Row(name, "filling the output", ours, times["fill"], within=2.5)
    stock = _scaled(times["stock v2"], size)
    yield Row("That epoch with v2's transforms", STOCK, times["v2"], stock, faster_by=100)
    yield Row("That epoch with `num_workers=2`", "no workers", times["workers"], ours, within=1.1)
    yield Row("That epoch on all threads", "one thread", times["threads"], ours)


def _more_steps(size: int) -> Iterator[Row]:
    v1 = import_peer("torchvision.transforms")
    for step in (v1.RandomRotation(15), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.RandAugment()):
        dataset = cifar(size)
        dataset.transform.transforms.insert(2, step)
        times = measure({"ours": _ours(dataset, 128), "stock": _stock(dataset, 128)}, budget=1)
        name = f"That epoch with `{type(step).__name__}` added"
        yield Row(name, STOCK, times["ours"], _scaled(times["stock"], size), faster_by=40)


def _by_hand(padded: Tensor, rows: Tensor) -> Tensor:
    """Crop from a padded copy of the dataset, flip the bytes, and convert them in place."""
    top, left = torch.randint(2 * PADDING + 1, (2, len(rows)))
    images = padded.unfold(2, 32, 1).unfold(3, 32, 1)[rows, :, top, left]
    flipped = (torch.rand(len(rows)) < 0.5).nonzero()[:, 0]
    images.index_copy_(0, flipped, images.index_select(0, flipped).flip(3))
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    return images.float().mul_(1 / (255 * std)).sub_(mean / std)


def _kornia() -> nn.Module:
    steps = import_peer("kornia.augmentation")
    crop = steps.RandomCrop((32, 32), PADDING)
    return nn.Sequential(crop, steps.RandomHorizontalFlip(), steps.Normalize(MEAN, STD))


def _small(size: int, fashion_size: int) -> Iterator[Row]:
    fashion = augmented_fashion_mnist(fashion_size)
    for name, dataset, batch_size in (
        ("That epoch at batch 10", cifar(size), 10),
        ("An epoch of augmented Fashion-MNIST, batch 128", fashion, 128),
        ("An epoch of augmented Fashion-MNIST, batch 10", fashion, 10),
    ):
        work = {"ours": _ours(dataset, batch_size), "stock": _stock(dataset, batch_size)}
        times = measure(work, budget=1)
        yield Row(name, STOCK, times["ours"], _scaled(times["stock"], len(dataset)), faster_by=30)


def _round(size: int) -> Iterator[Row]:
    dataset = augmented_fashion_mnist(size)
    schedule = tfs.ClientSchedule(tfs.partition.dirichlet(dataset.targets, 100, alpha=0.5), 100)
    rounds = [timed_round(schedule, dataset, tfs.ShardLoader) for _ in range(3)]
    whole, data = (Measurement(statistics.median(each)) for each in zip(*rounds, strict=True))
    stock = Measurement(timed_round(schedule, dataset, DataLoader)[0])
    name = "A FedAvg round of a LeNet on augmented Fashion-MNIST, 100 clients, batch 32"
    yield Row(name, "stock loaders", whole, stock)
    yield Row("Building and reading that round's loaders", "the round", data, whole, within=0.05)


def timed_round(
    schedule: tfs.ClientSchedule, dataset: Any, loader: type, batch_size: int = 32
) -> tuple[float, float]:
    """Return the seconds of a round, and those in which it waited for data."""
    model, local, waited = lenet(1, 28), lenet(1, 28), 0.0

    def batches(turn: tfs.ClientTurn) -> Iterator[Any]:
        nonlocal waited
        asked = time.perf_counter()
        for batch in loader(dataset, batch_size, sampler=turn.sampler):
            waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()
        waited += time.perf_counter() - asked

    start = time.perf_counter()
    average = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    for turn in schedule.round(0):
        local.load_state_dict(model.state_dict())
        train_epoch(local, batches(turn))
        for name, value in local.state_dict().items():
            average[name].add_(value, alpha=turn.weight)
    model.load_state_dict(average)
    return time.perf_counter() - start, waited


def _training(size: int) -> Row:
    dataset, model = cifar(size), lenet(3, 32)
    ours, stock = tfs.ShardLoader(dataset, 128), DataLoader(dataset, 128, shuffle=True)
    times = measure(
        {"ours": lambda: train_epoch(model, ours), "stock": lambda: train_epoch(model, stock)},
        repeats=1,
    )
    name = "Training a LeNet for an epoch of augmented CIFAR-10, batch 128, all threads"
    return Row(name, STOCK, times["ours"], times["stock"])
