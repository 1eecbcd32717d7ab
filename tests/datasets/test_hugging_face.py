"""A Hugging Face ``Dataset`` gives the batches of a stock loader, and is read a batch at a time."""

from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchfedshard as tfs

SIZE = 60
PLAIN = ["id", "tokens", "half", "small", "flag", "text", "label", "grid", "array"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """It is mapped from a file, and has chunks of 7 rows."""
    rng, value, nested = np.random.default_rng(0), datasets.Value, datasets.List
    columns = {
        "id": (value("int32"), range(SIZE)),
        "tokens": (nested(value("uint16")), rng.integers(50_000, size=(SIZE, 5)).tolist()),
        "half": (value("float64"), rng.random(SIZE)),
        "small": (nested(value("float32"), length=2), rng.random((SIZE, 2)).tolist()),
        "flag": (value("bool"), rng.random(SIZE) < 0.5),
        "text": (value("string"), ["é" * (row % 4) for row in range(SIZE)]),
        "label": (datasets.ClassLabel(num_classes=3), [row % 3 for row in range(SIZE)]),
        "grid": (nested(nested(value("int8"))), rng.integers(9, size=(SIZE, 2, 3)).tolist()),
        "array": (datasets.Array2D((2, 2), "float64"), list(rng.random((SIZE, 2, 2)))),
        "ragged": (nested(value("int32")), [[row] * (row % 3) for row in range(SIZE)]),
        "nulls": (value("int64"), [None if row == 9 else row for row in range(SIZE)]),
        "struct": ({"a": value("int32")}, [{"a": row} for row in range(SIZE)]),
        "image": (datasets.Image(), [Image.new("L", (2, 2), row) for row in range(SIZE)]),
    }
    whole = datasets.Dataset.from_dict(
        {name: list(values) for name, (_, values) in columns.items()},
        datasets.Features({name: feature for name, (feature, _) in columns.items()}),
    )
    path = str(tmp_path_factory.mktemp("table") / "rows.arrow")
    return whole.flatten_indices(cache_file_name=path, writer_batch_size=7)


def assert_same(found, expected):
    if isinstance(expected, str):  # NumPy's format has a subclass.
        assert found == expected
        return
    if isinstance(expected, np.ndarray) and expected.ndim == 0:  # A single row's bool is one.
        expected = expected[()]
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_batches_of_stock_loader(dataset, **options):
    sampler = tfs.DistributedShardSampler(dataset, seed=3)
    expected = list(DataLoader(dataset, 8, sampler=sampler, **options))
    sampler.set_epoch(0)
    assert_same(list(tfs.ShardLoader(dataset, 8, sampler=sampler, **options)), expected)
    order = [[5, 0, 6], [3]]
    expected = list(DataLoader(dataset, batch_sampler=order, **options))
    assert_same(list(tfs.ShardLoader(dataset, batch_sampler=order, **options)), expected)


VIEWS = {
    "whole": lambda data: data,
    "shuffled": lambda data: data.shuffle(seed=0, keep_in_memory=True),
    "selected": lambda data: data.select([50, 3, 3, 41, 8, 20, 59], keep_in_memory=True),
    "sliced": lambda data: data.select(range(10, 33)),
    "concatenated": lambda data: datasets.concatenate_datasets(
        [data.select([8, 2]), data], axis=0
    ).with_format(data.format["type"], data.format["columns"]),
    "Subset": lambda data: Subset(data.shuffle(seed=0, keep_in_memory=True), range(55, 0, -2)),
    "ConcatDataset": lambda data: ConcatDataset([data.select([7, 1, 4]), data, data.shard(2, 1)]),
    "TransformedDataset": lambda data: tfs.TransformedDataset(data, dict),
    "PaddedDataset": tfs.PaddedDataset,
}


@pytest.mark.parametrize("kind", ["torch", "numpy"])
@pytest.mark.parametrize("view", VIEWS)
def test_plain_columns_give_the_batches_and_samples_of_the_format(table, kind, view):
    data = VIEWS[view](table.with_format(kind, PLAIN[::-1]))
    assert_batches_of_stock_loader(data)
    assert_batches_of_stock_loader(data, collate_fn=list)
    assert_batches_of_stock_loader(VIEWS[view](table.with_format(kind, "ragged")), collate_fn=list)


@pytest.mark.parametrize(
    "options",
    [
        {"type": None, "columns": PLAIN},
        {"type": "torch", "columns": ["id", "nulls"]},
        {"type": "numpy", "columns": ["id", "nulls"]},
        {"type": "torch", "columns": ["id", "struct", "image"]},
        {"type": "torch", "columns": ["tokens"], "dtype": torch.float16},
    ],
    ids=str,
)
def test_what_is_not_covered_keeps_its_results(table, options):
    assert_batches_of_stock_loader(table.with_format(**options))


@pytest.mark.parametrize("kind", ["torch", "numpy"])
@pytest.mark.parametrize("columns", [["label", "image"], ["half", "image"]])
def test_what_is_not_covered_keeps_its_results_in_a_wrapper(table, kind, columns):
    assert_batches_of_stock_loader(VIEWS["ConcatDataset"](table.with_format(kind, columns)))


def test_a_concat_dataset_of_other_types_and_leaves(table):
    data = table.select_columns(["id", "text"])
    wider = data.cast_column("id", datasets.Value("int64")).with_format("torch")
    arrays = tfs.ArrayDataset({"id": np.arange(9), "text": list("abcdefghi")})
    for other in (wider, arrays):
        assert_batches_of_stock_loader(ConcatDataset([data.with_format("torch"), other]))


def test_unformatted_columns_keep_their_results(table):
    data = table.select_columns(["id", "tokens"]).with_format(
        "torch", "id", output_all_columns=True
    )
    assert_batches_of_stock_loader(data)


def test_workers_and_a_change_of_format(table):
    data = table.with_format("torch", PLAIN)
    assert_batches_of_stock_loader(data, num_workers=1)
    loader = tfs.ShardLoader(data, SIZE, train=False)
    next(iter(loader))["tokens"][:] = -1
    data.set_format("numpy", "tokens")
    assert_same(list(loader), [{"tokens": torch.from_numpy(data[:]["tokens"])}])


@pytest.mark.parametrize("view", ["shuffled", "Subset", "ConcatDataset"])
@pytest.mark.parametrize("left_out", ["array", "image"])
def test_pythons_format_gives_the_datasets_own_samples(table, view, left_out):
    names = [name for name in reversed(table.column_names) if name != left_out]
    data = VIEWS[view](table.with_format(None, names))
    (samples,) = tfs.ShardLoader(data, len(data), train=False, collate_fn=list)
    assert [list(sample.items()) for sample in samples] == [list(it.items()) for it in data]


@pytest.mark.parametrize("odd_one", [None, Image.new("L", (6, 5)), Image.new("RGB", (7, 7))])
def test_an_image_column_is_fused_with_the_pixels_of_the_real_steps(odd_one):
    pixels = np.random.default_rng(0).integers(256, size=(20, 5, 6, 3), dtype=np.uint8)
    images = list(map(Image.fromarray, pixels))
    images[13] = odd_one or images[13]
    data = datasets.Dataset.from_dict({"img": images, "label": range(20), "name": ["a"] * 20})
    steps = T.Compose([T.RandomCrop(4), T.RandomHorizontalFlip(), T.ToTensor()])
    for options in ({}, {"collate_fn": list}):
        fused, real = (
            tfs.ShardLoader(
                ConcatDataset([tfs.TransformedDataset(data, transform, column="img")] * 2),
                8 if odd_one is None or odd_one.mode == "RGB" else 1,
                seed=0,
                **options,
            )
            for transform in (steps, lambda image: steps(image))
        )
        assert "fused path" in repr(fused)
        assert_same(list(fused), list(real))


def test_ragged_rows_are_refused_with_the_remedy(table):
    with pytest.raises(ValueError, match=r"ragged.* pass a collate_fn"):
        list(tfs.ShardLoader(table.with_format("torch", "ragged"), 8))


@pytest.mark.parametrize("view", ["whole", "Subset", "ConcatDataset", "TransformedDataset"])
def test_the_dataset_is_not_asked_for_each_sample(table, view):
    real = datasets.Dataset.__getitem__
    loader = tfs.ShardLoader(VIEWS[view](table.with_format("torch", PLAIN)), 2)
    with mock.patch.object(datasets.Dataset, "__getitem__", autospec=True, side_effect=real) as get:
        assert len(list(loader)) > 10
    assert get.call_count <= 3


def test_with_transform_gets_one_call_for_a_batch(table):
    sizes = []

    def double(batch):
        sizes.append(len(batch["id"]))
        return {"id": [2 * id for id in batch["id"]]}

    data = table.with_transform(double)
    wrapped = ConcatDataset([tfs.TransformedDataset(data, dict), data])
    (batch,) = tfs.ShardLoader(wrapped, batch_sampler=[[1, SIZE + 2, 3, SIZE + 4, 5]])
    assert (batch["id"].tolist(), sizes) == ([2, 4, 6, 8, 10], [3, 2])


@pytest.mark.parametrize("view", ["whole", "shuffled", "selected", "Subset", "ConcatDataset"])
def test_labels(table, view):
    data = VIEWS[view](table.select_columns(PLAIN))
    for column in ("label", "half", "text", "tokens"):
        assert tfs.labels_of(data, column).tolist() == [sample[column] for sample in data]
    assert tfs.labels_of(data).dtype == np.int64


def test_labels_that_a_transform_changes_or_drops(table):
    data = table.with_transform(lambda batch: {"id": [-id for id in batch["id"]]})
    assert tfs.labels_of(data, "id").tolist() == list(range(0, -SIZE, -1))
    assert tfs.labels_of(data, "label").tolist() == [row % 3 for row in range(SIZE)]
    with pytest.raises(ValueError, match="labels"):
        tfs.labels_of(table, "nulls")
