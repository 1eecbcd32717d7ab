"""Silos that share no storage: exchange a few samples, train, average, and distil on the pool.

    torchrun --standalone --nproc-per-node=2 examples/silos.py

Each rank is a silo with only some of the digits. The clusters are k-means ids, not labels.
Each silo writes the names and receivers of the samples that left it to LEDGERS/sent-RANK.csv.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # See "aborts as it exits" in docs/troubleshooting.md.
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torchfedshard as tfs

NUM_CLUSTERS = 10


def gather(mine: torch.Tensor) -> torch.Tensor:
    """Concatenate the rows of all ranks, which may have different numbers of them."""
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    counts[dist.get_rank()] = len(mine)
    dist.all_reduce(counts)
    rows = mine.new_empty(int(counts.sum()), *mine.shape[1:])
    dist.all_to_all_single(rows, torch.cat([mine] * len(counts)), counts.tolist())
    return rows


def common_clusters(images: torch.Tensor) -> np.ndarray:
    """Cluster the centres of all silos, so that a cluster id means the same in each."""
    kmeans = KMeans(NUM_CLUSTERS, n_init=3, random_state=0)
    centres = gather(torch.from_numpy(kmeans.fit(images.numpy()).cluster_centers_))
    return kmeans.fit(centres.numpy()).predict(images.numpy())


def add_noise(image: torch.Tensor) -> torch.Tensor:
    return image + 0.05 * torch.randn_like(image)


def write_ledger(path: Path, names: list[str], sent: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(["name", "receiver"])
        # The apostrophe keeps a spreadsheet from reading a name as a formula, a number or a date.
        writer.writerows((f"'{names[position]}", receiver) for position, receiver in sent)


def train(rounds: int, send: float, offer: float, ledgers: Path) -> None:
    rank, num_silos = dist.get_rank(), dist.get_world_size()

    # This stands in for the files of a silo. From here on, a rank has only its own samples.
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits), random_state=0
    )
    own = tfs.partition.sorted_shards(labels, num_silos)[rank].tolist()
    images, labels = images[own], labels[own]
    names = [f"{index:04}" for index in own]

    # A row for each cluster, a column for each rank. A rank's own column sizes its pool.
    transition = np.full((NUM_CLUSTERS, num_silos), send / max(num_silos - 1, 1))
    transition[:, rank] = offer
    dataset = tfs.exchange_samples(
        tfs.ArrayDataset((images, labels)),
        common_clusters(images),
        transition=transition,
        features=images,
        keys=range(NUM_CLUSTERS),
        seed=0,
    )
    write_ledger(ledgers / f"sent-{rank}.csv", names, dataset.sent)
    pool = dataset.gather_pool()  # Every silo gets all of it, as the ledgers say.
    pool_batches = [inputs for inputs, _ in torch.utils.data.DataLoader(pool, 128)]
    if rank == 0:
        arrived = (dataset.origin[:, 0] != rank).sum()
        print(f"{arrived} samples arrived on rank 0; the pool has {len(pool)}")

    # Augment after the exchange, so that arrivals too get new noise on each read.
    loader = tfs.ShardLoader(tfs.TransformedDataset(dataset, add_noise), 32)
    weight = len(dataset) / dataset.sizes.sum()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    def step(inputs: torch.Tensor, targets: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    for round_number in range(rounds):
        loader.set_epoch(round_number)
        for inputs, targets in loader:
            step(inputs, targets)
        with torch.no_grad():  # Average the silos' predictions on the pool, and their weights.
            logits = [model(inputs) for inputs in pool_batches]
            for tensor in (*logits, *model.parameters()):
                dist.all_reduce(tensor.mul_(weight))
        # Distil those predictions into the average model, alike on all ranks.
        for inputs, predicted in zip(pool_batches, logits, strict=True):
            step(inputs, predicted.softmax(1))

    if rank == 0:
        accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
        print(f"test accuracy {accuracy:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--send", type=float, default=0.1, help="fraction for the other silos")
    parser.add_argument("--offer", type=float, default=0.05, help="fraction for the pool")
    parser.add_argument("--ledgers", type=Path, default="ledgers", help="folder for the CSV files")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.rounds, arguments.send, arguments.offer, arguments.ledgers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
