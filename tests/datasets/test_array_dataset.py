"""ArrayDataset, alone and under both kinds of loader."""

import copy
import operator
import pickle
import sys
from collections import namedtuple
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import torchfedshard as tfs

X = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
Y = np.arange(10)
WORDS = list("abcdefghij")
Pair = namedtuple("Pair", "x y")

STRUCTURES = {
    "array": X,
    "tensor": torch.from_numpy(X),
    "tuple": (X, torch.from_numpy(Y)),
    "dict": {"x": X, "y": Y, "word": WORDS},
    "namedtuple": Pair(X, Y),
    "nested": ({"x": X, "pair": (Y, np.array(WORDS))}, Y > 4),
    "strings first": (WORDS, Y),
    "only strings": WORDS,
    "layouts": (np.asfortranarray(X), X[::-1, :, ::2], Y.astype(">i2"), torch.ones(3, 10).T),
    "types": (torch.from_numpy(X).bfloat16(), pd.Series(Y), Y.tolist(), X.astype(np.float16)),
}
WRAPPERS = {
    "alone": lambda dataset: dataset,
    "subset": lambda dataset: Subset(dataset, np.array([7, 1, 4, 4, 9])),
    "padded": tfs.PaddedDataset,
    "concatenated": lambda dataset: ConcatDataset([dataset, dataset]),
}


def assert_same(first, second):
    assert type(first) is type(second)
    if isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype
        assert torch.equal(first, second)
    elif isinstance(first, dict):
        assert_same(list(first.items()), list(second.items()))
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        assert first == second


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_both_loaders_give_the_batches_of_single_samples(structure, wrapper):
    dataset = WRAPPERS[wrapper](tfs.ArrayDataset(STRUCTURES[structure]))
    expected = list(DataLoader([dataset[index] for index in range(len(dataset))], 4))
    assert_same(list(DataLoader(dataset, 4)), expected)
    assert_same(list(tfs.make_loader(dataset, 4, train=False)), expected)


def test_it_reads_like_a_tensor_dataset():
    dataset, reference = tfs.ArrayDataset((X, Y)), TensorDataset(torch.tensor(X), torch.tensor(Y))
    for index in (3, -1, np.int32(2), torch.tensor(5), slice(1, 8, 3), [4, -2], torch.arange(3)):
        assert_same(dataset[index], reference[index])
    assert_same(list(dataset), list(reference))
    assert repr(dataset) == "ArrayDataset(10 samples; data[0]: float32 (2, 3), data[1]: int64 ())"
    with pytest.raises(IndexError, match=r"index 10 is outside.*PaddedDataset"):
        dataset[10]
    for index in (1.5, "x", Y > 4, (1, 2)):
        with pytest.raises(TypeError):
            dataset[index]


@pytest.mark.parametrize("width", [0, 1, 7, 1500])
@pytest.mark.parametrize("count", [0, 1, 64, 65, 200])
def test_any_rows_of_any_width(width, count):
    rng = np.random.default_rng(0)
    table, rows = rng.integers(0, 256, (9, width), np.uint8), rng.integers(-9, 9, count * 2)[::2]
    dataset = tfs.ArrayDataset(table)
    np.testing.assert_array_equal(dataset[rows].numpy(), table[rows], strict=True)
    for index in (9, -10, -(2**63)):
        with pytest.raises(IndexError, match=f"index {index} is outside"):
            dataset[[*rows.tolist(), index]]


def test_data_is_what_was_passed_and_batches_are_copies():
    dataset = tfs.ArrayDataset({"x": X})
    dataset[0]["x"].zero_()
    dataset[:]["x"].zero_()
    dataset.data.clear()
    assert dataset.data["x"] is X
    assert X[0, 1, 2] == 5
    assert dataset.batch_transform is None
    with pytest.raises(AttributeError):
        dataset.data = Y


def test_a_batch_is_transformed_whole_and_not_stacked_again():
    made = []

    def transform(batch):
        made.append(batch[0] * 2)
        return {"x": made[-1], "y": batch[1].numpy() + 1}

    dataset = tfs.ArrayDataset((X, Y), batch_transform=transform)
    made.clear()  # The constructor may have tried the transform.
    batches = list(tfs.make_loader(Subset(dataset, range(10)), 4, train=False))
    assert all(batch["x"] is x for batch, x in zip(batches, made, strict=True))
    assert_same(list(DataLoader(dataset, 4)), batches)
    assert_same(dataset[3], {"x": torch.tensor(X[3] * 2), "y": torch.tensor(4)})


@pytest.mark.parametrize("transform", [lambda x: x[1:], lambda x: None, lambda x: (x, 0.5)])
def test_a_transform_must_keep_the_rows(transform):
    with pytest.raises(ValueError, match="batch_transform returned"):
        tfs.ArrayDataset(X, batch_transform=transform)[:4]


def test_a_collate_function_gets_a_working_list():
    def first_batch(data, collate_fn):
        return next(iter(DataLoader(tfs.ArrayDataset(data), 3, collate_fn=collate_fn)))

    def descending(samples):
        assert isinstance(samples, list)
        samples.sort(key=lambda sample: -sample[1])
        return [int(label) for _, label in samples]

    assert first_batch((X, Y), descending) == [2, 1, 0]
    for use in (list, sorted, copy.copy, partial(operator.add, []), lambda s: s[:]):
        assert use(first_batch((Y,), lambda samples: samples)) == [(0,), (1,), (2,)]
    assert len(pickle.loads(pickle.dumps(first_batch((Y,), lambda samples: samples)))) == 3
    assert_same(first_batch(X, torch.stack), torch.tensor(X[:3]))


def test_a_subclass_sees_every_sample():
    class Shifted(tfs.ArrayDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) + 100

    assert next(iter(tfs.make_loader(Shifted(Y), 2, train=False))).tolist() == [100, 101]


def test_a_wrapper_that_forwards_attributes_needs_its_own_getitems_under_torchs_loader():
    class Shifted:
        def __getattr__(self, name):
            return getattr(tfs.ArrayDataset(Y), name)

        def __len__(self):
            return len(Y)

        def __getitem__(self, index):
            return tfs.ArrayDataset(Y)[index] + 100

    assert next(iter(tfs.make_loader(Shifted(), 2, train=False))).tolist() == [100, 101]
    assert next(iter(DataLoader(Shifted(), 2))).tolist() == [100, 101]
    assert next(iter(DataLoader(Subset(Shifted(), [2, 3]), 2))).tolist() == [102, 103]


def test_the_default_device_does_not_matter():
    dataset = tfs.ArrayDataset((X, torch.tensor(Y)))
    with torch.device("meta"):
        assert dataset[[3, 1]][1].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((X, Y[1:]), ValueError, r"data\[1\] has 9 rows, but data\[0\] has 10"),
        ({}, ValueError, "data is empty"),
        ({"x": np.float32(1)}, ValueError, r"data\['x'\] must have one row per sample"),
        ([X, Y], TypeError, "pass a tuple"),
        ([[1], [2, 3]], ValueError, "different lengths"),
        (np.array([None, "a"]), TypeError, "must hold numbers"),
        (np.ma.masked_less(Y, 1), ValueError, "masked"),
        ((Y, torch.eye(10).to_sparse()), TypeError, r"data\[1\] is sparse.*to_dense"),
        (scipy.sparse.csr_matrix(np.eye(3)), TypeError, "is sparse.*toarray"),
        (torch.nested.nested_tensor([[1], [2, 3]], layout=torch.jagged), TypeError, "nested"),
        ("train.npy", TypeError, "must be an array"),
    ],
)
def test_bad_data(data, error, message):
    with pytest.raises(error, match=message):
        tfs.ArrayDataset(data)


BIG = 2**53 + 1


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"id": [1, BIG], "x": [0.5, 1]}),
        pd.DataFrame({"id": np.uint64([1, BIG]), "x": [-1, 1]}),
        pd.Series([None, BIG], dtype="Int64"),
        pa.table({"id": [None, BIG], "x": [0.5, 1]}),
        pa.array([None, BIG]),
        [0.5, BIG],
        [[np.int64(BIG), 0.5]],
    ],
    ids=lambda data: type(data).__name__,
)
def test_an_integer_is_never_rounded(data):
    with pytest.raises(ValueError, match=rf"data\['t'\] has the integer {BIG} beside floats"):
        tfs.ArrayDataset({"t": data})


def test_a_frame_is_a_matrix_and_its_dict_keeps_each_type():
    frame = pd.DataFrame({"id": [1, 2**60], "x": [np.inf, 1e300]})
    assert tfs.ArrayDataset(frame)[1].tolist() == [2**60, 1e300]
    assert tfs.ArrayDataset(dict(frame.assign(id=BIG)))[1]["id"].item() == BIG


def test_an_array_on_disk_is_not_copied_unasked(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"], file["y"] = X, Y
        with pytest.raises(TypeError, match=r"data\['x'\] lies on disk.*np.asarray.*mmap_mode"):
            tfs.ArrayDataset(file)
        dataset = tfs.ArrayDataset((np.asarray(file["x"]), pd.Series(Y), pa.chunked_array([Y])))
    assert dataset[3][1] == 3


def test_a_batch_transform_that_would_share_one_draw_is_refused():
    from torchvision import transforms
    from torchvision.transforms import v2

    images, flip = torch.rand(4, 3, 8, 8), transforms.RandomHorizontalFlip()
    for shared in (
        flip,
        v2.Compose([v2.Normalize([0], [1]), v2.ColorJitter(0.5)]),
        lambda batch: flip(batch),
        lambda batch: v2.RandomCrop(4)(batch),
        v2.Compose([v2.RandomVerticalFlip(), v2.GaussianNoise()]),
        v2.RandomApply([v2.Grayscale(3)], p=0.01),
    ):
        with pytest.raises(ValueError, match=r"one draw for the whole batch.*TransformedDataset"):
            tfs.ArrayDataset(images, batch_transform=shared)
    before = torch.get_rng_state()
    allowed = [
        lambda batch: torch.stack([flip(image) for image in batch]),
        v2.GaussianNoise(),
        v2.Normalize([0], [1]),
    ]
    datasets = [tfs.ArrayDataset(images, batch_transform=each) for each in allowed]
    assert torch.get_rng_state().equal(before)
    assert {dataset[:2].shape for dataset in datasets} == {(2, 3, 8, 8)}


def test_a_random_choice_of_cutmix_and_mixup_is_made_for_batches():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    mix = v2.RandomChoice([v2.CutMix(num_classes=4), v2.MixUp(num_classes=4)])
    data = torch.rand(4, 3, 8, 8), torch.arange(4)
    for transform in (mix, lambda batch: mix(*batch), v2.Compose([v2.Identity(), mix])):
        _, labels = next(
            iter(tfs.ShardLoader(tfs.ArrayDataset(data, batch_transform=transform), 4))
        )
        assert labels.shape == (4, 4)


def test_a_flip_of_each_sample_is_accepted_whatever_its_channels():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    flip = v2.RandomHorizontalFlip()
    dataset = tfs.ArrayDataset(
        torch.rand(2, 5, 6, 7), batch_transform=lambda batch: torch.stack(list(map(flip, batch)))
    )
    assert dataset[:2].shape == (2, 5, 6, 7)


@pytest.mark.parametrize("code", np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?")
def test_every_numpy_type_is_read_as_its_twin_or_refused_at_once(code):
    array = np.array([1, 0, 1, 1], code)
    if array.real.itemsize > 8:
        with pytest.raises(TypeError, match="which torch lacks"):
            tfs.ArrayDataset(array)
        return
    expected = torch.from_numpy(np.array([1, 1], array.dtype.name))
    for column in (array[2:], array[::2], array[2:].astype(array.dtype.newbyteorder())):
        assert_same(tfs.ArrayDataset((column,))[:], (expected,))
        assert_same(tfs.ArrayDataset(Y, batch_transform=lambda _, c=column: c)[:2], expected)


@pytest.fixture
def saved(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(200_000, dtype=np.float32).reshape(-1, 100))
    return tmp_path / "x.npy"


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        np.asarray,
        lambda x: x[5:, 3],
        lambda x: x[::-2].T,
        lambda x: x.view("i4"),
        lambda x: sliding_window_view(x.reshape(-1), 1025)[::1024],
        lambda x: sliding_window_view(x[:9].reshape(-1), 25),
    ],
)
def test_a_memory_map_is_pickled_as_its_place(saved, view):
    dataset = tfs.ArrayDataset(view(np.load(saved, mmap_mode="r")))
    pickled = pickle.dumps(pickle.loads(pickle.dumps(dataset)))
    assert len(pickled) < 1000
    for duplicate in (pickle.loads(pickled), copy.copy(dataset), copy.deepcopy(dataset)):
        assert_same(duplicate[:], dataset[:])


def replace_with_zeros(path):
    np.save(path.with_name("new.npy"), np.zeros((2000, 100), np.float32))
    path.with_name("new.npy").replace(path)


def test_a_map_that_its_file_does_not_hold_is_pickled_whole(saved):
    private = np.load(saved, mmap_mode="c")
    private[0] = -1
    assert pickle.loads(pickle.dumps(tfs.ArrayDataset(private)))[0][0] == -1
    dataset = tfs.ArrayDataset(np.load(saved, mmap_mode="r"))
    replace_with_zeros(saved)
    assert pickle.loads(pickle.dumps(dataset))[1][0] == 100


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file a map shows")
def test_a_file_that_was_replaced_before_the_dataset_was_built_is_not_read(saved):
    mapped = np.load(saved, mmap_mode="r")
    replace_with_zeros(saved)
    assert pickle.loads(pickle.dumps(tfs.ArrayDataset(mapped)))[1][0] == 100


def test_a_file_that_is_replaced_while_a_worker_starts_is_refused(saved):
    dataset = tfs.ArrayDataset(np.load(saved, mmap_mode="r"))
    pickled = pickle.dumps(dataset)
    replace_with_zeros(saved)
    with pytest.raises(ValueError, match=r"x\.npy has been replaced"):
        pickle.loads(pickled)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_share_the_map(saved, method):
    mapped = np.load(saved, mmap_mode="r+")
    dataset = tfs.ArrayDataset((mapped, torch.arange(2000)))
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    loader = tfs.make_loader(dataset, 500, seed=0, **options)
    sampler = tfs.DistributedShardSampler(2000)
    for epoch in range(2):
        mapped[:, 0] = -epoch  # A worker with a copy would not see this.
        loader.sampler.set_epoch(epoch)
        sampler.set_epoch(epoch)
        assert_same(list(loader), list(DataLoader(dataset, 500, sampler=sampler)))


def test_a_fused_batch_transform_with_one_draw_is_refused():
    transforms = pytest.importorskip("torchvision.transforms")
    flip = tfs.fuse(transforms.RandomHorizontalFlip())
    grey = torch.zeros(8, 6, 6, dtype=torch.uint8)  # A batch of these looks like one image.
    with pytest.raises(ValueError, match="RandomHorizontalFlip, which makes one draw"):
        tfs.ArrayDataset(grey, batch_transform=lambda batch: flip(batch))
