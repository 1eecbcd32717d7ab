"""What a training loop feels, on the CPU: an epoch from arrays, and a round of clients."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

import torchfedshard as tfs
from benchmarks.harness import Row, agree, import_peer, measure
from benchmarks.training import (
    Round,
    by_hand,
    check_batches,
    drain,
    mlp,
    next_epoch,
    random_samples,
    train_epoch,
)

BY_HAND, STOCK = "`index_select` by hand", "a stock `DataLoader` over a `TensorDataset`"


def run(scale: float) -> Iterator[Row]:
    wide = random_samples(round(60_000 * scale), 784)
    yield from _epochs("60,000 x 784", wide, {64: 1.2, 1024: 1})
    yield from _epochs("10^6 x 16", random_samples(round(10**6 * scale), 16), {64: 2, 1024: 2})
    yield from _training(wide)
    yield from _rounds(wide, scale)


def _epochs(
    shape: str, data: tuple[torch.Tensor, torch.Tensor], targets: dict[int, float]
) -> Iterator[Row]:
    x, y = data
    table = import_peer("tensordict").TensorDict({"x": x, "y": y}, [len(x)])
    for size, target in targets.items():
        loader = tfs.ShardLoader(tfs.ArrayDataset(data), size)
        check_batches(loader, data)
        times = measure(
            {
                "ours": lambda loader=loader: drain(next_epoch(loader)),
                BY_HAND: lambda size=size: drain(by_hand(data, size)),
                "tensordict": lambda size=size: drain(
                    table[rows] for rows in torch.randperm(len(x)).split(size)
                ),
            },
            repeats=21,
            budget=1.5,
            pause=0.05,  # torch's threads spin on after a peer's epoch, on a core of the next one.
        )
        ours, work = times.pop("ours"), f"A `ShardLoader` epoch, {shape} floats, batch {size:,}"
        peer = min(times, key=lambda name: times[name].seconds)
        yield Row(work, f"the faster peer, {peer}", ours, times[peer], faster_by=target)


def _training(data: tuple[torch.Tensor, torch.Tensor]) -> Iterator[Row]:
    loader = tfs.ShardLoader(tfs.ArrayDataset(data), 64)
    stock, model = DataLoader(TensorDataset(*data), 64, shuffle=True), mlp(784, 32, 10)
    times = measure(
        {
            "ours": lambda: train_epoch(model, next_epoch(loader)),
            STOCK: lambda: train_epoch(model, stock),
            BY_HAND: lambda: train_epoch(model, by_hand(data, 64)),
        },
        budget=2.5,
    )
    work = "A training epoch, 60,000 x 784 floats, an MLP 784-32-10, batch 64"
    yield from (Row(work, peer, times["ours"], times[peer]) for peer in (STOCK, BY_HAND))


def _rounds(data: tuple[torch.Tensor, torch.Tensor], scale: float) -> Iterator[Row]:
    shards = tfs.partition.dirichlet(data[1], max(10, round(1000 * scale)), alpha=0.5)
    job = Round(data, shards, len(shards) // 10, batch_size=10)
    times = measure(
        {"ours": lambda: drain(job.steps()), "theirs": lambda: list(map(drain, job.loaders()))},
        repeats=21,
    )
    work = "Feeding a round, 100 of 1,000 Dirichlet clients, batch 10"
    yield Row(work, f"{STOCK} for each turn", times["ours"], times["theirs"], faster_by=15)

    for hidden in (32, 64, 128, 200, 512):
        model = mlp(784, hidden, 10)
        agree(job.stacking_agrees(model), "the weights")
        work = {"ours": partial(job.stacked, model), "theirs": partial(job.in_turn, model)}
        times = measure(work, budget=1.5)
        yield Row(
            f"That FedAvg round, an MLP 784-{hidden}-10 under `vmap`",
            "clients in turn, with those loaders",
            times["ours"],
            times["theirs"],
            faster_by=4 if hidden == 32 else None,
        )
