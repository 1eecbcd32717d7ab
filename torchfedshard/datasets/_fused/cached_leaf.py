"""The images in the cache of a ``TransformedDataset``, as a leaf of the fused path."""

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._native import NotNativeError
from torchfedshard.datasets._cache.cache import Cache
from torchfedshard.datasets._cache.entries import has_image
from torchfedshard.datasets._cache.keys import describe_for_keys
from torchfedshard.datasets._fused.leaves import ImageLeaf, Picked, image_key
from torchfedshard.datasets._fused.pipeline import NotFusedError, Pipeline
from torchfedshard.datasets._transformed import TransformedDataset


class _RemainingSteps:
    """Holds the steps that follow the cache, as a dataset holds its transform."""

    def __init__(self, dataset: TransformedDataset) -> None:
        self._dataset = dataset

    @property
    def transform(self) -> object:
        cache = self._dataset._current_cache()
        return cache and cache.remaining_steps(self._dataset)


class CachedLeaf(ImageLeaf):
    """A batch with a sample that the cache lacks is left to the ordinary path, which adds it."""

    def __init__(
        self, dataset: TransformedDataset, cache: Cache, outer: list[TransformedDataset]
    ) -> None:
        cache.catch_up(dataset)
        if (first := cache.first_entry()) is None:
            raise NotFusedError("its cache is still empty")
        self._model, sample = first
        if not has_image(self._model):
            raise NotFusedError("its samples have no image of bytes")
        self._dataset, self._cache, self._keys = dataset, cache, describe_for_keys(dataset.dataset)
        self.key = image_key([dataset, *outer], sample)
        self.pipeline = Pipeline([_RemainingSteps(dataset), *outer], self._model.form())
        self.is_in_memory = cache.num_entries() >= len(dataset)

    def samples(self, rows: IntArray) -> Picked[list[object]]:
        if (found := self._cache.batch(self._dataset, self._keys, rows, self._model)) is None:
            raise NotNativeError("the cache lacks a sample")
        samples = [sample for key, sample in found.keys_and_rests if key == self.key]
        if len(samples) < len(rows):
            raise NotNativeError("the samples have their images in different places")
        return Picked(samples, [found.images], np.arange(len(rows)))
