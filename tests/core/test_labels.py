"""Every container and type of labels, seen through ClusterIndex."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchfedshard as tfs

NUMBERS = [3, 1, 3, 0, 1, 3]
WORDS = ["dog", "cat", "dog", "ant", "cat", "dog"]
GROUPS = [[3], [1, 4], [0, 2, 5]]


def unaligned(values):
    buffer = b"\0" + np.array(values, dtype=np.int64).tobytes()
    return np.frombuffer(buffer, dtype=np.int64, offset=1)


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "object array": lambda values: np.array(values, dtype=object),
    "NumPy scalars": lambda values: list(np.array(values)),
    "strided": lambda values: np.repeat(values, 3)[::3],
    "reversed": lambda values: np.array(values[::-1])[::-1],
    "swapped bytes": lambda v: np.array(v, dtype=np.array(v).dtype.newbyteorder()),
    "column": lambda values: np.array(values)[:, None],
    "nested column": lambda values: [[value] for value in values],
    "series": lambda values: pd.Series(values, index=range(len(values), 0, -1)),
    "categorical": lambda values: pd.Series(values, dtype="category"),
    "nullable": lambda values: pd.Series(values).convert_dtypes(),
    "frame": lambda values: pd.DataFrame({"label": values}),
    "arrow": pa.array,
    "chunked arrow": lambda values: pa.chunked_array([values[:2], values[2:]]),
    "dictionary arrow": lambda values: pa.array(values).dictionary_encode(),
}
NUMERIC_FORMS = {
    **{code: lambda v, code=code: np.array(v, dtype=code) for code in "bBhHiIlLqQefd"},
    "unaligned": unaligned,
    "floats": lambda values: [float(value) for value in values],
    "ints and floats": lambda values: [float(values[0]), *values[1:]],
    "tensor": torch.tensor,
    "bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16),
    "with grad": lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True),
    "0-d tensors": lambda values: list(torch.tensor(values)),
}


def as_dict(labels):
    index = tfs.ClusterIndex(labels)
    return {key: index[key].tolist() for key in index}


@pytest.mark.parametrize("values", [NUMBERS, WORDS])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(container, values):
    expected = dict(zip(sorted(set(values)), GROUPS, strict=True))
    assert as_dict(CONTAINERS[container](values)) == expected


@pytest.mark.parametrize("form", NUMERIC_FORMS)
def test_numeric_forms(form):
    assert as_dict(NUMERIC_FORMS[form](NUMBERS)) == {0: [3], 1: [1, 4], 3: [0, 2, 5]}


@pytest.mark.cuda
def test_cuda_tensor():
    assert as_dict(torch.tensor(NUMBERS, device="cuda")) == as_dict(NUMBERS)


def test_variable_width_strings():
    dtype = getattr(np.dtypes, "StringDType", None) or pytest.skip("needs NumPy 2")
    assert as_dict(np.array(WORDS, dtype=dtype())) == as_dict(WORDS)


def test_hugging_face_column_follows_the_selected_rows():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"n": NUMBERS[::-1], "w": WORDS[::-1]})
    table = table.select(range(5, -1, -1))
    assert as_dict(table["n"]) == as_dict(table.with_format("torch")["n"]) == as_dict(NUMBERS)
    assert as_dict(table["w"]) == as_dict(WORDS)


@pytest.mark.parametrize(
    "labels",
    [
        [True, False, True],
        [-1, 10**12, 0, -1],
        [-(2**63), 2**63 - 1, 0],
        [2**64 - 1, 0, 2**63],
        [2**64 - 1, 2**64 - 2],
        [-(2**63), -(2**63) + 1],
        [2**53 + 1, 2**53, 1.0],
        np.array([2.0**62, -(2.0**40), 2.0**32, 0]),
        ["é", "", "z", "\U0001f600", "a", "a\0", "x" * 1000],
        [b"b", b"a", b"b"],
        np.array([b"b", b"aa", b"b"]),
        np.array([-128, 127], dtype=np.int8),
        np.array(["", ""]),
        [],
        np.array([], dtype=str),
    ],
)
def test_extreme_values_are_kept_apart(labels):
    values = list(labels)
    expected = [(key, [i for i, v in enumerate(values) if v == key]) for key in sorted(set(values))]
    assert list(as_dict(labels).items()) == expected


@pytest.mark.parametrize("count", [2**8 - 1, 2**8, 2**8 + 1, 2**16 - 1, 2**16, 2**16 + 1])
def test_keys_are_kept_apart_where_their_codes_change_width(count):
    sparse = np.arange(count) * 10**9
    for labels in (sparse, [f"{label:015}" for label in sparse.tolist()]):
        assert np.array_equal(tfs.ClusterIndex(labels[::-1]).keys, labels)


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        (np.array([1, 0], dtype=np.uint8), np.int64),
        (np.array([10**9, 0], dtype=np.int32), np.int64),
        ([1.0, 0.0], np.int64),
        ([2**63, 0], np.uint64),
        ([True, False], np.bool_),
        (np.array([True, False]), np.bool_),
        (WORDS, "U3"),
        (["a", "x" * 1000], object),  # A fixed width would pad every key to the longest.
    ],
)
def test_type_of_the_keys(labels, dtype):
    assert tfs.ClusterIndex(labels).keys.dtype == dtype


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, float("nan")], "nan at row 2"),
        (np.array([0, np.inf]), "inf at row 1"),
        (np.array([0, 1e30]), "at row 1"),
        ([0, 1.5, 2.5], "1.5 at row 1"),
        (torch.tensor([1, 2, 0.25]), "0.25 at row 2"),
        (["a", None], "None at row 1"),
        ([1, 2, "3"], "mixes types: row 2"),
        ([1, True], "mixes types: row 1"),
        ([-1, 2**63], "row 1"),
        ([2**64], "row 0"),
        (pd.Series(["a", "b", None]), "row 2"),
        (pd.Series([1, None], dtype="Int64"), "row 1"),
        (pa.array([1, 2, None]), "row 2"),
        (pa.chunked_array([pa.array(["a", None]).dictionary_encode()]), "row 1"),
        (np.ma.array([1, 2], mask=[False, True]), "row 1"),
        (np.eye(3), "argmax"),
        ([[0, 1], [1, 0]], "argmax"),
        ([[0], [1, 0]], "row 1"),
    ],
)
def test_bad_rows_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        tfs.ClusterIndex(labels)


@pytest.mark.parametrize(
    "labels", [5, np.int64(5), "abc", None, {1, 2}, {0: 1}, iter([1]), np.array([1j])]
)
def test_other_things_are_not_labels(labels):
    with pytest.raises(TypeError, match="labels must"):
        tfs.ClusterIndex(labels)
