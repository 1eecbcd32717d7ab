"""The fast path: gathers a chunk of several batches from arrays in one call."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch

from torchfedshard._core.arrays import IntArray
from torchfedshard.datasets._array_batches import split_column
from torchfedshard.datasets._readers import Arrays
from torchfedshard.datasets._structure import map_columns, zip_columns
from torchfedshard.loading._device import OnDevice

_CHUNK_BYTES = 8 << 20
"""Enough to pay for starting threads, and little enough to stay in the processor's cache."""
_MAX_CHUNK_BATCHES = 1024

Chunk = tuple[IntArray, list[int]]
"""The rows of consecutive batches, and the size of each batch."""


def read_ahead(
    arrays: Arrays,
    indices: Iterable[IntArray],
    finish: Callable[[Any], Any],
    device: torch.device | None,
) -> Iterator[Any]:
    """Yield the batch for each array of ``indices``. After an error, make a new iterator.

    ``finish`` must treat each row alike, since it may get several batches as one.
    """
    chunks = _chunks(indices, arrays)
    if device is not None and device.type != "cpu" and arrays.transform is None:
        return chain.from_iterable(_sent_whole(arrays, chunks, finish, device))

    def batches_of(rows: IntArray, sizes: list[int]) -> Iterator[Any]:
        batches = arrays.take(rows, sizes)
        return batches if arrays.transform is None else map(arrays.transform, batches, sizes)

    # All of this is lazy: a batch is transformed and cast only when it is asked for.
    batches = map(finish, chain.from_iterable(starmap(batches_of, chunks)))
    return batches if device is None else OnDevice(batches, device, ahead=False)


def _chunks(indices: Iterable[IntArray], arrays: Arrays) -> Iterator[Chunk]:
    """Join batches up to the limits. A batch that exceeds them is a chunk of its own."""
    max_rows = _CHUNK_BYTES // (arrays.row_bytes + np.dtype(np.int64).itemsize)
    batches: list[IntArray] = []
    num_rows = 0
    for batch in indices:
        num_rows += len(batch)
        if batches and (num_rows > max_rows or len(batches) == _MAX_CHUNK_BATCHES):
            yield np.concatenate(batches), list(map(len, batches))
            batches, num_rows = [], len(batch)
        batches.append(batch)
    if batches:
        yield np.concatenate(batches), list(map(len, batches))


def _sent_whole(
    arrays: Arrays, chunks: Iterator[Chunk], finish: Callable[[Any], Any], device: torch.device
) -> Iterator[Iterator[Any]]:
    """Copy each chunk to the device as one batch, a chunk ahead, and cut it there."""
    all_sizes: list[list[int]] = []

    def whole(rows: IntArray, sizes: list[int]) -> Any:
        all_sizes.append(sizes)
        return finish(next(arrays.take(rows, [len(rows)])))

    def split(chunk: Any) -> Iterator[Any]:
        sizes = all_sizes.pop(0)
        return zip_columns(map_columns(lambda column: iter(split_column(column, sizes)), chunk))

    return map(split, OnDevice(starmap(whole, chunks), device, ahead=arrays.on_host))
