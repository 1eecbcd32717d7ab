"""The reader of torch's ``ConcatDataset``."""

from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from torchfedshard._core.arrays import IntArray, group_numbers
from torchfedshard._core.grouping import group
from torchfedshard.datasets._arrays.chunks import Arrays, as_arrays
from torchfedshard.datasets._arrays.collation import as_collated
from torchfedshard.datasets._arrays.gather import as_tensor, gatherer
from torchfedshard.datasets._arrays.indices import Rows, rows_within
from torchfedshard.datasets._arrays.tree import is_text, map_columns, named_columns
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks, Need
from torchfedshard.datasets._reading.readers import Reader, reader_of, reads


@reads(ConcatDataset)
class ConcatReader(Reader):
    """Reads each part's rows together, unless a part draws: then the order of reading counts."""

    def __init__(self, dataset: ConcatDataset[Any]) -> None:
        super().__init__(dataset)
        self.parts = [reader_of(part) for part in dataset.datasets]
        self._starts = np.array([0, *dataset.cumulative_sizes])
        self._draws = any(part.draws() for part in self.parts)

    def samples(self, rows: Rows) -> list[Any]:
        if self._draws:
            return super().samples(rows)
        by_part, places = self.split(rows)
        samples = [sample for part, own in by_part for sample in part.samples(own)]
        return [samples[place] for place in places.tolist()]

    def batch(self, rows: Rows) -> Any:
        if self._draws:
            return None
        by_part, places = self.split(rows)
        joined = _joined([part.batch(own) for part, own in by_part])
        return None if joined is None else gatherer(joined)(places)

    def arrays(self) -> Arrays | None:
        row_bytes = 0
        for part in self.parts:
            arrays = part.arrays()
            if arrays is None or arrays.transform is not None or not arrays.on_host:
                return None
            row_bytes = max(row_bytes, arrays.row_bytes)
        # A chunk is copied twice more, and the copies too should stay in the cache.
        return Arrays(self._take, None, as_collated, 3 * row_bytes, on_host=True)

    def draws(self) -> bool:
        return self._draws

    def blocks(self) -> Blocks | None:
        found = [part.blocks() for part in self.parts]
        if not (known := [each for each in found if each is not None]):
            return None
        # A part that has no blocks is cut into some of the others' size, to be mixed with them.
        usual = max(1, max(int(each.sizes.max(initial=0)) for each in known))
        parts = [
            each or Blocks(np.diff(np.append(np.arange(0, size, usual), size)))
            for each, size in zip(found, np.diff(self._starts).tolist(), strict=True)
        ]
        sizes = np.concatenate([each.sizes for each in parts])
        identity = " ".join(each.identity for each in known)
        if all(each.block_of is None for each in known):
            return Blocks(sizes, None, identity)
        firsts = accumulate((len(each.sizes) for each in parts), initial=0)
        block_of = [
            first + (group_numbers(each.sizes) if each.block_of is None else each.block_of)
            for each, first in zip(parts, firsts, strict=False)
        ]
        return Blocks(sizes, np.concatenate(block_of), identity)

    def block_finder(self) -> FindBlocks | None:
        if not (finders := {part: find for part in self.parts if (find := part.block_finder())}):
            return None

        def find_all(rows: IntArray) -> list[Need]:
            found = (finders[part](own) for part, own in self.split(rows)[0] if part in finders)
            return list(chain.from_iterable(found))

        return find_all

    def split(self, rows: Rows) -> tuple[list[tuple[Reader, IntArray]], IntArray]:
        """Return each part that has some of ``rows`` with those, and each row's place among all."""
        rows = rows_within(rows, int(self._starts[-1]))
        numbers, offsets, order = group(self._starts.searchsorted(rows, "right") - 1)
        rows, places = rows[order], np.empty_like(order)
        places[order] = np.arange(len(order))
        return [
            (self.parts[number], rows[start:end] - self._starts[number])
            for number, (start, end) in zip(numbers, pairwise(offsets.tolist()), strict=True)
        ], places

    def _take(self, rows: IntArray, sizes: list[int]) -> Iterator[Any]:
        by_part, places = self.split(rows)
        joined = _joined([part.batch(own) for part, own in by_part])
        if joined is None or (arrays := as_arrays(joined, None)) is None:
            raise ValueError("the parts of a ConcatDataset have different columns")
        return arrays.take(places, sizes)


def _joined(batches: list[Any]) -> Any:
    """Return the batches end to end, or ``None`` unless their columns are alike."""
    if not batches or any(batch is None for batch in batches):
        return None
    batches = [map_columns(_as_column, batch) for batch in batches]
    first, *others = [dict(named_columns(batch, "")) for batch in batches]
    forms = [{name: _form(column) for name, column in each.items()} for each in (first, *others)]
    if None in forms[0].values() or any(form != forms[0] for form in forms):
        return None
    joined = (_concatenated([first[name], *(each[name] for each in others)]) for name in first)
    return map_columns(lambda _: next(joined), batches[0])


def _as_column(column: Any) -> Any:
    is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "biufc"
    return as_tensor(column) if is_numeric else column


def _form(column: Any) -> object:
    if isinstance(column, torch.Tensor):
        return column.dtype, column.shape[1:], column.device
    return str if is_text(column) else None


def _concatenated(columns: list[Any]) -> Any:
    if isinstance(columns[0], torch.Tensor):
        return torch.cat(columns)
    return np.array(list(chain.from_iterable(columns)), dtype=object)
