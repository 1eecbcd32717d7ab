"""Steps that decide which other steps run, and the automatic augmentations built from them."""

import math
from typing import Any, NamedTuple

from torchfedshard._native import Adjustment, NotNativeError, Step
from torchfedshard.images._builder import NO_STEP, Builder, threshold_of
from torchfedshard.images._steps.colour import require_blending
from torchfedshard.images._steps.geometry import sampling_of
from torchfedshard.images._torchvision import is_one_of, is_v2, parts_of, private

_ENHANCEMENTS = {
    "Brightness": Adjustment.brightness,
    "Color": Adjustment.saturation,
    "Contrast": Adjustment.contrast,
    "Sharpness": Adjustment.sharpness,
}
_OTHER_ADJUSTMENTS = {
    "AutoContrast": Adjustment.autocontrast,
    "Equalize": Adjustment.equalize,
    "Invert": Adjustment.invert,
    "Posterize": Adjustment.posterize,
    "Solarize": Adjustment.solarize,
}
_POLICY_BINS = 10
"""The number of magnitudes among which the policies of ``AutoAugment`` pick."""
_LARGE_SIDE = 2**20


def sequence(builder: Builder, step: Any) -> Step:
    """A ``Compose`` within a choice. Any other has been replaced by its steps."""
    return builder.branch(list(parts_of(step)))


def random_apply(builder: Builder, step: Any) -> Step:
    threshold = threshold_of(step.p, or_equal=not is_v2(step))
    return Step.sometimes(threshold, sequence(builder, step), None)


def random_choice(builder: Builder, step: Any) -> Step:
    branches = [builder.branch([part]) for part in parts_of(step)]
    builder.draws_from_python |= not is_v2(step)
    weights = [1] * len(branches) if step.p is None else step.p
    return Step.weighted(branches, weights, not is_v2(step))


def rand_augment(builder: Builder, step: Any) -> Step:
    space = _Space(builder, step, step.num_magnitude_bins)
    one = Step.one_of([space.with_drawn_sign(name, step.magnitude) for name in space.operations])
    return Step.sequence([one] * step.num_ops)


def trivial_augment(builder: Builder, step: Any) -> Step:
    space = _Space(builder, step, step.num_magnitude_bins)

    def with_drawn_magnitude(name: str) -> Step:
        if not (magnitudes := space.operations[name].magnitudes):
            return space.with_drawn_sign(name, None)
        return Step.one_of([space.with_drawn_sign(name, at) for at in range(len(magnitudes))])

    return Step.one_of(list(map(with_drawn_magnitude, space.operations)))


def auto_augment(builder: Builder, step: Any) -> Step:
    space = _Space(builder, step, _POLICY_BINS)

    def sub_policy(entries: list[tuple[str, float, int | None]]) -> Step:
        chosen = [(threshold_of(p, or_equal=True), name, at) for name, p, at in entries]
        if is_v2(step):
            return Step.sequence(
                [Step.sometimes(p, space.with_drawn_sign(name, at), None) for p, name, at in chosen]
            )
        return Step.sub_policy([(p, *space.with_both_signs(name, at)) for p, name, at in chosen])

    policies = private(step, "policies") if is_v2(step) else step.policies
    return Step.one_of(list(map(sub_policy, policies)))


class _Operation(NamedTuple):
    magnitudes: list[float]
    """Empty if it takes none."""
    is_signed: bool
    is_share: bool
    """Whether the magnitudes are shares of the image's size."""


class _Space:
    """The operations of an automatic augmentation, with the magnitudes of torchvision's tables."""

    def __init__(self, builder: Builder, step: Any, num_bins: int) -> None:
        require_blending(builder)
        self._sampling, self._is_v2 = sampling_of(builder, step), is_v2(step)
        small, large = (_magnitudes(step, num_bins, side) for side in (1, _LARGE_SIDE))
        self.operations: dict[str, _Operation] = {}
        for name, (magnitudes, is_signed) in large.items():
            if is_share := magnitudes != small[name][0]:
                magnitudes = [magnitude / _LARGE_SIDE for magnitude in magnitudes]
            self.operations[name] = _Operation(magnitudes, is_signed, is_share)

    def with_both_signs(self, name: str, at: int | None) -> tuple[Step, Step]:
        """Return the operation with its magnitude number ``at``, negated and as it is."""
        magnitudes, is_signed, _ = self.operations[name]
        magnitude = magnitudes[at] if magnitudes and at is not None else 0.0
        positive = self._step(name, magnitude)
        return self._step(name, -magnitude) if is_signed else positive, positive

    def with_drawn_sign(self, name: str, at: int | None) -> Step:
        negative, positive = self.with_both_signs(name, at)
        if not self.operations[name].is_signed:
            return positive
        if self._is_v2:
            return Step.sometimes(threshold_of(0.5, or_equal=True), negative, positive)
        return Step.one_of([positive, negative])

    def _step(self, name: str, magnitude: float) -> Step:
        def along_its_axis(amount: float) -> tuple[float, float]:
            return (amount, 0) if name.endswith("X") else (0, amount)

        is_share = self.operations[name].is_share
        if name in ("TranslateX", "TranslateY"):
            return Step.translate(along_its_axis(magnitude), is_share, self._sampling)
        if is_share:
            raise NotNativeError(f"the magnitude of its {name} depends on the size of the image")
        if name in ("ShearX", "ShearY"):
            return Step.shear(along_its_axis(math.degrees(math.atan(magnitude))), self._sampling)
        if name == "Rotate":
            return Step.rotate(magnitude, self._sampling)
        if name in _ENHANCEMENTS:
            return Step.adjust(_ENHANCEMENTS[name], 1 + magnitude)
        if name == "Solarize" and self._is_v2:
            magnitude *= 255
        return NO_STEP if name == "Identity" else Step.adjust(_OTHER_ADJUSTMENTS[name], magnitude)


def _magnitudes(step: Any, num_bins: int, side: int) -> dict[str, tuple[list[float], bool]]:
    """Return each operation's magnitudes for a square image, and whether they get a random sign."""
    if is_v2(step):
        entries = private(step, "AUGMENTATION_SPACE").items()
        table = {name: (make(num_bins, side, side), signed) for name, (make, signed) in entries}
    elif is_one_of(step, "TrivialAugmentWide"):
        table = private(step, "augmentation_space")(num_bins)
    else:
        table = private(step, "augmentation_space")(num_bins, (side, side))
    return {
        name: (values.tolist() if values is not None and values.ndim else [], signed)
        for name, (values, signed) in table.items()
    }


STEPS = {
    "AutoAugment": auto_augment,
    "RandAugment": rand_augment,
    "RandomApply": random_apply,
    "RandomChoice": random_choice,
    "TrivialAugmentWide": trivial_augment,
}
