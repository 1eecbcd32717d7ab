"""What every format offers: blocks that are loaded as Arrow batches, and opened to give rows."""

import copy
import hashlib
import json
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchfedshard._core.arrays import Array, IntArray, group_numbers, offsets_of
from torchfedshard._formats.files.listing import map_requests
from torchfedshard._formats.files.storage import File
from torchfedshard._formats.files.values import Getter
from torchfedshard._formats.labels.columns import listed


class Block(NamedTuple):
    samples: Callable[[list[int]], list[dict[str, Any]]]
    """Returns these rows, in memory of their own."""
    tables: dict[str, Array | Getter] | None = None
    """Each column as an array of numbers or a getter of text, if all can be had so."""


class Summary(NamedTuple):
    """What a dataset keeps of one file's index."""

    sizes: list[int]
    """The rows of each block."""
    num_bytes: int
    """About what all its blocks take once they are loaded."""
    columns: list[str]
    checksum: int


class Source(ABC):
    """Files of one format, whose blocks are numbered throughout."""

    by_offset = False
    """Whether a block holds only where its rows lie, so that loading it costs next to nothing."""

    def __init__(self, files: list[File], columns: list[str] | None, cache_dir: Path) -> None:
        self.files, self.chosen, self.cache_dir = files, columns, cache_dir
        # Each rank of a machine goes in another order, so they share the scans instead of queueing.
        order = random.Random(os.getpid()).sample(range(len(files)), len(files))
        self.is_remote = not all(file.store.is_local for file in files)
        found = map_requests(self.summarise, [files[number] for number in order], self.is_remote)
        summaries = [found[place] for place in np.argsort(order)]

        counts = np.array([len(summary.sizes) for summary in summaries])
        self._file_of, self._first_block = group_numbers(counts), offsets_of(counts)
        self.sizes = np.array([size for each in summaries for size in each.sizes], np.int64)
        self.block_bytes = sum(each.num_bytes for each in summaries) // max(1, len(self.sizes))
        names = [name for each in summaries for name in each.columns]
        names += [name for file in files for name in file.folder_columns]
        self.names = list(dict.fromkeys(names))
        # Not whole paths or times, so that a state holds where the data has been moved or copied.
        facts = [
            (file.name.rpartition("/")[2], file.size, summary.checksum, file.folder_columns)
            for file, summary in zip(files, summaries, strict=True)
        ]
        self.identity = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
        self._choose(columns)

    def narrowed(self, columns: list[str]) -> "Source":
        duplicate = copy.copy(self)
        duplicate._choose(columns)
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
            if block.tables and isinstance(table := block.tables[name], np.ndarray):
                return table[own]
            return [sample[name] for sample in block.samples(own.tolist())]

        return map_requests(values, rows, self.is_remote)

    def _choose(self, columns: list[str] | None) -> None:
        for name in columns or ():
            if name not in self.names:
                raise ValueError(
                    f"columns has {name!r}, but the files' columns are {listed(self.names)}"
                )
        self.chosen = columns

    @abstractmethod
    def summarise(self, file: File) -> Summary: ...

    @abstractmethod
    def load(self, block: int) -> pa.RecordBatch:
        """Do the costly part: fetch and unpack. Any thread may call it."""

    @abstractmethod
    def open(self, block: int, batch: pa.RecordBatch) -> Block: ...
