"""The types of the arguments that many packages pass to one another."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from torchfedshard._core.arrays import Array

Sample = TypeVar("Sample")
_Sample_co = TypeVar("_Sample_co", covariant=True)


class MapDataset(Protocol[_Sample_co]):
    """Anything that has a length and returns a sample for an index, such as a list."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> _Sample_co: ...


class SupportsArray(Protocol):
    """Anything that NumPy can convert, such as an array, a tensor or a pandas column."""

    def __array__(self) -> Array: ...


Mask: TypeAlias = SupportsArray | Sequence[bool]
"""One truth value for each sample."""
Numbers: TypeAlias = SupportsArray | Sequence["float | Numbers"]
"""An array of numbers, or nested lists that would make one."""
Label: TypeAlias = int | float | str | bytes
DType: TypeAlias = np.dtype[np.generic]
