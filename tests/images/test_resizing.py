"""Resizing gives Pillow's pixels."""

import random

import pytest
from torchvision.transforms import InterpolationMode, v2

FILTERS = ["nearest", "nearest-exact", "bilinear", "bicubic", "lanczos"]
every_filter = pytest.mark.parametrize("interpolation", list(map(InterpolationMode, FILTERS)))


@every_filter
@pytest.mark.parametrize("size", [(1, 1), (7, 15), (16, 17), (45, 33)])
def test_any_size_to_any_size(size, interpolation, compare, noise, simd_level):
    rng = random.Random(size[1])
    sizes = [(rng.randint(1, 90), rng.randint(1, 90)) for _ in range(25)]
    images = [noise(*each) for each in (*sizes, size, (size[0], 50), (50, size[1]), (300, 410))]
    compare(v2.Resize(size, interpolation), *images, noise(31, 47, "L"), seeds=1)


@pytest.mark.parametrize(("size", "max_size"), [(20, None), ([21], None), (20, 27)])
def test_the_shorter_side(v, size, max_size, compare, noise):
    images = [noise(*each) for each in ((20, 50), (50, 20), (33, 33), (37, 61), (9, 7))]
    compare(v.Resize(size, max_size=max_size), *images, seeds=1)


def test_only_the_longer_side(compare, noise):
    compare(v2.Resize(None, max_size=30), noise(20, 50), noise(17, 7), seeds=1)


@every_filter
def test_a_crop_after_a_resize_takes_the_same_pixels(v, interpolation, compare, noise):
    flips = [v.RandomHorizontalFlip(), v.RandomVerticalFlip()]
    steps = [v.Resize(60, interpolation), *flips, v.RandomCrop(41), v.Resize(30), v.CenterCrop(19)]
    compare(v.Compose(steps), noise(100, 140), noise(150, 60), noise(20, 25), seeds=5)


@pytest.mark.parametrize(
    ("scale", "ratio"), [((0.08, 1), (3 / 4, 4 / 3)), ((0.9, 1), (2, 3)), ((1, 1), (0.2, 0.4))]
)
def test_random_resized_crop(v, scale, ratio, compare, noise):
    images = noise(75, 100), noise(90, 20), noise(10, 80, "L"), noise(3, 3)
    compare(v.RandomResizedCrop((32, 24), scale, ratio), *images, seeds=12)


def test_a_side_that_torch_may_round_either_way(v, compare, noise):
    share = 20.5**2 / 40**2
    compare(v.RandomResizedCrop(16, (share, share), (1, 1 + 1e-6)), noise(40, 40), seeds=30)


def test_a_very_thin_image(v, compare, noise):
    compare(v.Resize((20, 9)), noise(700, 3), noise(3, 700), native=False)


def test_a_size_of_nothing_raises_as_the_real_step(v, compare, noise):
    assert compare(v.Resize(8, max_size=9), noise(2, 90), seeds=1, native=False) == [ValueError]
