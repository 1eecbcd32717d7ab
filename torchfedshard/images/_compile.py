"""Finds the longest run of steps that can be one chain, and builds it."""

from itertools import takewhile
from typing import NamedTuple

import torch

from torchfedshard._native import NotNativeError
from torchfedshard.images._builder import Builder
from torchfedshard.images._chain import Chain
from torchfedshard.images._check import check
from torchfedshard.images._forms import ImageForm
from torchfedshard.images._settings import key_of
from torchfedshard.images._steps import conversions, translate, translator_of
from torchfedshard.images._torchvision import Transform, is_choice, is_one_of, is_sequence, parts_of

UNKNOWN = "it is unknown"
_MAX_KEPT = 512


class Run(NamedTuple):
    """The first ``length`` of some steps as a chain, or one real step and why it is not native."""

    length: int
    chain: Chain | None
    reason: str = ""


_runs: dict[tuple[ImageForm, str, bool], Run] = {}
_checked: set[tuple[ImageForm, str]] = set()


def first_run(steps: list[Transform], source: ImageForm, ends_transform: bool) -> Run:
    """Return how to begin ``steps`` on an image of the form ``source``. ``ends_transform`` says
    that no further step will get their result."""
    if torch.get_default_dtype() != torch.float32:
        return Run(1, None, "torch's default dtype is not float32")
    known = list(takewhile(translator_of, steps))
    if not known:
        return Run(1, None, UNKNOWN)
    ends_transform &= len(known) == len(steps)
    key = source, key_of(known), ends_transform
    if (run := _runs.get(key)) is None:
        if len(_runs) >= _MAX_KEPT:
            _runs.clear()
            _checked.clear()
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            run = _runs[key] = _longest_run(known, source, ends_transform)
    return run


def _longest_run(steps: list[Transform], source: ImageForm, ends_transform: bool) -> Run:
    # The last bits of torch's results can depend on the strides of the input. So a chain may hand a
    # tensor to a real step only if the real steps would have made it contiguous too.
    length, reason = 0, "a step that is not native follows, and must get the same strides"
    count = 1
    try:
        builder = Builder(source, translate)
        checked_from, converted_by = source, list[Transform]()
        for count, step in enumerate(steps, 1):
            builder.add(step)
            _check_with_parts(checked_from, converted_by, step)
            if builder.form.is_pil:
                checked_from, converted_by = builder.form, []
            elif is_one_of(step, *conversions.STEPS):
                converted_by.append(step)
            if builder.has_real_strides or (ends_transform and count == len(steps)):
                length = count
    except Exception as error:
        # If the step itself is wrong, it raises again as a real step, for the user's own image.
        if count == 1:
            reason = str(error) if isinstance(error, NotNativeError) else f"it raised {error!r}"
    if length == 0:
        return Run(1, None, reason)
    builder = Builder(source, translate)
    for step in steps[:length]:
        builder.add(step)
    return Run(length, builder.chain())


def _check_with_parts(source: ImageForm, converted_by: list[Transform], step: Transform) -> None:
    key = source, key_of([*converted_by, step])
    if key in _checked:
        return
    if is_choice(step) or is_sequence(step):
        for part in parts_of(step):
            _check_with_parts(source, converted_by, part)
    check(source, converted_by, step)
    _checked.add(key)
