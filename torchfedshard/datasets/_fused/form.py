"""How a dataset stores its images, and in what form its transform gets them."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard._core.arrays import Array


class NotFusedError(Exception):
    """The ordinary path must be taken. The message says why."""


class Form(NamedTuple):
    """The images of one dataset."""

    reading_class: Any
    """The class of torchvision that turns them into PIL images, or ``None`` for tensors."""
    axes: str
    """Those of a stored image: "HW", "HWC" or "CHW"."""
    shape: tuple[int, ...]
    in_tensor: bool

    @classmethod
    def of(cls, data: Any, reading_class: Any, axes: str) -> "Form":
        in_tensor = type(data) is torch.Tensor and data.is_cpu
        is_array = in_tensor or isinstance(data, np.ndarray)
        if not (is_array and data.dtype in (torch.uint8, np.uint8) and data.ndim == len(axes) + 1):
            raise NotFusedError("the images are not an array of bytes in memory")
        return cls(reading_class, axes, tuple(data.shape[1:]), in_tensor)

    def planes_shape(self) -> list[int]:
        lengths = dict(zip(self.axes, self.shape, strict=True))
        return [lengths.get(axis, 1) for axis in "CHW"]

    def planes(self, data: Any) -> Array:
        """View stored images as image, channel, row and column."""
        array: Array = data.numpy() if self.in_tensor else data.view(np.ndarray)
        if array.shape[1:] != self.shape:
            raise NotFusedError("the images have changed their shape")
        if self.axes == "HWC":
            return array.transpose(0, 3, 1, 2)
        return array[:, None] if self.axes == "HW" else array

    def image(self, planes: Array) -> Any:
        """Return what the transform would get for an image with these channels."""
        stored = {"HW": planes[0], "HWC": planes.transpose(1, 2, 0), "CHW": planes}[self.axes]
        image = torch.from_numpy(stored.copy()) if self.in_tensor else stored.copy()
        if self.reading_class is None:
            return image
        labels = [torch.zeros(1)]
        dataset = SimpleNamespace(data=[image], targets=labels, labels=labels, compat=False)
        dataset.transform = dataset.target_transform = None
        return self.reading_class.__getitem__(dataset, 0)[0]
