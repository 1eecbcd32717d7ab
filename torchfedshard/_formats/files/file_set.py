"""What every format offers: blocks that are loaded as Arrow batches, and opened to give rows."""

import copy
import hashlib
import json
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from torchfedshard._core.arrays import Array, IntArray, group_numbers, offsets_of
from torchfedshard._core.lazy import lazy_property
from torchfedshard._formats.files.background import map_requests
from torchfedshard._formats.files.columns import Struct
from torchfedshard._formats.files.file import File
from torchfedshard._formats.files.index import Indexes
from torchfedshard._formats.files.values import AsTensor, Gather, Values, gatherer, sample_gatherer
from torchfedshard._formats.labels.columns import listed

Sample = dict[str, Any]


class Block(NamedTuple):
    samples: Callable[[list[int]], list[Sample]]
    """Returns these rows, in memory of their own."""
    values: Values | None = None
    """The rows as columns, in a format that stores them so."""


class Window:
    """Some blocks that have ``values``, prepared for reading many batches from them."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self._parts = [block.values for block in blocks if block.values is not None]

    @lazy_property
    def batch(self) -> Gather | None:
        return gatherer(self._parts)

    @lazy_property
    def samples(self) -> Callable[[IntArray, IntArray], list[Any]]:
        return sample_gatherer(self._parts)


@dataclass
class FileSummary:
    """What a dataset learns about one file when it is built."""

    sizes: list[int]
    """The rows of each block."""
    num_bytes: int
    """About what all its blocks take once they are loaded."""
    names: list[str]
    checksum: int
    """Of the content, so it is equal for copies of the file, whose versions differ."""


_FileSummary = TypeVar("_FileSummary", bound=FileSummary)


class FileSet(ABC, Generic[_FileSummary]):
    """Files of one format, whose blocks are numbered throughout.

    Args:
        files: The files, in order.
        chosen: The columns to read, or ``None`` for all.
        indexes: Keeps the results of scans.
        as_tensor: Turns each list of numbers in a sample, given as an array, into a tensor.
    """

    is_columnar = False
    """Whether its blocks have ``values``."""
    by_offset = False
    """Whether a block holds only where its rows lie, so that loading it costs next to nothing."""

    def __init__(
        self, files: list[File], chosen: list[str] | None, indexes: Indexes, as_tensor: AsTensor
    ) -> None:
        self.files, self.chosen, self.indexes, self.as_tensor = files, chosen, indexes, as_tensor
        # Each rank of a machine goes in another order, so they share the scans instead of queueing.
        order = random.Random(os.getpid()).sample(range(len(files)), len(files))
        self.is_remote = not all(file.store.is_local for file in files)
        found = map_requests(self.summarise, [files[number] for number in order], self.is_remote)
        summaries = [found[place] for place in np.argsort(order)]

        counts = np.array([len(summary.sizes) for summary in summaries])
        self._file_of, self._first_block = group_numbers(counts), offsets_of(counts)
        self.sizes = np.array([size for each in summaries for size in each.sizes], np.int64)
        self.block_bytes = sum(each.num_bytes for each in summaries) // max(1, len(self.sizes))
        facts = [
            (file.place[0], file.size, summary.checksum, file.place[1])
            for file, summary in zip(files, summaries, strict=True)
        ]
        self.identity = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

        # A file without rows has no say in the columns, unless no file has any.
        described = list(zip(files, summaries, strict=True))
        filled = [pair for pair in described if any(pair[1].sizes)] or described
        names = [name for _, summary in filled for name in summary.names]
        names += [name for file, _ in filled for name in file.folder_columns]
        present = dict.fromkeys(names)
        for name in chosen or ():
            if name not in present:
                raise ValueError(
                    f"columns has {name!r}, but the files' columns are {listed(list(present))}"
                )
        self.row_type = self.find_types(filled, chosen or list(present))

    def narrowed(self, names: list[str]) -> "FileSet[_FileSummary]":
        """Return a source that reads these columns of the files, chosen before or not."""
        if not self.row_type.fields.keys() >= set(names):
            return type(self)(self.files, names, self.indexes, self.as_tensor)
        duplicate = copy.copy(self)
        duplicate.chosen = names
        duplicate.row_type = Struct({name: self.row_type.fields[name] for name in names})
        return duplicate

    def locate(self, block: int) -> tuple[File, int]:
        """Return a block's file, and its number in there."""
        number = self._file_of[block]
        return self.files[number], int(block - self._first_block[number])

    def read_column(self, name: str, rows: list[tuple[int, IntArray]]) -> list[Array | list[Any]]:
        """Return one column's values in these rows of these blocks, and keep no block."""
        source = self.narrowed([name])

        def values(part: tuple[int, IntArray]) -> Array | list[Any]:
            number, own = part
            block = source.open(number, source.load(number))
            column = block.values and block.values.field(name)
            if column and not column.array.null_count and column.table is not None:
                return column.table[own]
            return [sample[name] for sample in block.samples(own.tolist())]

        return map_requests(values, rows, self.is_remote)

    @abstractmethod
    def summarise(self, file: File) -> _FileSummary: ...

    @abstractmethod
    def find_types(self, files: list[tuple[File, _FileSummary]], names: list[str]) -> Struct:
        """Return the one type that each of these columns has in all the files."""

    @abstractmethod
    def load(self, block: int) -> pa.RecordBatch:
        """Do the costly part: fetch and unpack. Any thread may call it."""

    @abstractmethod
    def open(self, block: int, batch: pa.RecordBatch) -> Block: ...
