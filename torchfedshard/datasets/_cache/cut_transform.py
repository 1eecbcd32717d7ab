"""Cuts a transform into the steps whose result the cache keeps, and those that run at each read."""

from collections.abc import Callable
from itertools import takewhile

from torchfedshard.images._fuse import Fused
from torchfedshard.images._runner import takes_files
from torchfedshard.images._settings import Watch, key_of
from torchfedshard.images._torchvision import StepList, flattened, has_hook, is_one_of

_KEPT_STEPS = ("CenterCrop", "Grayscale", "Pad", "Resize", "ToPILImage")
"""The known steps that draw nothing, and leave an image of bytes."""


class CutTransform:
    """``kept`` has the leading steps that draw nothing, or is ``None``. ``rest`` has the others."""

    def __init__(self, transform: Callable[..., object], column: object) -> None:
        self._transform, self._column, self._watch = transform, column, Watch([transform])
        # The steps of a transform that gets several columns cannot be called one by one.
        has_one_input = not isinstance(column, tuple) or len(column) == 1
        steps = list(flattened([transform])) if has_one_input else []
        kept = list(takewhile(lambda it: is_one_of(it, *_KEPT_STEPS) and not has_hook(it), steps))
        self.kept = Fused(StepList(kept), ends_transform=False) if kept else None
        self.rest = Fused(StepList(steps[len(kept) :]) if has_one_input else transform)
        self.takes_files = has_one_input and takes_files(transform)
        self.key = key_of(kept), column, self.takes_files
        """Two transforms with equal keys can use the same entries."""

    def is_current(self, transform: object, column: object) -> bool:
        is_same = transform is self._transform and column is self._column
        return is_same and not self._watch.has_changed()

    def transform_of_first_item(self) -> Fused | None:
        """Return the steps that a tuple's first item goes through first, if it goes through any."""
        return (self.kept or self.rest) if self._column in (None, 0) else None
