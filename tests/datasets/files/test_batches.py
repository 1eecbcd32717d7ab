"""The form of each column in a batch, on each way to a batch."""

import datetime
import json
import random
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchfedshard as tfs

PUBLIC_FILES = Path(__file__).parents[4] / "shared/data/parquet-testing"

A, B = {"role": "user", "content": "hi"}, {"role": "bot", "content": "yes"}
ROWS = [
    {"n": 1, "x": 1, "ids": [0, 1], "mix": [0, 1], "chat": [A, B], "meta": {"id": 7}},
    {"n": 2, "x": 1700000003.5, "ids": [2, 3], "mix": [0.5, 1], "chat": [B, A], "meta": {"id": 8}},
    {"n": 3, "w": 5, "ids": [4, 5], "mix": [None, 1], "chat": [], "meta": {"id": 9, "tag": "t"}},
    {"n": 4, "x": 2, "w": 6, "ids": [6, 7], "mix": [1, 1], "chat": [A], "meta": {"id": 0}},
]
FORMS = {
    "n": torch.tensor([1, 2, 3, 4]),
    "x": torch.tensor([1, 1700000003.5, np.nan, 2], dtype=torch.float64),
    "ids": torch.arange(8).view(4, 2),
    "mix": torch.tensor([[0, 1], [0.5, 1], [np.nan, 1], [1, 1]], dtype=torch.float64),
    "chat": [[A, B], [B, A], [], [A]],
    "meta": {"id": torch.tensor([7, 8, 9, 0]), "tag": [None, None, "t", None]},
    "w": [None, None, 5, 6],
}
ORDERS = [[0], [3], [2], [1, 0], [0, 1, 2, 3], [3, 2]]


def expected_batch(rows, form=FORMS):
    if isinstance(form, dict):
        return {name: expected_batch(rows, column) for name, column in form.items()}
    return form[rows] if isinstance(form, torch.Tensor) else [form[row] for row in rows]


def assert_same(found, expected):
    """The containers' types and the tensors' dtypes must be equal too."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name, column in expected.items():
            assert_same(found[name], column)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def save(path, rows, **options):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, **options)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(params=["parquet", "no statistics", "jsonl", "json", "Parquet files", "JSON files"])
def data(request, folder):
    if request.param.endswith("files"):
        ending = "parquet" if "Parquet" in request.param else "jsonl"
        return tfs.FileDataset([save(folder / f"{row['n']}.{ending}", [row]) for row in ROWS])
    if request.param == "no statistics":
        return tfs.FileDataset(save(folder / "a.parquet", ROWS, write_statistics=False))
    options = {"row_group_size": 2} if request.param == "parquet" else {}
    return tfs.FileDataset(save(folder / f"a.{request.param}", ROWS, **options))


def beside_itself(data):
    return ConcatDataset([Subset(data, [0, 1]), Subset(data, [2, 3])])


WAYS = {
    "ours": lambda data: tfs.ShardLoader(data, batch_sampler=ORDERS),
    "stock": lambda data: DataLoader(data, batch_sampler=ORDERS, collate_fn=data.collate),
    "wrapped": lambda data: tfs.ShardLoader(
        tfs.AuditedDataset(beside_itself(data)), batch_sampler=ORDERS
    ),
    "transformed": lambda data: tfs.ShardLoader(
        tfs.TransformedDataset(beside_itself(data), dict), batch_sampler=ORDERS
    ),
    "one column transformed": lambda data: tfs.ShardLoader(
        tfs.TransformedDataset(data, list, column="chat"), batch_sampler=ORDERS
    ),
    "padded": lambda data: (
        batch for batch, _ in tfs.ShardLoader(tfs.PaddedDataset(data), batch_sampler=ORDERS)
    ),
    "padded and transformed": lambda data: (
        batch
        for batch, _ in tfs.ShardLoader(
            tfs.TransformedDataset(tfs.PaddedDataset(data), dict), batch_sampler=ORDERS
        )
    ),
    "a silo's result": lambda data: tfs.ShardLoader(
        tfs.exchange_samples(data, [0] * 4, max_moves=0), batch_sampler=ORDERS
    ),
}


def test_every_batch_has_every_column_in_one_form(data):
    for way in WAYS.values():
        assert_same(list(way(data)), list(map(expected_batch, ORDERS)))
    assert {tuple(sample) for sample in data} == {data.columns}
    assert data[2]["x"] is None


def test_a_silos_pool_has_the_same_forms(data):
    pool = tfs.exchange_samples(data, [0] * 4, pool_size=4).gather_pool()
    (batch,) = tfs.ShardLoader(pool, 4)
    assert_same(batch, expected_batch((batch["n"] - 1).tolist()))


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_workers_give_the_same_batches(folder, ending):
    data = tfs.FileDataset(save(folder / f"a.{ending}", ROWS))
    options = {"batch_sampler": ORDERS, "num_workers": 1}
    for loader in (
        tfs.ShardLoader(data, **options),
        DataLoader(data, collate_fn=data.collate, **options),
    ):
        assert_same(list(loader), list(map(expected_batch, ORDERS)))


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_the_parts_of_a_concat_dataset_agree_on_one_form(folder, ending):
    cuts = enumerate([ROWS[:1], ROWS[1:3], ROWS[3:]])
    parts = [tfs.FileDataset(save(folder / f"{at}.{ending}", rows)) for at, rows in cuts]
    batches = list(tfs.ShardLoader(ConcatDataset(parts), batch_sampler=ORDERS))
    for batch in batches:  # Parquet's integers are NumPy's in a part without nulls.
        batch["w"] = [it and int(it) for it in batch["w"]]
    assert_same(batches, list(map(expected_batch, ORDERS)))

    for column in (2**53 + 1, [2**53 + 1, 0]):
        name = "mix" if isinstance(column, list) else "x"
        large = tfs.FileDataset(save(folder / f"{name}.{ending}", [{name: column}]))
        with pytest.raises(ValueError, match=f"'{name}'] has floats, and also an integer"):
            list(tfs.ShardLoader(ConcatDataset([parts[1], large]), 1, columns=name))


def test_what_a_transform_changes_is_collated_by_torch(data):
    def encode(sample):
        length, weight = len(sample["chat"]), float(sample["w"] or 0)
        return {"chat": torch.tensor([length]), "w": weight, "ids": sample["ids"].half(), "new": 1}

    (batch,) = tfs.ShardLoader(tfs.TransformedDataset(data, encode), batch_sampler=[[0, 2]])
    assert_same(
        batch,
        {
            "chat": torch.tensor([[2], [0]]),
            "w": torch.tensor([0.0, 5.0], dtype=torch.float64),
            "ids": torch.tensor([[0, 1], [4, 5]], dtype=torch.float16),
            "new": torch.tensor([1, 1]),
        },
    )
    filled = tfs.TransformedDataset(data, lambda w: w or 0, column="w")
    batches = tfs.ShardLoader(filled, batch_sampler=[[2, 3], [0, 3]], columns="w")
    assert_same(list(batches), [{"w": torch.tensor([5, 6])}, {"w": torch.tensor([0, 6])}])


def test_dtype_casts_tensors_and_refuses_a_list(data):
    batch = next(iter(tfs.ShardLoader(data, 4, train=False, dtype=torch.float32)))
    assert_same(batch, FORMS | {name: FORMS[name].float() for name in ("x", "mix")})
    with pytest.raises(TypeError, match="that column has nulls"):
        next(iter(tfs.ShardLoader(data, batch_sampler=[[3]], dtype={"w": torch.float32})))


def test_stacked_clients_get_a_list_each(data):
    shards = tfs.Partition.from_indices([[0, 1, 2], [3]])
    (step,) = tfs.ClientSchedule(shards, 2).batches(0, data, 3)
    for client, numbers in enumerate(step.batch["n"].tolist()):
        for name in ("w", "chat"):
            assert step.batch[name][client] == [FORMS[name][n - 1] for n in numbers]


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_lists_of_numbers(folder, ending):
    columns = {
        "ragged": [[1], []],
        "optional": [[1, 2], None],
        "holes": [[1, 2], [3, None]],
        "jagged": [[[1], [2]], [[1], [2, 3]]],
        "boxes": [[[1, 2]], []],
        "flags": [[True], [False]],
        "struct": [{"ids": [1]}, None],
    }
    rows = [{name: values[row] for name, values in columns.items()} for row in (0, 1)]
    data = tfs.FileDataset(save(folder / f"a.{ending}", rows))
    first, second = tfs.ShardLoader(data, 1, train=False)
    assert_same(
        first,
        {
            "ragged": torch.tensor([[1]]),
            "optional": [torch.tensor([1, 2])],
            "holes": [[1, 2]],
            "jagged": [[[1], [2]]],
            "boxes": torch.tensor([[[1, 2]]]),
            "flags": torch.tensor([[True]]),
            "struct": [{"ids": torch.tensor([1])}],
        },
    )
    assert (second["ragged"].shape, second["boxes"].shape) == ((1, 0), (1, 0, 0))
    with pytest.raises(ValueError, match=r"sample\['ragged'\] has the shapes .* collate_fn"):
        list(tfs.ShardLoader(data, 2, columns="ragged"))
    lengths = tfs.ShardLoader(data, 2, train=False, collate_fn=lambda rows: rows[0]["ragged"])
    assert_same(list(lengths), [torch.tensor([1])])


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_a_tensor_column_has_its_shape_and_permutation(folder, permutation):
    stored = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    pq.write_table(pa.table({"a": pa.ExtensionArray.from_storage(kind, storage)}), folder / "a.pq")
    expected = torch.from_numpy(stored.transpose(0, 3, 1, 2) if permutation else stored)
    data = tfs.FileDataset(folder)
    assert_same(list(tfs.ShardLoader(data, 2, train=False)), [{"a": expected}])
    assert_same(data[1], {"a": expected[1]})


def rows_of(batch):
    """Return the Python values of a batch's samples, with ``None`` for NaN."""
    if isinstance(batch, dict):
        columns = zip(*map(rows_of, batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in columns]
    return plain(batch)


def plain(value):
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return None if value != value else value


def rows_through_the_loaders(data, batch_size=3):
    ours = list(tfs.ShardLoader(data, batch_size, train=False))
    assert_same(list(DataLoader(data, batch_size, collate_fn=data.collate)), ours)
    return [row for batch in ours for row in rows_of(batch)]


@pytest.mark.skipif(not PUBLIC_FILES.is_dir(), reason="needs ../shared/data/parquet-testing")
def test_public_parquet_files_give_pyarrows_values():
    paths = sorted(PUBLIC_FILES.glob("*.parquet"))
    assert paths
    for path in paths:
        expected = plain(pq.read_table(path).to_pylist())
        assert rows_through_the_loaders(tfs.FileDataset(path)) == expected, path.name


TYPED = {
    "count": [1, None, 3, 4, 5],
    "score": [0.5, 1.5, None, 2.5, 3.5],
    "flag": [True, False, True, None, True],
    "time": [datetime.datetime(2020, 1, day) for day in range(1, 5)] + [None],
    "day": [datetime.date(2020, 1, day) for day in range(1, 6)],
    "price": [Decimal("1.25")] * 5,
    "words": [["a", "b"], ["c", "d"], [], None, ["e"]],
    "topic": ["law", None, "law", "art", "law"],
}


def test_files_of_pandas_and_polars_give_their_values(folder):
    frame = pl.DataFrame(TYPED).with_columns(pl.col("topic").cast(pl.Categorical))
    frame.write_parquet(folder / "polars.parquet", row_group_size=2)
    frame.write_ndjson(folder / "polars.jsonl")
    frame.write_json(folder / "polars.json")
    table = pd.DataFrame(TYPED).astype({"count": "Int32", "topic": "category"})
    table.to_parquet(folder / "pandas.parquet")
    table.to_json(folder / "pandas.json", orient="records", date_format="iso")
    expected = {
        "polars.parquet": pl.read_parquet(folder / "polars.parquet").to_dicts(),
        "polars.jsonl": pl.read_ndjson(folder / "polars.jsonl").to_dicts(),
        "polars.json": pl.read_json(folder / "polars.json").to_dicts(),
        "pandas.parquet": pq.read_table(folder / "pandas.parquet").to_pylist(),
        "pandas.json": json.loads((folder / "pandas.json").read_text()),
    }
    for name, rows in expected.items():
        assert rows_through_the_loaders(tfs.FileDataset(folder / name)) == plain(rows), name


def test_files_of_hugging_face_give_its_values(folder, cache):
    images = [Image.new("L", (2, 2), shade) for shade in range(5)]
    source = datasets.Dataset.from_dict(TYPED | {"image": images, "chat": [[A, B]] * 5})
    source.to_parquet(folder / "a.parquet")
    data = tfs.FileDataset(folder / "a.parquet")
    stored = source.cast_column("image", datasets.Image(decode=False))
    assert rows_through_the_loaders(data) == stored.to_list()
    assert next(iter(tfs.ShardLoader(data, 2)))["image"]["path"] == [None, None]
    assert not cache.exists()  # The statistics were enough, so the images were not scanned.

    text = source.remove_columns(["time", "day", "price", "image"])
    text.to_json(folder / "a.jsonl")
    assert rows_through_the_loaders(tfs.FileDataset(folder / "a.jsonl")) == text.to_list()


def random_column(rng, depth=0):
    """Return a type, and a function that draws a value of it."""
    choice, nulls = rng.randrange(7 if depth < 3 else 4), rng.choice([0, 0, 0.3])
    if choice < 4:
        kind, values = [
            (pa.int64(), [-1, 7]),
            (pa.float64(), [0.5, 2.0]),
            (pa.bool_(), [True, False]),
            (pa.string(), ["", "é"]),
        ][choice]
        return kind, lambda: None if rng.random() < nulls else rng.choice(values)
    if choice == 4:
        fields = {name: random_column(rng, depth + 1) for name in "ab"}
        kind = pa.struct({name: field[0] for name, field in fields.items()})
        return (
            kind,
            lambda: (
                None if rng.random() < nulls else {name: it[1]() for name, it in fields.items()}
            ),
        )
    (kind, item), lengths = random_column(rng, depth + 1), rng.choice([[2], [0, 1, 2]])
    return pa.list_(
        kind
    ), lambda: None if rng.random() < nulls else [item() for _ in range(rng.choice(lengths))]


def form(batch):
    if isinstance(batch, dict):
        return tuple((name, form(column)) for name, column in batch.items())
    return (batch.dtype, batch.ndim) if isinstance(batch, torch.Tensor) else type(batch)


def test_random_columns_keep_their_values_and_one_form(folder):
    for seed in range(120):
        rng = random.Random(seed)
        kind, draw = random_column(rng)
        table = pa.table({"a": pa.array([draw() for _ in range(6)], kind)})
        paths = [folder / f"{seed}-{at}.parquet" for at in (0, 1)]
        pq.write_table(table[:4], paths[0], row_group_size=2, write_statistics=seed % 2 == 0)
        save(paths[1], table[4:].to_pylist())  # Its types are inferred, so some may be null.
        for files in (paths, save(folder / f"{seed}.jsonl", table.to_pylist())):
            data = tfs.FileDataset(files)
            assert rows_through_the_loaders(data, 1) == table.to_pylist(), seed
            assert len(set(map(form, tfs.ShardLoader(data, 1)))) == 1, seed


def test_labels_come_from_the_files_where_a_transform_drops_them(data):
    encoded = tfs.TransformedDataset(Subset(data, [3, 0]), lambda row: {"ids": row["ids"], "w": 9})
    assert tfs.labels_of(encoded, "n").tolist() == [4, 1]
    assert tfs.labels_of(encoded, "w").tolist() == [9, 9]
    as_tensors = tfs.TransformedDataset(data, lambda row: row["ids"])
    assert tfs.labels_of(as_tensors, "n").tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="'nn'"):
        tfs.labels_of(encoded, "nn")
    with pytest.raises(ValueError, match="labels"):
        tfs.labels_of(data, "x")
