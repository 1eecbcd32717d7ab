"""The fingerprint by which a store recognises its rank's own dataset. It is never sent.

Stores keep fingerprints, so the way in which they are computed must never change.
"""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import TensorDataset

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.ids import digest_of_ids
from torchfedshard._core.labels import Labels
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._arrays.indices import as_rows
from torchfedshard.datasets._arrays.tree import named_columns
from torchfedshard.datasets._file_dataset import FileDataset, with_samples_of_0_1
from torchfedshard.datasets._reading.description import describe
from torchfedshard.datasets._reading.readers import reading_class
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.datasets._reading.torch_wrappers import ConcatWrapper, SubsetWrapper
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.datasets._reading.wrappers import Wrapper
from torchfedshard.silo._digests import checksum_of
from torchfedshard.silo._encoding.codec import encode
from torchfedshard.silo._encoding.raw import Piece
from torchfedshard.silo._repeatable import encoded_sample, refuse_random, spread

_NUM_READS = 32


class Fingerprint(TypedDict):
    reads: list[int] | None
    """The samples that were read, or ``None`` if all rows or file names are covered."""
    crc32: int


def digest_of_own_ids(ids: Labels | None, num_samples: int) -> str | None:
    return None if ids is None else digest_of_ids(ids, num_samples)


def fingerprint_of(dataset: MapDataset[object], private: IntArray) -> Fingerprint:
    """Return a checksum of all rows or file names, if the dataset has them at hand.

    Otherwise the checksum covers some evenly spaced samples, and as many of the ``private`` ones.
    """
    if (listing := _listing(dataset)) is not None:
        return {"reads": None, "crc32": checksum_of(listing)}
    reads = sorted({*spread(np.arange(len(dataset)), _NUM_READS), *spread(private, _NUM_READS)})
    try:
        if reader_of(dataset).draws():
            refuse_random(dataset.__getitem__, np.array(reads))
        return {"reads": reads, "crc32": checksum_of(_samples(dataset, reads))}
    except TypeError as error:
        raise TypeError(
            f"{error}; or pass ids=, by which the store recognises its dataset"
        ) from None


def has_fingerprint(dataset: MapDataset[object], fingerprint: Fingerprint) -> bool:
    reads = fingerprint["reads"]
    pieces = _listing(dataset) if reads is None else _samples(dataset, reads)
    if pieces is not None and checksum_of(pieces) == fingerprint["crc32"]:
        return True
    # The store may be from release 0.1.0, in which the samples of files had other types.
    files = [each for each in datasets_within(dataset) if isinstance(each, FileDataset)]
    if reads is None or not files:
        return False
    with with_samples_of_0_1(files), suppress(Exception):  # A transform may refuse those types.
        return checksum_of(_samples(dataset, reads)) == fingerprint["crc32"]
    return False


def _samples(dataset: MapDataset[object], positions: list[int]) -> Iterator[Piece]:
    for position in positions:
        yield from encoded_sample(dataset.__getitem__, position)[1]


def _listing(dataset: MapDataset[object]) -> Iterable[Piece] | None:
    """Return bytes that identify all samples, or ``None`` if that needs reading the samples."""
    listings: list[Iterable[Piece] | None] = []
    seen: set[Wrapper] = set()
    for leaf in describe(dataset).leaves:
        listings += [_of_wrapper(each) for each in reversed(leaf.wrappers) if each not in seen]
        listings.append(_of_leaf(leaf.dataset))
        seen.update(leaf.wrappers)
    return _joined(listings)


def _of_wrapper(wrapper: Wrapper) -> Iterable[Piece] | None:
    if isinstance(wrapper, SubsetWrapper):
        return encode(as_rows(wrapper.dataset.indices))[1]
    return () if isinstance(wrapper, ConcatWrapper) else None


def _of_leaf(dataset: Any) -> Iterable[Piece] | None:
    kind = reading_class(dataset)
    if kind in (ArrayDataset, TensorDataset):
        data = dataset.data if kind is ArrayDataset else dataset.tensors
        return _joined([_rows(column) for _, column in named_columns(data, "data")])
    if kind is getattr(sys.modules.get("torchvision.datasets"), "DatasetFolder", ()):
        root = os.path.join(dataset.root, "")  # The folder may be moved, also to another system.
        names = (os.fspath(path).removeprefix(root) for path, _ in dataset.samples)
        return (os.fsencode(name.replace(os.sep, "/")) + b"\0" for name in names)
    return None


def _rows(column: torch.Tensor | Array) -> Iterable[Piece]:
    if isinstance(column, torch.Tensor):
        return encode(column.as_subclass(torch.Tensor))[1]
    return encode(np.asarray(column) if column.dtype.kind in "biufc" else column.tolist())[1]


def _joined(parts: list[Iterable[Piece] | None]) -> Iterable[Piece] | None:
    known = [part for part in parts if part is not None]
    return itertools.chain(*known) if len(known) == len(parts) else None
