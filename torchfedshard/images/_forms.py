"""The kinds of image that a chain can take, and how to get at their pixels."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard._core.arrays import Array
from torchfedshard._native import NotNativeError

_PIL_CHANNELS = {"L": 1, "RGB": 3}


class ImageForm(NamedTuple):
    """All that decides how the steps treat an image, except its size."""

    kind: type
    dtype: object = None
    """That of an array or a tensor, or the mode of a PIL image."""
    channel_axis: tuple[int, ...] = ()
    """The shape without the height and the width."""

    @classmethod
    def of(cls, image: object) -> "ImageForm":
        return cls(*form_key(image))

    @classmethod
    def pil(cls, mode: str) -> "ImageForm":
        from PIL import Image

        return cls(Image.Image, mode)

    @property
    def is_pil(self) -> bool:
        return isinstance(self.dtype, str)

    @property
    def is_pil_subclass(self) -> bool:
        """Whether it is the class of an image from a file, which the first step changes."""
        return self.is_pil and self.kind is not sys.modules["PIL.Image"].Image

    @property
    def is_tensor(self) -> bool:
        return issubclass(self.kind, torch.Tensor)

    @property
    def has_floats(self) -> bool:
        return self.dtype is torch.float32 or str(self.dtype) == "float32"

    @property
    def has_bytes(self) -> bool:
        return (
            self.dtype in _PIL_CHANNELS or self.dtype is torch.uint8 or str(self.dtype) == "uint8"
        )

    @property
    def channels(self) -> int:
        if self.is_pil:
            return _PIL_CHANNELS[str(self.dtype)]
        return self.channel_axis[0] if self.channel_axis else 1

    @property
    def is_native(self) -> bool:
        """Whether a chain can start from such an image."""
        tv_image = getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
        is_image = self.is_pil or self.kind in (np.ndarray, np.memmap, torch.Tensor, tv_image)
        has_channels = len(self.channel_axis) <= 1 and 0 not in self.channel_axis
        return is_image and has_channels and (self.has_bytes or self.has_floats)

    def planes(self, image: Any) -> Array:
        """View an image of this form as channel, row and column."""
        array: Array
        if self.is_pil:
            array = np.frombuffer(image.tobytes(), np.uint8)
            array = array.reshape(image.height, image.width, self.channels)
        else:
            array = image.numpy() if self.is_tensor else image
        if min(array.strides) < 0:
            raise NotNativeError("torch takes no array with negative strides")
        if array.ndim == 2:
            return array[None]
        return array if self.is_tensor else array.transpose(2, 0, 1)

    def image(self, planes: Array) -> Any:
        """Return a new image of this form from planes of bytes, which floats divide by 255."""
        planes = planes / np.float32(255) if self.has_floats else planes.copy()
        if self.is_tensor:
            return torch.from_numpy(planes if self.channel_axis else planes[0]).as_subclass(
                self.kind
            )
        if self.is_pil:
            pil = sys.modules["PIL.Image"]
            return pil.merge(self.dtype, list(map(pil.fromarray, planes)))
        return planes.transpose(1, 2, 0).copy() if self.channel_axis else planes[0]

    def __str__(self) -> str:
        if self.is_pil:
            return f"a PIL image of mode {self.dtype}"
        if self.dtype is None:
            return f"a {self.kind.__name__}"
        dtype = str(self.dtype).removeprefix("torch.")
        lengths = list(map(str, self.channel_axis))
        if self.is_tensor:
            return f"a {dtype} tensor of shape ({', '.join([*lengths, 'H', 'W'])})"
        return f"a {dtype} array of shape ({', '.join(['H', 'W', *lengths])})"


def form_key(image: Any) -> tuple[Any, ...]:
    """Return a plain tuple that equals the image's form, and is quicker to make."""
    kind = type(image)
    pil = sys.modules.get("PIL.Image")
    if pil is not None and isinstance(image, pil.Image):
        return kind, image.mode, ()
    if isinstance(image, np.ndarray) and image.ndim >= 2:
        return kind, image.dtype, image.shape[2:]
    if isinstance(image, torch.Tensor) and image.is_cpu and not image.requires_grad:
        shape = image.shape
        if len(shape) >= 2 and image.layout is torch.strided:
            return kind, image.dtype, tuple(shape)[:-2]
    return kind, None, ()
