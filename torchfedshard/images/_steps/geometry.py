"""Rotations and other affine maps of PIL images."""

from typing import Any

from torchfedshard._native import Sampling, Step
from torchfedshard.images._builder import Builder, fill_of, filter_of
from torchfedshard.images._torchvision import is_v2


def random_rotation(builder: Builder, step: Any) -> Step:
    return Step.random_rotation(step.degrees, step.expand, step.center, sampling_of(builder, step))


def random_affine(builder: Builder, step: Any) -> Step:
    bounds = step.shear or []
    shears = [bounds[at : at + 2] for at in range(0, len(bounds), 2)]
    sampling = sampling_of(builder, step)
    return Step.random_affine(
        step.degrees, step.translate, step.scale, shears, step.center, sampling
    )


def sampling_of(builder: Builder, step: Any) -> Sampling:
    builder.require_pil()
    builder.has_fixed_sizes = False  # How far the map reaches depends on the draws.
    return Sampling(filter_of(step), builder.pixel_of(step, fill_of(step)), is_v2(step))


STEPS = {"RandomAffine": random_affine, "RandomRotation": random_rotation}
