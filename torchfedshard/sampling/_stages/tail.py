"""The tail stage: how ranks with unequal shares end an epoch."""

from typing import NamedTuple

from torchfedshard._core.arrays import IntArray


class Lengths(NamedTuple):
    read: int
    """How many positions this rank reads. Beyond its slice, they wrap round the order."""
    total: int
    """Those positions plus this rank's placeholders."""
    longest: int
    """The largest ``total`` on any rank."""

    def capped(self, cap: int | None) -> "Lengths":
        if cap is None:
            return self
        return Lengths(min(self.read, cap), min(self.total, cap), min(self.longest, cap))

    def after(self, steps: int) -> "Lengths":
        read, total, longest = (max(0, length - steps) for length in self)
        return Lengths(read, total, longest)


def lengths_of(length: int, draws: IntArray, readers: IntArray, tail: str) -> Lengths:
    """Apply the tail rule to a slice of ``length``, given every source's draws and readers."""
    shortest, longest = int((draws // readers).min()), -int((-draws // readers).min())
    return {
        "repeat": Lengths(longest, longest, longest),
        "drop": Lengths(shortest, shortest, shortest),
        "pad": Lengths(length, longest, longest),
        "uneven": Lengths(length, length, longest),
    }[tail]


def refuse_empty(draws: IntArray, readers: IntArray, tail: str) -> None:
    """Raise, on every rank alike, if the tail rule has nothing to work with."""
    if not draws.any():
        raise ValueError("there are no samples: the dataset or the partition is empty")
    if tail == "repeat" and not draws.all():
        raise ValueError(
            "a rank has no samples, so tail='repeat' has nothing to repeat; give every rank a "
            "sample, or use tail='pad' or tail='uneven'"
        )
    if tail == "drop" and (draws < readers).any():
        raise ValueError(
            "a rank has no samples, so tail='drop' (or drop_last=True) would leave every rank an "
            "empty epoch; use fewer ranks or another tail"
        )
