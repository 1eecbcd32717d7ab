"""Translates torchvision's steps, v1 and v2, into the kernel's."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.datasets._fused.form import Form, NotFusedError

_REMAP, _CROP, _FLIP, _ERASE, _HINT = range(5)
_STEP_NUMBERS = 7
_ROWS, _COLUMNS = _AXES = (0, 1)
_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"


class Program(NamedTuple):
    """A transform as ``csrc/kernels/augment.h`` describes it."""

    steps: Array
    maps: IntArray
    table: Array
    dtype: torch.dtype
    shape: tuple[int, ...]
    """That of a finished image."""


def walk(transform: Any) -> Iterator[Any]:
    """Yield a transform and all that it holds, in the order in which they run."""
    kind = type(transform)
    if not (is_container(transform) or (_is_torchvisions(kind) and kind.__name__ in _STEPS)):
        name = getattr(transform, "__name__", kind.__name__)
        raise NotFusedError(f"the transform has the unknown step {name}")
    if any(map(vars(transform).get, ("forward", "_forward_hooks", "_forward_pre_hooks"))):
        raise NotFusedError(f"the step {kind.__name__} has a hook")
    yield transform
    if is_container(transform):
        for part in transform if kind is torch.nn.Sequential else transform.transforms:
            yield from walk(part)


def is_container(transform: Any) -> bool:
    kind = type(transform)
    return kind is torch.nn.Sequential or (kind.__name__ == "Compose" and _is_torchvisions(kind))


def translate(steps: list[Any], form: Form) -> Program:
    """Return the program for these steps. A step that is wrong raises as it does on an image."""
    if torch.get_default_dtype() != torch.float32:
        raise NotFusedError("torch's default dtype is not float32, so it draws differently")
    builder = _Builder(form)
    for step in steps:
        name = type(step).__name__
        # Such a step returns a plain tensor only if it fires, and later steps may go by the type.
        if not _is_v2(step) and "Flip" in name and _is_tv_tensor(builder.colours):
            raise NotFusedError(f"{name} of v1 follows ToImage of v2")
        _STEPS[name](builder, step)
    return builder.program()


class _Builder:
    """No value is computed here. One row of all 256 bytes goes through the real steps, and
    each fill is added to it as a pixel. That row ends as the table."""

    def __init__(self, form: Form) -> None:
        self.channels, *self.sides = form.planes_shape()
        self.colours = form.image(np.tile(np.arange(256, dtype=np.uint8), (self.channels, 1, 1)))
        self.last_entry = 255
        self.normalisation: tuple[Any, Any] = (0, 1)
        self.steps: list[list[float]] = []
        self.maps: list[int] = []

    def program(self) -> Program:
        if not isinstance(self.colours, torch.Tensor):
            raise NotFusedError("the transform does not end in a tensor")
        table = self.colours.as_subclass(torch.Tensor)
        if table.numel() != self.channels * (self.last_entry + 1) or table.requires_grad:
            raise NotFusedError("a step does more than change each pixel's value")
        dtype, shape = table.dtype, (*table.shape[:-2], *self.sides)
        table = table.reshape(self.channels, -1).contiguous()
        table = table.view(torch.int16) if dtype == torch.bfloat16 else table  # NumPy lacks it.
        for hint in zip(
            *(_by_channel(it, self.channels) for it in self.normalisation), strict=True
        ):
            self._add(_HINT, *hint)
        steps = np.array(self.steps, np.float64)
        return Program(steps, np.array(self.maps, np.int64), table.numpy(), dtype, shape)

    def convert(self, step: Any) -> None:
        had_floats = _has_floats(self.colours)
        self.colours = step(self.colours)
        if had_floats and not _has_floats(self.colours):  # It is undefined where they overflow.
            raise NotFusedError(f"{type(step).__name__} turns floats into integers")

    def normalize(self, step: Any) -> None:
        self.convert(step)
        self.normalisation = step.mean, step.std

    def flip(self, step: Any) -> None:
        self._add(_FLIP, _ROWS if "Vertical" in type(step).__name__ else _COLUMNS, step.p)

    def pad(self, step: Any) -> None:
        self._pad(step, _margins(step.padding), step.padding_mode, _fill_of(step))

    def center_crop(self, step: Any) -> None:
        missing = [max(0, size - side) for size, side in zip(step.size, self.sides, strict=True)]
        self._pad(step, [(each // 2, (each + 1) // 2) for each in missing], "constant", 0)
        for axis, size in enumerate(step.size):
            self._remap(axis, round((self.sides[axis] - size) / 2) + np.arange(size))

    def random_crop(self, step: Any) -> None:
        def pad(margins: Any) -> None:
            self._pad(step, margins, step.padding_mode, _fill_of(step))

        def missing(margins: Any) -> Any:
            lacking = np.subtract(step.size, self.sides) - np.sum(margins, axis=1, dtype=np.int64)
            return np.maximum(lacking[:, None], [0, 0]) * bool(step.pad_if_needed)

        if _is_v2(step):  # It pads once, and keeps its padding as left, right, top and bottom.
            margins = np.reshape(step.padding or [0] * 4, (2, 2))[::-1]
            pad(margins + missing(margins))
        else:
            pad(_margins(0 if step.padding is None else step.padding))
            pad(missing(_margins(0)))
        draws = [size != side for size, side in zip(step.size, self.sides, strict=True)]
        for axis, size in enumerate(step.size):
            if draws[axis] if _is_v2(step) else any(draws):
                self._add(_CROP, axis, size)
                self.sides[axis] = size

    def erase(self, step: Any) -> None:
        if step.value is None or isinstance(step.value, str):
            raise NotFusedError("RandomErasing fills with noise")
        if getattr(self.colours, "ndim", 0) != 3:
            raise NotFusedError("RandomErasing does not get a tensor with channels")
        self._add_fill(step, 0)
        self.colours[..., -1] = torch.tensor(step.value, dtype=torch.float32).reshape(-1, 1)
        log_ratio = vars(step)["_log_ratio"] if _is_v2(step) else torch.tensor(step.ratio).log()
        self._add(_ERASE, self.last_entry, step.p, *step.scale, *log_ratio.tolist())

    def _pad(self, step: Any, margins: Any, mode: Any, fill: Any) -> None:
        if np.min(margins) < 0:
            raise NotFusedError(f"{type(step).__name__} has a negative padding")
        if mode == "constant" and np.any(margins):
            self._add_fill(step, fill)
        for axis in _AXES:
            places, (before, after) = np.arange(self.sides[axis]), margins[axis]
            if mode == "constant":
                padded = np.pad(places, (before, after), constant_values=(~0, ~places[-1]))
            else:
                padded = np.pad(places, (before, after), mode)
            self._remap(axis, padded)

    def _add_fill(self, step: Any, fill: Any) -> None:
        pad = sys.modules[_V2 if _is_v2(step) else _V1].Pad([0, 0, 1, 0], fill)
        self.colours = pad(self.colours)
        self.last_entry += 1

    def _remap(self, axis: int, places: Array) -> None:
        if len(places) != self.sides[axis]:
            self._add(_REMAP, axis, len(places), self.last_entry)
            self.maps += places.tolist()
            self.sides[axis] = len(places)

    def _add(self, *numbers: float) -> None:
        self.steps.append([*numbers, *[0] * (_STEP_NUMBERS - len(numbers))])


_CONVERSIONS = (
    *("ConvertImageDtype", "PILToTensor", "ToDtype", "ToImage", "ToPILImage"),
    *("ToPureTensor", "ToTensor"),
)
_STEPS: dict[str, Callable[[_Builder, Any], None]] = {
    "CenterCrop": _Builder.center_crop,
    "Normalize": _Builder.normalize,
    "Pad": _Builder.pad,
    "RandomCrop": _Builder.random_crop,
    "RandomErasing": _Builder.erase,
    "RandomHorizontalFlip": _Builder.flip,
    "RandomVerticalFlip": _Builder.flip,
    **dict.fromkeys(_CONVERSIONS, _Builder.convert),
}


def _is_torchvisions(kind: type) -> bool:
    return kind.__module__.startswith(_V1)


def _is_v2(step: Any) -> bool:
    return type(step).__module__.startswith(_V2)


def _is_tv_tensor(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and type(image) is not torch.Tensor


def _has_floats(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and image.is_floating_point()


def _by_channel(values: Any, channels: int) -> Array:
    return np.resize(torch.as_tensor(values, dtype=torch.float32).numpy(), channels)


def _fill_of(step: Any) -> Any:
    return vars(step)["_fill"] if _is_v2(step) else step.fill


def _margins(padding: Any) -> list[tuple[int, int]]:
    """Return what torchvision's ``padding`` adds before and after the rows, and the columns."""
    left, top, right, bottom = np.resize(padding, 4).tolist()
    return [(top, bottom), (left, right)]
