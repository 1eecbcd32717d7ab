"""Image files as leaves of the fused path."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._native import NotNativeError
from torchfedshard.datasets._arrays.forms import Fields, Listed
from torchfedshard.datasets._arrays.tree import with_item
from torchfedshard.datasets._fused.leaves import ImageLeaf, Picked, image_key
from torchfedshard.datasets._fused.pipeline import NotFusedError, Pipeline
from torchfedshard.datasets._reading.readers import Reader
from torchfedshard.datasets._transformed import TransformedDataset
from torchfedshard.images._chain import Stack
from torchfedshard.images._files import as_file
from torchfedshard.images._forms import ImageForm
from torchfedshard.images._runner import takes_files

_MAX_BATCH_BYTES = 256 << 20
"""A batch with more bytes of files and of decoded images is read sample by sample."""


class FileColumnLeaf(ImageLeaf):
    """Rows of a ``FileDataset``, with the bytes or the path of an image in one column."""

    is_in_memory = False

    def __init__(self, reader: Reader, form: Fields, outer: list[TransformedDataset]) -> None:
        self._reader, self.key = reader, image_key(outer, form.forms)
        column = form.forms[self.key] if isinstance(self.key, str) else None
        is_struct = isinstance(column, Fields) and column.forms.keys() == {"bytes", "path"}
        is_plain = isinstance(column, Listed) and column.classes <= {dict}
        if not ((is_struct or is_plain) and takes_files(outer[0].transform)):
            raise NotFusedError("its transform gets no image files")
        self.pipeline = Pipeline(outer, ImageForm.pil("RGB"))

    def samples(self, rows: IntArray) -> Picked[list[object]]:
        samples: list[Any] = self._reader.samples(rows)
        stacks = stacks_of_files(sample.get(self.key) for sample in samples)
        return Picked([with_item(it, self.key, 0) for it in samples], stacks, np.zeros_like(rows))


def stacks_of_files(values: Iterable[object]) -> list[Stack]:
    """Open each path or bytes. Pillow decodes those that the chain cannot."""
    stacks: list[Stack] = []
    num_bytes = 0
    for value in values:
        if (file := as_file(value)) is None:
            raise NotNativeError("a value is no image file")
        num_bytes += file.num_bytes
        if num_bytes > _MAX_BATCH_BYTES:
            raise NotNativeError("the images are too large to be held all at once")
        stacks.append(file.jpeg or file.form.planes(file.load())[None])
    return stacks
