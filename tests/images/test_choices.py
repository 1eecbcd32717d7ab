"""Choices and the automatic augmentations draw and do what the real ones do."""

import pytest
import torch
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode


@pytest.mark.parametrize("container", [list, torch.nn.ModuleList])
def test_random_apply(v, container, compare, noise):
    steps = [v.Pad(3, 50), v.ColorJitter(0.4, 0.4), v.Resize(11)]
    transform = v.Compose([v.RandomApply(container(steps), 0.6), v.RandomCrop(9), v.PILToTensor()])
    compare(transform, noise(20, 30), seeds=10)


@pytest.mark.parametrize("weights", [None, [5, 0.5, 2]])
def test_random_choice(v, weights, compare, noise):
    nested = v.Compose([v.RandomApply([v.RandomInvert()]), v.CenterCrop(30)])
    choice = v.RandomChoice([v.RandomRotation(30), nested, v.Pad(1, 3)], weights)
    results = compare(v.Compose([choice, v.RandomVerticalFlip()]), noise(20, 25), seeds=30)
    assert len({result.size for result in results}) == 3


@pytest.mark.parametrize("name", ["RandomApply", "RandomChoice", "RandomOrder"])
def test_a_choice_with_an_unknown_step(v, name, compare, noise):
    choice = getattr(v, name)([v.ColorJitter(0.5), v.GaussianBlur(3), v.RandomCrop(9)])
    compare(choice, noise(20, 25), seeds=8, native=False)


def test_a_branch_that_changes_the_mode(v, compare, noise):
    transform = v.Compose([v.RandomApply([v.Grayscale()]), v.PILToTensor()])
    results = compare(transform, noise(5, 6), seeds=8, native=False)
    assert {len(result) for result in results} == {1, 3}


def test_a_branch_that_raises_does_so_for_the_same_draws(v, compare, noise):
    choice = v.RandomChoice([v.RandomCrop(40), v.RandomHorizontalFlip()])
    transform = v.Compose([v.RandomCrop(20), choice])
    assert 0 < compare(transform, noise(30, 30), seeds=12, native=False).count(ValueError) < 12


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_ops": 3, "magnitude": 30, "fill": 128},
        {"magnitude": 0, "num_magnitude_bins": 7, "interpolation": InterpolationMode.BILINEAR},
    ],
)
def test_rand_augment(v, options, compare, noise):
    compare(v.RandAugment(**options), noise(32, 32), noise(41, 27, "L", 30, 200), seeds=40)


@pytest.mark.parametrize("interpolation", [InterpolationMode.NEAREST, InterpolationMode.BILINEAR])
def test_trivial_augment(v, interpolation, compare, noise):
    step = v.TrivialAugmentWide(interpolation=interpolation, fill=(1, 2, 3))
    compare(step, noise(45, 50, low=20, high=220), seeds=200)


@pytest.mark.parametrize("policy", AutoAugmentPolicy)
def test_auto_augment(v, policy, compare, noise):
    compare(v.AutoAugment(policy), noise(32, 40, low=20, high=220), seeds=120)


def test_a_shift_that_torch_may_round_either_way(v, compare, noise):
    # The greatest shift is 150 / 331 of the side, so here each shift is about a whole number.
    compare(v.RandAugment(magnitude=7), noise(8, 331), seeds=30, native=False)
