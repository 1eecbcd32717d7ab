"""A PaddedDataset's placeholders have the types of its samples."""

from pathlib import Path

import numpy as np
import pytest
import torch

import torchfedshard as tfs

FIXTURES = Path(__file__).parent / "mindrecord"
TYPES = tfs.MindRecordDataset(FIXTURES / "b_types/types.mindrecord", ["i32", "grid32"])
CENSUS = tfs.MindRecordDataset(FIXTURES / "a_census/train.mindrecord", ["data", "income_labels"])
ARRAYS = tfs.ArrayDataset((torch.ones(4, 3).bfloat16(), np.arange(4, dtype=np.int16), list("abcd")))


def forms(batch):
    columns = batch.values() if isinstance(batch, dict) else batch
    return [(it.dtype, it.shape) if torch.is_tensor(it) else type(it) for it in columns]


@pytest.mark.parametrize(
    ("dataset", "padded_sample", "key"),
    [
        (TYPES, {"i32": -1, "grid32": np.zeros((2, 3))}, "i32"),
        (CENSUS, {"data": np.zeros(499), "income_labels": -1}, "income_labels"),
        (ARRAYS, ([0, 0, 0], -1.0, ""), 1),
        ([(np.ones(2, np.float32), 7)], (torch.zeros(2).double(), np.int8(-1)), 1),
        ([(torch.tensor(True), 0.5)], [False, -1], 1),
    ],
)
def test_batches_have_one_form_with_or_without_placeholders(dataset, padded_sample, key):
    size, padded = len(dataset), tfs.PaddedDataset(dataset, padded_sample)
    order = [0, 0, 0, size, size, 0, size, size]
    batches = [batch for batch, _ in tfs.make_loader(padded, 2, train=False, sampler=order)]
    assert [forms(batch) for batch in batches] == [forms(batches[0])] * 4
    assert (batches[3][key] == -1).all()


@pytest.mark.parametrize("value", [-1, 256, 0.5, float("nan")])
def test_a_value_that_the_type_cannot_hold_is_refused(value):
    padded = tfs.PaddedDataset(tfs.ArrayDataset({"y": np.zeros(3, np.uint8)}), {"y": value})
    with pytest.raises(ValueError, match=rf"padded_sample\['y'\] is {value}, .* type uint8"):
        padded[3]


def test_what_has_no_counterpart_stays_as_it_is():
    sample = {"tokens": [0], "note": None, "extra": 1}
    assert tfs.PaddedDataset([{"tokens": [1, 2], "note": "a"}], sample)[1] == (sample, False)
    assert tfs.PaddedDataset([], sample)[0] == (sample, False)
