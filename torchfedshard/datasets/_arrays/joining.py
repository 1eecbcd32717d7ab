"""Joins batches end to end."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from torchfedshard._core.arrays import IntArray
from torchfedshard._formats.files.columns import PerSample
from torchfedshard.datasets._arrays.gather import as_tensor, gatherer
from torchfedshard.datasets._arrays.tree import Batch, Column, is_text, map_columns, named_columns


def joined(batches: Sequence[Batch | None]) -> Batch | None:
    """Return the batches as one, or ``None`` unless all exist and their columns are alike."""
    converted = [map_columns(_as_column, batch) for batch in batches if batch is not None]
    if not batches or len(converted) < len(batches):
        return None
    tables = [dict(named_columns(batch, "")) for batch in converted]
    forms = [{name: _form(column) for name, column in table.items()} for table in tables]
    if None in forms[0].values() or any(form != forms[0] for form in forms):
        return None
    columns = (_concatenated([table[name] for table in tables]) for name in tables[0])
    whole: Batch = map_columns(lambda _: next(columns), converted[0])
    return whole


def reordered(batch: Batch, order: IntArray) -> Batch:
    """Return these rows of a batch that ``joined`` made."""

    def take(column: Column) -> Batch:
        if isinstance(column, PerSample):
            return PerSample(map(column.__getitem__, order.tolist()))
        return gatherer(column)(order)

    in_order: Batch = map_columns(take, batch)
    return in_order


def _as_column(column: Column) -> Column:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
        return as_tensor(column)
    return column


def _form(column: Column) -> object:
    if isinstance(column, torch.Tensor):
        return column.dtype, column.shape[1:], column.device
    if isinstance(column, PerSample):
        return PerSample
    return str if is_text(column) else None


def _concatenated(columns: list[Any]) -> Column:
    if isinstance(columns[0], torch.Tensor):
        return torch.cat(columns)
    if isinstance(columns[0], PerSample):
        return PerSample(chain.from_iterable(columns))
    return np.array(list(chain.from_iterable(columns)), dtype=object)
