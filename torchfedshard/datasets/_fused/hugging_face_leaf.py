"""The image column of a Hugging Face ``Dataset``, as a leaf of the fused path."""

import sys
from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard.datasets._fused.leaves import ImageLeaf, Picked, image_key
from torchfedshard.datasets._fused.pipeline import NotFusedError, Pipeline
from torchfedshard.datasets._reading.readers import leaf_reader
from torchfedshard.datasets._transformed import TransformedDataset
from torchfedshard.images._forms import ImageForm

_MAX_AREA = 128 * 128
"""Larger images gain nothing from a call per batch, since decoding them takes far longer."""


class HuggingFaceLeaf(ImageLeaf):
    """Small images of one size and mode. The dataset decodes them, and one call transforms them."""

    is_in_memory = False

    def __init__(self, dataset: Any, outer: list[TransformedDataset]) -> None:
        if dataset.format["type"] is not None or len(dataset) == 0:
            raise NotFusedError("a Hugging Face dataset has a format or a transform, or is empty")
        self._reader = leaf_reader(dataset)
        self.key = image_key(outer, dict.fromkeys(dataset.format["columns"]))
        if self.key is None:
            raise NotFusedError("its transform gets a whole sample")
        try:
            others = dataset[0]
        except OSError:  # A damaged image must raise only if it is read.
            raise NotFusedError("its first image cannot be decoded") from None
        image = others.pop(self.key)
        self._form = ImageForm.of(image)
        if not self._form.is_pil or image.width * image.height > _MAX_AREA:
            raise NotFusedError("its column does not hold small images")
        if not all(isinstance(value, int | float | str) for value in others.values()):
            raise NotFusedError("its other columns are not all single numbers or text")
        self.pipeline, self._size = Pipeline(outer, self._form), image.size
        self.result_shape = self.pipeline.result_shape(self._form.planes(image))

    def samples(self, rows: IntArray) -> Picked[list[object]]:
        samples: list[Any] = self._reader.samples(rows)
        images = [sample[self.key] for sample in samples]
        wanted = self._form.dtype, self._size
        if any(image is None or (image.mode, image.size) != wanted for image in images):
            raise NotFusedError("its images differ in size or mode")
        # Pillow takes longer to export each small image than to paste it into one tall image.
        width, height = self._size
        sheet = sys.modules["PIL.Image"].new(self._form.dtype, (width, height * len(images)), None)
        for number, image in enumerate(images):
            sheet.paste(image, (0, height * number, width, height * (number + 1)))
        stack = np.asarray(sheet).reshape(len(images), height, width, -1).transpose(0, 3, 1, 2)
        for sample in samples:
            sample[self.key] = 0
        return Picked(samples, [stack], np.arange(len(rows)))
