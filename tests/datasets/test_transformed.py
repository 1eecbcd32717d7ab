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
