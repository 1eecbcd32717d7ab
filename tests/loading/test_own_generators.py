"""The transforms of Albumentations and MONAI, which keep generators of their own."""

import os
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision.transforms import Compose, RandomApply

import torchfedshard as tfs

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise its import asks PyPI for a newer release.
A = pytest.importorskip("albumentations")
monai = pytest.importorskip("monai")

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

IMAGE = np.linspace(0.3, 0.6, 16, dtype=np.float32).reshape(4, 4, 1)


def brightness(**options):
    return A.Compose([A.RandomBrightnessContrast(p=1)], **options)


def intensity():
    return monai.transforms.Compose([monai.transforms.RandShiftIntensity(1, prob=1)])


class Images:
    """Eight equal images, as Albumentations' manual writes a dataset."""

    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(image=IMAGE)["image"]


class Adapter:
    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __call__(self, image):
        return self.pipeline(image=image)["image"]


class Pairs(Images):
    def __init__(self, first, second):
        self.views = [first, second]

    def __getitem__(self, index):
        return [view(image=IMAGE)["image"] for view in self.views]


DATASETS = {
    "albumentations": lambda: Images(brightness()),
    "albumentations with a seed": lambda: Images(brightness(seed=137)),
    "one step in a subset": lambda: Subset(Images(A.RandomBrightnessContrast(p=1)), range(8)),
    "behind an adapter": lambda: tfs.TransformedDataset([IMAGE] * 8, Adapter(brightness())),
    "deep in a fused transform": lambda: tfs.TransformedDataset(
        [IMAGE] * 8, tfs.fuse(Compose([RandomApply([Adapter(brightness())], p=1)]))
    ),
    "monai": lambda: monai.data.Dataset([IMAGE] * 8, intensity()),
    "monai's random dataset": lambda: monai.data.ArrayDataset([IMAGE] * 8, intensity()),
}


def read(batches):
    return [image.flatten()[:2].tolist() for batch in batches for image in batch]


@pytest.mark.parametrize("name", DATASETS)
def test_every_read_draws_anew_and_resumes_exactly_with_any_workers(name):
    loader = tfs.ShardLoader(DATASETS[name](), 2, num_workers=2)
    batches = loader.forever()
    seen = read(islice(batches, 5))
    resumed = tfs.ShardLoader(DATASETS[name](), 2)
    resumed.load_state_dict(loader.state_dict())
    rest = read(islice(batches, 7))
    assert len(set(map(tuple, seen + rest))) == 24
    assert read(islice(resumed.forever(), 7)) == rest


def test_the_steps_of_a_pipeline_draw_independently():
    flips = A.Compose([A.HorizontalFlip(), A.VerticalFlip()])
    seen = read(islice(tfs.ShardLoader(Images(flips), 2, seed=0).forever(), 30))
    assert len(set(map(tuple, seen))) == 4


@pytest.mark.parametrize("seed", [None, 5])
def test_two_pipelines_draw_alike_only_if_the_user_has_seeded_them_alike(seed):
    for first, second in tfs.ShardLoader(Pairs(brightness(seed=seed), brightness(seed=seed)), 2):
        assert torch.equal(first, second) == (seed is not None)
