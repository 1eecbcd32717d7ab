"""Measures what reshuffling every epoch is worth to data-parallel training on Fashion-MNIST.

    python -m benchmarks.reshuffling_accuracy --root DIR

One process simulates the ranks: their gradients are averaged, as DistributedDataParallel does.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.datasets import FashionMNIST

import torchfedshard as tfs

NUM_RANKS, BATCH_SIZE, EPOCHS, HIDDEN = 10, 50, 20, 128
FRACTIONS = (0, 0.01, 0.1, 1)
SAMPLE_BYTES = 28 * 28 + 8


class RankBatchNorm(nn.BatchNorm1d):
    """Normalises each rank's batch on its own, and keeps the running statistics of rank 0."""

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.training:
            return super().forward(hidden)
        with torch.no_grad():
            super().forward(hidden[0])
        variance, mean = torch.var_mean(hidden, dim=1, correction=0, keepdim=True)
        return (hidden - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


def accuracy(
    train: FashionMNIST, test: FashionMNIST, shards: tfs.Reshuffle, batch_norm: bool, seed: int
) -> float:
    torch.manual_seed(seed)
    norm = RankBatchNorm(HIDDEN) if batch_norm else nn.Identity()
    model = nn.Sequential(nn.Linear(784, HIDDEN), norm, nn.ReLU(), nn.Linear(HIDDEN, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    images = train.data.flatten(1) / 255
    samplers = [
        tfs.DistributedShardSampler(images, NUM_RANKS, rank, seed=seed, partition=shards)
        for rank in range(NUM_RANKS)
    ]
    for epoch in range(EPOCHS):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        for rows in torch.tensor([list(sampler) for sampler in samplers]).split(BATCH_SIZE, 1):
            inputs = images.index_select(0, rows.flatten()).view(*rows.shape, -1)
            loss = nn.functional.cross_entropy(
                model(inputs).flatten(0, 1), train.targets[rows].flatten()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        predicted = model.eval()(test.data.flatten(1) / 255).argmax(1)
    return 100 * (predicted == test.targets).float().mean().item()


def megabytes_moved(shards: tfs.Reshuffle) -> float:
    """Count what ReshuffledDataset sends: a sample that returns to its home is read there."""
    owners = []
    for epoch in range(EPOCHS):
        partition = shards(epoch)
        owners.append(np.repeat(np.arange(NUM_RANKS), partition.sizes)[partition.indices.argsort()])
    now, before = np.array(owners[1:]), np.array(owners[:-1])
    return int(((now != before) & (now != owners[0])).sum()) * SAMPLE_BYTES / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="where torchvision has the data")
    root = parser.parse_args().root
    train, test = FashionMNIST(root), FashionMNIST(root, train=False)
    print("| Fraction | Moved in all | With BatchNorm | Without |\n|---|---|---|---|")
    for fraction in FRACTIONS:
        runs = {
            seed: tfs.Reshuffle(
                tfs.partition.sorted_shards(train.targets, NUM_RANKS, seed=seed),
                fraction,
                seed=seed,
            )
            for seed in range(3)
        }
        cells = [f"{fraction:g}", f"{statistics.mean(map(megabytes_moved, runs.values())):.0f} MB"]
        for batch_norm in (True, False):
            scores = [accuracy(train, test, runs[seed], batch_norm, seed) for seed in runs]
            cells.append(f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
