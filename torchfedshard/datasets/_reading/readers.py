"""How a dataset is read: as samples, as one batch of columns, or several batches ahead."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from torchfedshard.datasets._arrays.chunks import Arrays
from torchfedshard.datasets._arrays.indices import Rows, as_list
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks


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
