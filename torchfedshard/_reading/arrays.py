"""Datasets whose samples are rows of arrays, so that one call can gather many batches."""

from collections.abc import Callable, Iterator
from functools import singledispatch
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from torchfedshard._core.arrays import IntArray
from torchfedshard._reading.readers import as_rows, is_plain_subset


class Arrays(NamedTuple):
    take: Callable[[IntArray, list[int]], Iterator[Any]]
    """From rows and the sizes of their batches to those batches. It runs no code of the user's."""
    transform: Callable[[Any, int], Any] | None
    """What each batch must then go through, with its size."""
    collate: Callable[[Any], Any]
    """The quickest function that does the work of ``as_collated`` on these batches."""
    row_bytes: int
    on_host: bool


@singledispatch
def arrays_of(dataset: Any) -> Arrays | None:
    """Return the arrays behind ``dataset``, if its class has registered any."""
    return None


@arrays_of.register(Subset)
def _subset_arrays(subset: Subset[Any]) -> Arrays | None:
    if not is_plain_subset(subset) or (arrays := arrays_of(subset.dataset)) is None:
        return None
    indices, size = as_rows(subset.indices), len(subset.dataset)  # type: ignore[arg-type]
    if len(indices) and not -size <= indices.min() <= indices.max() < size:
        return None  # The error belongs to one batch, not to all that are gathered with it.
    return arrays._replace(take=lambda rows, sizes: arrays.take(indices[rows], sizes))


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
