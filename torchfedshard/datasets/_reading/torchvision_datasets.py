"""Reads torchvision's datasets with a fused transform, without modifying them."""

import sys
from collections.abc import Callable
from typing import Any

from torchfedshard.datasets._reading.readers import Reader, reading_class, reads
from torchfedshard.images._fuse import Fused, is_worth_fusing
from torchfedshard.images._runner import takes_files


def is_torchvisions(dataset: object) -> bool:
    """Return whether one of torchvision's own classes reads the dataset's samples."""
    kind = reading_class(dataset)
    return kind is not None and kind.__module__.startswith("torchvision.datasets")


def is_image_folder(dataset: Any) -> bool:
    """Return whether the dataset reads each file as ``Image.open(path).convert("RGB")``."""
    folder = sys.modules.get("torchvision.datasets.folder")
    if folder is None or reading_class(dataset) is not folder.DatasetFolder:
        return False
    if dataset.loader is folder.default_loader:
        return bool(sys.modules["torchvision"].get_image_backend() == "PIL")
    return dataset.loader is folder.pil_loader


def can_stand_in_for(dataset: object) -> bool:
    # The finaliser of a shallow copy could close what the dataset still uses.
    has_finaliser = hasattr(dataset, "__del__")
    return is_torchvisions(dataset) and "transform" in vars(dataset) and not has_finaliser


class StandIn:
    """Gives the samples of a dataset of torchvision's, as it is at each read, but sooner.

    Args:
        dataset: One for which ``can_stand_in_for`` holds.
        next_transform: Returns the fused transform that gets the images next, if one does. Where
            the dataset has no transform, that one may get a file's path instead of its image.
    """

    def __init__(self, dataset: Any, next_transform: Callable[[], object] | None = None) -> None:
        self._dataset, self._next_transform = dataset, next_transform
        self._copy = object.__new__(type(dataset))
        self._fused: Fused | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        first = transform = self._dataset.transform
        if transform is None:
            first = self._next_transform and self._next_transform()
        elif self._fused is not None and self._fused.__wrapped__ is transform:
            first = transform = self._fused
        elif is_worth_fusing(transform):
            self._fused = Fused(transform, ends_transform=self._next_transform is None)
            first = transform = self._fused
        if isinstance(first, Fused) and is_image_folder(self._dataset) and takes_files(first):
            return self.read(index, transform=transform, loader=_same)
        return self.read(index, transform=transform)

    def read(self, index: int, **replaced: object) -> Any:
        """Return a sample of the dataset with some of its attributes replaced."""
        vars(self._copy).update(vars(self._dataset), **replaced)
        return self._copy[index]


@reads(StandIn)
class _StandInReader(Reader):
    """Wrappers would skip a leaf that has the plain reader, and index the dataset itself."""


def _same(path: object) -> object:
    return path
