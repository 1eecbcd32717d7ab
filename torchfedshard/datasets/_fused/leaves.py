"""What the fused path needs of a leaf, and the leaves whose images lie in arrays."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.datasets._arrays.tree import Batch, with_item
from torchfedshard.datasets._fused.pipeline import NotFusedError, Pipeline
from torchfedshard.datasets._reading.readers import Reader
from torchfedshard.datasets._transformed import Key, TransformedDataset, transformed_keys
from torchfedshard.images._chain import Stack
from torchfedshard.images._forms import ImageForm

_Rest = TypeVar("_Rest")


@dataclass
class Picked(Generic[_Rest]):
    """Some rows of a leaf, whose images have yet to be transformed."""

    rest: _Rest
    """The rows' samples or columns, with a dummy value in place of the images."""
    stacks: list[Stack]
    """Either one stack for all the images, or one stack for each image."""
    rows: IntArray
    """Where each image is in its stack."""


class ImageLeaf(ABC):
    """A leaf of images, with the transforms on the way from it. It holds for one pass."""

    pipeline: Pipeline
    key: Key | None
    """Where a sample has its image, or ``None`` if the sample is the image."""
    result_shape: tuple[int, ...] | None = None
    """The shape of a transformed image, if it is known before any is read."""
    runs_users_code = False
    is_in_memory = True

    @abstractmethod
    def samples(self, rows: IntArray) -> Picked[list[object]]: ...


class ColumnLeaf(ImageLeaf):
    """A leaf that can give the rest of a batch as columns, without making its samples."""

    @abstractmethod
    def columns(self, rows: IntArray) -> Picked[Batch]: ...


class ArrayLeaf(ColumnLeaf):
    """Tensors in an ``ArrayDataset``, a ``TensorDataset`` or a silo's result of one."""

    def __init__(self, reader: Reader, outer: list[TransformedDataset]) -> None:
        if not len(reader.dataset):
            raise NotFusedError("one of its datasets is empty")
        self._reader = reader
        model: Any = reader.batch([0])
        self.key = image_key(outer, model)
        images = self._images_in(model)
        self._form = ImageForm.of(images[0] if isinstance(images, torch.Tensor) else None)
        self.pipeline = Pipeline(outer, self._form)
        self.result_shape = self.pipeline.result_shape(self._stack(images)[0])

    def columns(self, rows: IntArray) -> Picked[Batch]:
        batch: Any = self._reader.batch(rows)
        return Picked(batch, [self._stack(self._images_in(batch))], np.arange(len(rows)))

    def samples(self, rows: IntArray) -> Picked[list[object]]:
        samples = self._reader.samples(rows)
        images = torch.stack(list(map(self._images_in, samples)))
        rests = [0 if self.key is None else with_item(it, self.key, 0) for it in samples]
        return Picked(rests, [self._stack(images)], np.arange(len(rows)))

    def _images_in(self, batch: Any) -> Any:
        return batch if self.key is None else batch[self.key]

    def _stack(self, images: torch.Tensor) -> Array:
        if (images.dtype, images.shape[1:-2]) != self._form[1:]:
            raise NotFusedError("the images have changed")
        return images.numpy() if images.ndim == 4 else images.numpy()[:, None]


def image_key(outer: list[TransformedDataset], sample: object) -> Key | None:
    """Return the one item of a sample that all these transforms get."""
    try:
        found = [transformed_keys(dataset, sample) for dataset in outer]
        (key,) = {key for keys in found for key in ((None,) if keys is None else keys)}
    except ValueError:
        raise NotFusedError("the transforms do not all get one column") from None
    return key
