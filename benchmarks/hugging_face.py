"""Shuffled epochs at batch 64 over a Hugging Face ``Dataset`` that is mapped from disk.

Times are CPU time, over all threads.
"""

import os
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchfedshard as tfs
from benchmarks.harness import Measurement, Row, agree, import_peer, measure

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
datasets, transforms, pil = map(import_peer, ("datasets", "torchvision.transforms", "PIL.Image"))

BATCH_SIZE, TOKENS = 64, 256


def run(scale: float) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:

        def mapped(name: str, column: Any) -> Any:
            columns = {name: column, "label": rng.integers(10, size=len(column))}
            datasets.Dataset.from_dict(columns).save_to_disk(f"{folder}/{name}")
            return datasets.load_from_disk(f"{folder}/{name}")

        tokens = rng.integers(50_000, size=(round(100_000 * scale), TOKENS), dtype=np.int32)
        yield from _tokens(mapped("tokens", list(tokens)).select_columns("tokens"))
        pixels = rng.integers(256, size=(round(5_000 * scale), 32, 32, 3), dtype=np.uint8)
        yield from _images(mapped("image", list(map(pil.fromarray, pixels))))
        yield _labels(_shuffled(mapped("id", np.arange(round(10**6 * scale)))))


def _shuffled(data: Any) -> Any:
    return data.shuffle(seed=0, keep_in_memory=True)


def _epochs(loaders: dict[str, Iterable[Any]], column: str) -> dict[str, Measurement]:
    totals = [sum(batch[column].double().sum() for batch in each) for each in loaders.values()]
    agree(all(torch.isclose(total, totals[0]) for total in totals), "what an epoch holds")
    work = {name: lambda each=each: deque(each, 0) for name, each in loaders.items()}
    return measure(work, budget=1.0, clock=time.process_time)


def _tokens(data: Any) -> Iterator[Row]:
    work = f"Hugging Face, 100,000 rows of {TOKENS} tokens"
    half = np.sort(np.random.default_rng(0).permutation(len(data))[: len(data) // 2])
    views = {
        "torch's format": data.with_format("torch"),
        "torch's format, shuffled": _shuffled(data).with_format("torch"),
        "NumPy's format, half selected": data.select(half, keep_in_memory=True).with_format(
            "numpy"
        ),
    }
    for name, view in views.items():
        loaders = {
            "ours": tfs.ShardLoader(view, BATCH_SIZE),
            "stock": DataLoader(view, BATCH_SIZE, shuffle=True),
        }
        times = _epochs(loaders, "tokens")
        yield Row(f"{work}, {name}", "a stock loader", *times.values(), faster_by=3.5)

    alone = views["torch's format, shuffled"]
    wrapped = {
        "a `Subset`": Subset(alone, np.random.default_rng(0).permutation(len(alone)).tolist()),
        "a `ConcatDataset` of 2": ConcatDataset([alone.shard(2, part) for part in range(2)]),
        "a `ConcatDataset` of 10": ConcatDataset([alone.shard(10, part) for part in range(10)]),
    }
    each = {"alone": alone, **wrapped}
    times = _epochs({name: tfs.ShardLoader(it, BATCH_SIZE) for name, it in each.items()}, "tokens")
    for name in wrapped:
        yield Row(
            f"{work}, in {name}", "the dataset alone", times[name], times["alone"], within=1.5
        )


def _images(data: Any) -> Iterator[Row]:
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])

    def transform_batch(batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"image": list(map(steps, batch["image"]))}

    cached = tfs.TransformedDataset(data, steps, column="image", cache_bytes=2**28)
    loaders = {
        "ours": tfs.ShardLoader(tfs.TransformedDataset(data, steps, column="image"), BATCH_SIZE),
        "cached": tfs.ShardLoader(cached, BATCH_SIZE),
        "stock": DataLoader(data.with_transform(transform_batch), BATCH_SIZE, shuffle=True),
    }
    times = _epochs(loaders, "image")
    work = "Hugging Face, 5,000 PNG images of 32 x 32 in a `TransformedDataset`"
    against = "`with_transform` under a stock loader"
    yield Row(work, against, times["ours"], times["stock"], faster_by=2)
    yield Row(f"{work}, with a cache", against, times["cached"], times["stock"], faster_by=20)


def _labels(data: Any) -> Row:
    def theirs() -> np.ndarray:
        return data.with_format("arrow")["label"].to_numpy()

    agree(np.array_equal(tfs.labels_of(data), theirs()), "the labels")
    work = {"ours": lambda: tfs.labels_of(data), "theirs": theirs}
    times = measure(work, repeats=5, budget=1.0, clock=time.process_time)
    against = "its column in Arrow's format"
    return Row("`labels_of` on 10^6 shuffled rows", against, *times.values(), faster_by=50)
