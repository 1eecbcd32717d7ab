"""How a dataset is read: as samples, as one batch of columns, or several batches ahead."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch

from torchfedshard._core.arrays import IntArray, to_numpy

Rows = Sequence[int] | IntArray


class Arrays(NamedTuple):
    """Samples that are rows of arrays, so that one call can gather many batches."""

    take: Callable[[IntArray, list[int]], Iterator[Any]]
    """From rows and the sizes of their batches to those batches. It runs no code of the user's."""
    transform: Callable[[Any, int], Any] | None
    """What each batch must then go through, with its size."""
    collate: Callable[[Any], Any]
    """The quickest function that does the work of ``as_collated`` on these batches."""
    row_bytes: int
    on_host: bool


class Blocks(NamedTuple):
    """The units in which storage that is slow to seek is read."""

    sizes: IntArray
    """How many samples each block has."""
    block_of: IntArray | None = None
    """The block of each index. Without it, the blocks follow one another."""
    identity: str = ""
    """Names the files. It is equal wherever the same files are seen."""

    def of(self, indices: IntArray) -> IntArray:
        """Return the block that each index lies in."""
        if self.block_of is None:
            return self.sizes.cumsum().searchsorted(indices, "right")
        return self.block_of[indices]


class Cache(Protocol):
    """Holds the blocks of one dataset."""

    max_blocks: int

    def prefetch(self, number: int, for_workers: bool) -> Future[Any]:
        """Start to load a block. It stays at hand for as long as the caller keeps the result."""


Need = tuple[Cache, int]
FindBlocks = Callable[[IntArray], list[Need]]
"""From rows to the blocks that reading them takes."""


class Reader:
    """Reads any dataset, sample by sample. A subclass knows a quicker way for one class of them.

    Our datasets have readers and no ``__getitems__``: torch would find that through a wrapper's
    ``__getattr__``, and skip the wrapper's ``__getitem__``.
    """

    in_arrays = False
    """Whether ``batch`` only copies rows of arrays, which is too little work for workers."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def samples(self, rows: Rows) -> list[Any]:
        dataset, indices = self.dataset, as_list(rows)
        if getattr(type(dataset), "__getitems__", None) is None:
            return [dataset[index] for index in indices]
        samples: list[Any] = dataset.__getitems__(indices)
        return samples

    def batch(self, rows: Rows) -> Any:
        """Return the samples as columns, or ``None`` if they must be read one by one."""
        return None

    def arrays(self) -> Arrays | None:
        """Return the arrays behind the dataset, if batches may be gathered before they are due."""
        return None

    def draws(self) -> bool:
        """Whether reading may run code that draws random numbers."""
        return reading_class(self.dataset) not in _PLAIN

    def blocks(self) -> Blocks | None:
        """Return the blocks that a shuffle should keep together, if there are any."""
        return None

    def block_finder(self) -> FindBlocks | None:
        """Return a way to load the blocks of coming rows early, if that is worth it."""
        return None


class WrapperReader(Reader):
    """Reads a dataset that holds another as its ``dataset``."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.inner = reader_of(dataset.dataset)

    def draws(self) -> bool:
        return self.inner.draws()

    def blocks(self) -> Blocks | None:
        return self.inner.blocks()

    def block_finder(self) -> FindBlocks | None:
        return self.inner.block_finder()


_PLAIN = frozenset([list, tuple, range, np.ndarray, np.memmap, torch.Tensor])
_READERS: dict[type | None, type[Reader]] = {}
_R = TypeVar("_R", bound=type[Reader])


def reads(kind: type) -> Callable[[_R], _R]:
    """Make the decorated class the reader of datasets whose ``reading_class`` is ``kind``."""

    def register(reader: _R) -> _R:
        _READERS[kind] = reader
        return reader

    return register


def reader_of(dataset: Any) -> Reader:
    """Return a reader for one pass. The dataset may have changed by the next."""
    return _READERS.get(reading_class(dataset), Reader)(dataset)


def reading_class(dataset: Any) -> type | None:
    """Return the nearest class that defines how samples are read: a subclass may have its way."""
    for kind in type(dataset).__mro__:
        if "__getitem__" in vars(kind) or "__getitems__" in vars(kind):
            return kind
    return None


def read_samples(dataset: Any, rows: Rows) -> list[Any]:
    return list(reader_of(dataset).samples(rows))


def as_list(rows: Rows) -> Sequence[int]:
    """Return indices as a stock loader hands them to a dataset."""
    return rows.tolist() if isinstance(rows, np.ndarray) else rows


def as_rows(indices: Any) -> IntArray:
    """Return a batch's indices as an array."""
    is_flat = type(indices) is np.ndarray and indices.ndim == 1
    if is_flat and indices.dtype == np.int64 and indices.flags.carray:
        return cast(IntArray, indices)  # The usual case, where the checks below would show.
    rows = np.asarray(to_numpy(indices))
    if rows.ndim != 1 or (rows.dtype.kind not in "iu" and len(rows)):
        raise TypeError(f"indices must be a flat list of integers, not {reprlib.repr(indices)}")
    return np.require(rows, np.int64, ["C", "A"])


def rows_within(indices: Any, size: int) -> IntArray:
    """Return indices as places among ``size`` samples. Negative ones count from the end."""
    rows = as_rows(indices)
    if len(rows) == 0 or 0 <= rows.min() <= rows.max() < size:
        return rows
    if rows.min() < -size or rows.max() >= size:
        raise outside_error(rows, size)
    return rows % size


def outside_error(rows: IntArray, size: int) -> IndexError:
    index = rows.max() if rows.max() >= size else rows.min()
    return IndexError(
        f"index {index} is outside the dataset's {size} samples; if it is a sampler's "
        "placeholder, wrap the dataset in PaddedDataset"
    )
