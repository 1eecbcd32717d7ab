"""A shuffled epoch of each public dataset, under a stock loader and under ours.

The peer is a stock loader over a ``TensorDataset`` with the same 20,000 rows, of 64 floats and a
label.
"""

import gc
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import torchfedshard as tfs
from benchmarks.harness import Row, agree, import_peer, measure

WIDTH = 64
TARGETS = {("an `ArrayDataset`", "a stock loader"): 1.2}


def run(scale: float) -> Iterator[Row]:
    size = max(64, round(20_000 * scale))
    inputs, labels = torch.rand(size, WIDTH), torch.arange(size) % 10
    with tempfile.TemporaryDirectory() as folder:
        yield from under_both_loaders(_datasets(inputs, labels, Path(folder)), inputs, labels)


def under_both_loaders(
    datasets: dict[str, Dataset], inputs: torch.Tensor, labels: torch.Tensor
) -> Iterator[Row]:
    """Time datasets that all hold these inputs and labels."""
    peer = TensorDataset(inputs, labels)
    for batch_size in (10, 1024):
        epochs = {"peer": partial(_epoch, _stock_loader(peer, batch_size))}
        for name, dataset in datasets.items():
            for loader_name, make in LOADERS.items():
                epochs[f"{name}|{loader_name}"] = partial(_epoch, make(dataset, batch_size))
        expected = labels.sum().item(), len(labels)
        agree(all(epoch() == expected for epoch in epochs.values()), "the labels")
        # A full collection comes every few epochs, and could hit one contender each time.
        gc.freeze()
        times = measure(epochs, repeats=5, budget=1)
        gc.unfreeze()
        for name in datasets:
            for loader_name in LOADERS:
                yield Row(
                    f"An epoch of {name} under {loader_name}, batch {batch_size:,}",
                    "a stock loader over a `TensorDataset`",
                    times[f"{name}|{loader_name}"],
                    times["peer"],
                    within=TARGETS.get((name, loader_name)),
                )


def _datasets(inputs: torch.Tensor, labels: torch.Tensor, folder: Path) -> dict[str, Dataset]:
    pyarrow, parquet = import_peer("pyarrow"), import_peer("pyarrow.parquet")
    rows = pyarrow.FixedSizeListArray.from_arrays(inputs.numpy().ravel(), WIDTH)
    table = pyarrow.table({"inputs": rows, "label": labels.numpy()})
    parquet.write_table(table, folder / "rows.parquet", row_group_size=1000)
    arrays = tfs.ArrayDataset((inputs, labels))
    everything = tfs.exchange_samples(arrays, labels, max_moves=0, pool_size=len(labels))
    return {
        "an `ArrayDataset`": arrays,
        "a `FileDataset`": tfs.FileDataset(folder / "rows.parquet", cache_dir=folder),
        "a silo's result": tfs.exchange_samples(arrays, labels, max_moves=0),
        "a silo's pool, all of it arrivals": everything.gather_pool(),
        "an `AuditedDataset`": tfs.AuditedDataset(arrays),
    }


def _stock_loader(dataset: Dataset, batch_size: int) -> DataLoader:
    return DataLoader(dataset, batch_size, sampler=tfs.DistributedShardSampler(dataset))


LOADERS = {"a stock loader": _stock_loader, "`ShardLoader`": tfs.ShardLoader}


def _epoch(loader: DataLoader) -> tuple[int, int]:
    """Return the sum and the number of the labels."""
    loader.sampler.set_epoch(loader.sampler.epoch + 1)
    labels = [batch["label" if isinstance(batch, dict) else 1] for batch in loader]
    return torch.cat(labels).sum().item(), sum(map(len, labels))
