"""Weights, mixtures, blocks and token budgets, from building the sampler to its last index.

``python -m benchmarks.orders`` prints how well blocks mix and how tightly batches pack.
"""

import tempfile
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import ConcatDataset, WeightedRandomSampler

import torchfedshard as tfs
from benchmarks.harness import Row, agree, import_peer, measure
from benchmarks.sampling import drain

RANKS = 8
MAX_TOKENS = 32_768
GROUP_ROWS = 1_000
WINDOW = 8
SHUFFLED_ROWS = 500


def run(scale: float) -> Iterator[Row]:
    yield _weights(int(10**7 * scale))
    yield from _mixture(int(10**11 * scale))
    yield from _tokens(int(10**6 * scale))
    yield _parquet(max(2 * RANKS * WINDOW, int(400 * scale)))


def long_tailed(size: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5, 1, size).clip(1, 4_096).astype(np.int64)


def _weights(size: int) -> Row:
    weights = torch.from_numpy(np.random.default_rng(0).lognormal(0, 1, size))
    epochs = {
        "ours": lambda: tfs.DistributedShardSampler(size, RANKS, 0, weights=weights),
        "torch": lambda: islice(WeightedRandomSampler(weights, size), 0, None, RANKS),
    }
    means = [weights[np.fromiter(epoch(), np.int64)].log().mean() for epoch in epochs.values()]
    agree(abs(means[0] - means[1]) < 30 / size**0.5, "how heavy the drawn samples are")
    ours, peer = measure({name: partial(drain, epoch) for name, epoch in epochs.items()}).values()
    work = f"Epoch with `weights=`, 10^7 samples, rank 0 of {RANKS}"
    against = "`WeightedRandomSampler`, sliced by rank"
    return Row(work, against, ours, peer, faster_by=10, max_bytes=16 * size)


def _mixture(size: int) -> Iterator[Row]:
    def sampler(n: int) -> tfs.DistributedShardSampler:
        parts = ConcatDataset([range(n), range(2 * n), range(3 * n)])
        return tfs.DistributedShardSampler(parts, RANKS, 3, proportions=[5, 3, 2])

    def first_index(n: int, state: dict[str, object] | None) -> int:
        built = sampler(n)
        if state is not None:
            built.load_state_dict(state)
        return next(iter(built))

    sizes = size, size // 10**5
    states = [sampler(n).state_dict(consumed=n // 4) for n in sizes]
    unbroken = next(islice(sampler(sizes[1]), sizes[1] // 4, None))
    agree(first_index(sizes[1], states[1]) == unbroken, "where a resumed epoch goes on")
    for work, starts in {"First index": [None, None], "Resume": states}.items():
        calls = {str(n): partial(first_index, n, at) for n, at in zip(sizes, starts, strict=True)}
        huge, small = measure(calls, repeats=201).values()
        work += " with `proportions=`, parts of 10^11 samples"
        yield Row(work, "the same at 10^6", huge, small, within=1.5, max_bytes=16e6)


def _tokens(size: int) -> Iterator[Row]:
    grouped = import_peer("transformers.trainer_pt_utils").DistributedLengthGroupedSampler
    lengths = long_tailed(size)
    listed, batch_size = lengths.tolist(), int(MAX_TOKENS / lengths.mean())  # As the peer takes.

    def ours(padded: bool, given: Iterable[int] = lengths, rank: int = 0) -> tfs.TokenBatchSampler:
        sampler = tfs.DistributedShardSampler(size, RANKS, rank)
        return tfs.TokenBatchSampler(sampler, given, MAX_TOKENS, padded=padded)

    def peer() -> Iterable[int]:
        return grouped(batch_size, num_replicas=RANKS, rank=0, lengths=listed)

    for padded in (True, False):
        batches = [batch for rank in range(RANKS) for batch in ours(padded, rank=rank)]
        agree(np.array_equal(np.sort(np.concatenate(batches)), np.arange(size)), "the samples")
    epochs = {
        "padded": partial(ours, True),
        "`padded=False`": partial(ours, False),
        "padded, from a list": partial(ours, True, listed),
        "peer": peer,
    }
    times = measure({name: partial(drain, epoch) for name, epoch in epochs.items()})
    for name in list(epochs)[:-1]:
        work = f"`TokenBatchSampler`, {name}, 10^6 lengths, rank 0 of {RANKS}"
        against = "transformers' `DistributedLengthGroupedSampler`"
        yield Row(work, against, times[name], times["peer"], faster_by=10)


def _parquet(num_groups: int) -> Row:
    arrow, parquet = import_peer("pyarrow"), import_peer("pyarrow.parquet")
    size = num_groups * GROUP_ROWS
    values = np.random.default_rng(0).integers(1_000, size=(32, size))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.parquet"
        table = arrow.table({f"column {n}": column for n, column in enumerate(values)})
        parquet.write_table(table, path, row_group_size=GROUP_ROWS)
        with parquet.ParquetFile(path) as file:

            def groups_read(indices: Iterable[int]) -> int:
                row_group = lru_cache(WINDOW)(partial(file.read_row_group, use_threads=False))
                for index in indices:
                    row_group(index // GROUP_ROWS).slice(index % GROUP_ROWS, 1)
                return row_group.cache_info().misses

            sampler = partial(tfs.DistributedShardSampler, size, RANKS, 0)
            blocks = partial(sampler, blocks=GROUP_ROWS, block_window=WINDOW)
            touched = len({index // GROUP_ROWS for index in blocks()})
            agree(groups_read(blocks()) == touched, "that each row group is read once")
            ours, part = measure(
                {
                    "blocks": lambda: groups_read(blocks()),
                    "full": lambda: groups_read(sampler(num_samples=SHUFFLED_ROWS)),
                },
                repeats=3,
            ).values()
    whole = type(part)(part.seconds * size / RANKS / SHUFFLED_ROWS, part.peak_bytes)
    work = f"Epoch with `blocks=` from Parquet, 400 row groups, rank 0 of {RANKS}"
    return Row(work, f"a full shuffle, scaled from {SHUFFLED_ROWS} rows", ours, whole)


def print_quality() -> None:
    size, batch_size = 400 * GROUP_ROWS, 64
    labels = np.arange(size) * 10 // size
    print("Classes (of 10) in a rank's batch, and in a step of all ranks")
    for window in (1, 8, 32, None):
        options = {} if window is None else {"blocks": GROUP_ROWS, "block_window": window}
        ranks = [list(tfs.DistributedShardSampler(size, RANKS, r, **options)) for r in range(RANKS)]
        batches = labels[ranks][:, : size // RANKS // batch_size * batch_size]
        has_class = batches.reshape(RANKS, -1, batch_size, 1) == np.arange(10)
        in_batch, in_step = has_class.any(2).sum(2).mean(), has_class.any((0, 2)).sum(1).mean()
        print(f"block_window={window}: {in_batch:.1f} and {in_step:.1f}")

    lengths = long_tailed(50_000)
    samplers = [tfs.DistributedShardSampler(len(lengths), RANKS, rank) for rank in range(RANKS)]
    batches = [b for each in samplers for b in tfs.TokenBatchSampler(each, lengths, MAX_TOKENS)]
    padding = 1 - lengths.sum() / sum(lengths[batch].max() * len(batch) for batch in batches)
    print(f"Padding of {len(lengths):,} log-normal lengths: {padding:.1%}")


if __name__ == "__main__":
    print_quality()
