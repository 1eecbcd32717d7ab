"""Train with DDP, stop at any moment, and go on from the checkpoint on any number of ranks.

    torchrun --standalone --nproc-per-node=2 examples/resume.py    # Kill it in mid-epoch.
    torchrun --standalone --nproc-per-node=3 examples/resume.py

The final weights have been trained on every sample exactly once an epoch. The images get noise and
the model has dropout, yet on as many ranks as before, with any number of workers, the job ends with
the very weights of one that was never stopped. It prints their checksum.
"""

import argparse
import os
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # See "aborts as it exits" in docs/troubleshooting.md.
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


def with_noise(image: torch.Tensor) -> torch.Tensor:
    return image + 0.03 * torch.randn_like(image)


def train(
    checkpoint: Path, epochs: int, save_every: int, workers: int, device: torch.device
) -> None:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)

    # Where the ranks do not divide the samples, "pad" fills up with placeholders, not repeats.
    dataset = tfs.PaddedDataset(tfs.TransformedDataset(TensorDataset(images, labels), with_noise))
    sampler = tfs.DistributedShardSampler(dataset, tail="pad")
    loader = tfs.ShardLoader(
        dataset, 16, sampler=sampler, seed=0, num_workers=workers, device=device
    )

    torch.manual_seed(0)
    generator = torch.cuda if device.type == "cuda" else torch  # From which dropout draws.
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        generator.set_rng_state(saved["generator"])
    parallel_model = DistributedDataParallel(model)

    def save() -> None:
        if dist.get_rank() == 0:  # The loader's state is the same on all ranks.
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "loader": loader.state_dict(),
                "generator": generator.get_rng_state(),
            }
            save_atomically(state, checkpoint)

    for epoch in range(sampler.epoch, epochs):
        for step, ((inputs, targets), is_real) in enumerate(loader, start=loader.step + 1):
            losses = nn.functional.cross_entropy(parallel_model(inputs), targets, reduction="none")
            optimizer.zero_grad()
            (losses * is_real).mean().backward()
            optimizer.step()
            if step % save_every == 0:
                save()
        save()
        if dist.get_rank() == 0:
            with torch.no_grad():
                predicted = model.eval()(images.to(device)).argmax(1).cpu()
                weights = nn.utils.parameters_to_vector(model.train().parameters()).cpu().numpy()
            accuracy, checksum = (predicted == labels).float().mean(), zlib.crc32(weights)
            print(f"epoch {epoch}: weights {checksum:08x}, accuracy {accuracy:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoint", type=Path, default=Path("digits.pt"))
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--workers", type=int, default=2)
    train(**vars(parser.parse_args()), device=join_job())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
