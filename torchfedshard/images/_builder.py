"""Puts a chain together, step by step."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._native import NotNativeError, Step
from torchfedshard.images._chain import Chain
from torchfedshard.images._forms import ImageForm
from torchfedshard.images._torchvision import V1, V2, Transform, is_v2, private

_BYTES = np.arange(256, dtype=np.uint8)
Translator = Callable[["Builder", Any], Step]
"""Returns the native step for one of torchvision's, or raises ``NotNativeError``."""
NO_STEP = Step.sequence([])


class Builder:
    """Follows the form of the image through the steps, and collects what their chain needs.

    The chain does not compute final values, but looks them up in a table that the real steps make.
    For that, ``colours`` starts as an image of one row with all 256 bytes. It goes through each
    real conversion, such as ``ToTensor``, and gains a pixel for each colour that a step fills with.
    """

    def __init__(self, source: ImageForm, translate: Translator) -> None:
        if not source.is_native:
            raise NotNativeError(f"it gets {source}")
        self.source, self._translate = source, translate
        self.colours = source.image(np.tile(_BYTES, (source.channels, 1, 1)))
        self.steps: list[Step] = []
        self.takes_floats = source.has_floats
        self.normalisation: list[tuple[float, float]] | None = None
        self.num_erasings = 0
        self.in_branch, self.only_moves = False, True
        self.has_fixed_sizes, self.draws_from_python = True, False
        self.has_real_strides = not source.is_tensor
        """Whether the real steps' result is contiguous, as the chain's always is."""
        self._fills: list[int] = []
        self._converts = False

    @property
    def form(self) -> ImageForm:
        return ImageForm.of(self.colours)

    def add(self, step: Transform) -> None:
        self.steps.append(self._translate(self, step))

    def branch(self, steps: list[Transform]) -> Step:
        """Return one native step for steps that may be left out."""
        was_in_branch, self.in_branch = self.in_branch, True
        natives = [self._translate(self, step) for step in steps]
        self.in_branch, self.has_fixed_sizes = was_in_branch, False
        return Step.sequence(natives)

    def convert(self, step: Transform) -> None:
        """Apply a step that changes each pixel by itself, or only the form of the image."""
        if self.in_branch:
            raise NotNativeError("it converts only some of the images")
        self.colours, self._converts = step(self.colours), True
        if self.form.is_tensor:
            self.has_real_strides &= self.colours.is_contiguous()
        elif self.form.is_pil and self.form.is_native:
            self.has_real_strides = True
            if not (self.form.planes(self.colours)[..., :256] == _BYTES).all():
                raise NotNativeError("it turns converted values back into bytes")
        else:
            raise NotNativeError(f"it gives {self.form}")

    def require_pil(self) -> None:
        """Begin a step that computes pixels as Pillow does. Refuse it for a tensor."""
        if not self.form.is_pil:
            raise NotNativeError("it is native only on PIL images, before ToTensor or ToImage")
        self.only_moves = False

    def add_fill(self, step: Any, fill: object) -> int:
        """Add a colour to fill with, as the step's version pads with it, and return its number."""
        self.colours = self._padded(step, fill)
        self._fills.append(self._last_pixel(self.colours))
        return len(self._fills) - 1

    def set_last_fill(self, value: torch.Tensor) -> None:
        self.colours[..., -1] = value
        self._fills[-1] = self._last_pixel(self.colours)

    def pixel_of(self, step: Any, fill: object) -> int:
        """Return a colour to fill a PIL image with, as a native pixel."""
        return self._last_pixel(self._padded(step, fill))

    def chain(self) -> Chain:
        result = self.form
        if not (result.is_pil or result.is_tensor):
            raise NotNativeError(f"it gives {result}")
        table = None
        if result.is_tensor:
            entries = self.colours.as_subclass(torch.Tensor).reshape(result.channels, -1)
            if result.dtype == torch.bfloat16:  # NumPy lacks that type.
                entries = entries.view(torch.int16)
            table = entries.contiguous().numpy()
        elif result.channels == 1:  # A grey PIL image is made from bytes, and not from pixels.
            table = result.planes(self.colours)[0]
        normalisation = self.normalisation or [(0, 1)] * result.channels
        converts = self._converts or result.is_pil != self.source.is_pil
        native = _native.Chain(
            Step.sequence(self.steps),
            self._fills,
            table,
            normalisation,
            self.takes_floats,
            converts,
        )
        return Chain(
            native,
            self.source,
            result,
            scales_floats=self.source.has_floats and not self.takes_floats,
            has_fixed_sizes=self.has_fixed_sizes,
            draws_from_python=self.draws_from_python,
            only_moves=self.only_moves,
        )

    def _padded(self, step: Any, fill: object) -> Any:
        if isinstance(fill, dict):
            # Version 2 looks a fill up by the image's class, which the first step may change.
            if self.source.is_pil_subclass and set(fill) != {"others"}:
                raise NotNativeError("its fill depends on the class of the image")
            fill = dict(fill)
        pad = sys.modules[V2 if is_v2(step) else V1].Pad([0, 0, 1, 0], 0 if fill is None else fill)
        return pad(self.colours)

    def _last_pixel(self, colours: Any) -> int:
        form = self.form
        if not form.has_bytes:
            return 0
        red, green, blue = np.resize(form.planes(colours)[:, 0, -1], 3).tolist()
        return int(red | green << 8 | blue << 16)


def fill_of(step: Any) -> object:
    return private(step, "fill") if is_v2(step) else step.fill


def threshold_of(probability: float, or_equal: bool = False) -> float:
    """Return the bound below which a draw passes torch's comparison with a probability. torch first
    rounds the probability to a float of 32 bits."""
    rounded = float(np.float32(probability))
    return float(np.nextafter(rounded, np.inf)) if or_equal else rounded


def filter_of(step: Any) -> _native.Filter:
    name = getattr(step.interpolation, "value", step.interpolation)
    by_pillows_number = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
    name = "nearest" if name == "nearest-exact" else by_pillows_number.get(name, name)
    if name not in _native.Filter.__members__:
        raise NotNativeError(f"its interpolation is {name}")
    return _native.Filter.__members__[name]
