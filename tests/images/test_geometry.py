"""Rotations and affine maps give Pillow's pixels."""

import pytest
from torchvision.transforms import InterpolationMode, v2

every_filter = pytest.mark.parametrize(
    "interpolation", list(map(InterpolationMode, ["nearest", "bilinear", "bicubic"]))
)


@every_filter
@pytest.mark.parametrize(
    "options", [{}, {"expand": True, "fill": (9, 99, 199)}, {"center": (3, 8)}]
)
def test_random_rotation(v, interpolation, options, compare, noise, simd_level):
    images = noise(32, 32), noise(45, 70), noise(1, 6)
    compare(v.RandomRotation(400, interpolation, **options), *images, seeds=6)


@every_filter
@pytest.mark.parametrize("angle", [0, 45, 90, 180, -90, 360])
@pytest.mark.parametrize("expand", [False, True])
def test_whole_angles(interpolation, angle, expand, compare, noise):
    step = v2.RandomRotation((angle, angle), interpolation, expand, fill=7)
    compare(step, noise(12, 12), noise(9, 14), noise(20, 14, "L"), seeds=1)


@every_filter
@pytest.mark.parametrize(
    "options",
    [
        {"degrees": 0, "translate": (0.3, 0.1)},
        {"degrees": 0, "scale": (0.5, 2), "fill": 130},
        {"degrees": 30, "shear": 20, "center": (0, 40.5)},
        {"degrees": 180, "translate": (0.2, 0.2), "scale": (0.8, 1.2), "shear": (-9, 9, -30, 30)},
    ],
)
def test_random_affine(v, interpolation, options, compare, noise):
    step = v.RandomAffine(interpolation=interpolation, **options)
    compare(step, noise(28, 28, "L"), noise(61, 37), seeds=8)


def test_a_map_that_reaches_very_far_is_left_to_pillow(v, compare, noise):
    step = v.RandomAffine(20, scale=(0.0005, 0.01))
    compare(v.Compose([v.RandomCrop(50), step]), noise(60, 60), seeds=10, native=False)
