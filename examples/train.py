"""Federated training: each rank is a client with a non-IID shard, and the clients reshuffle.

torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # See "aborts as it exits" in docs/troubleshooting.md.
from torch import nn
from torch.utils.data import DataLoader

import torchfedshard as tfs

TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=["digits", *TORCHVISION], default="digits")
    parser.add_argument("--root", default="data", help="where torchvision keeps its datasets")
    parser.add_argument("--rounds", type=int, help="default: 30 for digits, else 5")
    parser.add_argument("--alpha", type=float, default=0.3, help="the smaller, the less IID")
    parser.add_argument("--max-moves", type=int, help="plan the exchange, within this budget")
    parser.add_argument("--balance", action="store_true", help="draw a client's classes evenly")
    parser.add_argument("--ddp", action="store_true", help="average gradients, not models")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def load(name: str, root: str, train: bool) -> tfs.ArrayDataset:
    if name == "digits":
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        chosen = (np.arange(len(labels)) % 5 > 0) == train
        images, labels, brightest = images[chosen], labels[chosen], 16
    else:
        from torchvision import datasets

        source = getattr(datasets, TORCHVISION[name])(root, train=train, download=True)
        images, labels, brightest = source.data, source.targets, 255
    pixels = torch.as_tensor(images).flatten(1).float() / brightest
    return tfs.ArrayDataset((pixels, torch.as_tensor(labels)))


def reshuffle(
    shards: tfs.Partition, classes: tfs.ClusterIndex, max_moves: int | None
) -> tfs.Exchange:
    if max_moves is not None:
        return tfs.plan_exchange(shards, classes, max_moves=max_moves)
    # transition[sender][class][receiver]: each client spreads 30% of each class over the others.
    others = (1 - np.eye(len(shards))) * 0.3 / max(len(shards) - 1, 1)
    return tfs.Exchange.from_transition(shards, classes, np.stack([others] * len(classes), axis=1))


@torch.no_grad()
def average(model: nn.Module, weight: float) -> None:
    for parameter in model.parameters():
        dist.all_reduce(parameter.mul_(weight))


@torch.no_grad()
def evaluate(model: nn.Module, dataset: tfs.ArrayDataset, device: torch.device) -> float:
    correct = torch.zeros((), dtype=torch.int64, device=device)
    # With tail="uneven", the ranks together read each sample exactly once.
    sampler = tfs.DistributedShardSampler(dataset, shuffle=False, tail="uneven")
    for images, labels in DataLoader(dataset, 512, sampler=sampler):
        correct += (model(images.to(device)).argmax(1) == labels.to(device)).sum()
    dist.all_reduce(correct)
    return correct.item() / len(dataset)


def main() -> None:
    args = parse_arguments()
    local_rank = int(os.environ["LOCAL_RANK"])
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{local_rank % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each rank. Under gloo, ranks can share one.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    def report(text: object) -> None:
        if rank == 0:
            print(text, flush=True)

    for goes_first in (True, False):  # One rank a machine downloads, and the others wait.
        if (local_rank == 0) == goes_first:
            train, test = (load(args.dataset, args.root, train) for train in (True, False))
        dist.barrier()
    images, labels = train.data
    classes = tfs.ClusterIndex(labels)  # It groups the labels once, for all the calls below.

    # Every rank computes the same partition and exchange, without communicating.
    before = tfs.partition.dirichlet(classes, world_size, alpha=args.alpha, seed=args.seed)
    exchange = reshuffle(before, classes, args.max_moves)
    shards = exchange.apply(seed=args.seed)
    for moment, partition in (("before", before), ("after", shards)):
        report(f"label counts {moment} the exchange")
        for client, counts in enumerate(partition.counts(classes)):
            report(f"  rank {client}:" + "".join(f"{count:6}" for count in counts))
    report(exchange)

    balance = classes if args.balance else None
    sampler = tfs.DistributedShardSampler(train, seed=args.seed, partition=shards, balance=balance)
    sampler.check_ranks()
    loader = DataLoader(train, 32, sampler=sampler)

    torch.manual_seed(args.seed)
    model = nn.Sequential(nn.Linear(images.shape[1], 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    trained = nn.parallel.DistributedDataParallel(model) if args.ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    rounds = args.rounds or (30 if args.dataset == "digits" else 5)
    for epoch in range(rounds):
        sampler.set_epoch(epoch)
        total_loss = torch.zeros((), device=device)
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(trained(inputs.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
            total_loss += loss.detach()
        if not args.ddp:
            average(model, weight=shards.sizes[rank] / shards.sizes.sum())
        report(f"round {epoch + 1}/{rounds}: loss on rank 0 {total_loss.item() / len(loader):.3f}")

    report(f"test accuracy {evaluate(model, test, device):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
