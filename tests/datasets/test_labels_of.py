"""labels_of gives what the dataset returns, and reads no sample where it need not."""

from collections import namedtuple
from pathlib import Path

import datasets as hf
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import datasets

import torchfedshard as tfs
from torchfedshard import labels_of
from torchfedshard.datasets import _labels_of

X, Y = np.arange(12.0).reshape(6, 2), np.array([3, 1, 4, 1, 5, 9])
RECORDS = Path(__file__).parent / "mindrecord" / "c_multi" / "part.mindrecord0"
VISION = ["MNIST", "QMNIST", "CIFAR10", "SVHN", "ImageFolder"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def returned(dataset, key=1):
    return [np.asarray(dataset[index][key]).tolist() for index in range(len(dataset))]


def never_called(*_):
    raise AssertionError("a sample was read")


@pytest.fixture
def without_reading(monkeypatch):
    monkeypatch.setattr(_labels_of, "reader_of", never_called)


@pytest.mark.parametrize("target_transform", [None, lambda label: label % 3])
@pytest.mark.parametrize("name", VISION)
def test_torchvision_labels_come_without_loading_an_image(vision, name, target_transform):
    expected = returned(vision(name, target_transform=target_transform))
    labels = labels_of(vision(name, transform=never_called, target_transform=target_transform))
    np.testing.assert_array_equal(labels, np.array(expected, np.int64), strict=True)


def test_only_the_attribute_that_the_dataset_reads_counts(vision):
    folder, svhn = vision("ImageFolder"), vision("SVHN")
    folder.samples = folder.samples[::-2]  # Its targets are now out of date.
    svhn.targets = [0] * 30
    for dataset in (folder, svhn, vision("QMNIST", compat=False)):
        assert labels_of(dataset).tolist() == returned(dataset)


def test_subclasses_and_wrappers_are_read(vision):
    class Parity(datasets.MNIST):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, label % 2

    class Forwarding:
        def __init__(self, dataset):
            self.dataset = dataset

        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def __len__(self):
            return len(self.dataset)

        def __getitem__(self, index):
            return None, self.dataset[index][1] + 100

    class ByBatch(TensorDataset):
        def __getitems__(self, indices):
            return [(None, -index) for index in indices]

    mnist = vision("MNIST")
    assert labels_of(vision(Parity)).tolist() == (mnist.targets % 2).tolist()
    assert labels_of(Forwarding(mnist)).tolist() == (mnist.targets + 100).tolist()
    assert labels_of(Forwarding(tfs.ArrayDataset((X, Y)))).tolist() == (Y + 100).tolist()
    assert labels_of(ByBatch(torch.ones(3), torch.ones(3))).tolist() == [0, -1, -2]


def test_a_target_transform_sees_only_the_subset(vision):
    dataset = vision("MNIST", target_transform={3: "three", 7: "seven"}.__getitem__)
    subset = Subset(dataset, np.flatnonzero(np.isin(dataset.targets, [3, 7])))
    assert labels_of(subset).tolist() == returned(subset)


@pytest.mark.usefixtures("without_reading")
def test_random_nests_of_every_kind(vision):
    rng = np.random.default_rng(0)
    leaves = [
        vision("MNIST"),
        vision("ImageFolder", target_transform=lambda label: -label),
        TensorDataset(torch.tensor(X), torch.tensor(Y, dtype=torch.uint8)),
        tfs.ArrayDataset({"x": X, "Label": Y + 20}),
        hf.Dataset.from_dict({"x": X, "label": Y + 40}).shuffle(0),
    ]

    def nest(depth):
        if depth == 0:
            return leaves[rng.integers(len(leaves))]
        whole = ConcatDataset([nest(depth - 1) for _ in range(rng.integers(1, 4))])
        size = rng.integers(12) if len(whole) else 0
        return Subset(whole, rng.integers(-len(whole), len(whole) or 1, size).tolist())

    def label(sample):
        return int(sample[1] if isinstance(sample, tuple) else list(sample.values())[1])

    for _ in range(40):
        dataset = nest(rng.integers(4))
        expected = np.array([label(dataset[index]) for index in range(len(dataset))], np.int64)
        np.testing.assert_array_equal(labels_of(dataset), expected, strict=True)


@pytest.mark.usefixtures("without_reading")
def test_columns_of_arrays():
    tensors = TensorDataset(torch.tensor(X), torch.ones(6).bfloat16(), torch.tensor(Y)[:, None])
    assert labels_of(tensors, -1).tolist() == labels_of(tensors, 2).tolist() == Y.tolist()
    np.testing.assert_array_equal(labels_of(tensors, 1), np.ones(6), strict=True)
    named = tfs.ArrayDataset(namedtuple("Named", "target x site")(Y, X, list("aabbcc")))
    assert labels_of(tfs.PaddedDataset(named)).tolist() == Y.tolist()
    assert labels_of(named, "site").tolist() == list("aabbcc")
    assert labels_of(named, "x").tolist() == X.tolist()
    labels_of(named)[:] = 0
    assert Y[0] == 3


def test_a_batch_transform_is_applied():
    dataset = tfs.ArrayDataset((np.arange(200),), batch_transform=lambda b: (b[0], b[0] % 7))
    assert labels_of(dataset).tolist() == [index % 7 for index in range(200)]


def test_hugging_face_datasets(monkeypatch):
    table = hf.Dataset.from_dict({"text": list("abcdef"), "label": Y, "tags": [[0, 1]] * 6})
    shifted = table.with_transform(lambda batch: {"y": [label + 1 for label in batch["label"]]})
    assert labels_of(Subset(shifted, [5, 0])).tolist() == [10, 4]
    monkeypatch.setattr(_labels_of, "reader_of", never_called)
    for dataset in (table, table.select([4, 2, 2]), table.shuffle(0).with_format("torch")):
        for column, key in ((None, "label"), ("text", "text"), ("tags", "tags")):
            assert labels_of(dataset, column).tolist() == returned(dataset, key)
    with pytest.raises(TypeError, match=r"dict of \['train'\]"):
        labels_of(hf.DatasetDict(train=table))
    with pytest.raises(TypeError, match="map-style"):
        labels_of(table.to_iterable_dataset())
    with pytest.raises(ValueError, match="None at row 1"):
        labels_of(hf.Dataset.from_dict({"label": [1, None]}))


@pytest.mark.usefixtures("without_reading")
def test_mindrecord_datasets():
    ids = returned(tfs.MindRecordDataset(RECORDS), "id")
    dataset = tfs.MindRecordDataset(RECORDS, ["note"])
    assert labels_of(Subset(dataset, [47, 3]), "id").tolist() == [ids[47], ids[3]]
    with pytest.raises(ValueError, match="say which with column="):
        labels_of(dataset)


def test_progress_shows_only_when_reading_takes_long(capsys, monkeypatch):
    pairs = [(None, label) for label in range(100)]
    labels_of(pairs)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_labels_of, "_QUIET_SECONDS", 0)
    labels_of(pairs)
    assert "100/100" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dataset", "column", "error", "message"),
    [
        (iter([]), None, TypeError, "map-style"),
        (Y, None, TypeError, "must be a tuple or dict that holds its label"),
        ([(0, 1)], 1.5, TypeError, "column must be"),
        ([(0, 1)], 2, ValueError, "column is 2, but the dataset's columns are 0, 1"),
        ([(0, 1, 2)], None, ValueError, "say which with column="),
        ([{"label": 0, "y": 1}], None, ValueError, "say which with column="),
        ([{"a": 0}], "b", ValueError, "column is 'b', but the dataset's columns are 'a'"),
        ([(0, [1]), (0, [1, 2])], None, ValueError, "from 1 to 2 values"),
        (ConcatDataset([[(0, 1)], [(0, "a")]]), None, ValueError, "mixes types"),
        (Subset([(0, 1)], [1]), None, ValueError, "index 1, but its dataset has 1 samples"),
    ],
)
def test_refusals(dataset, column, error, message):
    with pytest.raises(error, match=message):
        labels_of(dataset, column)
