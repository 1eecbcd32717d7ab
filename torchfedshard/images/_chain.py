"""A run of steps that one native call does, on one image or on a batch."""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._native import NotNativeError
from torchfedshard.images._deferred import Deferred
from torchfedshard.images._draws import GLOBAL
from torchfedshard.images._forms import ImageForm

_LARGE_AREA = 1 << 16
"""If Pillow cannot share a larger image's memory, only the part that the steps need is copied."""

Stack = Array | _native.Jpeg | tuple[Array, IntArray]
"""Images for one chain: an array with the axes image, channel, row and column, one JPEG file, or
bytes and a table with the offset, the channels, the height and the width of each image in them."""


@dataclass
class Chain:
    """Turns images of the form ``source`` into images of the form ``result``."""

    native: _native.Chain
    source: ImageForm
    result: ImageForm
    scales_floats: bool
    """Whether the first step turns floats from 0 to 1 into the bytes of a PIL image."""
    has_fixed_sizes: bool
    """Whether the sizes after all steps follow from the image's, whatever is drawn."""
    draws_from_python: bool
    only_moves: bool
    """Whether it computes no new pixels, but only copies and converts them."""
    _accepted_size: object = field(default=None, init=False)
    """The size of an image that the chain has taken, and so cannot refuse after it has drawn."""

    def __post_init__(self) -> None:
        # A call on a small image takes a few microseconds, so these are worked out once.
        self._is_pil, self._is_rgb = self.source.is_pil, self.source.dtype == "RGB"
        self._is_subclass = self.source.is_pil_subclass
        self._is_plain = self.result.kind is torch.Tensor and self.result.dtype != torch.bfloat16
        self._is_plain &= bool(self.result.channel_axis)

    def apply(self, image: Any) -> Any:
        """Transform one image with the global generators. If this raises ``NotNativeError``, they
        are as they were, so that the real steps can take over."""
        size = None if isinstance(image, Deferred) else image.size if self._is_pil else image.shape
        if size is not None and size == self._accepted_size:
            return self.run(image, GLOBAL.draws)
        state = torch.default_generator.get_state()
        python_state = random.getstate() if self.draws_from_python else None
        try:
            result = self.run(image, GLOBAL.draws)
        except NotNativeError:
            torch.default_generator.set_state(state)
            if python_state is not None:
                random.setstate(python_state)
            raise
        if self.has_fixed_sizes:
            self._accepted_size = size
        return result

    def run(self, image: Any, draws: _native.Draws) -> Any:
        """Transform one image with these draws."""
        if self._is_subclass:  # It may still be in its file, and loading can change its mode.
            image.load()
            if image.mode != self.source.dtype:
                raise NotNativeError("the image has another mode than its header said")
        if isinstance(image, Deferred):
            items = image.run(self.native, draws)
        elif self._is_rgb and (exported := _exported(image)) is not None:
            items = self.native.run_on_arrow(exported, image.size, draws)
        elif self._is_pil and image.width * image.height > _LARGE_AREA:
            items = self.native.run_on_part(
                lambda *box: self.source.planes(image.crop(box)), image.size, draws
            )
        else:
            planes = self.source.planes(image)
            if self.scales_floats:
                planes = (planes * 255).astype(np.uint8)
            items = self.native.run(planes, draws)
        if items is None:  # No step has changed it, so the real steps would return it too.
            return image.load() if isinstance(image, Deferred) else image
        if self._is_plain:
            return torch.from_numpy(items)
        if self.result.is_pil:
            return self._pil_image(items, image)
        return self.as_result(self.tensor(items))

    def as_result(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give one transformed image the class that the real steps would."""
        return tensor if self.result.kind is torch.Tensor else tensor.as_subclass(self.result.kind)

    def tensor(self, items: Array) -> torch.Tensor:
        """Wrap one result of the native chain, or a batch of them."""
        tensor = torch.from_numpy(items if self.result.channel_axis else items[..., 0, :, :])
        return tensor.view(torch.bfloat16) if self.result.dtype == torch.bfloat16 else tensor

    def _pil_image(self, pixels: Array, original: Any) -> Any:
        size, pil = pixels.shape[:0:-1], sys.modules["PIL.Image"]
        image = pil.new(self.result.dtype, size, None)  # Without a colour, it is not filled first.
        image.frombytes(pixels, "raw", "RGBX" if self.result.dtype == "RGB" else "L")
        if self.source.is_pil:
            image.info = original.info.copy()
        return image


def _exported(image: Any) -> object:
    """Return an RGB image's own memory as an Arrow array, or ``None`` if Pillow cannot share it."""
    if image.readonly:  # Its memory is borrowed.
        return None
    try:
        # The image's method of this name also builds a schema, which takes four times as long.
        return image.im.__arrow_c_array__()
    except (AttributeError, ValueError):  # Pillow is older than 11.2, or the image is in pieces.
        return None


def run_on_batches(
    stacks: Sequence[tuple[Chain, Stack]],
    owners: IntArray,
    rows: IntArray,
    offsets: list[int],
    draws: list[_native.Draws],
    threads: int,
) -> torch.Tensor:
    """Return image ``rows[i]`` of stack ``owners[i]`` for each ``i``, transformed, in one tensor.

    Without ``owners``, all images are from the first stack. The samples from ``offsets[b]`` to
    ``offsets[b + 1]`` use ``draws[b]``.
    """
    natives = [(chain.native, stack) for chain, stack in stacks]
    items = _native.Chain.run_on_batches(natives, owners, rows, offsets, draws, threads)
    return stacks[0][0].tensor(items)
