"""How a leaf is read: as samples, as one batch of columns, or several batches ahead.

A leaf is a dataset that holds samples itself, and is not a known wrapper around other datasets.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.chunks import Arrays
from torchfedshard.datasets._arrays.forms import Fields
from torchfedshard.datasets._arrays.indices import Rows, as_list
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks

_CONTAINERS = frozenset([list, tuple, range, np.ndarray, np.memmap, torch.Tensor])
_LIBRARIES = frozenset(["builtins", "datasets", "numpy", "torch", "torchfedshard", "torchvision"])
"""The packages whose dataset classes hold only the data that they were given."""


class LeafRows(NamedTuple):
    """The rows of a batch that come from one leaf, and their places in that batch."""

    reader: "Reader"
    rows: IntArray
    places: IntArray


class Reader:
    """Reads any dataset, sample by sample. A subclass knows a quicker way for one class.

    Our datasets have readers instead of ``__getitems__``. torch would find that method through the
    ``__getattr__`` of a user's wrapper, and skip the wrapper's ``__getitem__``.
    """

    in_arrays = False
    """Whether ``batch`` only copies rows of arrays, which is too little work for workers."""
    stands_for_getitem = False
    """Whether the reader must match ``__getitem__``, should ``__getitems__`` give other samples.

    This holds for a leaf inside any wrapper other than a ``Subset``, because a stock loader then
    reads the leaf through ``__getitem__``.
    """

    def __init__(self, dataset: MapDataset[object]) -> None:
        self.dataset = dataset

    def samples(self, rows: Rows) -> list[object]:
        """Return the samples at ``rows``."""
        dataset, indices = self.dataset, as_list(rows)
        if (read_all := getattr(type(dataset), "__getitems__", None)) is None:
            return [dataset[index] for index in indices]
        samples: list[object] = read_all(dataset, indices)
        return samples

    def batch(self, rows: Rows) -> Batch | None:
        """Return the samples as columns, or ``None`` if they must be read with ``samples``."""
        return None

    def arrays(self) -> Arrays | None:
        """Return the arrays behind the dataset, if batches may be gathered before they are due."""
        return None

    def take_jointly(self, parts: list[LeafRows], sizes: list[int]) -> Iterator[Batch] | None:
        """Return consecutive batches whose rows lie in several leaves, of which this is the first.

        If this returns ``None``, each leaf's rows are read with ``batch``, and then copied into
        their order.
        """
        return None

    def form(self) -> Fields | None:
        """Return the form of each column in a batch, if the storage gives the columns types."""
        return None

    def draws(self) -> bool:
        """Whether reading may run the user's code, which may draw random numbers."""
        return reading_class(self.dataset) not in _CONTAINERS

    def reads_together(self) -> bool:
        """Whether to read all of a batch's rows in one call, also inside wrappers.

        Otherwise each sample is read and transformed before the next one, so that the random
        draws come in the same order as under a stock loader.
        """
        return not self.draws()

    def blocks(self) -> Blocks | None:
        """Return the blocks that a shuffle should keep together, if there are any."""
        return None

    def block_finder(self) -> FindBlocks | None:
        """Return a way to load the blocks of coming rows early, if that is worth it."""
        return None


_READERS: dict[type | None, type[Reader]] = {}
_OPTIONAL_READERS: list[tuple[Callable[[object], bool], type[Reader]]] = []
_ReaderClass = TypeVar("_ReaderClass", bound=type[Reader])


def reads(kind: type) -> Callable[[_ReaderClass], _ReaderClass]:
    """Make the decorated class the reader of datasets whose ``reading_class`` is ``kind``."""

    def register(reader: _ReaderClass) -> _ReaderClass:
        _READERS[kind] = reader
        return reader

    return register


def reads_if(suits: Callable[[object], bool]) -> Callable[[_ReaderClass], _ReaderClass]:
    """Like ``reads``, for a class of an optional package, which we must not import."""

    def register(reader: _ReaderClass) -> _ReaderClass:
        _OPTIONAL_READERS.append((suits, reader))
        return reader

    return register


def leaf_reader(dataset: MapDataset[object]) -> Reader:
    """Return a leaf's reader for one pass. The dataset may have changed by the next pass."""
    kind = _READERS.get(reading_class(dataset))
    kind = kind or next((reader for suits, reader in _OPTIONAL_READERS if suits(dataset)), Reader)
    return kind(dataset)


def has_reader(kind: type) -> bool:
    return kind in _READERS


def reading_class(dataset: object) -> type | None:
    """Return the nearest class that defines how samples are read.

    A subclass with a ``__getitem__`` of its own is its own reading class, so no shortcut that was
    written for its base class applies to it.
    """
    for kind in type(dataset).__mro__:
        if "__getitem__" in vars(kind) or "__getitems__" in vars(kind):
            return kind
    return None


def is_users_class(dataset: object) -> bool:
    """Whether the dataset's class is not from a library that we know, so it may do anything."""
    return type(dataset).__module__.partition(".")[0] not in _LIBRARIES
