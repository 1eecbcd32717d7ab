"""Stage 3: which positions of a source's order fall to this rank."""

from typing import NamedTuple

from torchfedshard.sampling._options import Options


class RankSlice(NamedTuple):
    """The ``length`` positions ``first``, ``first + step``, ..."""

    first: int
    step: int
    length: int
    period: int
    """A rank that reads on beyond its slice wraps round at this position."""


def slice_of(size: int, readers: int, reader: int, options: Options, start: int) -> RankSlice:
    """Split the order from position ``start`` on, which is 0 except in the stride layout."""
    if options.layout == "stride":
        return RankSlice(start + reader, readers, len(range(start + reader, size, readers)), size)
    if options.tail == "uneven":
        return even_stretch(size, readers, reader, options.offset or 0)
    length = size // readers if options.tail == "drop" else -(-size // readers)
    return RankSlice(reader * length, 1, max(0, min(length, size - reader * length)), size)


def even_stretch(size: int, readers: int, reader: int, offset: int = 0) -> RankSlice:
    """MindRecord's rule: the longer stretches begin at reader ``offset`` and go on cyclically."""
    length, longer = divmod(size + offset, readers)
    first = reader * length + min(reader, longer) - min(reader, offset)
    return RankSlice(first, 1, length + (reader < longer) - (reader < offset), size)
