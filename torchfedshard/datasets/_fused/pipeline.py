"""The transforms on the way from one leaf, as one chain, watched for changes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torchfedshard._core.arrays import Array
from torchfedshard._native import NotNativeError
from torchfedshard.images._chain import Chain
from torchfedshard.images._draws import seeded_draws
from torchfedshard.images._forms import ImageForm
from torchfedshard.images._runner import StepRunner
from torchfedshard.images._settings import Watch

_MAX_BUILT = 256
NOT_ONE_CHAIN = "its transform is not one run of native steps"


class NotFusedError(Exception):
    """The ordinary path must be taken. The message says why."""


class Holder(Protocol):
    """A dataset with a transform."""

    @property
    def transform(self) -> object: ...


class Pipeline:
    """The transforms of ``holders``, from the innermost outwards, for images of one form."""

    def __init__(self, holders: Sequence[Holder], form: ImageForm) -> None:
        self._holders = holders
        self._settings = self._current_settings()
        transforms = self._settings[0]
        # Chains are kept, since each client's loader would spend several batches' time on one.
        key = form, *map(id, transforms)
        if (built := _built.get(key)) is None or built.watch.has_changed():
            if len(_built) >= _MAX_BUILT:
                _built.clear()
            built = _built[key] = _build(transforms, form)
        self._watch, self.chain = built.watch, built.chain

    def result_shape(self, planes: Array) -> tuple[int, ...]:
        """Return the shape of a result for an image like this one."""
        try:
            result = self.chain.native.run(planes, seeded_draws(0))
        except NotNativeError:
            raise NotFusedError("its transform does not fit the size of its images") from None
        return (planes if result is None else result).shape

    def check_unchanged(self) -> None:
        if self._watch.has_changed() or self._current_settings() != self._settings:
            raise NotFusedError("the transform has changed")

    def _current_settings(self) -> tuple[list[object], list[object]]:
        transforms, columns = [], []
        for holder in self._holders:
            transforms.append(holder.transform)
            columns.append(vars(holder).get("column"))
        return transforms, columns


class _Built(NamedTuple):
    transforms: list[object]
    """The transforms are held so that no other object can get their ids, which are in the key."""
    watch: Watch
    chain: Chain


_built: dict[tuple[object, ...], _Built] = {}


def _build(transforms: list[object], form: ImageForm) -> _Built:
    steps = [transform for transform in transforms if callable(transform)]
    watch, chain = Watch(steps), StepRunner(steps).as_one_chain(form)
    if chain is None or chain.scales_floats:
        raise NotFusedError(NOT_ONE_CHAIN)
    if not chain.result.is_tensor:
        raise NotFusedError("its transform does not end in a tensor")
    return _Built(transforms, watch, chain)
