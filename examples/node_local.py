"""Train with DDP on ranks that each have only their own folder, and reshuffle every epoch.

    torchrun --standalone --nproc-per-node=2 examples/node_local.py    # Kill it, and run it again.

A rank's folder holds only some of the digits, which BatchNorm learns badly from. Try --fraction 0.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # See "aborts as it exits" in docs/troubleshooting.md.
from resume import save_atomically
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchfedshard as tfs


def fill_folder(folder: Path) -> None:
    """Stand in for the data that a node already has on its own disk."""
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels.astype(np.float32) / 16, digits, random_state=0
    )
    shards = tfs.partition.sorted_shards(labels, dist.get_world_size(), shards_per_client=1)
    own = shards[dist.get_rank()]
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "images.npy", images[own])
    np.save(folder / "labels.npy", labels[own])
    np.savez(folder / "test.npz", images=test_images, labels=test_labels)


def add_noise(image: torch.Tensor) -> torch.Tensor:
    return image + 0.05 * torch.randn_like(image)


def train(folder: Path, fraction: float, epochs: int, save_every: int) -> None:
    columns = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("images", "labels"))
    data = tfs.ReshuffledDataset(tfs.ArrayDataset(tuple(columns)), fraction, store=folder / "store")
    augmented = tfs.TransformedDataset(data, add_noise)
    # BatchNorm cannot train on a last batch of one sample.
    loader = tfs.ShardLoader(augmented, 16, drop_last=True, num_workers=1, persistent_workers=True)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    # Only rank 0's disk has the checkpoint, so no rank can be a step ahead of another.
    checkpoint = folder / "checkpoint.pt"
    saved = [torch.load(checkpoint) if dist.get_rank() == 0 and checkpoint.exists() else {}]
    dist.broadcast_object_list(saved)
    for name, state in saved[0].items():
        parts[name].load_state_dict(state)
    parallel_model = DistributedDataParallel(model)

    for epoch in range(loader.sampler.epoch, epochs):
        loader.set_epoch(epoch)
        for step, (inputs, targets) in enumerate(loader, start=1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel_model(inputs), targets).backward()
            optimizer.step()
            if dist.get_rank() == 0 and step % save_every == 0:
                save_atomically(
                    {name: part.state_dict() for name, part in parts.items()}, checkpoint
                )
        if dist.get_rank() == 0:
            foreign = np.mean(data.origin[:, 0] != 0)
            print(f"epoch {epoch}: {foreign:.0%} of rank 0's samples are from others", flush=True)
    data.close()

    if dist.get_rank() == 0:
        test = np.load(folder / "test.npz")
        with torch.no_grad():
            predicted = model.eval()(torch.from_numpy(test["images"])).argmax(1).numpy()
        print(f"test accuracy {np.mean(predicted == test['labels']):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", type=Path, default=Path("nodes"), help="holds each rank's folder")
    parser.add_argument("--fraction", type=float, default=0.1)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    folder = arguments.root / f"rank-{dist.get_rank()}"
    if not (folder / "test.npz").exists():
        fill_folder(folder)
    train(folder, arguments.fraction, arguments.epochs, arguments.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
