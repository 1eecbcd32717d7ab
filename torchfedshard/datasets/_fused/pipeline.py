"""A transform that has been translated and checked, and is watched for changes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.datasets._fused.form import Form, NotFusedError
from torchfedshard.datasets._fused.steps import Program, is_container, translate, walk

Source = tuple["Pipeline", Array]
"""A pipeline, and the planes of the images that go through it."""

ONE_SOURCE = np.empty(0, np.int64)
_NUM_CHECKED, _MAX_PROGRAMS = 8, 256
_NOISE_BYTES = 10_007
"""A prime, so that no two rows of an image are alike."""
_PRIVATE_SETTINGS = ("_fill", "_log_ratio", "_modules", "_forward_hooks", "_forward_pre_hooks")
_programs: dict[tuple[Any, ...], Program | str] = {}
"""By the steps' values, as each client may build its own. A string says why there is none."""


class Pipeline:
    """The transforms of ``holders``, which are datasets, from the innermost outwards."""

    def __init__(self, holders: list[Any], form: Form) -> None:
        self.form, self._holders = form, holders
        self._transforms = list(map(_transform_of, holders))
        parts = [part for each, _ in self._transforms if each is not None for part in walk(each)]
        self._steps = [part for part in parts if not is_container(part)]

        self._arrays: list[Any] = []
        self._attributes = list(map(vars, parts))
        self._copies = [vars(part) | _copied(_settings(part), self._watched) for part in parts]
        self._values = [array.tolist() for array in self._arrays]
        self._default_dtype = torch.get_default_dtype()

        values = _copied(list(map(_settings, self._steps)), lambda it: (it.dtype, it.tolist()))
        key = (form, self._default_dtype, *map(type, self._steps), repr(values))
        if (program := _programs.get(key)) is None:
            if len(_programs) >= _MAX_PROGRAMS:
                _programs.clear()
            program = _programs[key] = self._checked_program()
        if isinstance(program, str):
            raise NotFusedError(program)
        self.program = program

    def source(self, data: Any) -> Source:
        """Pair this with the stored images, unless the transform is no longer what it was."""
        try:
            has_changed = self._attributes != self._copies
        except (RuntimeError, ValueError):  # An array has been replaced by another.
            has_changed = True
        if (
            has_changed
            or list(map(_transform_of, self._holders)) != self._transforms
            or [array.tolist() for array in self._arrays] != self._values
            or torch.get_default_dtype() != self._default_dtype
        ):
            raise NotFusedError("the transform has changed")
        return self, self.form.planes(data)

    def real(self, planes: Array) -> Any:
        """Return what the real steps make of one image."""
        return reduce(lambda image, step: step(image), self._steps, self.form.image(planes))

    def _watched(self, array: Any) -> Any:
        self._arrays.append(array)
        return array

    def _checked_program(self) -> Program | str:
        """Translate the steps, and compare with the real ones on noise."""
        shape, rows = (_NUM_CHECKED, *self.form.planes_shape()), np.arange(_NUM_CHECKED)
        noise = (_native.uniforms(_NOISE_BYTES, 0) * 256).astype(np.uint8)
        sources = [(self, np.resize(noise, shape))]
        try:
            self.program = translate(self._steps, self.form)
            ours = augmented(sources, ONE_SOURCE, rows, [0, _NUM_CHECKED], [0], 1)
            real = _by_real_steps(sources, ONE_SOURCE, rows, 0)
        except NotFusedError as error:
            return str(error)
        except Exception as error:  # The ordinary path raises it, if it is the transform's own.
            return f"trying the transform raised {error!r}"
        forms = [(type(each), each.dtype, each.stride()) for each in (ours, real)]
        if forms[0] != forms[1] or not torch.equal(ours, real):
            return "the transform gives other pixels than the kernel"
        return self.program


def augmented(
    sources: Sequence[Source],
    owners: IntArray,
    rows: IntArray,
    offsets: list[int],
    seeds: list[int],
    threads: int,
) -> torch.Tensor:
    """Return image ``rows[i]`` of source ``owners[i]`` for each ``i``, in batches with a seed."""
    arrays: tuple[Array, ...] = ()
    for pipeline, planes in sources:
        steps, maps, table, dtype, shape = pipeline.program
        arrays += planes, steps, maps, table
    items, in_doubt = _native.augment(arrays, owners, rows, offsets, seeds, threads)
    images = torch.from_numpy(items if len(shape) == 3 else items.reshape(-1, *shape))
    images = images if images.dtype == dtype else images.view(dtype)
    for batch in in_doubt:
        own = slice(offsets[batch], offsets[batch + 1])
        images[own] = _by_real_steps(sources, owners[own], rows[own], seeds[batch])
    return images


def _by_real_steps(
    sources: Sequence[Source], owners: IntArray, rows: IntArray, seed: int
) -> torch.Tensor:
    chosen = [sources[owner] for owner in owners.tolist() or [0] * len(rows)]
    with _OwnGenerator(seed):
        images = [each.real(planes[row]) for (each, planes), row in zip(chosen, rows, strict=True)]
    return torch.stack(images)


class _OwnGenerator(TorchFunctionMode):
    """Gives this thread's draws a generator of their own, since others share the global one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed % 2**32)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.rand, torch.randint, torch.Tensor.uniform_):
            kwargs = {**(kwargs or {}), "generator": self._generator}
        return func(*args, **(kwargs or {}))


def _transform_of(holder: Any) -> tuple[Any, Any]:
    return holder.transform, vars(holder).get("column")


def _settings(step: Any) -> dict[str, Any]:
    items = vars(step).items()
    return {name: it for name, it in items if name[0] != "_" or name in _PRIVATE_SETTINGS}


def _copied(value: Any, for_array: Callable[[Any], Any]) -> Any:
    """Copy nested lists and dicts, with ``for_array(array)`` in the place of each array."""
    if isinstance(value, dict):
        return {key: _copied(item, for_array) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_copied(item, for_array) for item in value])
    return for_array(value) if hasattr(value, "ndim") else value
