"""A dataset that transforms another's samples as they are read."""

import os
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import MAX_INDEX
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.forms import Fields
from torchfedshard.datasets._arrays.tree import with_item
from torchfedshard.datasets._cache.cache import Cache
from torchfedshard.datasets._cache.guards import refuse_uncacheable
from torchfedshard.datasets._reading.annotations import refuse_ignored, refuse_left_behind
from torchfedshard.datasets._reading.description import Description, describe
from torchfedshard.datasets._reading.readers import Reader, reads
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.datasets._reading.wrappers import Wrapper, describes
from torchfedshard.images._fuse import fuse, is_worth_fusing, unwrapped

Key = str | int
"""The name of an item in a dict sample, or its position in a tuple."""


class TransformedDataset(Dataset[Any]):
    """Transforms each sample of ``dataset`` as it is read, so every read has its own random draws.

    Use it to augment an ``ArrayDataset``, a ``FileDataset`` or a silo's result. Samplers,
    ``labels_of`` and a silo's private mask treat it like the dataset inside it. torchvision's
    transforms are sped up as by ``fuse``.

    Args:
        dataset: A map-style dataset.
        transform: A function that gets the first item of a tuple sample, as in torchvision's
            datasets. If the sample is not a tuple, it gets the whole sample.
        column: The position or the key of the item that ``transform`` gets instead. With several,
            such as ``(0, 1)`` for an image and its mask, ``transform`` gets them as the arguments
            of one call, and returns as many items.
        cache_bytes: Cache each sample of ``dataset`` when it is first read, in at most this much
            memory, which this rank's workers share. An image is cached after the transform's
            leading steps that are not random, such as ``Resize``. A full cache evicts nothing.

    Raises:
        TypeError: ``dataset`` is not map-style, or ``transform`` is not callable.
        ValueError: A sample is read that has no such ``column``, or whose mask or boxes would not
            be transformed with its image. With ``cache_bytes``, ``dataset`` draws random numbers,
            has ``set_epoch`` or is audited.

    Examples:
        >>> TransformedDataset([("ant", 0), ("bee", 1)], str.upper)[1]
        ('BEE', 1)
        >>> TransformedDataset([{"text": "ant", "label": 0}], len, column="text")[0]
        {'text': 3, 'label': 0}
        >>> TransformedDataset([("ant", "bee", 0)], lambda a, b: (b, a), column=(0, 1))[0]
        ('bee', 'ant', 0)
    """

    _fused: tuple[object, Callable[..., object]] | None = None
    """The transform as it was last seen, and what runs in its place."""
    _cache_bytes: int | None = None
    _cache: Cache | None = None

    def __init__(
        self,
        dataset: MapDataset[Any],
        transform: Callable[..., object],
        column: Key | Sequence[Key] | None = None,
        *,
        cache_bytes: int | None = None,
    ) -> None:
        check_map_style(dataset)
        if not callable(transform):
            raise TypeError(f"transform must be a function, not {reprlib.repr(transform)}")
        self.dataset, self.transform, self.column = dataset, transform, _as_column(column)
        if cache_bytes is not None:
            self._cache_bytes = as_int(cache_bytes, "cache_bytes")
            refuse_uncacheable(dataset)
            _CACHED.add(self)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        # Slices are refused: some datasets would return a batch, whose samples would all get the
        # same random draw.
        index = as_int(index, "index", minimum=-MAX_INDEX)
        if (cache := self._current_cache()) is None:
            return self._transformed(self.dataset[index])
        return self._transformed(*cache.sample(self, index))

    def __iter__(self) -> Iterator[Any]:
        # Python's default iteration would stop silently at an IndexError inside the transform.
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        column = "" if self.column is None else f", column={self.column!r}"
        return f"TransformedDataset({reprlib.repr(self.dataset)}, {self.transform!r}{column})"

    def __getstate__(self) -> dict[str, object]:
        """A worker that is being spawned shares the cache. Any other copy starts an empty one."""
        cache = self._current_cache() if get_spawning_popen() else None
        return vars(self) | {"_cache": cache and cache.state_for_worker(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._cache_bytes is not None:
            self._cache = state["_cache"] and Cache.in_worker(self, state["_cache"])
            _CACHED.add(self)

    def _current_cache(self) -> Cache | None:
        if self._cache is None and self._cache_bytes is not None:
            self._cache = Cache(self, self._cache_bytes)
        return self._cache

    def _image_key(self, sample: object) -> Key | None:
        """Return where the transform's only input is, or ``None`` if it has several or gets all."""
        keys = transformed_keys(self, sample)
        return keys[0] if keys is not None and len(keys) == 1 else None

    def _fused_transform(self) -> Callable[..., object]:
        transform = self.transform
        if self._fused is None or self._fused[0] is not transform:  # The user may replace it.
            self._fused = transform, fuse(transform) if is_worth_fusing(transform) else transform
        return self._fused[1]

    def _transformed(self, sample: Any, transform: Callable[..., object] | None = None) -> object:
        transform = self._fused_transform() if transform is None else transform
        if (keys := transformed_keys(self, sample)) is None:
            return transform(sample)
        if self.column is None:
            refuse_left_behind(sample)
        inputs = [sample[key] for key in keys]
        outputs = transform(*inputs)
        if len(keys) == 1:
            return with_item(sample, keys[0], outputs)
        if not isinstance(outputs, tuple | list) or len(outputs) != len(keys):
            raise ValueError(
                f"column is {self.column!r}, so transform must return a tuple of {len(keys)} "
                f"items, not {reprlib.repr(outputs)}"
            )
        refuse_ignored(unwrapped(self.transform), keys, inputs, outputs)
        for key, output in zip(keys, outputs, strict=True):
            sample = with_item(sample, key, output)
        return sample


_CACHED: WeakSet[TransformedDataset] = WeakSet()


def _prepare_caches_for_fork() -> None:
    """Make each cache's memory before a fork, since workers share only what exists by then."""
    for dataset in list(_CACHED):
        if (cache := dataset._current_cache()) is not None:
            cache.catch_up(dataset)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_caches_for_fork)


def transformed_keys(dataset: TransformedDataset, sample: object) -> list[Key] | None:
    """Return the keys or positions of what the transform gets, or ``None`` for the whole sample."""
    column = dataset.column
    if column is None:
        return [0] if isinstance(sample, tuple) and sample else None
    if not isinstance(column, tuple):
        return [_key_of(column, sample)]
    keys = [_key_of(each, sample) for each in column]
    if len(set(keys)) < len(keys):
        raise ValueError(f"column is {column!r}, which names an item twice; name each one once")
    return keys


def _key_of(column: Key, sample: object) -> Key:
    if isinstance(sample, Mapping):
        if column in sample:
            return column
        present = list(sample)
    elif isinstance(sample, tuple | list):
        if isinstance(column, int) and -len(sample) <= column < len(sample):
            return column % len(sample)
        present = list(getattr(sample, "_fields", range(len(sample))))
        if column in present:
            return present.index(column)
    else:
        raise ValueError(
            f"column is {column!r}, but a sample is one {type(sample).__name__}, not a dict or "
            "tuple of columns; leave column out"
        )
    raise ValueError(f"column is {column!r}, but a sample's columns are {reprlib.repr(present)}")


def _as_column(column: object) -> Key | tuple[Key, ...] | None:
    def as_key(key: object) -> Key:
        return key if isinstance(key, str) else as_int(key, "column", minimum=-MAX_INDEX)

    if not isinstance(column, tuple | list):
        return None if column is None else as_key(column)
    if not column:
        raise ValueError("column is empty; name at least one, or leave it out")
    return tuple(map(as_key, column))


@describes(TransformedDataset)
class TransformedWrapper(Wrapper):
    changes_samples = runs_users_code = True
    dataset: TransformedDataset

    def apply(self, sample: object, index: int) -> object:
        return self.dataset._transformed(sample)

    def changed_keys(self, sample: object) -> Collection[object] | None:
        return transformed_keys(self.dataset, sample)


def describe_for_reading(dataset: MapDataset[object]) -> Description:
    """Describe a dataset with each cache as a leaf, so that its samples are read from there."""

    def has_cache(wrapper: Wrapper) -> bool:
        return isinstance(wrapper, TransformedWrapper) and wrapper.dataset._cache_bytes is not None

    return describe(dataset, is_leaf=has_cache)


@reads(TransformedDataset)
class _CachedReader(Reader):
    """Reads a dataset that ``describe_for_reading`` has made a leaf."""

    def form(self) -> Fields | None:
        return reader_of(self.dataset).form()
