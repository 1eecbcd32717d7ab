"""A rank's epoch as Python ints, from building the sampler to the last index."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np
from torch.utils.data import DistributedSampler

import torchfedshard as tfs
from benchmarks.harness import Measurement, Row, agree, import_peer, measure

TARGETS_OVER_TORCH = {1: 3, 8: 20, 64: 125}
GRAIN_INDICES = 20_000


def run(scale: float) -> Iterator[Row]:
    size = int(10**7 * scale)
    for ranks, target in TARGETS_OVER_TORCH.items():
        yield from _beside_peers(size, ranks, target)
    yield from _at_a_trillion(int(10**12 * scale))
    yield from _with_options(size, 8)


def drain(make_indices: Callable[[], Iterable[int]]) -> None:
    for _ in make_indices():
        pass


def _beside_peers(size: int, ranks: int, target: float) -> Iterator[Row]:
    stateful = import_peer("torchdata.stateful_dataloader.sampler").StatefulDistributedSampler
    grain = import_peer("grain")
    dataset, length = range(size), -(-size // ranks)

    def grain_epoch() -> Iterable[int]:
        # Its plain dataset, which is faster than its IndexSampler. Every index costs the same.
        shard = grain.MapDataset.range(size).shuffle(seed=0)[::ranks]
        return map(shard.__getitem__, range(min(length, GRAIN_INDICES)))

    epochs = {
        "ours": lambda: tfs.DistributedShardSampler(dataset, ranks, 0),
        "range": lambda: range(length),
        "torch": lambda: DistributedSampler(dataset, ranks, 0),
        "torchdata": lambda: stateful(dataset, ranks, 0),
    }
    for name, epoch in epochs.items():
        indices = np.sort(np.fromiter(epoch(), dtype=np.int64))
        is_shard = len(indices) == length and np.diff(indices).all() and indices[-1] < size
        agree(is_shard, f"what a shard is ({name})")
    times = measure({name: partial(drain, epoch) for name, epoch in epochs.items()}, repeats=15)
    part = measure({"grain": partial(drain, grain_epoch)}, repeats=3)["grain"]
    grain_whole = Measurement(part.seconds * max(1, length / GRAIN_INDICES), part.peak_bytes)

    work = f"Shuffled epoch, 10^7 samples, rank 0 of {ranks}"
    yield Row(work, "torch `DistributedSampler`", times["ours"], times["torch"], faster_by=target)
    yield Row(work, "torchdata", times["ours"], times["torchdata"])
    yield Row(work, f"Grain, scaled from {GRAIN_INDICES:,} indices", times["ours"], grain_whole)
    yield Row(work, "a `range` of that length", times["ours"], times["range"], within=2)


def _at_a_trillion(size: int) -> Iterator[Row]:
    def sampler(n: int) -> tfs.DistributedShardSampler:
        return tfs.DistributedShardSampler(n, 8, 3)

    def first_index(n: int) -> int:
        return next(iter(sampler(n)))

    def resume(n: int, state: dict[str, object]) -> int:
        resumed = sampler(n)
        resumed.load_state_dict(state)
        return next(iter(resumed))

    sizes = {"huge": size, "small": size // 10**6}
    states = {name: sampler(n).state_dict(consumed=n // 16) for name, n in sizes.items()}
    unbroken = next(islice(sampler(sizes["small"]), sizes["small"] // 16, None))
    agree(resume(sizes["small"], states["small"]) == unbroken, "where a resumed epoch goes on")
    for work, calls in {
        "First index": {name: partial(first_index, n) for name, n in sizes.items()},
        "Resume in mid-epoch": {
            name: partial(resume, n, states[name]) for name, n in sizes.items()
        },
    }.items():
        huge, small = measure(calls, repeats=201).values()
        yield Row(
            f"{work}, 10^12 samples", "the same at 10^6", huge, small, within=2, max_bytes=16e6
        )


def _with_options(size: int, ranks: int) -> Iterator[Row]:
    labels = np.random.default_rng(0).zipf(1.5, size) % 100
    shards = tfs.partition.iid(size, ranks)
    samplers = {
        "plain": tfs.DistributedShardSampler(size, ranks, 0),
        "partition": tfs.DistributedShardSampler(size, ranks, 0, partition=shards),
        "balance": tfs.DistributedShardSampler(size, ranks, 0, balance=labels),
    }

    def next_epoch(sampler: tfs.DistributedShardSampler) -> Iterable[int]:
        sampler.set_epoch(sampler.epoch + 1)
        return sampler

    agree(sorted(samplers["partition"]) == shards[0].tolist(), "the client's samples")
    agree(len({len(list(next_epoch(s))) for s in samplers.values()}) == 1, "the epoch's length")
    calls = {name: partial(drain, partial(next_epoch, s)) for name, s in samplers.items()}
    times = measure(calls, repeats=21)
    for option, limit in (("partition", 1.5), ("balance", 2.5)):
        work = f"Epoch with `{option}=`, 10^7 samples, rank 0 of {ranks}"
        yield Row(work, "the plain epoch", times[option], times["plain"], within=limit)
