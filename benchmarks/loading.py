"""A shuffled Fashion-MNIST epoch at batch 64, scaled to 0..1, in the main process."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

import torchfedshard as tfs
from benchmarks.harness import Row, UnavailableError, agree, import_peer, measure

BATCH_SIZE = 64


def run(scale: float) -> Iterator[Row]:
    images = fashion_mnist(max(BATCH_SIZE, round(60_000 * scale)))
    pixels, labels = images.data, images.targets
    floats = pixels[:, None] / 255
    with tempfile.TemporaryDirectory() as cache:
        split, whole = (pixels, labels), partial(tfs.partition.iid, num_clients=1)
        prepared = tfs.preprocess(split, split, partitioner=whole, cache_dir=cache)
        ours = {"floats": tfs.ArrayDataset((floats, labels)), "cache": prepared.clients[0]}
        peers = {"torchvision": images, "tensors": TensorDataset(floats, labels)}
        _check_agreement(ours, peers)
        loaders = {name: tfs.make_loader(dataset, BATCH_SIZE) for name, dataset in ours.items()} | {
            name: DataLoader(dataset, BATCH_SIZE, shuffle=True) for name, dataset in peers.items()
        }
        loaders["swapped"] = tfs.ShardLoader(peers["tensors"], BATCH_SIZE)
        times = measure({name: partial(_epoch, loader) for name, loader in loaders.items()})

    work = "A Fashion-MNIST epoch at batch 64"
    cached, in_memory = f"{work}, from the cache of `preprocess`", f"{work}, from float tensors"
    yield Row(cached, "torchvision, `ToTensor`", times["cache"], times["torchvision"], faster_by=40)
    yield Row(in_memory, "`TensorDataset`", times["floats"], times["tensors"], faster_by=7)
    swapped = f"{work}, from a `TensorDataset`"
    yield Row(swapped, "a stock `DataLoader`", times["swapped"], times["tensors"], faster_by=2)


def fashion_mnist(size: int) -> Any:
    torchvision = import_peer("torchvision")
    try:
        images = torchvision.datasets.FashionMNIST(
            os.environ["FASHION_MNIST_ROOT"], transform=torchvision.transforms.ToTensor()
        )
    except (KeyError, RuntimeError) as error:
        raise UnavailableError(
            "set FASHION_MNIST_ROOT to a folder where torchvision has downloaded FashionMNIST"
        ) from error
    rows = torch.arange(size) % len(images)
    images.data, images.targets = images.data[rows], images.targets[rows]
    return images


def _check_agreement(ours: dict[str, Any], peers: dict[str, Any]) -> None:
    order = list(tfs.DistributedShardSampler(peers["tensors"]))
    loaders = [tfs.make_loader(dataset, BATCH_SIZE, seed=0) for dataset in ours.values()]
    loaders += [DataLoader(dataset, BATCH_SIZE, sampler=order) for dataset in peers.values()]
    for first, *others in zip(*loaders, strict=True):
        agree(all(all(map(torch.equal, first, other)) for other in others), "the batches")


def _epoch(loader: DataLoader[Any]) -> None:
    if isinstance(loader.sampler, tfs.DistributedShardSampler):
        loader.sampler.set_epoch(loader.sampler.epoch + 1)
    for _ in loader:
        pass
