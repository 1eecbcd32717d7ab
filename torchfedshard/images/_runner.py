"""Runs steps one after another: each run of known ones as a chain, and the others as they are."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard._native import NotNativeError
from torchfedshard.images._builder import Builder
from torchfedshard.images._chain import Chain
from torchfedshard.images._compile import Run, first_run
from torchfedshard.images._deferred import Deferred
from torchfedshard.images._files import as_file
from torchfedshard.images._forms import ImageForm, form_key
from torchfedshard.images._steps import translate
from torchfedshard.images._torchvision import (
    V1,
    Transform,
    flattened,
    has_hook,
    is_choice,
    is_one_of,
    name_of,
    parts_of,
)


class Verdict(NamedTuple):
    """How one step runs."""

    name: str
    reason: str
    """Why it is not native, or empty if it is."""


class StepRunner:
    """The steps of ``transforms`` as they are now. A real step may return anything, so the runs are
    found as the images arrive. ``ends_transform`` says that no further step gets the result."""

    def __init__(self, transforms: Iterable[Transform], ends_transform: bool = True) -> None:
        self.steps = list(flattened(transforms))
        self._ends_transform = ends_transform
        self._takes_files = bool(self.steps) and takes_files(self.steps[0])
        self._real_steps = list(map(_with_fused_parts, self.steps))
        self._runs: list[dict[tuple[Any, ...], Run]] = [{} for _ in self.steps]

    def apply(self, image: Any) -> Any:
        at, end = 0, len(self._runs)
        key = form_key(image)
        if key[1] is None:  # It is no image, but may stand for one.
            image, at = self._begin(image)
            key = form_key(image)
        while at < end:
            length, chain, _ = self._runs[at].get(key) or self._run_from(at, ImageForm(*key))
            if chain is None:
                image = self._real_steps[at](image)
            else:
                try:
                    image = chain.apply(image)
                except NotNativeError:
                    chain = None
                if chain is None:  # Outside the handler, so that an error is the real step's alone.
                    for step in self.steps[at : at + length]:
                        image = step(image)
            if (at := at + length) < end:
                key = form_key(image)
        return image

    def _begin(self, value: object) -> tuple[object, int]:
        """Run the first chain on a file or a ``Deferred``, or load it. Return the image and the
        number of steps that have run. Any other value is returned as it is."""
        if not isinstance(deferred := value, Deferred):
            if not self._takes_files or (file := as_file(value)) is None:
                return value, 0
            deferred = file
        length, chain, _ = self._run_from(0, deferred.form) if self.steps else Run(0, None)
        if chain is not None:
            with suppress(NotNativeError):
                return chain.apply(deferred), length
        return deferred.load(), 0

    def as_one_chain(self, form: ImageForm) -> Chain | None:
        """Return the chain that does all the steps on an image of this form, if there is one."""
        if not self.steps:
            return Builder(form, translate).chain() if form.is_native else None
        length, chain, _ = self._run_from(0, form)
        return chain if length == len(self.steps) else None

    def _run_from(self, at: int, form: ImageForm) -> Run:
        """Return the run that begins with step number ``at``, for an image of this form."""
        if (run := self._runs[at].get(form)) is None:
            run = self._runs[at][form] = first_run(self.steps[at:], form, self._ends_transform)
        return run

    def verdicts(self, form: ImageForm | None = None) -> list[Verdict]:
        """Return how each step runs on an image of this form. Without one, go by the images that
        have come so far. A real step that has not run yet is taken to keep its image's form."""
        verdicts: list[Verdict] = []
        while (at := len(verdicts)) < len(self.steps):
            if self._runs[at] and (at > 0 or form is None):
                form = ImageForm(*next(reversed(self._runs[at])))
            form = form or self._likely_form()
            length, chain, reason = first_run(self.steps[at:], form, self._ends_transform)
            verdicts += [Verdict(name_of(step), reason) for step in self.steps[at : at + length]]
            form = form if chain is None else chain.result
        return verdicts

    def _likely_form(self) -> ImageForm:
        """Return the usual form of image on which the first run is longest."""
        forms = [
            ImageForm.pil("RGB"),
            ImageForm.pil("L"),
            ImageForm(np.ndarray, np.dtype(np.uint8), (3,)),
            ImageForm(torch.Tensor, torch.uint8, (3,)),
            ImageForm(torch.Tensor, torch.float32, (3,)),
        ]
        runs = {form: first_run(self.steps, form, self._ends_transform) for form in forms}
        return max(forms, key=lambda form: runs[form].length if runs[form].chain else 0)


def takes_files(transform: Transform) -> bool:
    """Return whether a path or bytes are read as an image. They are if the first step is one of
    torchvision's, which has no other use for them. The user's own function may have one."""
    first = next(flattened([transform]), None)
    return type(first).__module__.startswith(V1) and not is_one_of(first, "Lambda")


def loaded(value: object) -> object:
    """Return the image that a path, bytes or a ``Deferred`` stand for, or else ``value``."""
    deferred = value if isinstance(value, Deferred) else as_file(value)
    return value if deferred is None else deferred.load()


def _with_fused_parts(step: Transform) -> Transform:
    """Return what runs where ``step`` is not native. A choice can still have native parts."""
    if not is_choice(step) or has_hook(step):
        return step
    choice = copy.copy(step)
    vars(choice)["transforms"] = [
        StepRunner([part], ends_transform=False).apply for part in parts_of(step)
    ]
    return choice
