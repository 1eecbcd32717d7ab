"""Padding, cropping, flipping and erasing, on every kind of image."""

import itertools

import numpy as np
import pytest
import torch
from torchvision.transforms import functional, v2


def as_kinds(image):
    return image, functional.pil_to_tensor(image), functional.to_tensor(image)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_modes(v, mode, compare, noise, simd_level):
    step = v.RandomCrop((23, 26), (1, 2, 3, 0), True, 9, mode)
    compare(step, *as_kinds(noise(16, 18)), *as_kinds(noise(30, 40, "L")))


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_only_pil_mirrors_more_than_the_image(v, mode, compare, noise):
    step = v.Pad((20, 3, 5, 11), padding_mode=mode)
    compare(step, noise(1, 1), noise(2, 3), noise(4, 7), noise(11, 20), seeds=1)
    tensors = [torch.ones(3, *sides) for sides in ((4, 7), (11, 20), (12, 21))]
    assert isinstance(compare(step, *tensors, seeds=1, native=False)[0], type)


def test_center_crop_rounds_and_pads_as_the_real_one(v, compare, noise):
    images = [noise(16 + more, 17 - more) for more in range(-5, 8)]
    compare(v.CenterCrop((16, 17)), *itertools.chain(*map(as_kinds, images)), seeds=1)


def test_a_crop_that_is_too_large_raises_after_the_same_draws(v, compare, noise):
    transform = v.Compose([v.RandomHorizontalFlip(), v.RandomCrop(20)])
    results = compare(transform, noise(25, 25), noise(19, 25), seeds=1, native=False)
    assert results[1] is ValueError


def test_fills_and_erasings_cover_one_another_in_order(v, compare, noise, simd_level):
    steps = [v.Pad(2, 1), v.RandomErasing(0.9, value=(4, 5, 6)), v.Pad((3, 0), 2)]
    steps += [v.Pad(4, padding_mode="reflect"), v.RandomHorizontalFlip(), v.RandomErasing(value=8)]
    compare(v.Compose([*steps, v.Pad((0, 1), 3)]), *as_kinds(noise(9, 12))[1:], seeds=10)
    steps += [v.ToPILImage(), v.ColorJitter(contrast=0.5)]
    compare(v.Compose(steps), as_kinds(noise(9, 12))[1], seeds=10)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [5, 11, 40])
def test_any_layout_in_memory(dtype, width, compare, simd_level):
    planes = torch.randint(256, (3, 5, width), dtype=torch.uint8)
    layouts = [planes[:1].expand(3, -1, -1), planes.repeat(1, 2, 2)[:, ::2, ::2]]
    for order in itertools.permutations(range(3)):
        layouts.append(planes.permute(order).contiguous().permute(*np.argsort(order)))
    steps = [v2.Pad((1, 0), 7), v2.RandomHorizontalFlip(), v2.ToDtype(dtype, scale=True)]
    compare(v2.Compose(steps), *layouts)
    compare(v2.Compose([v2.ToPILImage(), v2.RandomInvert(), v2.ToImage(), *steps]), *layouts)
    compare(v2.Compose(steps[:2]), *(each / 3 for each in layouts))
