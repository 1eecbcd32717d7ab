"""``exchange_samples`` of an ``ArrayDataset``, against a bare ``all_to_all_single`` of its bytes.

Two gloo ranks on loopback each send all of their samples to the other. Run as a module, this file
is that job.
"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict

import numpy as np
import torch
import torch.distributed as dist

import torchfedshard as tfs
from benchmarks.harness import Measurement, Row, agree, measure, run_on_two_ranks
from torchfedshard.silo import ExchangedDataset

BYTES_A_RANK = 256 * 2**20
IMAGE_SHAPE = (3, 32, 32)
NUM_CLASSES = 10


def run(scale: float) -> Iterator[Row]:
    results = run_on_two_ranks(__name__, scale)
    ours, fresh, reused = (Measurement(**results[name]) for name in ("ours", "fresh", "reused"))
    work = "`exchange_samples` of an `ArrayDataset`, 256 MB from each of 2 ranks"
    yield Row(work, "a bare `all_to_all_single` into new memory", ours, fresh, within=1.8)
    yield Row(work, "a bare `all_to_all_single` into a reused buffer", ours, reused)


def compare(scale: float) -> dict[str, Measurement]:
    peer = 1 - dist.get_rank()
    size = max(1, int(BYTES_A_RANK * scale) // (np.prod(IMAGE_SHAPE) + 8))
    rng = np.random.default_rng(peer)
    images = np.frombuffer(bytearray(rng.bytes(size * np.prod(IMAGE_SHAPE))), np.uint8)
    images, labels = images.reshape(size, *IMAGE_SHAPE), rng.integers(NUM_CLASSES, size=size)
    dataset = tfs.ArrayDataset((images, labels))
    transition = np.eye(2)[[peer] * NUM_CLASSES]

    flat = torch.from_numpy(np.concatenate([images.ravel(), labels.view(np.uint8)]))
    splits = [len(flat) * (rank == peer) for rank in range(2)]

    def ours() -> ExchangedDataset:
        keys = range(NUM_CLASSES)
        return tfs.exchange_samples(dataset, labels, transition=transition, keys=keys, seed=0)

    def bare(into: torch.Tensor | None = None) -> torch.Tensor:
        # NumPy asks for huge pages, which are faster to touch than what torch.empty gives.
        into = torch.from_numpy(np.empty(len(flat), np.uint8)) if into is None else into
        dist.all_to_all_single(into, flat, splits, splits)
        return into

    result, buffer = ours(), bare()
    their_images = buffer[: images.size].view(images.shape)
    their_labels = buffer[images.size :].view(torch.int64)
    agree(sorted(result.origin[:, 1]) == list(range(size)), "which samples arrive")
    for positions in np.array_split(np.arange(size), 1 + size // 4096):
        arrived = torch.utils.data.default_collate([result[position] for position in positions])
        rows = torch.tensor(result.origin[positions, 1])
        agree(arrived[0].equal(their_images[rows]), "the images")
        agree(arrived[1].equal(their_labels[rows]), "the labels")
    del result

    def on_both(work: Callable[[], object]) -> Callable[[], object]:
        return lambda: (work(), dist.barrier())

    contenders = {"ours": ours, "fresh": bare, "reused": lambda: bare(buffer)}
    # Without a budget, since both ranks must make the same calls.
    return measure({name: on_both(work) for name, work in contenders.items()}, budget=np.inf)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    measurements = compare(float(sys.argv[1]))
    if dist.get_rank() == 0:
        print(json.dumps({name: asdict(each) for name, each in measurements.items()}))
    dist.destroy_process_group()
