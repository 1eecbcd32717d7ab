"""make_loader's choices, its errors, and the recipe for fixed minibatches."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ChainDataset, DataLoader, Subset, default_collate

import torchfedshard as tfs

PARTS = Path(__file__).parents[1] / "datasets" / "mindrecord" / "c_multi" / "part.mindrecord0"
COLUMNS = {"x": np.arange(10.0), "y": np.arange(10), "z": np.ones(10, np.float32)}
TABLES = {
    "arrays": tfs.ArrayDataset(COLUMNS),
    "list": [{name: column[row] for name, column in COLUMNS.items()} for row in range(10)],
}


def first_batch(dataset, **options):
    return next(iter(tfs.make_loader(dataset, 4, train=False, **options)))


def dtypes_of(batch):
    return [(name, column.dtype) for name, column in batch.items()]


def by_rank(monkeypatch, world_size, make):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    epochs = []
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        epochs.append(list(make()))
    return epochs


def test_it_is_a_loader_without_state_over_the_dataset():
    dataset = TABLES["arrays"]
    loader = tfs.make_loader(dataset, 4, pin_memory=True, num_workers=1, prefetch_factor=3)
    assert isinstance(loader, DataLoader)
    assert not hasattr(loader, "state_dict")
    assert loader.dataset is dataset
    assert isinstance(loader.sampler, tfs.DistributedShardSampler)
    assert (len(loader), loader.batch_size, loader.drop_last) == (3, 4, False)
    assert (loader.pin_memory, loader.num_workers, loader.prefetch_factor) == (True, 1, 3)


def test_everyone_gets_ordinary_lists():
    x = torch.arange(12.0).view(6, 2)
    dataset = tfs.make_loader(tfs.ArrayDataset(x), 3).dataset
    assert torch.cat(list(DataLoader(dataset, 3, collate_fn=torch.stack))).equal(x)
    for source in (TABLES["arrays"], tfs.MindRecordDataset(PARTS, "id")):
        for wrapped in (source, tfs.PaddedDataset(source)):
            samples = next(iter(tfs.make_loader(wrapped, 3, collate_fn=lambda samples: samples)))
            assert (type(samples), len(samples)) == (list, 3)


def test_training_shuffles_with_equal_steps(monkeypatch):
    epochs = by_rank(monkeypatch, 3, lambda: tfs.make_loader(range(100), 4, drop_last=False))
    assert [len(epoch) for epoch in epochs] == [9, 9, 9]
    orders = [torch.cat(epoch).tolist() for epoch in epochs]
    assert {index for order in orders for index in order} == set(range(100))
    assert orders[0] != sorted(orders[0])


@pytest.mark.parametrize("world_size", [1, 4, 7])
def test_evaluation_yields_every_sample_once_in_order(monkeypatch, world_size):
    epochs = by_rank(monkeypatch, world_size, lambda: tfs.make_loader(range(5), 2, train=False))
    orders = [[index for batch in epoch for index in batch.tolist()] for epoch in epochs]
    assert orders == [list(range(rank, 5, world_size)) for rank in range(world_size)]


def test_shuffle_and_sampler_override_the_order():
    assert torch.cat(list(tfs.make_loader(range(5), 2, shuffle=False))).tolist() == [0, 1, 2, 3, 4]
    assert torch.cat(list(tfs.make_loader(range(5), 2, sampler=[4, 0, 2]))).tolist() == [4, 0, 2]


@pytest.mark.parametrize("table", TABLES)
def test_columns_and_dtype(table):
    dataset, half = TABLES[table], torch.float16
    for dtype in (half, np.float16, np.dtype("float16"), "float16"):
        batch = first_batch(dataset, dtype=dtype)
        assert dtypes_of(batch) == [("x", half), ("y", torch.int64), ("z", half)]
    options = {"columns": ["y", "x"], "dtype": {"y": torch.int8}}
    expected = [("y", torch.int8), ("x", torch.float64)]
    assert dtypes_of(first_batch(dataset, **options)) == expected
    batch, is_real = first_batch(tfs.PaddedDataset(dataset), **options)
    assert (dtypes_of(batch), is_real.dtype) == (expected, torch.bool)
    assert first_batch(dataset, columns="y")["y"].tolist() == [0, 1, 2, 3]


def test_columns_and_dtype_of_tuples_go_by_position():
    dataset = tfs.ArrayDataset(tuple(COLUMNS.values()))
    batch = first_batch(dataset, columns=[2, 1], dtype={1: torch.uint8})
    assert [column.dtype for column in batch] == [torch.float32, torch.uint8]


def test_a_collate_fn_runs_after_columns_and_before_dtype():
    def collate(samples):
        return OrderedDict(default_collate(samples), mean=np.ones(1), size=len(samples))

    batch = first_batch(TABLES["arrays"], columns=["x"], dtype=torch.bfloat16, collate_fn=collate)
    assert type(batch) is OrderedDict
    assert batch.pop("size") == 4
    assert dtypes_of(batch) == [("x", torch.bfloat16), ("mean", torch.bfloat16)]


def test_ragged_columns_need_a_collate_fn_or_leaving_out():
    def pad(samples):
        return pad_sequence([torch.from_numpy(sample["tokens"]) for sample in samples], True)

    dataset = tfs.MindRecordDataset(PARTS)
    with pytest.raises(ValueError, match=r"ragged: sample\['tokens'\] has the shapes.*collate_fn"):
        first_batch(dataset)
    with pytest.raises(ValueError, match=r"ragged: only some have sample\[1\]\[1\]"):
        first_batch([("a", [1]), ("b", [1, 2])])
    assert len(first_batch(dataset, collate_fn=pad)) == 4
    for source in (dataset, Subset(dataset, range(9))):
        assert first_batch(source, columns=["id"])["id"].tolist() == [0, 1, 2, 3]
    assert len(dataset.columns) == 4


@pytest.mark.parametrize("padded_sample", [None, (torch.tensor(False),)])
@pytest.mark.parametrize("world_size", [1, 4])
def test_padding_is_not_scored(monkeypatch, world_size, padded_sample):
    dataset = tfs.PaddedDataset(tfs.ArrayDataset((np.arange(5) == 0,)), padded_sample)

    def make():
        sampler = tfs.DistributedShardSampler(dataset, shuffle=False, tail="pad")
        return tfs.make_loader(dataset, 2, train=False, sampler=sampler)

    epochs = by_rank(monkeypatch, world_size, make)
    assert len(set(map(len, epochs))) == 1
    right = torch.cat([right[is_real] for epoch in epochs for (right,), is_real in epoch])
    assert (int(right.sum()), len(right)) == (1, 5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"sampler": tfs.DistributedShardSampler(10, 2, 0), "batch_size": 6, "drop_last": True},
            ValueError,
            "fewer than batch_size=6.*drop_last",
        ),
        ({"drop_last": None}, TypeError, "drop_last must be True or False"),
        ({"sampler": [0], "num_replicas": 2}, ValueError, "pass it to the sampler"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"sampler": 3}, TypeError, "sampler must yield indices"),
        ({"sampler": tfs.DistributedShardSampler(9, 1, 0)}, ValueError, "built for 9 samples"),
        ({"sampler": tfs.DistributedShardSampler(10, 3, 0, tail="pad")}, ValueError, "PaddedD"),
        ({"sampler": tfs.DistributedShardSampler(10, 3, 0, num_padded=2)}, ValueError, "PaddedD"),
        ({"sampler": [0, 1], "shuffle": True}, ValueError, "cannot be combined"),
        ({"tail": "pad"}, TypeError, r"DistributedShardSampler\(dataset, tail="),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
        ({"columns": ["w"]}, ValueError, r"columns has 'w', but the columns are \['x', 'y', 'z'\]"),
        ({"columns": []}, ValueError, "columns is empty"),
        ({"columns": ["x"], "dtype": {"y": "int8"}}, ValueError, "dtype has 'y'"),
        ({"dtype": torch.int8}, ValueError, "not a floating type"),
        ({"dtype": "halve"}, TypeError, "dtype must be a numeric type"),
        ({"dataset": range(9), "columns": ["x"]}, ValueError, "a sample is one int"),
        ({"dataset": ChainDataset([])}, TypeError, "map-style"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        tfs.make_loader(**{"dataset": TABLES["arrays"], "batch_size": 2} | options)


@pytest.fixture(scope="module")
def four_grams(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("words") / "data.mat"
    sizes = {"trainData": 372_550, "validData": 46_568, "testData": 46_568}
    scipy.io.savemat(path, {k: rng.integers(1, 251, (4, n), np.int32) for k, n in sizes.items()})
    return scipy.io.loadmat(path)


@pytest.mark.parametrize(("batch_size", "num_batches"), [(100, 3725), (1000, 372), (2000, 186)])
def test_fixed_minibatches_from_a_column_major_matrix(four_grams, batch_size, num_batches):
    counts = []
    for split in ("trainData", "validData", "testData"):
        matrix = four_grams[split]
        assert matrix.flags.f_contiguous
        words = matrix.T.astype(np.int64) - 1
        dataset = tfs.ArrayDataset((words[:, :3], words[:, 3]))
        batches = list(tfs.make_loader(dataset, batch_size, train=False, drop_last=True))
        assert {(x.shape, y.shape) for x, y in batches} == {((batch_size, 3), (batch_size,))}
        inputs, targets = (torch.cat(column).numpy() for column in zip(*batches, strict=True))
        np.testing.assert_array_equal(inputs.T + 1, matrix[:3, : len(targets)])
        np.testing.assert_array_equal(targets + 1, matrix[3, : len(targets)])
        counts.append(len(batches))
    assert counts == [num_batches, 46_568 // batch_size, 46_568 // batch_size]
