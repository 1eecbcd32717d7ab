"""The public ``fuse``."""

import reprlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from torchfedshard.images._deferred import Deferred
from torchfedshard.images._runner import StepRunner, loaded, takes_files
from torchfedshard.images._settings import Watch
from torchfedshard.images._steps import translator_of
from torchfedshard.images._torchvision import TransformHolder, is_choice, is_sequence, parts_of

_SECONDS_BETWEEN_BUILDS = 0.25
_PLAIN_TENSOR = torch.empty(0, device="cpu")
_wants_real_steps = ContextVar("wants_real_steps", default=False)


def fuse(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Return a faster transform with the same results.

    Consecutive torchvision steps that it knows, of version 1 or 2, become one native call. Any
    other step runs unchanged between two such calls. The pixels are equal to those of
    ``transform``, and the same random numbers of torch, NumPy and Python are used up. It works in
    any dataset and under any loader, and can be pickled. Its ``repr`` says which steps are native.

    If the first step is one of torchvision's, other than ``Lambda``, the result also takes the path
    or the bytes of an image file. It reads them as ``Image.open(...).convert("RGB")`` does, but
    decodes only that part of a JPEG which the steps need.

    ``transform`` is not copied, so later changes to it take effect. Its attributes, such as
    ``transforms``, can be read and set through the result.

    Args:
        transform: A ``Compose``, a single step or any other function.

    Raises:
        TypeError: ``transform`` is not callable.

    Examples:
        >>> from torchvision import transforms as T
        >>> fuse(T.Compose([T.RandomResizedCrop(224), T.GaussianBlur(3), T.ToTensor()]))
        fuse(
            RandomResizedCrop: native
            GaussianBlur: not native, as it is unknown
            ToTensor: native
        )
    """
    if not callable(transform):
        raise TypeError(f"transform must be a function, not {reprlib.repr(transform)}")
    return transform if isinstance(transform, Fused) else Fused(transform)


def is_worth_fusing(transform: object) -> bool:
    """Return whether this is a known step, or holds one."""
    if is_sequence(transform) or is_choice(transform):
        return any(map(is_worth_fusing, parts_of(transform)))
    return translator_of(transform) is not None


def unwrapped(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Return the transform that ``fuse`` was given, or any other as it is."""
    return transform.__wrapped__ if isinstance(transform, Fused) else transform


@contextmanager
def real_steps_only() -> Iterator[None]:
    """Make fused transforms run their real steps within the block, so that hooks see each step."""
    token = _wants_real_steps.set(True)
    try:
        yield
    finally:
        _wants_real_steps.reset(token)


class Fused(TransformHolder):
    """What ``fuse`` returns. ``ends_transform`` says that no further step gets its results."""

    _built: tuple[StepRunner, Watch, float] | None
    """The runner, what notices that it is outdated, and when it was built."""
    _ends_transform: bool

    def __init__(self, transform: Callable[..., Any], *, ends_transform: bool = True) -> None:
        vars(self).update(__wrapped__=transform, _built=None, _ends_transform=ends_transform)

    def __call__(self, image: Any, *others: Any, **keywords: Any) -> Any:
        if others or keywords:
            return self.__wrapped__(image, *others, **keywords)
        # On another default device, the real steps draw from its generator. Asking for the device
        # is slow, but it can only have been set if some mode of torch is active.
        if has_torch_function_unary(_PLAIN_TENSOR) and torch.get_default_device().type != "cpu":
            return self._by_real_steps(image)
        if _wants_real_steps.get():
            return self._by_real_steps(image)
        built = self._built
        if built is not None and not built[1].has_changed():
            return built[0].apply(image)
        # Building takes as long as many images. So a transform that keeps changing is built only
        # now and then, and its real steps run in between.
        if built is not None and time.monotonic() < built[2] + _SECONDS_BETWEEN_BUILDS:
            return self._by_real_steps(image)
        return self.runner().apply(image)

    def _by_real_steps(self, image: object) -> object:
        must_load = isinstance(image, Deferred) or takes_files(self.__wrapped__)
        return self.__wrapped__(loaded(image) if must_load else image)

    def runner(self) -> StepRunner:
        """Return the runner of the transform as it is now."""
        built = self._built
        if built is None or built[1].has_changed():
            watch = Watch([self.__wrapped__])
            runner = StepRunner([self.__wrapped__], self._ends_transform)
            built = vars(self)["_built"] = runner, watch, time.monotonic()
        return built[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return Fused, (self.__wrapped__,)

    def __repr__(self) -> str:
        lines = [
            f"    {name}: not native, as {reason}" if reason else f"    {name}: native"
            for name, reason in self.runner().verdicts()
        ]
        return "\n".join(["fuse(", *lines, ")"])
