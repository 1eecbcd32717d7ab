"""torchvision's datasets as leaves of the fused path: those in memory, and folders of files."""

import sys
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.datasets._arrays.indices import outside_error, rows_within
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._fused.file_leaves import stacks_of_files
from torchfedshard.datasets._fused.leaves import ColumnLeaf, Picked, image_key
from torchfedshard.datasets._fused.pipeline import NotFusedError, Pipeline
from torchfedshard.datasets._reading.randomness import generators_restored
from torchfedshard.datasets._reading.readers import reading_class
from torchfedshard.datasets._reading.torchvision_datasets import StandIn, is_image_folder
from torchfedshard.datasets._transformed import TransformedDataset
from torchfedshard.images._chain import Stack
from torchfedshard.images._forms import ImageForm

_STORED = {
    "CIFAR10": ("HWC", "targets"),
    "MNIST": ("HW", "targets"),
    "QMNIST": ("HW", "targets"),
    "STL10": ("CHW", "labels"),
    "SVHN": ("CHW", "labels"),
    "USPS": ("HW", "targets"),
}
"""For each class that defines reading, the axes of an image and the attribute with the labels."""

_known_to_give_stored_images: set[str] = set()


def stored_class_of(dataset: object) -> str | None:
    """Return the name of the class that reads the dataset, if its images lie in one array."""
    kind, module = reading_class(dataset), sys.modules.get("torchvision.datasets")
    return next((name for name in _STORED if getattr(module, name, False) is kind), None)


def stored_form(name: str) -> ImageForm:
    return ImageForm.pil("L" if _STORED[name][0] == "HW" else "RGB")


class _TorchvisionLeaf(ColumnLeaf):
    """A dataset whose samples are a PIL image of one form and a label."""

    key = 0

    def __init__(self, dataset: Any, form: ImageForm, outer: list[TransformedDataset]) -> None:
        if outer and image_key(outer, ("image", "label")) != 0:
            raise NotFusedError("a TransformedDataset transforms the labels")
        if not len(dataset):
            raise NotFusedError("one of its datasets is empty")
        self._dataset, self._form = dataset, form
        self.pipeline = Pipeline([dataset, *outer], form)
        self._target_transform = dataset.target_transform
        self.runs_users_code = self._target_transform is not None
        if self.runs_users_code:
            if self.pipeline.chain.draws_from_python:
                raise NotFusedError("the target_transform might draw between the images' draws")
            with generators_restored():  # This raises if the target_transform draws from torch.
                self._labels(np.zeros(1, np.int64))

    def columns(self, rows: IntArray) -> Picked[Batch]:
        stacks, places = self._images(rows)
        labels = None if self.runs_users_code else self._integers(rows)
        columns: Any = None, default_collate(self._labels(rows)) if labels is None else labels
        return Picked(columns, stacks, places)

    def samples(self, rows: IntArray) -> Picked[list[object]]:
        stacks, places = self._images(rows)
        return Picked([(0, label) for label in self._labels(rows)], stacks, places)

    def _images(self, rows: IntArray) -> tuple[list[Stack], IntArray]:
        if self._dataset.target_transform is not self._target_transform:
            raise NotFusedError("the target_transform has changed")
        return self._stacks_and_rows(rows)

    def _labels(self, rows: IntArray) -> list[Any]:
        """Return the labels as the dataset gives them."""
        labels = self._plain_labels(rows)
        if self._target_transform is not None:
            state = torch.get_rng_state()
            labels = [self._target_transform(label) for label in labels]
            if not torch.equal(state, torch.get_rng_state()):
                raise NotFusedError("the target_transform draws between the images' draws")
        return labels

    @abstractmethod
    def _stacks_and_rows(self, rows: IntArray) -> tuple[list[Stack], IntArray]: ...

    @abstractmethod
    def _plain_labels(self, rows: IntArray) -> list[Any]:
        """Return what the ``target_transform`` gets."""

    def _integers(self, rows: IntArray) -> torch.Tensor | None:
        """Return the labels if they are plain integers in an array, which need no collating."""
        return None


class FolderLeaf(_TorchvisionLeaf):
    """An ``ImageFolder`` with its default loader."""

    is_in_memory = False

    def __init__(self, dataset: Any, outer: list[TransformedDataset]) -> None:
        super().__init__(dataset, ImageForm.pil("RGB"), outer)

    def _stacks_and_rows(self, rows: IntArray) -> tuple[list[Stack], IntArray]:
        if not is_image_folder(self._dataset):
            raise NotFusedError("the loader has changed")
        rows = rows_within(rows, len(self._dataset))
        paths = [self._dataset.samples[row][0] for row in rows.tolist()]
        return stacks_of_files(paths), np.zeros_like(rows)

    def _plain_labels(self, rows: IntArray) -> list[Any]:
        return [self._dataset.samples[row][1] for row in rows.tolist()]


class StoredLeaf(_TorchvisionLeaf):
    """A dataset such as ``CIFAR10``, which makes a PIL image from each row of an array."""

    def __init__(self, dataset: Any, name: str, outer: list[TransformedDataset]) -> None:
        self._name, (self._axes, self._labels_name) = name, _STORED[name]
        self._calls_int = name != "CIFAR10" and (name != "QMNIST" or dataset.compat)
        self._data, self._targets = dataset.data, getattr(dataset, self._labels_name)
        self._label_table = (
            self._targets[:, 0] if name == "QMNIST" and dataset.compat else self._targets
        )
        self._label_array = _as_integers(self._label_table)
        super().__init__(dataset, stored_form(name), outer)
        self._stacks: list[Stack] = [stack := self._as_stack(self._data)]
        if name not in _known_to_give_stored_images:
            image, _ = StandIn(dataset).read(0, transform=None, target_transform=None)
            if ImageForm.of(image) != self._form or not np.array_equal(
                self._form.planes(image), stack[0]
            ):
                raise NotFusedError(f"this version of {name} does not give its stored images")
            _known_to_give_stored_images.add(name)
        self.result_shape = self.pipeline.result_shape(stack[0])

    def _stacks_and_rows(self, rows: IntArray) -> tuple[list[Stack], IntArray]:
        dataset = self._dataset
        if (
            dataset.data is not self._data
            or getattr(dataset, self._labels_name) is not self._targets
        ):
            raise NotFusedError("the images or the labels have been replaced")
        return self._stacks, rows

    def _as_stack(self, data: object) -> Array:
        """View the stored images as image, channel, row and column."""
        if type(data) is torch.Tensor and data.is_cpu and data.dtype == torch.uint8:
            data = data.numpy()
        if (
            isinstance(data, np.ndarray)
            and data.dtype == np.uint8
            and data.ndim == len(self._axes) + 1
        ):
            stack: Array = data.transpose(0, 3, 1, 2) if self._axes == "HWC" else data
            stack = stack[:, None] if self._axes == "HW" else stack
            if stack.shape[1] == self._form.channels:
                return stack
        raise NotFusedError("its images are not an array of bytes in memory")

    def _plain_labels(self, rows: IntArray) -> list[Any]:
        labels = [self._label_table[row] for row in rows_within(rows, len(self._data)).tolist()]
        return list(map(int, labels)) if self._calls_int else labels

    def _integers(self, rows: IntArray) -> torch.Tensor | None:
        try:
            if type(self._label_table) is list:
                labels = _native.take_ints(self._label_table, rows)
            else:
                labels = None if self._label_array is None else self._label_array[rows]
        except IndexError:
            raise outside_error(rows, len(self._data)) from None
        if labels is None:
            return None
        return torch.from_numpy(labels.astype(np.int64, copy=False) if self._calls_int else labels)


def _as_integers(labels: object) -> Array | None:
    """View an array or a tensor of one integer for each sample."""
    if type(labels) is torch.Tensor and labels.is_cpu and labels.dtype == torch.int64:
        labels = labels.numpy()
    is_integers = isinstance(labels, np.ndarray) and labels.dtype.kind in "iu" and labels.ndim == 1
    return np.asarray(labels) if is_integers else None
