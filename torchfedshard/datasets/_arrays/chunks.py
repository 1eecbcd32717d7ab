"""Gathers a chunk, which is the rows of many consecutive batches, from arrays in one call."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.threads import thread_count
from torchfedshard.datasets._arrays.collation import as_collated
from torchfedshard.datasets._arrays.gather import indexer, table_of, upload_rows
from torchfedshard.datasets._arrays.tree import (
    Batch,
    Column,
    map_columns,
    named_columns,
    zip_columns,
)

_BLOCK_BYTES = 64 << 10
"""Small batches are allocated together in blocks of this size, since each allocation is slow."""


class Arrays(NamedTuple):
    """Samples that are rows of arrays, so that one call can gather many batches."""

    take: Callable[[IntArray, list[int]], Iterator[Batch]]
    """Takes a chunk's rows and its batches' sizes, and gives the batches. It runs no user code."""
    transform: Callable[[Batch, int], Batch] | None
    """The dataset's ``batch_transform``, if it has one. It takes a batch and that batch's size."""
    collate: Callable[[Any], Any]
    """The quickest function that does the work of ``as_collated`` on these batches."""
    row_bytes: int
    """The bytes that gathering one sample takes."""
    on_host: bool
    """Whether all arrays are in the host's memory."""


class _GatherThreads:
    """Uses several threads only while gathering takes at least a third of the loop's time.

    In a loop that mostly trains they save little. They also compete with torch's own threads, which
    keep their CPUs busy for a while after each step, and so make the next steps slower.
    """

    def __init__(self) -> None:
        self._count, self._worthwhile_until = thread_count(), math.inf

    @contextmanager
    def for_one_chunk(self) -> Iterator[int]:
        start = time.perf_counter()
        yield self._count if start < self._worthwhile_until else 1
        end = time.perf_counter()
        self._worthwhile_until = end + 2 * (end - start)


def as_arrays(data: object, transform: Callable[[Batch, int], Batch] | None) -> Arrays | None:
    """Return how to gather chunks of ``data``, or ``None`` if a column requires a gradient.

    Each training step may change such a column, so its rows must not be gathered early.
    """
    columns = [column for _, column in named_columns(data, "data")]
    tensors = [column for column in columns if isinstance(column, torch.Tensor)]
    if any(tensor.requires_grad for tensor in tensors):
        return None
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    threads = _GatherThreads()
    row_bytes = sum(column.itemsize * math.prod(column.shape[1:]) for column in columns)

    def take(rows: IntArray, sizes: list[int]) -> Iterator[Batch]:
        # The views are made for each chunk, since spawning a worker moves a tensor's memory.
        tables = [table_of(column) for column in columns]
        plain = tuple(table for table in tables if table is not None)
        with threads.for_one_chunk() as num_threads:
            gathered = iter(_take_tables(plain, rows, sizes, row_bytes, num_threads))
        rows_on = {device: upload_rows(rows, len(columns[0]), device) for device in devices}
        is_plain = (table is not None for table in tables)

        def batches_of(column: object) -> Iterator[Column]:
            if next(is_plain):
                return map(torch.from_numpy, next(gathered))
            if isinstance(column, torch.Tensor) and not column.is_cpu:
                return iter(split_column(column[rows_on[column.device]], sizes))
            return iter(split_column(indexer(column)(rows), sizes))

        return zip_columns(map_columns(batches_of, data))

    is_flat = type(data) is tuple and all(table_of(part) is not None for part in data)
    collate = list if is_flat and transform is None else as_collated
    return Arrays(take, transform, collate, row_bytes, on_host=not devices)


def _take_tables(
    tables: tuple[Array, ...], rows: IntArray, sizes: list[int], row_bytes: int, threads: int
) -> Sequence[Iterable[Array]]:
    """Return each table's batches. A tensor made from a batch has only that batch as storage."""
    size = sizes[0]
    per_block = _BLOCK_BYTES // max(1, size * row_bytes)
    if per_block < 2 or sizes.count(size) < len(sizes):
        offsets = np.array([0, *accumulate(sizes)], dtype=np.int64)
        return _native.take_batches(tables, rows, offsets, threads)

    def batches_in(block: Array) -> Array:
        return block.reshape(len(block) // size, size, *block.shape[1:])

    offsets = np.array([*range(0, len(rows), per_block * size), len(rows)], dtype=np.int64)
    columns = _native.take_batches(tables, rows, offsets, threads)
    return [chain.from_iterable(map(batches_in, blocks)) for blocks in columns]


def split_column(column: Any, sizes: list[int]) -> list[Any]:
    """Cut a tensor or a list of strings into consecutive parts that share no memory."""
    if len(sizes) == 1:
        return [column]
    if not isinstance(column, torch.Tensor):
        ends = accumulate(sizes)
        return [column[end - size : end] for size, end in zip(sizes, ends, strict=True)]
    if not column.is_contiguous():  # Such as channels_last, which a batch keeps.
        return [part.clone() for part in column.split(sizes)]
    row_shape = column.shape[1:]
    parts = [column.new_empty((size, *row_shape)) for size in sizes]
    torch.split_with_sizes_copy(column, sizes, out=parts)  # On CUDA, one kernel fills them all.
    return parts
