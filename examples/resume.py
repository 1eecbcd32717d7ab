"""Train with DDP, stop at any moment, and go on from the checkpoint on any number of ranks.

    torchrun --standalone --nproc-per-node=2 examples/resume.py    # Kill it in mid-epoch.
    torchrun --standalone --nproc-per-node=3 examples/resume.py

The final weights have been trained on every sample exactly once an epoch. Steps after the last
checkpoint are lost along with their updates, and are taken again.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import torchfedshard as tfs


def save_atomically(state: dict[str, Any], path: Path) -> None:
    """Leave the old checkpoint or the new one, whenever the process dies."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def join_job() -> torch.device:
    """Join the other ranks, and return this one's device: a GPU if there is one."""
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank. Under gloo, ranks can share one.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return torch.device("cuda" if gpus else "cpu")


def train(checkpoint: Path, epochs: int, save_every: int, device: torch.device) -> None:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)

    # Where the ranks do not divide the samples, "pad" fills up with placeholders, not repeats.
    dataset = tfs.PaddedDataset(TensorDataset(images, labels))
    sampler = tfs.DistributedShardSampler(dataset, tail="pad")
    workers = {"num_workers": 2, "persistent_workers": True}
    loader = tfs.ShardLoader(
        dataset, 16, sampler=sampler, drop_last=False, device=device, **workers
    )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
    parallel_model = DistributedDataParallel(model)

    def save() -> None:
        if dist.get_rank() == 0:  # The loader's state is the same on all ranks.
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "loader": loader.state_dict(),
            }
            save_atomically(state, checkpoint)

    for epoch in range(sampler.epoch, epochs):
        loader.set_epoch(epoch)
        for step, ((inputs, targets), is_real) in enumerate(loader, start=1):
            losses = nn.functional.cross_entropy(parallel_model(inputs), targets, reduction="none")
            optimizer.zero_grad()
            (losses * is_real).mean().backward()
            optimizer.step()
            if step % save_every == 0:
                save()
        save()
        if dist.get_rank() == 0:
            with torch.no_grad():
                accuracy = (model(images.to(device)).argmax(1).cpu() == labels).float().mean()
            print(f"epoch {epoch}: training accuracy {accuracy:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoint", type=Path, default=Path("digits.pt"))
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    arguments = parser.parse_args()
    train(arguments.checkpoint, arguments.epochs, arguments.save_every, join_job())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
