"""What a wrapper does to the indices on their way in, and to the samples on their way out.

To add a wrapper, write its dataset class and, beside it, a subclass of ``Wrapper`` that is
decorated with ``describes``. Reading, labels, blocks, private masks and ``set_epoch`` then work
through it.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.blocks import Blocks
from torchfedshard.datasets._reading.readers import reading_class


class Route(NamedTuple):
    """The indices that a wrapper passes on to one of its inner datasets."""

    child: int
    """The position of that dataset in ``Wrapper.inner``."""
    indices: IntArray
    picked: IntArray | None = None
    """Which of the wrapper's indices go there. ``None`` means all of them, in their order."""


class Wrapper:
    """Describes one wrapping dataset for one pass. The defaults change nothing."""

    keeps_indices = True
    """Whether index ``i`` of the wrapper is index ``i`` of its only inner dataset."""
    changes_samples = False
    """Whether ``apply`` does anything."""
    runs_users_code = False
    """Whether ``apply`` calls a transform, which may draw random numbers."""
    counts_reads = False
    """Whether ``count`` does anything. If so, loaders do not gather samples ahead of the loop."""
    pads = False
    """Whether an index past the end is a placeholder, and a sample is ``(sample, is_real)``."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def is_transparent(self) -> bool:
        """Whether this class can describe the dataset. If not, it is read as a leaf."""
        return True

    def inner(self) -> Sequence[MapDataset[object]]:
        """Return the datasets that the samples come from."""
        return [self.dataset.dataset]

    def route(self, indices: IntArray) -> list[Route]:
        """Return what each inner dataset is asked for when the wrapper is asked for ``indices``."""
        return [Route(0, indices)]

    def apply(self, sample: object, index: int) -> object:
        """Return the wrapper's sample at ``index``, given the inner dataset's sample."""
        return sample

    def takes_columns(self, indices: IntArray) -> bool:
        """Whether ``apply_to_columns`` can do the work of ``apply`` for these indices."""
        return not self.changes_samples

    def apply_to_columns(self, batch: Batch, indices: IntArray) -> Batch:
        return batch

    def changed_keys(self, sample: object) -> Collection[object] | None:
        """Return the keys or positions in a sample that a transform gets; ``None`` for all."""
        return None if self.runs_users_code else ()

    def count(self, indices: IntArray) -> None:
        """Record that these samples were read."""

    def blocks(self, inner: list[Blocks | None]) -> Blocks | None:
        """Return the wrapper's blocks, from the inner datasets'. At least one of those has some."""
        return inner[0]


_WRAPPERS: dict[type | None, type[Wrapper]] = {}
_WrapperClass = TypeVar("_WrapperClass", bound=type[Wrapper])


def describes(kind: type) -> Callable[[_WrapperClass], _WrapperClass]:
    """Make the decorated class describe the datasets whose ``reading_class`` is ``kind``."""

    def register(wrapper: _WrapperClass) -> _WrapperClass:
        _WRAPPERS[kind] = wrapper
        return wrapper

    return register


def wrapper_of(dataset: object) -> Wrapper | None:
    """Return what describes ``dataset``, or ``None`` if it is a leaf."""
    if (kind := _WRAPPERS.get(reading_class(dataset))) is None:
        return None
    wrapper = kind(dataset)
    return wrapper if wrapper.is_transparent() else None
