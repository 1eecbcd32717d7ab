"""A step of ``Reshuffle``, and how well ``ReshuffledDataset`` hides its exchange behind training.

Two gloo ranks on loopback each hold 256 MB and give up a tenth of it every epoch. Run as a module,
this file is that job.
"""

import itertools
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import torchfedshard as tfs
from benchmarks.harness import Measurement, Row, agree, measure, run_on_two_ranks

BYTES_A_RANK = 256 * 2**20
IMAGE_SHAPE = (3, 64, 64)
FRACTION, BATCH_SIZE, EPOCHS = 0.1, 256, 9


def run(scale: float) -> Iterator[Row]:
    shards = tfs.partition.iid(round(10**7 * scale), 64)
    reshuffle, epochs = tfs.Reshuffle(shards, FRACTION), itertools.count(1)
    times = measure({"step": lambda: reshuffle(next(epochs)), "copy": shards.indices.copy})
    work = "A step of `Reshuffle`, 10^7 samples, 64 clients, fraction 0.1"
    yield Row(work, "one copy of the indices", times["step"], times["copy"], within=4)

    results = run_on_two_ranks(__name__, scale)
    ratio = results.pop("written") / results.pop("arrived")
    print(f"ReshuffledDataset wrote {ratio:.3f} times the bytes that arrived", file=sys.stderr)
    agree(ratio <= 1.1, "the bytes that arrive and those that are written")
    got = {name: Measurement(seconds) for name, seconds in results.items()}
    work = "`ReshuffledDataset`, 256 MB on each of 2 ranks, fraction 0.1"
    yield Row(
        f"{work}: the wait", "the exchange, blocking", got["wait"], got["blocking"], within=0.15
    )
    for step, target in (("sleeps", 1.05), ("computes", None)):
        ours, still = got[f"moving, {step}"], got[f"still, {step}"]
        yield Row(f"{work}: an epoch whose step {step}", "fraction 0", ours, still, within=target)


def slowest(seconds: list[float]) -> float:
    """Return the median over the epochs of the slower rank's time."""
    both = torch.tensor(seconds)
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return statistics.median(both.tolist())


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def bytes_written() -> int:
    """Linux counts here what is written to files, and also what gloo sends."""
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def compute(seconds: float) -> None:
    """Use this much of a CPU, however long that takes."""
    matrix, end = torch.ones(96, 96), time.thread_time() + seconds
    while time.thread_time() < end:
        matrix @ matrix


def compare(scale: float) -> dict[str, float]:
    size = max(2 * BATCH_SIZE, int(BYTES_A_RANK * scale) // (np.prod(IMAGE_SHAPE) + 8))
    images = np.random.default_rng(dist.get_rank()).integers(
        256, size=(size, *IMAGE_SHAPE), dtype=np.uint8
    )
    own = tfs.ArrayDataset((images, np.arange(size)))
    datasets = {
        "moving": tfs.ReshuffledDataset(own, FRACTION),
        "still": tfs.ReshuffledDataset(own, 0),
    }
    loaders = {name: tfs.ShardLoader(data, BATCH_SIZE) for name, data in datasets.items()}
    moving, epochs = datasets["moving"], itertools.count(1)

    # With nothing to do meanwhile, each call waits for one whole exchange.
    for epoch in itertools.islice(epochs, 20):
        moving.set_epoch(epoch)
    results = {"blocking": slowest([timed(moving.set_epoch, next(epochs)) for _ in range(EPOCHS)])}
    step_seconds = 5 * results["blocking"] / len(loaders["moving"])

    def train(name: str, epoch: int, step: Callable[[float], None]) -> None:
        waits[name].append(timed(datasets[name].set_epoch, epoch))
        loaders[name].set_epoch(epoch)
        for _ in loaders[name]:
            step(step_seconds)
        dist.barrier()  # As the last step's gradients would.

    datasets["still"].set_epoch(moving.epoch)
    for kind, step in (("sleeps", time.sleep), ("computes", compute)):
        waits: dict[str, list[float]] = {name: [] for name in datasets}
        seconds: dict[str, list[float]] = {name: [] for name in datasets}
        for epoch, name in itertools.product(itertools.islice(epochs, EPOCHS), ("still", "moving")):
            seconds[name].append(timed(train, name, epoch, step))
        results |= {f"{name}, {kind}": slowest(each) for name, each in seconds.items()}
        results.setdefault("wait", slowest(waits["moving"]))

    datasets["still"].close()
    time.sleep(3 * results["blocking"] + 0.1)
    before = bytes_written()
    moving.set_epoch(next(epochs))  # From here, the background fetches one epoch.
    held = {*map(tuple, moving.origin.tolist())}
    time.sleep(3 * results["blocking"] + 0.1)
    written = bytes_written() - before
    moving.set_epoch(next(epochs))
    arrivals = [
        home for home, _ in {*map(tuple, moving.origin.tolist())} - held if home != dist.get_rank()
    ]
    totals = torch.tensor([written, len(arrivals) * (images[0].nbytes + 8)])
    dist.all_reduce(totals)  # What arrived on one rank was sent by the other.
    results["written"], results["arrived"] = int(totals[0] - totals[1]), int(totals[1])
    moving.close()
    return results


if __name__ == "__main__":
    dist.init_process_group("gloo")
    measured = compare(float(sys.argv[1]))
    if dist.get_rank() == 0:
        print(json.dumps(measured))
    dist.destroy_process_group()
