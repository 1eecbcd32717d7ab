"""Adjustments of colour give Pillow's pixels."""

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as v1


@pytest.fixture(scope="module")
def all_colours():
    words = np.arange(2**24, dtype="<u4")
    return Image.frombytes("RGB", (4096, 4096), words, "raw", "RGBX")


@pytest.mark.parametrize(
    "step",
    [
        v1.ColorJitter(hue=(0.001, 0.001)),
        v1.ColorJitter(hue=(-0.3, -0.3)),
        v1.ColorJitter(saturation=(1.3, 1.3)),
        v1.Grayscale(),
    ],
    ids=str,
)
def test_all_colours(step, compare, all_colours):
    compare(step, all_colours, seeds=1)


def test_color_jitter(v, compare, noise, simd_level):
    images = noise(64, 67), noise(1, 1), noise(21, 5, "L"), noise(9, 30, high=3)
    compare(v.ColorJitter(0.9, 1.5, 0.8, 0.5), *images, seeds=8)


@pytest.mark.parametrize("options", [{}, {"brightness": 0.4}, {"contrast": (0, 0), "hue": 0.1}])
def test_color_jitter_draws_only_what_it_uses(v, options, compare, noise):
    compare(v.ColorJitter(**options), noise(8, 9))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[("RandomSolarize", [threshold]) for threshold in (0, 100.5, 128, 256)],
        *[("RandomPosterize", [bits]) for bits in (1, 5, 8)],
        *[("RandomAdjustSharpness", [factor]) for factor in (0, 0.37, 1.9)],
        *[(f"Random{name}", []) for name in ("Invert", "Autocontrast", "Equalize", "Grayscale")],
    ],
)
def test_adjustments(v, name, arguments, compare, noise, simd_level):
    flat, dull = noise(20, 20, low=7, high=8), noise(50, 41, low=60, high=131)
    images = noise(30, 70), flat, dull, noise(2, 40), noise(40, 1), noise(33, 18, "L", 9, 99)
    step = getattr(v, name)(*arguments, p=0.8)
    compare(step, *images, seeds=2)
    compare(
        v.Compose([v.CenterCrop((29, 31)), step]), dull
    )  # Its rows then have gaps between them.


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("channels", [1, 3])
def test_grayscale_sets_the_channels_of_later_steps(v, mode, channels, compare, noise):
    steps = [v.Pad(2, 200), v.Grayscale(channels), v.Pad(1, (1, 2, 3)[:channels]), v.PILToTensor()]
    compare(v.Compose(steps), noise(9, 20, mode))


def test_bits_that_pillow_refuses_raise_only_when_the_step_fires(v, compare, noise):
    results = compare(v.RandomPosterize(9), noise(4, 4), seeds=8, native=False)
    assert 0 < sum(isinstance(result, type) for result in results) < 8
