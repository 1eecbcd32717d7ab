"""What a training loop feels on a GPU: epochs from the device or the host, and a round."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfedshard as tfs
from benchmarks.harness import Measurement, Row, UnavailableError, agree, measure
from benchmarks.training import (
    Round,
    Samples,
    by_hand,
    check_batches,
    drain,
    mlp,
    next_epoch,
    random_samples,
)


def run(scale: float) -> Iterator[Row]:
    if not torch.cuda.is_available():
        raise UnavailableError("it needs a CUDA GPU")
    yield from rows_on(torch.device("cuda"), scale)


def rows_on(device: torch.device, scale: float) -> Iterator[Row]:
    size = round(50_000 * scale)
    images = torch.randint(256, (size, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (size,))
    for batch_size in (64, 512):
        yield from _epochs(images, batch_size, device)

    yield _epoch_from_workers(round(2_048 * scale), device)

    clients = max(2, round(100 * scale))
    inputs, targets = random_samples(600 * clients, 784)
    shards = tfs.partition.iid(len(targets), clients)
    job = Round((inputs.to(device), targets.to(device)), shards, clients, batch_size=20)
    model = mlp(784, 200, 200, 10).to(device)
    agree(job.stacking_agrees(model), "the weights")
    times = _measure(device, partial(job.stacked, model), partial(job.in_turn, model))
    work = "On a GPU, a round of 100 clients of 600 samples, an MLP 784-200-200-10, batch 20"
    yield Row(work, "clients in turn", *times, faster_by=20)


def _epochs(data: Samples, batch_size: int, device: torch.device) -> Iterator[Row]:
    work = f"On a GPU, an epoch of 50,000 x 3 x 32 x 32 bytes, batch {batch_size}"
    resident = data[0].to(device), data[1].to(device)
    gathered = tfs.ShardLoader(tfs.ArrayDataset(resident), batch_size)
    check_batches(gathered, data)
    times = _measure(
        device, lambda: drain(next_epoch(gathered)), lambda: drain(by_hand(resident, batch_size))
    )
    yield Row(f"{work}, on the device", "`index_select` by hand", *times, faster_by=1)

    copied = tfs.ShardLoader(tfs.ArrayDataset(data), batch_size, device=device)
    check_batches(copied, data)
    workers = {"num_workers": 8, "pin_memory": True, "persistent_workers": True}
    stock = DataLoader(TensorDataset(*data), batch_size, shuffle=True, **workers)
    times = _measure(
        device,
        lambda: drain(next_epoch(copied)),
        lambda: drain([part.to(device, non_blocking=True) for part in batch] for batch in stock),
    )
    peer = "a pinned `DataLoader` with 8 workers, and `.to`"
    yield Row(f"{work}, from the host with `device=`", peer, *times, faster_by=5)


class _Photos:
    """Stands for a dataset that decodes photos, without the time that decoding takes."""

    def __init__(self, size: int) -> None:
        self._size, self._photo = size, torch.rand(3, 224, 224)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._photo, index


def _epoch_from_workers(size: int, device: torch.device) -> Row:
    """Time large batches beside a training step, which the copies of ``device=`` overlap."""
    model = nn.Sequential(nn.Conv2d(3, 64, 7, stride=2), nn.ReLU(), nn.Conv2d(64, 64, 3)).to(device)

    def train(batches: Iterable[Sequence[torch.Tensor]]) -> list[int]:
        seen = []
        for photos, indices in batches:
            model(photos.to(device, non_blocking=True)).mean().backward()
            seen.append(indices)
        return torch.cat(seen).tolist()

    options = {"shuffle": False, "num_workers": 4, "persistent_workers": True}
    ours = tfs.ShardLoader(_Photos(size), 32, device=device, **options)
    stock = DataLoader(_Photos(size), 32, pin_memory=True, **options)
    agree(train(ours) == train(stock), "the samples")
    times = _measure(device, partial(train, ours), partial(train, stock))
    work = "On a GPU, training on 2,048 x 3 x 224 x 224 floats from 4 workers, batch 32"
    return Row(work, "a pinned `DataLoader`, and `.to`", *times, within=1.05)


def _measure(
    device: torch.device, ours: Callable[[], object], peer: Callable[[], object]
) -> list[Measurement]:
    def finished(work: Callable[[], object]) -> None:
        work()
        torch.get_device_module(device).synchronize()

    return list(
        measure({"ours": partial(finished, ours), "peer": partial(finished, peer)}).values()
    )
