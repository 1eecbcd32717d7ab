"""FedAvg with 100 clients, 10 a round, on any number of ranks. All give the same model.

    torchrun --standalone --nproc-per-node 2 examples/simulate.py

A rank trains all its clients at once: their weights are stacked, and vmap runs the model on each.
It learns scikit-learn's digits, or with --fashion-mnist, images that are cropped and flipped.
"""

import argparse
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from resume import join_job
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torchvision import datasets, transforms

import torchfedshard as tfs

LOCAL_EPOCHS, BATCH_SIZE, LEARNING_RATE = 2, 8, 0.2


def digits(device: torch.device) -> tuple[Any, Any]:
    """Return the samples for training, and the same for testing."""
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    dataset = tfs.ArrayDataset(((images.float() / 16).to(device), labels.to(device)))
    return dataset, dataset


def fashion_mnist(root: str) -> tuple[Any, Any]:
    """Return the samples with augmentation, and the same without."""
    plain = [transforms.ToTensor(), transforms.Normalize(0.286, 1.0)]
    moves = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip()]
    return (
        datasets.FashionMNIST(root, transform=transforms.Compose(moves + plain)),
        datasets.FashionMNIST(root, transform=transforms.Compose(plain)),
    )


def train_clients(
    model: nn.Module, steps: Iterable[tfs.CohortStep]
) -> tuple[list[int], dict[str, Tensor]]:
    """Run SGD from ``model`` on each client. Return the clients, and their stacked weights."""
    forward = vmap(partial(functional_call, model))
    clients: list[int] = []
    stack = {name: value.new_empty(0, *value.shape) for name, value in model.named_parameters()}
    for step in steps:
        if not clients:
            clients = step.clients.tolist()
            stack = {
                n: torch.stack([p.detach()] * len(clients)) for n, p in model.named_parameters()
            }
        # Clients that have finished are at the end, so a slice gives the weights of the others.
        active = {n: p[: len(step.clients)].detach().requires_grad_() for n, p in stack.items()}
        images, labels = step.batch
        losses = nn.functional.cross_entropy(forward(active, images).mT, labels, reduction="none")
        # Each client's mean over its real rows. In the sum, its gradient is its own.
        loss = ((losses * step.mask).sum(1) / step.mask.sum(1)).sum()
        loss.backward()
        with torch.no_grad():
            for value in active.values():
                value.sub_(value.grad, alpha=LEARNING_RATE)
    return clients, stack


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--clients-per-round", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fashion-mnist", metavar="ROOT", help="where torchvision downloaded it")
    parser.add_argument("--save", help="a file for the final model")
    args = parser.parse_args()
    device = join_job()

    dataset, plain = fashion_mnist(args.fashion_mnist) if args.fashion_mnist else digits(device)
    labels = plain.targets if args.fashion_mnist else plain.data[1].cpu()
    shards = tfs.partition.dirichlet(labels, args.clients, alpha=0.5, min_size=5, seed=args.seed)
    train_shards, test_shards = shards.split(0.2, seed=args.seed)
    schedule = tfs.ClientSchedule(train_shards, args.clients_per_round, seed=args.seed)

    torch.manual_seed(args.seed)
    first = nn.Linear(plain[0][0].numel(), 64)
    model = nn.Sequential(nn.Flatten(), first, nn.Tanh(), nn.Linear(64, 10)).to(device)
    for number in range(args.rounds):
        steps = schedule.batches(number, dataset, BATCH_SIZE, epochs=LOCAL_EPOCHS, device=device)
        clients, stack = train_clients(model, steps)
        cohort, sizes = schedule.cohort(number), train_shards.sizes
        shares = torch.tensor(sizes[clients] / sizes[cohort].sum(), device=device)
        # Summed in doubles, so that it hardly matters which rank adds which client.
        average = {n: torch.tensordot(shares, p.double(), dims=1) for n, p in stack.items()}
        for value in average.values():
            dist.all_reduce(value)
        model.load_state_dict(average)
        if dist.get_rank() == 0 and (number + 1) % 10 == 0:
            print(f"round {number + 1}/{args.rounds}: clients {cohort.tolist()}")

    if dist.get_rank() == 0:
        rows = test_shards.indices
        ((images, labels),) = tfs.ShardLoader(plain, batch_sampler=[rows], device=device)
        print(f"test accuracy {(model(images).argmax(1) == labels).float().mean():.3f}")
        if args.save:
            torch.save(model.cpu().state_dict(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
