"""The transforms on the way from one leaf, as one chain, watched for changes."""

from collections.abc import Sequence
from typing import Protocol

from torchfedshard._core.arrays import Array
from torchfedshard._native import NotNativeError
from torchfedshard.images._chain import Chain
from torchfedshard.images._draws import seeded_draws
from torchfedshard.images._forms import Form
from torchfedshard.images._program import Program
from torchfedshard.images._settings import Watch

NOT_ONE_CHAIN = "its transform is not one run of native steps"


class NotFusedError(Exception):
    """The ordinary path must be taken. The message says why."""


class Holder(Protocol):
    """A dataset with a transform."""

    @property
    def transform(self) -> object: ...


class Pipeline:
    """The transforms of ``holders``, from the innermost outwards, for images of one form."""

    def __init__(self, holders: Sequence[Holder], form: Form) -> None:
        self._holders = holders
        self._settings = self._current_settings()
        transforms = [transform for transform, _ in self._settings if callable(transform)]
        self._watch, chain = Watch(transforms), Program(transforms).as_one_chain(form)
        if chain is None or chain.scales_floats:
            raise NotFusedError(NOT_ONE_CHAIN)
        if not chain.result.is_tensor:
            raise NotFusedError("its transform does not end in a tensor")
        self.chain: Chain = chain

    def result_shape(self, planes: Array) -> tuple[int, ...]:
        """Return the shape of a result for an image like this one."""
        try:
            return self.chain.native.run(planes, seeded_draws(0)).shape
        except NotNativeError:
            raise NotFusedError("its transform does not fit the size of its images") from None

    def check_unchanged(self) -> None:
        if self._watch.has_changed() or self._current_settings() != self._settings:
            raise NotFusedError("the transform has changed")

    def _current_settings(self) -> list[tuple[object, object]]:
        return [(holder.transform, vars(holder).get("column")) for holder in self._holders]
