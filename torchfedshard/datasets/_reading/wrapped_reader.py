"""Reads a dataset through its description: each leaf in its own way, and then the wrappers."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import chain

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.chunks import Arrays, as_arrays
from torchfedshard.datasets._arrays.collation import as_collated
from torchfedshard.datasets._arrays.forms import Fields, after_transform, merged_fields
from torchfedshard.datasets._arrays.indices import Rows, as_list, as_rows
from torchfedshard.datasets._arrays.joining import joined, reordered
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks, Need
from torchfedshard.datasets._reading.description import (
    Description,
    Leaf,
    Part,
    batch_order,
    describe,
)
from torchfedshard.datasets._reading.readers import LeafRows, Reader, leaf_reader
from torchfedshard.datasets._reading.wrappers import Wrapper


def reader_of(dataset: MapDataset[object]) -> Reader:
    """Return a reader of any dataset for one pass. The dataset may have changed by the next."""
    return reader_from(dataset, describe(dataset))


def reader_from(dataset: MapDataset[object], description: Description) -> Reader:
    return WrappedReader(dataset, description) if description.wrappers else leaf_reader(dataset)


def read_samples(dataset: MapDataset[object], rows: Rows) -> list[object]:
    return list(reader_of(dataset).samples(rows))


class WrappedReader(Reader):
    """Gives what ``dataset[index]`` gives, but reads the rows of one leaf together where it can."""

    def __init__(self, dataset: MapDataset[object], description: Description) -> None:
        super().__init__(dataset)
        self._description, wrappers = description, description.wrappers
        self._readers = [leaf_reader(leaf.dataset) for leaf in description.leaves]
        for reader, leaf in zip(self._readers, description.leaves, strict=True):
            passes_batches_on = (hasattr(it.dataset, "__getitems__") for it in leaf.wrappers)
            reader.stands_for_getitem = not all(passes_batches_on)
        self._transforms = any(wrapper.runs_users_code for wrapper in wrappers)
        self._counts_reads = any(wrapper.counts_reads for wrapper in wrappers)
        self._changes_samples = any(wrapper.changes_samples for wrapper in wrappers)
        self._forms = [reader.form() for reader in self._readers]
        # Where the leaves' columns differ, only collating the samples gives every batch one form.
        known = [form for form in self._forms if form is not None]
        is_alike = all(form == known[0] for form in known)
        self._has_columns = [
            is_alike and type(reader).batch is not Reader.batch for reader in self._readers
        ]
        # Sorting a batch's rows by leaf pays only if some leaf or audit takes many rows at once.
        is_plain = all(type(reader) is Reader for reader in self._readers)
        self._reads_by_index = is_plain and len(self._readers) > 1 and not self._counts_reads

    def samples(self, rows: Rows) -> list[object]:
        if self._reads_by_index:
            return [self.dataset[index] for index in as_list(rows)]
        try:
            indices = as_rows(rows)
        except (TypeError, ValueError):  # A user's sampler may yield keys of any kind.
            return [self.dataset[index] for index in rows]
        parts = self._description.locate(indices) if len(indices) else []
        if len(parts) == len(self._readers) == 1 and not self._changes_samples:
            # A user's __getitems__ may return a whole batch, which must reach collate_fn as it is.
            samples = self._readers[0].samples(parts[0].rows)
        elif len(parts) == 1:
            samples = list(self._samples_of(parts[0]))
        else:
            sources: list[Iterator[object]] = [iter(())] * len(indices)
            for part in parts:
                source = self._samples_of(part)
                for place in part.places.tolist():
                    sources[place] = source
            samples = [next(source) for source in sources]
        if self._counts_reads:
            self._description.count_reads(parts)
        return samples

    def batch(self, rows: Rows) -> Batch | None:
        if len(rows) == 0 or not any(self._has_columns):
            return None
        parts = self._description.locate(as_rows(rows))
        if not all(map(self._can_read_columns, parts)):
            return None
        if len(parts) == 1:
            batch = self._columns_of(parts[0])
        elif not self._changes_samples and (batches := self._take_jointly(parts, [len(rows)])):
            batch = next(batches)
        else:
            columns = joined([self._columns_of(part) for part in parts])
            batch = None if columns is None else reordered(columns, batch_order(parts))
        if batch is not None and self._counts_reads:
            self._description.count_reads(parts)
        return batch

    def arrays(self) -> Arrays | None:
        # An audit must not count a sample that was gathered ahead and may never be used.
        if self._changes_samples or self._counts_reads:
            return None
        if len(self._readers) == 1:
            return self._arrays_of_only_leaf()
        row_bytes = 0
        for reader in self._readers:
            arrays = reader.arrays()
            if arrays is None or arrays.transform is not None or not arrays.on_host:
                return None
            row_bytes = max(row_bytes, arrays.row_bytes)
        # Joining copies a chunk twice more, and the copies too should stay in the cache.
        is_joined = any(type(it).take_jointly is Reader.take_jointly for it in self._readers)
        row_bytes *= 3 if is_joined else 1
        return Arrays(self._take_from_leaves, None, as_collated, row_bytes, on_host=True)

    def form(self) -> Fields | None:
        leaves = zip(self._description.leaves, self._forms, strict=True)
        forms = [_transformed_form(leaf, form) for leaf, form in leaves if form is not None]
        if not forms:
            return None
        merged = reduce(merged_fields, forms)
        # A transform may drop a column, which must not come back as a list of None.
        return merged._replace(lacking=frozenset()) if self._transforms else merged

    def draws(self) -> bool:
        return self._transforms or any(reader.draws() for reader in self._readers)

    def blocks(self) -> Blocks | None:
        return self._description.blocks([reader.blocks() for reader in self._readers])

    def block_finder(self) -> FindBlocks | None:
        finders = [reader.block_finder() for reader in self._readers]
        if not any(finders):
            return None

        def find_in_leaves(rows: IntArray) -> list[Need]:
            parts = self._description.locate(as_rows(rows))
            found = (find(part.rows) for part in parts if (find := finders[part.leaf]))
            return list(dict.fromkeys(chain.from_iterable(found)))  # Two leaves may be one file.

        return find_in_leaves

    def _samples_of(self, part: Part) -> Iterator[object]:
        """Return the part's samples. The wrappers are applied to each as it is asked for."""
        reader, leaf = self._readers[part.leaf], self._description.leaves[part.leaf]
        is_alone = len(self._readers) == 1 and not self._transforms
        samples: Iterator[object]
        if is_alone or reader.reads_together():
            samples = iter(reader.samples(part.rows))
        else:
            samples = (leaf.dataset[row] for row in part.rows.tolist())
        for wrapper, indices in zip(leaf.wrappers, part.indices, strict=True):
            if wrapper.changes_samples:
                samples = _applied(wrapper, samples, indices)
        return samples

    def _can_read_columns(self, part: Part) -> bool:
        if not self._has_columns[part.leaf]:
            return False
        if not self._changes_samples:
            return True
        levels = zip(self._description.leaves[part.leaf].wrappers, part.indices, strict=True)
        return all(wrapper.takes_columns(indices) for wrapper, indices in levels)

    def _columns_of(self, part: Part) -> Batch | None:
        batch = self._readers[part.leaf].batch(part.rows)
        if batch is not None and self._changes_samples:
            wrappers = self._description.leaves[part.leaf].wrappers
            for wrapper, indices in zip(wrappers, part.indices, strict=True):
                batch = wrapper.apply_to_columns(batch, indices)
        return batch

    def _arrays_of_only_leaf(self) -> Arrays | None:
        if (arrays := self._readers[0].arrays()) is None:
            return None

        def take(rows: IntArray, sizes: list[int]) -> Iterator[Batch]:
            (part,) = self._description.locate(as_rows(rows))
            return arrays.take(part.rows, sizes)

        return arrays._replace(take=take)

    def _take_jointly(self, parts: list[Part], sizes: list[int]) -> Iterator[Batch] | None:
        located = [LeafRows(self._readers[part.leaf], part.rows, part.places) for part in parts]
        return located[0].reader.take_jointly(located, sizes)

    def _take_from_leaves(self, rows: IntArray, sizes: list[int]) -> Iterator[Batch]:
        parts = self._description.locate(as_rows(rows))
        if batches := self._take_jointly(parts, sizes):
            return batches
        columns = joined([self._columns_of(part) for part in parts])
        if columns is None or (arrays := as_arrays(columns, None)) is None:
            raise ValueError("the parts of a ConcatDataset have different columns")
        return arrays.take(batch_order(parts), sizes)


def _transformed_form(leaf: Leaf, form: Fields) -> Fields:
    """Return a leaf's form without the columns that a transform was told to change."""
    for wrapper in leaf.wrappers:
        with suppress(ValueError):  # An earlier transform has added the column that this one names.
            form = after_transform(form, wrapper.changed_keys(form.forms) or ())
    return form


def _applied(wrapper: Wrapper, samples: Iterator[object], indices: IntArray) -> Iterator[object]:
    # With map, a StopIteration in the user's code would silently end the batch. A generator raises
    # an error instead.
    for sample, index in zip(samples, indices.tolist(), strict=True):
        yield wrapper.apply(sample, index)
