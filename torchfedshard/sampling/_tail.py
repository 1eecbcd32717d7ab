"""Stages 4 and 5: how ranks with unequal slices end, and the cap."""

from typing import NamedTuple

from torchfedshard.sampling._options import Options
from torchfedshard.sampling._source import Source


class Lengths(NamedTuple):
    read: int
    """How many positions this rank reads. Beyond its slice, they wrap round the order."""
    total: int
    """Those, and then its placeholders."""
    longest: int
    """The largest ``total`` on any rank."""

    def capped(self, cap: int | None) -> "Lengths":
        return self if cap is None else Lengths(*(min(length, cap) for length in self))


def lengths_of(source: Source, options: Options, length: int, start: int) -> Lengths:
    """Apply the tail rule to a rank's slice of the order from position ``start`` on."""
    shortest = (source.smallest - start) // source.readers
    longest = -((start - source.largest) // source.readers)
    return {
        "repeat": Lengths(longest, longest, longest),
        "drop": Lengths(shortest, shortest, shortest),
        "pad": Lengths(length, longest, longest),
        "uneven": Lengths(length, length, longest),
    }[options.tail]


def refuse_empty(source: Source, tail: str) -> None:
    """Raise, on every rank alike, if the tail rule has nothing to work with."""
    if source.largest == 0:
        raise ValueError("there are no samples: the dataset or the partition is empty")
    if tail == "repeat" and source.smallest == 0:
        raise ValueError(
            "a rank has no samples, so tail='repeat' has nothing to repeat; give every rank a "
            "sample, or use tail='pad' or tail='uneven'"
        )
    if tail == "drop" and source.smallest < source.readers:
        raise ValueError(
            "a rank has no samples, so tail='drop' (or drop_last=True) would leave every rank an "
            "empty epoch; use fewer ranks or another tail"
        )
