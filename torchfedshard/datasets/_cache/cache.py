"""Keeps each sample of a dataset from its first read, after the steps that draw nothing."""

import os
import pickle
from bisect import bisect_right
from collections.abc import Callable
from itertools import takewhile
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.tree import with_item
from torchfedshard.datasets._cache import entries
from torchfedshard.datasets._cache.entries import Header, KeptBatch
from torchfedshard.datasets._cache.guards import may_draw_unseen, random_error, refuse_uncacheable
from torchfedshard.datasets._cache.memory import ENTRY_BYTES, SharedMemory
from torchfedshard.datasets._reading.description import Description, describe
from torchfedshard.datasets._reading.randomness import generator_states
from torchfedshard.datasets._reading.readers import reading_class
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.datasets._reading.silo_watch import note_read, num_private_reads, num_reads
from torchfedshard.datasets._reading.torchvision_datasets import StandIn, can_stand_in_for
from torchfedshard.images._fuse import Fused
from torchfedshard.images._program import loaded, takes_files
from torchfedshard.images._settings import Watch, key_of
from torchfedshard.images._torchvision import Steps, flattened, has_hook, is_one_of

_KEPT_STEPS = ("CenterCrop", "Grayscale", "Pad", "Resize", "ToPILImage")
"""The known steps that draw nothing, and leave an image of bytes."""
_TRANSFORM_NAMES = ("loader", "target_transform", "transform", "transforms")
_NUM_READ_TWICE = 12
"""How many samples are read twice to notice a generator that the dataset keeps to itself."""
_A_PRIVATE_ROW = np.ones(1, np.bool_)


class Owner(Protocol):
    """The ``TransformedDataset`` of a cache."""

    dataset: MapDataset[Any]
    transform: Callable[..., object]
    column: Any


class _Split:
    """A transform, cut into the steps whose result is kept and those that run at each read."""

    def __init__(self, owner: Owner) -> None:
        self._transform, self._column = owner.transform, owner.column
        self._watch = Watch([self._transform])
        # The steps of a transform that gets several columns cannot be called one by one.
        has_one_input = not isinstance(self._column, tuple) or len(self._column) == 1
        steps = list(flattened([self._transform])) if has_one_input else []
        kept = list(takewhile(lambda it: is_one_of(it, *_KEPT_STEPS) and not has_hook(it), steps))
        self.kept = Fused(Steps(kept), ends_transform=False)
        self.rest = Fused(Steps(steps[len(kept) :]) if has_one_input else self._transform)
        self.takes_files = has_one_input and takes_files(self._transform)
        self.has_kept_steps = bool(kept)
        gets_first_item = self._column in (None, 0)
        self.transform_of_paths = (self.kept if kept else self.rest) if gets_first_item else None
        """What an ``ImageFolder`` may hand a path to, instead of an image."""
        self.key = key_of(kept), self._column, self.takes_files
        """Equal for two transforms if the same is kept for both."""

    def is_current(self, owner: Owner) -> bool:
        is_same = owner.transform is self._transform and owner.column is self._column
        return is_same and not self._watch.has_changed()


class _Leaf:
    """A dataset whose rows are the keys of entries, with the transforms that made those."""

    def __init__(self, dataset: MapDataset[object], number: int) -> None:
        refuse_uncacheable(dataset)
        self.dataset, self.number = dataset, number
        holders = [getattr(each, "__dict__", {}) for each in datasets_within(dataset)]
        self._seen = [
            (it, name, it[name]) for it in holders for name in _TRANSFORM_NAMES if name in it
        ]
        self._watch = Watch([value for _, _, value in self._seen])
        self.num_to_read_twice = _NUM_READ_TWICE if may_draw_unseen(dataset) else 0
        self.has_stand_in = can_stand_in_for(dataset)

    def is_current(self) -> bool:
        is_same = all(holder.get(name) is value for holder, name, value in self._seen)
        return is_same and not self._watch.has_changed()


class Cache:
    """Its entries are keyed by leaf and row. Each method takes the dataset that owns the cache.

    Only the process that made the cache numbers leaves or replaces the memory, and it does so
    before it starts a worker. A worker that meets a change reads without the cache.
    """

    def __init__(self, owner: Owner, budget: int) -> None:
        self._budget, self._process = budget, os.getpid()
        self._split = _Split(owner)
        self._empty(owner)

    def rest(self, owner: Owner) -> Fused:
        """Return the steps that a sample from the cache has yet to go through."""
        if not self._split.is_current(owner):
            key, self._split = self._split.key, _Split(owner)
            if self._split.key != key:
                self._empty(owner)
        return self._split.rest

    def refresh(self, owner: Owner) -> None:
        """Take in all that the user has changed."""
        self.rest(owner)
        for leaf in describe_for_keys(owner).leaves:
            self._leaf(owner, leaf.dataset)

    def sample(self, owner: Owner, index: int, key_in: Callable[[object], object]) -> object:
        """Return a sample for ``rest``, which must have been called. ``key_in(sample)`` is where
        its image is."""
        dataset, row = _leaf_and_row(owner.dataset, index)
        leaf = self._leaf(owner, dataset) if isinstance(row, Integral) else None
        if leaf is None or (memory := self._memory) is None:
            return self._after_kept_steps(dataset[row], key_in)
        row += len(dataset) if row < 0 else 0
        if row >= 0 and (offset := memory.table.find(leaf.number, row)):
            header = entries.header_at(memory.bytes, offset + ENTRY_BYTES)
            _note_silo_reads(header.silo_reads)
            return entries.decoded(memory.bytes, offset + ENTRY_BYTES, header)
        if row < 0:
            raise IndexError(f"index {index} is out of range for {len(owner.dataset)} samples")
        source = (
            StandIn(dataset, lambda: self._split.transform_of_paths)
            if leaf.has_stand_in
            else dataset
        )
        if memory.is_full:
            return self._after_kept_steps(source[row], key_in)
        sample, entry = self._read_entry(source, row, index, key_in)
        if entry is not None and leaf.num_to_read_twice > 0:
            if entry != self._read_entry(source, row, index, key_in)[1]:
                raise random_error(index)
            leaf.num_to_read_twice -= 1
        if entry is not None:
            memory.add(leaf.number, row, entry)
        return sample

    def first_entry(self) -> tuple[Header, object] | None:
        """Return the header and the sample of the entry that was kept first, if there is one."""
        if (memory := self._memory) is None or not (offset := memory.table.first_entry()):
            return None
        header = entries.header_at(memory.bytes, offset + ENTRY_BYTES)
        return header, entries.decoded(memory.bytes, offset + ENTRY_BYTES, header)

    def num_entries(self) -> int:
        return 0 if self._memory is None else self._memory.table.num_entries()

    def batch(
        self, owner: Owner, keys: Description, indices: IntArray, model: Header
    ) -> tuple[Array, KeptBatch] | None:
        """Return the memory and these samples, if all are in it with images like that of ``model``.
        ``keys`` is from ``describe_for_keys``."""
        parts = keys.locate(indices)
        leaves = [self._leaf(owner, keys.leaves[part.leaf].dataset) for part in parts]
        if (memory := self._memory) is None:
            return None
        offsets = np.zeros(len(indices), np.int64)
        for part, leaf in zip(parts, leaves, strict=True):
            if leaf is not None:
                rows = np.where(part.rows < 0, part.rows + len(leaf.dataset), part.rows)
                offsets[part.places] = memory.table.find_rows(leaf.number, rows)
        kept = (
            entries.decoded_batch(memory.bytes, offsets + ENTRY_BYTES, model)
            if offsets.all()
            else None
        )
        if kept is None:
            return None
        _note_silo_reads(kept.silo_reads)
        return memory.bytes, kept

    def state_for_worker(self, owner: Owner) -> tuple[object, ...]:
        self.refresh(owner)
        return self._process, self._memory, [leaf.dataset for leaf in self._leaves.values()]

    @classmethod
    def in_worker(cls, owner: Owner, state: tuple[Any, ...]) -> "Cache":
        """Return the cache of a spawned worker, from what ``state_for_worker`` returned."""
        cache = cls(owner, 0)
        cache._process, cache._memory, datasets = state
        cache._leaves = {id(each): _Leaf(each, number) for number, each in enumerate(datasets)}
        return cache

    def _empty(self, owner: Owner) -> None:
        self._leaves: dict[int, _Leaf] = {}
        self._memory: SharedMemory | None = None  # The old memory goes before the new one comes.
        if os.getpid() == self._process:
            self._memory = SharedMemory.create(self._budget, len(owner.dataset))

    def _leaf(self, owner: Owner, dataset: MapDataset[object]) -> _Leaf | None:
        leaf = self._leaves.get(id(dataset))
        if leaf is not None and leaf.is_current():
            return leaf
        if leaf is not None:
            self._empty(owner)
        if os.getpid() != self._process:
            return None
        return self._leaves.setdefault(id(dataset), _Leaf(dataset, len(self._leaves)))

    def _after_kept_steps(self, sample: Any, key_in: Callable[[object], object]) -> object:
        if not self._split.has_kept_steps:
            return sample
        if (key := key_in(sample)) is None:
            return self._split.kept(sample)
        return with_item(sample, key, self._split.kept(sample[key]))

    def _read_entry(
        self, source: MapDataset[Any], row: int, index: int, key_in: Callable[[object], object]
    ) -> tuple[object, bytes | None]:
        """Read a sample, and return it with its entry, or with ``None`` if it cannot be pickled."""
        states, reads, private_reads = generator_states(), num_reads(), num_private_reads()
        sample: Any = source[row]
        if generator_states() != states:
            raise random_error(index)
        silo_reads = 2 if num_private_reads() != private_reads else int(num_reads() != reads)
        sample, key = self._after_kept_steps(sample, key_in), key_in(sample)
        if self._split.takes_files:
            sample = loaded(sample) if key is None else with_item(sample, key, loaded(sample[key]))
        try:
            return sample, entries.encoded(sample, key, silo_reads)
        except (AttributeError, TypeError, pickle.PicklingError):
            return sample, None


def describe_for_keys(owner: Owner) -> Description:
    """Describe the inner dataset down to its first wrapper that changes samples."""
    return describe(owner.dataset, is_leaf=lambda wrapper: wrapper.changes_samples)


def _leaf_and_row(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Follow one index as ``describe_for_keys`` would. Describing for each read takes too long."""
    while True:
        kind = reading_class(dataset)
        if kind is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
            index = index.item() if getattr(index, "ndim", None) == 0 else index
        elif kind is ConcatDataset and -len(dataset) <= index < len(dataset):
            index %= len(dataset)
            part = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        else:
            return dataset, index


def _note_silo_reads(silo_reads: int) -> None:
    """Repeat what the first read has noted, so that the cache hides no row from an exchange."""
    if silo_reads:
        note_read(_A_PRIVATE_ROW if silo_reads == 2 else None, 0)
