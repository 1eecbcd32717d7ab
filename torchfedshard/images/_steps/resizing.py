"""Resizing of PIL images."""

from functools import cache
from typing import Any

import numpy as np

from torchfedshard._native import Resampling, Step
from torchfedshard.images._builder import Builder, filter_of
from torchfedshard.images._forms import ImageForm
from torchfedshard.images._steps.moves import log_ratio_of


def resize(builder: Builder, step: Any) -> Step:
    resampling = _resampling(builder, step)
    size: Any = [step.size] if step.size is None or isinstance(step.size, int) else step.size
    if len(size) == 2:
        return Step.resize(size, resampling)
    return Step.resize_shorter_side(size[0], step.max_size, resampling)


def random_resized_crop(builder: Builder, step: Any) -> Step:
    resampling = _resampling(builder, step)
    builder.has_fixed_sizes = False
    return Step.random_resized_crop(
        step.size, step.scale, step.ratio, log_ratio_of(step), resampling
    )


def _resampling(builder: Builder, step: Any) -> Resampling:
    builder.require_pil()
    return Resampling(filter_of(step), _pillow_may_start_vertically())


@cache
def _pillow_may_start_vertically() -> bool:
    """Return whether the installed Pillow shrinks the height of a tall image before its width."""
    tall = ImageForm.pil("L").image(
        (np.arange(40 * 16) ** 2 % 251).astype(np.uint8).reshape(1, 40, 16)
    )
    return bool(tall.resize((15, 9)).tobytes() == tall.resize((16, 9)).resize((15, 9)).tobytes())


STEPS = {"RandomResizedCrop": random_resized_crop, "Resize": resize}
