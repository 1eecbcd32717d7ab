"""Adjustments of the colours of PIL images."""

from functools import cache, partial
from typing import Any

from torchfedshard._native import Adjustment, NotNativeError, Step
from torchfedshard.images._builder import Builder, Translator, threshold_of
from torchfedshard.images._torchvision import is_v2


def color_jitter(builder: Builder, step: Any) -> Step:
    require_blending(builder)
    return Step.color_jitter([step.brightness, step.contrast, step.saturation, step.hue])


def grayscale(builder: Builder, step: Any) -> Step:
    builder.require_pil()
    if step.num_output_channels != builder.form.channels:
        builder.convert(step)
    return Step.adjust(Adjustment.grayscale, 0)


def random_grayscale(builder: Builder, step: Any) -> Step:
    builder.require_pil()
    return Step.sometimes(threshold_of(step.p), Step.adjust(Adjustment.grayscale, 0), None)


def random_adjustment(kind: Adjustment, setting: str | None, builder: Builder, step: Any) -> Step:
    """``setting`` names the step's attribute with the amount of the adjustment, if it has one."""
    require_blending(builder)
    adjustment = Step.adjust(kind, getattr(step, setting) if setting else 0)
    # Version 1 of these steps compares the draw with the probability in Python, not in torch.
    return Step.sometimes(threshold_of(step.p) if is_v2(step) else step.p, adjustment, None)


def require_blending(builder: Builder) -> None:
    builder.require_pil()
    if not _pillow_rounds_products():
        raise NotNativeError("this build of Pillow rounds colours in another way")


@cache
def _pillow_rounds_products() -> bool:
    """Return whether Pillow rounds a product before it adds to it. A build that does both in one
    instruction differs on so few pixels that a comparison on noise would miss them."""
    from PIL import Image

    blend = Image.blend(Image.new("L", (1, 1), 100), Image.new("L", (1, 1), 0), 0.99)
    return blend.getpixel((0, 0)) == 1


STEPS: dict[str, Translator] = {
    "ColorJitter": color_jitter,
    "Grayscale": grayscale,
    "RandomAdjustSharpness": partial(random_adjustment, Adjustment.sharpness, "sharpness_factor"),
    "RandomAutocontrast": partial(random_adjustment, Adjustment.autocontrast, None),
    "RandomEqualize": partial(random_adjustment, Adjustment.equalize, None),
    "RandomGrayscale": random_grayscale,
    "RandomInvert": partial(random_adjustment, Adjustment.invert, None),
    "RandomPosterize": partial(random_adjustment, Adjustment.posterize, "bits"),
    "RandomSolarize": partial(random_adjustment, Adjustment.solarize, "threshold"),
}
