"""Ranks of unequal speed measure themselves, exchange samples, and finish their epochs sooner.

    torchrun --standalone --nproc-per-node=2 examples/slow_ranks.py

Each rank has some of the digits. The last one stands in for a slow device: it sleeps in each step.
"""

import argparse
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # See "aborts as it exits" in docs/troubleshooting.md.
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchfedshard as tfs


def own_digits() -> tuple[torch.Tensor, torch.Tensor]:
    """Stand in for the files of a device."""
    pixels, digits = load_digits(return_X_y=True)
    own = tfs.partition.sorted_shards(digits, dist.get_world_size())[dist.get_rank()]
    return torch.tensor(pixels[own] / 16, dtype=torch.float32), torch.tensor(digits[own])


def train_round(model: nn.Module, dataset: Dataset, delay: float) -> float:
    """Train for one local epoch, average the models, and return the epoch's seconds."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    start = time.perf_counter()
    for inputs, targets in DataLoader(dataset, 32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        time.sleep(delay * len(inputs))
    seconds = time.perf_counter() - start

    total = torch.tensor(len(dataset))
    dist.all_reduce(total)
    with torch.no_grad():
        for parameter in model.parameters():
            dist.all_reduce(parameter.mul_(len(dataset) / total))
    return seconds


def report(title: str, size: int, seconds: float) -> None:
    epochs = [None] * dist.get_world_size()
    dist.all_gather_object(epochs, f"{size} samples in {seconds:.2f} s")
    if dist.get_rank() == 0:
        print(f"{title}: {', '.join(epochs)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="how many follow the exchange")
    parser.add_argument("--delay", type=float, default=0.001, help="the slow rank's, a sample")
    parser.add_argument("--max-moves", type=float, default=0.4, help="the share that may move")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    delay = arguments.delay if dist.get_rank() == dist.get_world_size() - 1 else 0

    images, labels = own_digits()
    dataset = tfs.ArrayDataset((images, labels))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    for _ in range(2):  # The first epoch also pays for warming up, so time the second.
        seconds = train_round(model, dataset, delay)
    report("before", len(dataset), seconds)

    dataset = tfs.exchange_samples(
        dataset, labels, compute=seconds / len(dataset), max_moves=arguments.max_moves, seed=0
    )
    if dist.get_rank() == 0:
        print(dataset)
    for _ in range(arguments.rounds):
        report("after", len(dataset), train_round(model, dataset, delay))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
