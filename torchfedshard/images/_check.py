"""Compares a native step with the installed torchvision and Pillow, without using up any draws."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._core.arrays import Array
from torchfedshard._native import NotNativeError
from torchfedshard.images._builder import Builder
from torchfedshard.images._chain import Chain
from torchfedshard.images._draws import DrawFunctions, OwnGenerator, seeded_draws
from torchfedshard.images._forms import ImageForm
from torchfedshard.images._steps import translate
from torchfedshard.images._torchvision import Transform, is_one_of

_FIRST_SIZES = ((9, 14), (37, 21))
_MAX_SIDE = 2048
_NOISE_BYTES = 10_007
"""A prime, so that no two rows of an image are alike."""


def check(source: ImageForm, conversions: list[Transform], step: Transform) -> None:
    """Raise ``NotNativeError`` unless the native step gives the real one's result, and draws what
    it draws. The step gets images of the form ``source``, after ``conversions``."""
    if isinstance(vars(step).get("p"), int | float):
        step = copy.copy(step)
        vars(step)["p"] = 0.75  # A step that rarely fires would hardly be compared.
    steps, builder = [*conversions, step], Builder(source, translate)
    for each in steps:
        builder.add(each)
    has_many_operations = is_one_of(step, "AutoAugment", "RandAugment", "TrivialAugmentWide")
    comparison = _Comparison(builder.chain(), steps, 20 if has_many_operations else 2)
    for size in _FIRST_SIZES:
        height, width = comparison.on_size_from(*size)
    # These shrink on one axis much more than on the other, which decides the order of a resize.
    comparison.on_size_from(2 * height + 3, width + 1)
    comparison.on_size_from(height + 1, 2 * width + 3)


class _Comparison:
    def __init__(self, chain: Chain, steps: list[Transform], num_trials: int) -> None:
        self._chain, self._steps, self._num_trials = chain, steps, num_trials
        self._noise = (_native.uniforms(_NOISE_BYTES, 0) * 256).astype(np.uint8)
        self._seed = 0

    def on_size_from(self, height: int, width: int) -> tuple[int, int]:
        """Compare on noise of this size, doubled until the chain takes it. Return the size that
        a result has."""
        while True:
            planes = np.resize(self._noise, (self._chain.source.channels, height, width))
            try:
                self._chain.run(self._chain.source.image(planes), seeded_draws(0))
                break
            except NotNativeError:
                if min(height, width) > _MAX_SIDE:
                    raise
                height, width = 2 * height, 2 * width
        for trial in range(self._num_trials):
            # Noise that spans all bytes would hide what stretches the contrast.
            result = self._on(planes // 2 + 40 if trial % 2 else planes)
        return (result.height, result.width) if self._chain.result.is_pil else result.shape[-2:]

    def _on(self, planes: Array) -> Any:
        self._seed += 1
        ours, theirs = (torch.Generator().manual_seed(self._seed) for _ in range(2))
        real = self._chain.source.image(planes)
        with OwnGenerator(theirs), _python_seeded(self._seed, self._chain.draws_from_python):
            for step in self._steps:
                real = step(real)
        by_torch = _native.TorchDraws(DrawFunctions(ours, random.Random(self._seed)))
        for draws in (by_torch, seeded_draws(self._seed)):
            if not _are_equal(self._chain.run(self._chain.source.image(planes), draws), real):
                raise NotNativeError("the installed version gives other pixels")
        if not torch.equal(ours.get_state(), theirs.get_state()):
            raise NotNativeError("the installed version draws in another way")
        return real


@contextmanager
def _python_seeded(seed: int, is_needed: bool) -> Iterator[None]:
    """Seed Python's global generator, which version 1 of ``RandomChoice`` uses, and put it back."""
    if not is_needed:
        yield
        return
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def _are_equal(ours: Any, real: Any) -> bool:
    if ImageForm.of(ours) != ImageForm.of(real):
        return False
    if isinstance(ours, torch.Tensor):
        return torch.equal(ours, real)
    return (ours.size, ours.tobytes()) == (real.size, real.tobytes())
