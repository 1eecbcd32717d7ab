"""Reads samples that leave, and refuses a dataset that gives another sample on each read.

A sample that is sent is read only once, so its receiver would keep one augmentation forever.
"""

from collections.abc import Callable, Iterator

from torchfedshard._core.arrays import IntArray
from torchfedshard.datasets._reading.randomness import generator_states
from torchfedshard.silo._digests import checksum_of
from torchfedshard.silo._encoding.codec import UnsupportedError, encode
from torchfedshard.silo._encoding.raw import Piece

_READ_TWICE = 8
_WATCHED_AT_ONCE = 256
"""How many reads lie between two checks of the generators. A check is slower than a small read."""


def encoded_sample(read: Callable[[int], object], position: int) -> tuple[int, Iterator[Piece]]:
    """Read and encode one sample. An error names its position."""
    try:
        sample = read(position)
    except Exception as error:
        raise RuntimeError(f"dataset[{position}] raised {type(error).__name__}: {error}") from error
    try:
        return encode(sample)
    except UnsupportedError as error:
        raise TypeError(
            f"dataset[{position}]{error.path} is {error}, which cannot travel; have the dataset "
            "return tensors, arrays, PIL images, numbers, strings or bytes, alone or in tuples, "
            "lists and dicts"
        ) from None


def watched(read: Callable[[int], object], positions: IntArray) -> Iterator[int]:
    """Return an iterator over ``positions`` that raises if reading them draws random numbers.

    A few samples are checked at once. The caller reads each sample as its position is yielded.
    """
    refuse_random(read, positions)
    return _watching(read, positions)


def refuse_random(read: Callable[[int], object], positions: IntArray) -> None:
    """Raise if one of a few samples is random, even through a generator of the dataset's own."""
    for position in spread(positions, _READ_TWICE):
        _read_twice(read, position)


def spread(positions: IntArray, count: int) -> list[int]:
    """Return at most ``count`` of ``positions``, evenly spaced from the first to the last."""
    count = min(count, len(positions))
    return [int(positions[at * (len(positions) - 1) // max(count - 1, 1)]) for at in range(count)]


def _watching(read: Callable[[int], object], positions: IntArray) -> Iterator[int]:
    for start in range(0, len(positions), _WATCHED_AT_ONCE):
        run, before = positions[start : start + _WATCHED_AT_ONCE].tolist(), generator_states()
        yield from run
        if generator_states() != before:
            for position in run:
                _read_twice(read, position)


def _read_twice(read: Callable[[int], object], position: int) -> None:
    """Raise if two reads give different samples, or leave the generators in different states.

    A dataset that seeds a generator for each sample passes this check.
    """
    first, second = (
        (checksum_of(encoded_sample(read, position)[1]), generator_states()) for _ in range(2)
    )
    if first != second:
        raise ValueError(
            f"reading dataset[{position}] draws random numbers or gives another sample each time, "
            "so its receiver would keep one augmentation forever; pass the dataset without its "
            "random transform, and wrap the result in TransformedDataset"
        )
