"""Steps that change the form of an image, or each value by itself. They make the chain's table."""

from typing import Any

import numpy as np
import torch

from torchfedshard._native import NotNativeError, Step
from torchfedshard.images._builder import NO_STEP, Builder
from torchfedshard.images._forms import ImageForm


def convert(builder: Builder, step: Any) -> Step:
    before = builder.form
    had_floats = before.is_tensor and builder.colours.is_floating_point()
    builder.convert(step)
    after = builder.form
    # The result is undefined where a float does not fit into the integers.
    if had_floats and not (after.is_tensor and builder.colours.is_floating_point()):
        raise NotNativeError("it turns floats into integers")
    if builder.takes_floats and not after.has_floats:
        raise NotNativeError("it converts an image of floats")
    return NO_STEP


def to_pil_image(builder: Builder, step: Any) -> Step:
    if builder.takes_floats and not builder.steps and not builder.in_branch:
        result = ImageForm.of(step(builder.colours))
        if result.is_pil and result.is_native:  # The chain scales the floats before it starts.
            colours = np.tile(np.arange(256, dtype=np.uint8), (result.channels, 1, 1))
            builder.colours = result.image(colours)
            builder.takes_floats, builder.has_real_strides = False, True
            return NO_STEP
    return convert(builder, step)


def normalize(builder: Builder, step: Any) -> Step:
    before = builder.form
    if builder.takes_floats and (builder.normalisation or step.inplace):
        raise NotNativeError("it changes an image of floats in place, or a second time")
    mean, std = (torch.as_tensor(each, dtype=torch.float32) for each in (step.mean, step.std))
    if any(each.numel() != len(torch.atleast_1d(each)) for each in (mean, std)):
        raise NotNativeError("its mean or its std differs from pixel to pixel")
    builder.convert(step)
    if builder.form.channel_axis != before.channel_axis or not builder.form.is_tensor:
        raise NotNativeError("it changes the number of channels")
    means, stds = (np.resize(each.numpy(), before.channels).tolist() for each in (mean, std))
    builder.normalisation = list(zip(means, stds, strict=True))
    return NO_STEP


STEPS = {
    "ConvertImageDtype": convert,
    "Identity": lambda builder, step: NO_STEP,
    "Normalize": normalize,
    "PILToTensor": convert,
    "ToDtype": convert,
    "ToImage": convert,
    "ToPILImage": to_pil_image,
    "ToPureTensor": convert,
    "ToTensor": convert,
}
