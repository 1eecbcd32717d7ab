"""Reads the batches of many clients side by side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard._core.arrays import Array, IntArray, concatenated_ranges, offsets_of
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.gather import upload
from torchfedshard.datasets._arrays.tree import (
    Batch,
    Column,
    map_columns,
    named_columns,
    parts_of,
    rebuilt,
)
from torchfedshard.loading._batcher import NOT_FUSED, Batcher
from torchfedshard.loading._collate import Collate
from torchfedshard.loading._device import OnDevice

_RAGGED_REMEDY = "pad them to one shape, or train the clients one after another with schedule.round"


@dataclass(frozen=True, eq=False)
class CohortStep:
    """One local step of all the clients that have not finished."""

    batch: Any
    """A batch whose every column has the shape clients x batch_size x ..."""
    mask: torch.Tensor
    """Which rows are real, as clients x batch_size. The others repeat the client's first row."""
    clients: IntArray
    """The clients along the first axis, from the longest turn to the shortest."""


class StepRows(NamedTuple):
    """The dataset indices of one step, and which are real. Both are clients x batch_size."""

    indices: IntArray
    mask: Array


def step_rows(orders: IntArray, sizes: IntArray, batch_size: int) -> list[StepRows]:
    """Cut the clients' orders into steps. A row of ``orders`` is an epoch of all clients."""
    per_epoch = -(-sizes // batch_size)
    num_steps = per_epoch * len(orders)
    starts = offsets_of(num_steps)
    # Each row of the table is a batch: the first client's, epoch after epoch, and then the next's.
    table = np.full((starts[-1], batch_size), -1, dtype=np.int64)
    for epoch, order in enumerate(orders):
        table.flat[concatenated_ranges((starts[:-1] + epoch * per_epoch) * batch_size, sizes)] = (
            order
        )
    mask = table >= 0
    table = np.where(mask, table, table[:, :1])

    num_clients = np.searchsorted(-num_steps, -np.arange(num_steps.max(initial=0)))
    picks = (starts[:count] + step for step, count in enumerate(num_clients.tolist()))
    return [StepRows(table[pick], mask[pick]) for pick in picks]


def stacked_steps(
    clients: IntArray,
    steps: list[StepRows],
    dataset: MapDataset[object],
    seeds: Iterator[Iterator[int]],
    device: torch.device | None,
) -> Iterator[CohortStep]:
    """Read ``steps``. For each client, ``seeds`` yields the seeds of its batches."""
    batcher = Batcher(dataset, Collate(ragged_remedy=_RAGGED_REMEDY, marks_lists=True))
    batches: Iterator[Batch]
    if not batcher.reader.draws() and (arrays := batcher.arrays()) is not None:
        indices = (rows.indices.ravel() for rows in steps)
        batches = map(_by_client, batcher.read_ahead(arrays, indices, repeat(0), device), steps)
    else:
        batches = map(partial(_read_step, batcher, list(seeds)), steps)
        batches = batches if device is None else OnDevice(batches, device, ahead=False)
    for batch, rows in zip(batches, steps, strict=True):
        device = device or _device_of(batch)
        yield CohortStep(batch, upload(rows.mask, device), clients[: len(rows.mask)].copy())


def _by_client(batch: Batch, rows: StepRows) -> Batch:
    """Give all clients' rows, which were gathered as one batch, an axis for the clients."""
    count, size = rows.mask.shape

    def cut(column: Column) -> Column:
        if isinstance(column, torch.Tensor):
            return column.view(count, size, *column.shape[1:])
        return [list(column[start : start + size]) for start in range(0, len(column), size)]

    stacked: Batch = map_columns(cut, batch)
    return stacked


def _read_step(batcher: Batcher, streams: list[Iterator[int]], rows: StepRows) -> Batch:
    """Read each client's real rows as a batch, so no transform mixes clients or sees padding."""
    seeds = list(map(next, streams[: len(rows.mask)]))
    if batcher.is_native:
        offsets = offsets_of(rows.mask.sum(axis=1))
        batch = batcher.read_fused(rows.indices[rows.mask], offsets.tolist(), seeds)
        if batch is not NOT_FUSED:
            return _by_client(_with_padding(batch, offsets, rows.mask), rows)
    batches = [
        batcher.read(indices[mask], seed) for indices, mask, seed in zip(*rows, seeds, strict=True)
    ]
    return _stacked(batches, rows.mask.shape[1], "batch")


def _with_padding(batch: Batch, offsets: IntArray, mask: Array) -> Batch:
    """Fill up each client's rows, which begin at ``offsets``, with its first."""
    if mask.all():
        return batch
    places = (offsets[:-1, None] + np.arange(mask.shape[1]) * mask).ravel()

    def take(column: Column) -> Column:
        if isinstance(column, torch.Tensor):
            return column.index_select(0, upload(places, column.device))
        return [column[place] for place in places.tolist()]

    padded: Batch = map_columns(take, batch)
    return padded


def _stacked(batches: list[Any], size: int, name: str) -> Batch:
    first = batches[0]
    if isinstance(first, torch.Tensor):
        if len(shapes := {tuple(column.shape[1:]) for column in batches}) > 1:
            raise ValueError(
                f"the samples are ragged: {name} has rows of the shapes {sorted(shapes)[:2]} on "
                f"different clients, so they cannot be stacked; {_RAGGED_REMEDY}"
            )
        return torch.stack([_padded(column, size) for column in batches])
    if parts_of(first) is None:
        return [[*column, *[column[0]] * (size - len(column))] for column in batches]
    if len(lengths := set(map(len, batches))) > 1:
        raise ValueError(
            f"the samples are ragged: {name} has {min(lengths)} parts on one client and "
            f"{max(lengths)} on another, so they cannot be stacked; {_RAGGED_REMEDY}"
        )
    keys = first if isinstance(first, Mapping) else range(len(first))
    parts = [_stacked([each[key] for each in batches], size, f"{name}[{key!r}]") for key in keys]
    stacked: Batch = rebuilt(first, parts)
    return stacked


def _padded(column: torch.Tensor, size: int) -> torch.Tensor:
    if len(column) == size:
        return column
    return torch.cat([column, column[:1].expand(size - len(column), *column.shape[1:])])


def _device_of(batch: Batch) -> torch.device:
    columns = (column for _, column in named_columns(batch, "batch"))
    return next((c.device for c in columns if isinstance(c, torch.Tensor)), torch.device("cpu"))
