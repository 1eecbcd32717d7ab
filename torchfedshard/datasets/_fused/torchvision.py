"""torchvision's datasets: their stored images for the fused path, or else their fused transform."""

import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard.datasets._arrays.indices import rows_within
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._fused.leaves import ImageLeaf, Picked, image_key
from torchfedshard.datasets._fused.pipeline import NotFusedError, Pipeline
from torchfedshard.datasets._reading.randomness import generators_restored
from torchfedshard.datasets._reading.readers import reading_class
from torchfedshard.datasets._transformed import TransformedDataset
from torchfedshard.images._forms import Form
from torchfedshard.images._fuse import Fused, is_worth_fusing

_STORED = {
    "CIFAR10": ("HWC", "targets"),
    "MNIST": ("HW", "targets"),
    "QMNIST": ("HW", "targets"),
    "STL10": ("CHW", "labels"),
    "SVHN": ("CHW", "labels"),
    "USPS": ("HW", "targets"),
}
"""For each class that defines reading, the axes of an image and the attribute with the labels."""


def is_torchvisions(dataset: object) -> bool:
    """Return whether one of torchvision's own classes reads the dataset's samples."""
    kind = reading_class(dataset)
    return kind is not None and kind.__module__.startswith("torchvision.datasets")


def stored_class_of(dataset: object) -> str | None:
    """Return the name of the class that reads the dataset, if its images lie in one array."""
    kind, module = reading_class(dataset), sys.modules.get("torchvision.datasets")
    return next((name for name in _STORED if getattr(module, name, False) is kind), None)


def stored_form(name: str) -> Form:
    return Form.pil("L" if _STORED[name][0] == "HW" else "RGB")


class WithTransform:
    """Reads a dataset of torchvision's with another transform. The dataset is not modified."""

    def __init__(self, dataset: Any, *, ends_transform: bool = True) -> None:
        self._dataset, self._ends_transform = dataset, ends_transform
        self._copy = object.__new__(type(dataset))
        self._fused: Fused | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        transform = self._dataset.transform
        if self._fused is None or self._fused.__wrapped__ is not transform:
            if not is_worth_fusing(transform):
                return self._dataset[index]
            self._fused = Fused(transform, ends_transform=self._ends_transform)
        return self.read(index, transform=self._fused)

    def read(self, index: int, **replaced: object) -> Any:
        """Return a sample of the dataset as it is now, but with some attributes replaced."""
        vars(self._copy).update(vars(self._dataset), **replaced)
        return self._copy[index]


class StoredLeaf(ImageLeaf):
    """A dataset such as ``CIFAR10``, which makes a PIL image from each row of an array."""

    key = 0

    def __init__(self, dataset: Any, name: str, outer: list[TransformedDataset]) -> None:
        if outer and image_key(outer, ("image", "label")) != 0:
            raise NotFusedError("a TransformedDataset transforms the labels")
        self._dataset, self._name = dataset, name
        self._axes, self._labels_name = _STORED[name]
        self._form = stored_form(name)
        self.pipeline = Pipeline([dataset, *outer], self._form)
        self._target_transform = dataset.target_transform
        self.runs_users_code = self._target_transform is not None

        first = self._stack()[0]
        image, _ = WithTransform(dataset).read(0, transform=None, target_transform=None)
        if Form.of(image) != self._form or not np.array_equal(self._form.planes(image), first):
            raise NotFusedError(f"this version of {name} does not give its stored images")
        self.result_shape = self.pipeline.result_shape(first)
        if self.runs_users_code:
            if self.pipeline.chain.draws_from_python:
                raise NotFusedError("the target_transform might draw between the images' draws")
            with generators_restored():  # This raises if the target_transform draws from torch.
                self._labels(np.zeros(1, np.int64))

    def columns(self, rows: IntArray) -> Picked[Batch]:
        stack = self._stack()
        rows = rows_within(rows, len(stack))
        labels = None if self.runs_users_code else self._integers(rows)
        columns: Any = None, default_collate(self._labels(rows)) if labels is None else labels
        return Picked(columns, stack, rows)

    def samples(self, rows: IntArray) -> Picked[list[object]]:
        stack = self._stack()
        rows = rows_within(rows, len(stack))
        return Picked([(None, label) for label in self._labels(rows)], stack, rows)

    def _stack(self) -> Array:
        if self._dataset.target_transform is not self._target_transform:
            raise NotFusedError("the target_transform has changed")
        data = self._dataset.data
        if type(data) is torch.Tensor and data.is_cpu and data.dtype == torch.uint8:
            data = data.numpy()
        is_bytes = isinstance(data, np.ndarray) and data.dtype == np.uint8
        if is_bytes and data.ndim == len(self._axes) + 1 and len(data):
            stack: Array = data.transpose(0, 3, 1, 2) if self._axes == "HWC" else data
            stack = stack[:, None] if self._axes == "HW" else stack
            if stack.shape[1] == self._form.channels:
                return stack
        raise NotFusedError("its images are not an array of bytes in memory")

    def _stored_labels(self) -> tuple[Any, bool]:
        """Return the labels, and whether the dataset calls ``int`` on each."""
        labels = getattr(self._dataset, self._labels_name)
        if self._name == "QMNIST":
            return (labels[:, 0], True) if self._dataset.compat else (labels, False)
        return labels, self._name != "CIFAR10"

    def _labels(self, rows: IntArray) -> list[Any]:
        """Return the labels as the dataset gives them."""
        stored, calls_int = self._stored_labels()
        labels = [int(stored[row]) if calls_int else stored[row] for row in rows.tolist()]
        if self._target_transform is not None:
            state = torch.get_rng_state()
            labels = [self._target_transform(label) for label in labels]
            if not torch.equal(state, torch.get_rng_state()):
                raise NotFusedError("the target_transform draws between the images' draws")
        return labels

    def _integers(self, rows: IntArray) -> torch.Tensor | None:
        """Return the labels if they are plain integers, which need no collating."""
        stored, calls_int = self._stored_labels()
        if type(stored) is list:
            labels = _native.take_ints(stored, rows)
        else:
            labels = np.asarray(to_numpy(stored))[rows]
        if labels is None or labels.dtype.kind not in "iu" or labels.ndim != 1:
            return None
        return torch.from_numpy(labels.astype(np.int64, copy=False) if calls_int else labels)
