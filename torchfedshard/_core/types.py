"""The type of a dataset, which many packages pass to one another."""

from typing import Protocol, TypeVar

_Sample_co = TypeVar("_Sample_co", covariant=True)


class MapDataset(Protocol[_Sample_co]):
    """Anything that has a length and returns a sample for an index, such as a list."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> _Sample_co: ...
