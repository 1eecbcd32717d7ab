"""Keeps each sample of a dataset from its first read, after the steps that draw nothing."""

import os
import pickle
from collections.abc import Callable
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.tree import with_item
from torchfedshard.datasets._cache import entries
from torchfedshard.datasets._cache.cut_transform import CutTransform
from torchfedshard.datasets._cache.entries import EntryHeader, KeptBatch, SiloReads
from torchfedshard.datasets._cache.guards import random_error
from torchfedshard.datasets._cache.keys import KeyedLeaf, describe_for_keys, leaf_and_row
from torchfedshard.datasets._cache.memory import ENTRY_BYTES, SharedMemory
from torchfedshard.datasets._reading.description import Description
from torchfedshard.datasets._reading.randomness import generator_states
from torchfedshard.datasets._reading.silo_watch import note_read, num_private_reads, num_reads
from torchfedshard.datasets._reading.torchvision_datasets import StandIn
from torchfedshard.images._fuse import Fused
from torchfedshard.images._runner import loaded

_A_PRIVATE_ROW = np.ones(1, np.bool_)


class Owner(Protocol):
    """The ``TransformedDataset`` that has the cache."""

    dataset: MapDataset[Any]
    transform: Callable[..., object]
    column: Any

    def _image_key(self, sample: object) -> object: ...


class SharedState(NamedTuple):
    """What a spawned worker needs to use the cache of the process that starts it."""

    process: int
    memory: SharedMemory | None
    leaves: list[tuple[MapDataset[object], int]]
    """Each leaf with its number."""


class Cache:
    """The samples that a ``TransformedDataset`` has kept, by their leaf and row.

    Only the process that made the cache numbers the leaves or replaces the memory. Before it starts
    a worker, it checks whether the user has changed the dataset. A worker that notices a later
    change reads without the cache.

    The methods take the dataset as an argument. Holding the dataset would make a cycle of
    references, which would keep the memory after the dataset is dropped.
    """

    def __init__(self, owner: Owner, budget: int) -> None:
        self._budget, self._process = budget, os.getpid()
        self._numbers = count()  # No two leaves get one number, even from two threads.
        self._cut = CutTransform(owner.transform, owner.column)
        self._empty(owner)

    @classmethod
    def in_worker(cls, owner: Owner, state: SharedState) -> "Cache":
        cache = cls(owner, 0)
        cache._process, cache._memory = state.process, state.memory
        cache._leaves = {id(it): KeyedLeaf(it, number) for it, number in state.leaves}
        return cache

    def state_for_worker(self, owner: Owner) -> SharedState:
        self.catch_up(owner)
        leaves = [(leaf.dataset, leaf.number) for leaf in self._leaves.values()]
        return SharedState(self._process, self._memory, leaves)

    def catch_up(self, owner: Owner) -> None:
        """Number any new leaves, and empty the cache if a cached step has changed."""
        self.remaining_steps(owner)
        for leaf in describe_for_keys(owner.dataset).leaves:
            self._leaf(owner, leaf.dataset)

    def remaining_steps(self, owner: Owner) -> Fused:
        """Return the steps that run at each read. Empty the cache if an earlier one has changed."""
        if not self._cut.is_current(owner.transform, owner.column):
            key, self._cut = self._cut.key, CutTransform(owner.transform, owner.column)
            if self._cut.key != key:
                self._empty(owner)
        return self._cut.rest

    def sample(self, owner: Owner, index: int) -> tuple[object, Fused]:
        """Return a sample after the kept steps, and the steps that it has yet to go through. If the
        cache lacks the sample, it is read, and kept if there is room."""
        rest = self.remaining_steps(owner)
        dataset, row = leaf_and_row(owner.dataset, index)
        leaf = self._leaf(owner, dataset) if isinstance(row, Integral) else None
        if leaf is None or (memory := self._memory) is None:
            return self._after_kept_steps(owner, dataset[row]), rest
        if row < 0 and (row := row + len(dataset)) < 0:
            raise IndexError(f"index {index} is outside the dataset's {len(owner.dataset)} samples")
        if not (offset := memory.table.find(leaf.number, row)):
            return self._read_and_keep(owner, memory, leaf, row, index), rest
        header = entries.header_at(memory.bytes, offset + ENTRY_BYTES)
        _note_again(header.silo_reads)
        return entries.decoded(memory.bytes, offset + ENTRY_BYTES, header), rest

    def batch(
        self, owner: Owner, description: Description, indices: IntArray, model: EntryHeader
    ) -> KeptBatch | None:
        """Return these samples, or ``None`` unless all are kept and have images of the same form as
        the entry ``model``. ``description`` is from ``describe_for_keys``."""
        parts = description.locate(indices)
        leaves = [self._leaf(owner, description.leaves[part.leaf].dataset) for part in parts]
        if (memory := self._memory) is None:
            return None
        offsets = np.zeros(len(indices), np.int64)
        for part, leaf in zip(parts, leaves, strict=True):
            if leaf is not None:
                rows = np.where(part.rows < 0, part.rows + len(leaf.dataset), part.rows)
                offsets[part.places] = memory.table.find_rows(leaf.number, rows)
        if not offsets.all():
            return None
        if (batch := entries.decoded_batch(memory.bytes, offsets + ENTRY_BYTES, model)) is not None:
            _note_again(batch.silo_reads)
        return batch

    def first_entry(self) -> tuple[EntryHeader, object] | None:
        """Return the header and the sample of the entry that was kept first, if there is one."""
        if (memory := self._memory) is None or not (offset := memory.table.first_entry()):
            return None
        header = entries.header_at(memory.bytes, offset + ENTRY_BYTES)
        return header, entries.decoded(memory.bytes, offset + ENTRY_BYTES, header)

    def num_entries(self) -> int:
        return 0 if self._memory is None else self._memory.table.num_entries()

    def _empty(self, owner: Owner) -> None:
        self._leaves: dict[int, KeyedLeaf] = {}
        self._memory: SharedMemory | None = None  # The old memory goes before the new one comes.
        if os.getpid() == self._process:
            self._memory = SharedMemory.create(self._budget, len(owner.dataset))

    def _leaf(self, owner: Owner, dataset: MapDataset[object]) -> KeyedLeaf | None:
        """Return the record of a leaf, or ``None`` in a worker that was started without one."""
        leaf = self._leaves.get(id(dataset))
        if leaf is not None and leaf.is_current():
            return leaf
        if leaf is not None:
            self._empty(owner)
        if os.getpid() != self._process:
            return None
        return self._leaves.setdefault(id(dataset), KeyedLeaf(dataset, next(self._numbers)))

    def _after_kept_steps(self, owner: Owner, sample: object) -> object:
        if self._cut.kept is None:
            return sample
        return _with_image_changed(sample, owner._image_key(sample), self._cut.kept)

    def _read_and_keep(
        self, owner: Owner, memory: SharedMemory, leaf: KeyedLeaf, row: int, index: int
    ) -> object:
        source: MapDataset[object] = leaf.dataset
        if leaf.has_stand_in:  # An ImageFolder can then hand over paths, which decode sooner.
            source = StandIn(source, self._cut.transform_of_first_item)
        if memory.is_full:
            return self._after_kept_steps(owner, source[row])
        sample, entry = self._sample_and_entry(owner, source, row, index)
        if entry is None:
            return sample
        if leaf.num_to_read_twice > 0:
            if entry != self._sample_and_entry(owner, source, row, index)[1]:
                raise random_error(index)
            leaf.num_to_read_twice -= 1
        memory.add(leaf.number, row, entry)
        return sample

    def _sample_and_entry(
        self, owner: Owner, source: MapDataset[object], row: int, index: int
    ) -> tuple[object, bytes | None]:
        """Read a sample, and return it with its entry, or with ``None`` if it cannot be pickled."""
        states, reads, private_reads = generator_states(), num_reads(), num_private_reads()
        sample = source[row]
        if generator_states() != states:
            raise random_error(index)
        silo_reads = SiloReads.NONE if num_reads() == reads else SiloReads.PUBLIC
        if num_private_reads() != private_reads:
            silo_reads = SiloReads.PRIVATE
        sample, key = self._after_kept_steps(owner, sample), owner._image_key(sample)
        if self._cut.takes_files:
            sample = _with_image_changed(sample, key, loaded)
        try:
            return sample, entries.encoded(sample, key, silo_reads)
        except (AttributeError, TypeError, pickle.PicklingError):
            return sample, None


def _with_image_changed(sample: Any, key: object, change: Callable[[object], object]) -> object:
    return change(sample) if key is None else with_item(sample, key, change(sample[key]))


def _note_again(silo_reads: int) -> None:
    """Report the silo's rows that the first read used, so that an exchange still notices them."""
    if silo_reads != SiloReads.NONE:
        note_read(_A_PRIVATE_ROW if silo_reads == SiloReads.PRIVATE else None, 0)
