"""Federated training on a folder of images: each rank is a client, and decodes its shard once.

torchrun --standalone --nproc-per-node 2 examples/image_folder.py

The folder has a subfolder for each class. If it does not exist, it is filled with JPEGs of digits.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # See "aborts as it exits" in docs/troubleshooting.md.
from PIL import Image
from torch import nn
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchfedshard as tfs


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path("data/digit-images"))
    parser.add_argument("--size", type=int, default=16, help="the side of the model's images")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--alpha", type=float, default=1.0, help="the smaller, the less IID")
    parser.add_argument("--cache-gib", type=float, default=2.0, help="for each rank")
    parser.add_argument("--workers", type=int, default=0, help="for each rank")
    return parser.parse_args()


def write_digits(root: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 15).astype(np.uint8)).resize((48, 48))
        image.save(root / str(label) / f"{number}.jpg")


def small_network(num_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(256, 64),
        nn.ReLU(),
        nn.Linear(64, num_classes),
    )


@torch.no_grad()
def evaluate(model: nn.Module, loader: tfs.ShardLoader, device: torch.device) -> float:
    correct = torch.zeros((), dtype=torch.int64, device=device)
    for images, labels in loader:
        correct += (model(images).argmax(1) == labels).sum()
    dist.all_reduce(correct)
    return correct.item() / len(loader.dataset)


def main() -> None:
    args = parse_arguments()
    local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    device = torch.device(f"cuda:{local_rank % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each rank. Under gloo, ranks can share one.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank = dist.get_rank()
    if local_rank == 0 and not args.root.exists():
        write_digits(args.root)
    dist.barrier()

    # The cache keeps each image after Resize, because that step draws nothing.
    resize = transforms.Resize(args.size * 9 // 8)
    floats = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.25])])
    augmentation = [transforms.RandomCrop(args.size), transforms.ColorJitter(0.2, 0.2)]
    folder = ImageFolder(args.root)
    is_held_out = np.arange(len(folder)) % 5 == 0
    train = tfs.TransformedDataset(
        Subset(folder, np.flatnonzero(~is_held_out)),
        transforms.Compose([resize, *augmentation, floats]),
        cache_bytes=int(args.cache_gib * 2**30),
    )
    test = tfs.TransformedDataset(
        Subset(folder, np.flatnonzero(is_held_out)),
        transforms.Compose([resize, transforms.CenterCrop(args.size), floats]),
    )

    # Every rank computes the same partition, and reads and keeps only its own shard.
    shards = tfs.partition.dirichlet(tfs.labels_of(train), dist.get_world_size(), alpha=args.alpha)
    sampler = tfs.DistributedShardSampler(train, partition=shards, tail="uneven")
    loader = tfs.ShardLoader(train, 32, sampler=sampler, num_workers=args.workers, device=device)
    test_loader = tfs.ShardLoader(test, 128, train=False, num_workers=args.workers, device=device)

    torch.manual_seed(0)
    model = small_network(len(folder.classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    weight = shards.sizes[rank] / shards.sizes.sum()
    for number in range(args.rounds):
        if rank == 0 and number < 2:  # From the second round on, batches come from the cache.
            print(f"round {number + 1}: {loader}", flush=True)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            for parameter in model.parameters():
                dist.all_reduce(parameter.mul_(weight))

    accuracy = evaluate(model, test_loader, device)
    if rank == 0:
        print(f"test accuracy {accuracy:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
