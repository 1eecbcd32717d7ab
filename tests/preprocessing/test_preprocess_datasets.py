"""preprocess on real datasets: their own labels, and pixels that are scaled once."""

import datasets as hf
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, transforms
from torchvision.transforms import v2

import torchfedshard as tfs

TO_TENSOR = transforms.ToTensor()
NORMALISE = transforms.Compose([TO_TENSOR, transforms.Normalize(0.5, 0.5)])

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def run(tmp_path):
    def run(dataset, **options):
        options |= {"partitioner": lambda y: tfs.partition.iid(y, 2), "cache_dir": tmp_path}
        return tfs.preprocess(dataset, dataset, **options)

    return run


def assert_holds(data, reference):
    """``reference`` returns what ``data.test`` should."""
    items, labels = zip(*(reference[index] for index in range(len(reference))), strict=True)
    torch.testing.assert_close(data.test[:][0], torch.stack(items), rtol=0, atol=1e-7)
    assert data.test[:][1].tolist() == list(map(int, labels))


def subclass(change):
    class Changed(datasets.MNIST):
        def __getitem__(self, index):
            return change(super().__getitem__, index)

    return Changed


Parity = subclass(lambda read, index: (read(index)[0], read(index)[1] % 2))


@pytest.mark.parametrize("transform", [None, TO_TENSOR])
@pytest.mark.parametrize("name", ["MNIST", "QMNIST", "CIFAR10", "SVHN", "ImageFolder", Parity])
def test_labels_are_what_the_dataset_returns_and_pixels_are_scaled_once(
    run, vision, name, transform
):
    options = {"target_transform": lambda label: label // 3}
    dataset = vision(name, transform=transform, **options)
    reference = vision(name, transform=TO_TENSOR, **options)
    assert_holds(run(dataset), reference)
    assert_holds(run(Subset(dataset, [7, -1, 2])), Subset(reference, [7, -1, 2]))


def test_whatever_scales_the_pixels_they_are_not_scaled_again(run, vision):
    steps = [v2.ToImage(), v2.Resize(8), v2.ToDtype(torch.float32, scale=True)]
    folder = vision("ImageFolder", transform=v2.Compose(steps))
    joined = ConcatDataset([vision("MNIST", transform=TO_TENSOR)] * 2)
    pixels = vision("MNIST").data[:, None], torch.arange(30)
    arrays = tfs.ArrayDataset(pixels, batch_transform=lambda batch: (batch[0] / 255, batch[1]))
    for dataset in (folder, joined, arrays):
        for options in ({}, {"value_range": (0, 1)}, {"value_range": None}):
            assert_holds(run(dataset, **options), dataset)


def test_a_transform_that_resizes_or_normalises_is_applied(run, vision):
    with_index = subclass(lambda read, index: (*read(index), index))
    inline = subclass(lambda read, index: (NORMALISE(read(index)[0]), read(index)[1] % 2))
    small = transforms.Compose([transforms.Resize(8), TO_TENSOR])
    positive = transforms.Compose([TO_TENSOR, transforms.Normalize(0, 0.3)])
    for dataset, like in (
        *((vision("MNIST", transform=steps),) * 2 for steps in (NORMALISE, small, positive)),
        (vision("CIFAR10", transform=transforms.Resize(8)), vision("CIFAR10", transform=small)),
        (vision(with_index, transform=NORMALISE), vision("MNIST", transform=NORMALISE)),
        (vision(inline), vision(Parity, transform=NORMALISE)),
    ):
        assert_holds(run(dataset), like)


def test_a_random_transform_is_refused(run, vision):
    own = np.random.default_rng(0)
    seldom = subclass(lambda read, index: (index == 5 and torch.rand(1), read(index))[1])
    for dataset in (
        vision("MNIST", transform=transforms.RandomHorizontalFlip(0.01)),
        vision("ImageFolder", transform=lambda image: np.asarray(image) * own.random()),
        vision(seldom),
    ):
        with pytest.raises(ValueError, match=r"reading train draws.*TransformedDataset"):
            run(dataset)


def test_a_subclass_that_changes_or_reorders_its_images_is_read(run, vision):
    rotated = subclass(lambda read, index: (read(index)[0].rot90(1, (1, 2)), read(index)[1]))
    backwards = subclass(lambda read, index: read(29 - index))
    cropped = transforms.Compose([transforms.CenterCrop(8), TO_TENSOR])
    for dataset in (vision(rotated, transform=TO_TENSOR), vision(backwards, transform=cropped)):
        assert_holds(run(dataset), dataset)


def test_qmnists_full_labels_give_the_digit(run, vision):
    assert_holds(run(vision("QMNIST", compat=False)), vision("QMNIST", transform=TO_TENSOR))


def test_hugging_face_datasets(run, vision):
    images, labels = zip(*vision("CIFAR10"), strict=True)
    table = hf.Dataset.from_dict({"id": range(30), "img": list(images), "label": labels})
    reference = vision("CIFAR10", transform=TO_TENSOR)
    scaled = table.with_transform(lambda batch: batch | {"img": list(map(TO_TENSOR, batch["img"]))})
    for dataset in (table, table.with_format("torch"), table.with_format("numpy"), scaled):
        assert_holds(run(dataset), reference)
    assert_holds(run(table.select([9, 3, 5])), Subset(reference, [9, 3, 5]))
    with pytest.raises(ValueError, match=r"train has the columns \['id', 'img', 'fine'\]"):
        run(table.rename_column("label", "fine"))


def test_an_empty_subset_is_an_empty_split(vision):
    folder = vision("ImageFolder")
    options = {"partitioner": lambda y: tfs.partition.iid(y, 2), "use_cache": False}
    data = tfs.preprocess(folder, Subset(folder, np.arange(0)), **options)
    assert data.test.data[0].shape == (0, 3, 32, 32)
