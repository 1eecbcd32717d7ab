"""Lets a dataset hand a whole batch to a loader that expects a list of samples."""

import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray, to_numpy
from torchfedshard.data._structure import samples_of


class StackedSamples(list[Any]):
    """The list that ``__getitems__`` returns, for samples that were read as one batch.

    ``make_loader`` takes ``batch`` as it is. Making the samples would cost more than reading them
    did, so the list is filled only when something else first uses it.
    """

    __slots__ = ("_split", "batch")

    def __init__(self, batch: Any, split: Callable[[Any], Iterable[Any]] = samples_of) -> None:
        self.batch = batch
        """``None`` once the list has been used, since that may have changed it."""
        self._split = split

    @classmethod
    def of_tensor(cls, batch: Any) -> "StackedSamples":
        """Fill the list at once: ``torch.stack`` reads a list without calling its methods."""
        samples = cls(batch, lambda _: ())
        list.extend(samples, batch.unbind())
        return samples

    def _fill(self) -> None:
        if self.batch is not None:
            batch, self.batch = self.batch, None
            list.extend(self, self._split(batch))

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _filling_first(method: Callable[..., Any]) -> Callable[..., Any]:
    def filled(*arguments: Any, **keywords: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, StackedSamples):
                argument._fill()
        return method(*arguments, **keywords)

    return filled


for _name in vars(list).keys() - {"__new__", "__init__", "__getattribute__", "__class_getitem__"}:
    if callable(getattr(list, _name)):
        setattr(StackedSamples, _name, _filling_first(getattr(list, _name)))


def stacked_batch(samples: Any) -> Any:
    """Return the batch that ``samples`` were read as, or ``None``."""
    return samples.batch if isinstance(samples, StackedSamples) else None


def as_rows(indices: Any) -> IntArray:
    """Return a batch's indices as an array."""
    rows = np.asarray(to_numpy(indices))
    if rows.ndim != 1 or (rows.dtype.kind not in "iu" and len(rows)):
        raise TypeError(f"indices must be a flat list of integers, not {reprlib.repr(indices)}")
    return np.require(rows, np.int64, ["C", "A"])


def outside_error(rows: IntArray, size: int) -> IndexError:
    index = rows.max() if rows.max() >= size else rows.min()
    return IndexError(
        f"index {index} is outside the dataset's {size} samples; if it is a sampler's "
        "placeholder, wrap the dataset in PaddedDataset"
    )
