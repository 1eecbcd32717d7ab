"""``TransformedDataset``, on the ordinary path."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import torchfedshard as tfs

Pair = namedtuple("Pair", "x y")


def negated(value):
    return -value


@pytest.mark.parametrize(
    ("sample", "column", "wanted"),
    [
        ((1, 2), None, (-1, 2)),
        ((1, 2), -1, (1, -2)),
        (Pair(1, 2), None, Pair(-1, 2)),
        (Pair(1, 2), "y", Pair(1, -2)),
        ([1, 2], 1, [1, -2]),
        ({"x": 1, "y": 2}, "y", {"x": 1, "y": -2}),
        (3, None, -3),
    ],
)
def test_what_the_transform_gets(sample, column, wanted):
    stored = repr(sample)
    got = tfs.TransformedDataset([sample], negated, column)[0]
    assert (got, type(got), repr(sample)) == (wanted, type(wanted), stored)


def test_dicts_and_lists_go_whole():
    assert list(tfs.TransformedDataset([{"x": 1}, [5, 6]], len)) == [1, 2]


@pytest.mark.parametrize(("sample", "column"), [((1, 2), 2), ({"x": 1}, "y"), (3, 0), ((1,), "x")])
def test_an_absent_column_is_named(sample, column):
    with pytest.raises(ValueError, match=f"column is {column!r}"):
        tfs.TransformedDataset([sample], negated, column)[0]


def test_bad_arguments():
    with pytest.raises(TypeError, match="transform must be a function"):
        tfs.TransformedDataset([1], None)
    with pytest.raises(TypeError, match="map-style"):
        tfs.TransformedDataset(iter([1]), negated)
    with pytest.raises(TypeError, match="index must be an integer"):
        tfs.TransformedDataset(tfs.ArrayDataset(np.arange(4)), negated)[:2]


@pytest.mark.parametrize("loader", [DataLoader, tfs.ShardLoader])
def test_each_sample_has_its_own_draw(loader):
    arrays = tfs.ArrayDataset((torch.zeros(8), torch.arange(8)))
    noisy = tfs.TransformedDataset(arrays, lambda x: x + torch.rand(()))
    [(x, y)] = loader(Subset(noisy, range(8)), 8, shuffle=False)
    assert (len(x.unique()), y.tolist()) == (8, list(range(8)))


def test_labels_are_read_without_the_transform_unless_it_gets_them():
    arrays = tfs.ArrayDataset({"x": np.zeros(3), "label": np.array([4, 5, 6])})
    assert tfs.labels_of(tfs.TransformedDataset(arrays, pytest.fail, "x")).tolist() == [4, 5, 6]
    assert tfs.labels_of(tfs.TransformedDataset(arrays, negated, "label")).tolist() == [-4, -5, -6]
    whole = tfs.TransformedDataset(arrays, lambda sample: {"label": sample["label"] + 1})
    assert tfs.labels_of(whole).tolist() == [5, 6, 7]


def pairs_of_image_and_mask(as_mask):
    images = torch.rand(100, 1, 4, 4)
    return [(image, as_mask(image[0] > 0.5), 7) for image in images]


@pytest.mark.parametrize("make", [DataLoader, tfs.ShardLoader])
def test_an_image_and_its_mask_go_through_one_call(make):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision.tv_tensors import Mask

    plain = pairs_of_image_and_mask(lambda mask: mask)
    named = [dict(zip(("image", "mask", "label"), sample, strict=True)) for sample in plain]
    for samples, (image, mask, label) in ((plain, (0, 1, 2)), (named, ("image", "mask", "label"))):
        marked = tfs.TransformedDataset(samples, Mask, column=mask)
        dataset = tfs.TransformedDataset(marked, v2.RandomHorizontalFlip(), column=(image, mask))
        (batch,) = make(dataset, 100, shuffle=False)
        assert (batch[image][:, 0] > 0.5).equal(batch[mask])
        num_flipped = sum(
            not each.equal(it[0]) for each, it in zip(batch[image], plain, strict=True)
        )
        assert 20 < num_flipped < 80
        assert tfs.labels_of(dataset, label).tolist() == [7] * 100


def test_a_mask_that_would_stay_behind_is_refused():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision.tv_tensors import Mask

    flip, marked = v2.RandomHorizontalFlip(), pairs_of_image_and_mask(Mask)
    with pytest.raises(ValueError, match=r"is a Mask.*column=\(0, 1\).*or column=0"):
        tfs.TransformedDataset(marked, flip)[0]
    assert tfs.TransformedDataset(marked, torch.neg, column=0)[0][0].equal(-marked[0][0])
    with pytest.raises(ValueError, match=r"column 1 is a plain tensor.*tv_tensors.Mask"):
        tfs.TransformedDataset(pairs_of_image_and_mask(torch.clone), flip, column=(0, 1))[0]


@pytest.mark.parametrize(
    ("column", "transform", "message"),
    [
        ((0, 1), max, "must return a tuple of 2 items, not 2"),
        ((0, -2), max, "names an item twice"),
        ((0, 5), max, "a sample's columns are"),
        ((), max, "column is empty"),
    ],
)
def test_wrong_columns(column, transform, message):
    with pytest.raises(ValueError, match=message):
        tfs.TransformedDataset([(1, 2)], transform, column=column)[0]
