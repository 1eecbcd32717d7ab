"""Stage 3: which positions of a source's order fall to this rank."""

from typing import NamedTuple

from torchfedshard.sampling._options import Options
from torchfedshard.sampling._source import Source


class RankSlice(NamedTuple):
    """The ``length`` positions ``first``, ``first + step``, ..."""

    first: int
    step: int
    length: int


def slice_of(source: Source, options: Options, start: int) -> RankSlice:
    """Split the order from position ``start`` on, which is 0 except in the stride layout."""
    size, readers, reader = source.size, source.readers, source.reader
    if options.layout == "stride":
        return RankSlice(start + reader, readers, len(range(start + reader, size, readers)))
    if options.tail == "uneven":
        # MindRecord's rule: the longer blocks begin at reader `offset` and continue cyclically.
        offset = options.offset or 0
        length, longer = divmod(size + offset, readers)
        first = reader * length + min(reader, longer) - min(reader, offset)
        return RankSlice(first, 1, length + (reader < longer) - (reader < offset))
    length = size // readers if options.tail == "drop" else -(-size // readers)
    return RankSlice(reader * length, 1, max(0, min(length, size - reader * length)))
