"""Padding, cropping, flipping and erasing, of PIL images and of tensors."""

import operator
from typing import Any

import torch

from torchfedshard._native import Border, NotNativeError, Padding, Step
from torchfedshard.images._builder import Builder, fill_of, threshold_of
from torchfedshard.images._torchvision import is_one_of, is_v2, private

_MAX_ERASINGS = 7


def pad(builder: Builder, step: Any) -> Step:
    _start_move(builder, step)
    return Step.pad(_margins(step.padding), _border(builder, step))


def center_crop(builder: Builder, step: Any) -> Step:
    _start_move(builder, step)
    return Step.center_crop(step.size, builder.add_fill(step, 0))


def random_crop(builder: Builder, step: Any) -> Step:
    _start_move(builder, step)
    padding: Any = 0 if step.padding is None else step.padding
    if is_v2(step) and padding:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    may_pad = step.padding is not None or step.pad_if_needed
    border = _border(builder, step) if may_pad else Border(Padding.edge, 0, False)
    return Step.random_crop(step.size, _margins(padding), step.pad_if_needed, border, is_v2(step))


def flip(builder: Builder, step: Any) -> Step:
    _start_move(builder, step)
    axis = 0 if is_one_of(step, "RandomVerticalFlip") else 1
    return Step.sometimes(threshold_of(step.p), Step.flip(axis), None)


def erase(builder: Builder, step: Any) -> Step:
    _start_move(builder, step)
    if step.value is None or isinstance(step.value, str):
        raise NotNativeError("it fills with noise")
    if not (builder.form.is_tensor and builder.form.channel_axis):
        raise NotNativeError("it is native only on tensors with channels")
    builder.num_erasings += 1
    if builder.num_erasings > _MAX_ERASINGS:
        raise NotNativeError(f"it follows {_MAX_ERASINGS} other erasings")
    fill = builder.add_fill(step, 0)
    builder.set_last_fill(torch.tensor(step.value, dtype=torch.float32).reshape(-1, 1))
    erasing = Step.erase(step.scale, log_ratio_of(step), fill)
    return Step.sometimes(threshold_of(step.p), erasing, None)


def log_ratio_of(step: Any) -> list[float]:
    """Return the logarithms of the bounds of a step's aspect ratio, as torch rounds them."""
    logarithms = private(step, "log_ratio") if is_v2(step) else torch.tensor(step.ratio).log()
    return list(logarithms.tolist())


def _start_move(builder: Builder, step: Any) -> None:
    form = builder.form
    if form.is_pil:
        return
    if not form.is_tensor:
        raise NotNativeError(f"it gets {form}")
    # Such a step returns a plain tensor only if it fires, and later steps may go by the class.
    if form.kind is not torch.Tensor and not is_v2(step):
        raise NotNativeError("it is of version 1, and follows ToImage of version 2")
    builder.has_real_strides = False


def _border(builder: Builder, step: Any) -> Border:
    mode = Padding.__members__[step.padding_mode]
    fill = builder.add_fill(step, fill_of(step)) if mode == Padding.constant else 0
    return Border(mode, fill, mirrors_once=builder.form.is_tensor)


def _margins(padding: Any) -> list[tuple[int, int]]:
    """Return the rows and columns that ``padding`` adds before the image, and those after it."""
    given = padding if isinstance(padding, list | tuple) else [padding]
    left, top, right, bottom = map(operator.index, [*given] * (4 // len(given)))
    if min(left, top, right, bottom) < 0:
        raise NotNativeError("its padding is negative")
    return [(top, left), (bottom, right)]


STEPS = {
    "CenterCrop": center_crop,
    "Pad": pad,
    "RandomCrop": random_crop,
    "RandomErasing": erase,
    "RandomHorizontalFlip": flip,
    "RandomVerticalFlip": flip,
}
