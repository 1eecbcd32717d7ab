"""Samples that have several labels."""

import numpy as np
import pytest
import torch
from scipy import sparse, stats

import torchfedshard as tfs
from torchfedshard import Partition
from torchfedshard.partition import dirichlet, multilabel_dirichlet

ROWS = np.random.default_rng(0).random((3_000, 5)) < [0.5, 0.02, 0.2, 0, 0.1]
SHARDS = multilabel_dirichlet(ROWS, 6, alpha=0.3)


def test_one_hot_rows_are_split_as_their_classes():
    labels = np.random.default_rng(0).choice([0, 2, 3], 500, p=[0.6, 0.1, 0.3])
    options = {"alpha": 0.05, "min_size": 9, "seed": 4}
    assert multilabel_dirichlet(np.eye(5)[labels], 20, **options) == dirichlet(
        labels, 20, **options
    )


def test_the_rarest_label_decides_and_unlabelled_rows_are_dealt_evenly():
    shards = multilabel_dirichlet(ROWS, 50, alpha=1e-9, min_size=0)
    owners, left = shards.owners(len(ROWS)), np.ones(len(ROWS), dtype=bool)
    holders = []
    for label in (1, 4, 2, 0):
        (holder,) = np.unique(owners[left & ROWS[:, label]])
        holders.append(holder)
        left &= ~ROWS[:, label]
    assert len(set(holders)) > 2
    assert np.ptp(np.bincount(owners[left], minlength=50)) <= 1
    assert np.ptp(multilabel_dirichlet(np.zeros((50, 2)), 7, alpha=0.01).sizes) == 1


def test_a_rare_label_has_dirichlet_shares_beside_a_common_one():
    rows = np.column_stack([np.ones(20_000), np.eye(100, dtype=bool).repeat(200, axis=0)])
    shares = multilabel_dirichlet(rows, 3, alpha=2).counts(rows, multilabel=True)[0, 1:] / 200
    assert stats.kstest(shares, stats.beta(2, 4).cdf).pvalue > 1e-3


def containers():
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    lists = ROWS.astype(int).tolist()
    with_zero = sparse.csr_matrix(ROWS | (np.arange(5) == 3), dtype=float)
    with_zero.data[with_zero.indices == 3] = 0
    yield from (lists, np.asfortranarray(ROWS, ">f4"), torch.tensor(ROWS), list(torch.tensor(ROWS)))
    yield from (sparse.coo_array(ROWS), sparse.csc_matrix(ROWS), with_zero)
    yield from (pandas.DataFrame(ROWS).astype({0: int}), pandas.Series(lists), arrow.array(lists))
    yield pytest.importorskip("datasets").Dataset.from_dict({"tags": lists})["tags"]


def test_any_container_gives_the_same():
    for rows in containers():
        assert multilabel_dirichlet(rows, 6, alpha=0.3) == SHARDS


def test_counts_skew_and_summary_follow_the_table_of_label_counts():
    table = np.array([ROWS[members].sum(axis=0) for members in SHARDS])
    assert np.array_equal(SHARDS.counts(ROWS, multilabel=True), table)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    skew = np.abs(table - expected).sum() / 2 / table.sum()
    assert SHARDS.skew(ROWS, multilabel=True) == pytest.approx(skew)
    summary = SHARDS[:5].summary(ROWS, multilabel=True)
    assert (summary.num_classes, summary.num_unassigned) == (5, SHARDS.sizes[5])
    assert summary.classes_per_client.mean == (table[:5] > 0).sum() / 5
    assert Partition.from_indices([[], [0]]).skew([[0, 0]], multilabel=True) == 0


def test_plots_draw_that_table():
    pytest.importorskip("matplotlib").use("agg")
    table = SHARDS.counts(ROWS, multilabel=True).T.tolist()
    ax = SHARDS.plot(ROWS, kind="heatmap", multilabel=True)
    figure = tfs.partition.plot_side_by_side({"a": SHARDS}, ROWS, kind="heatmap", multilabel=True)
    assert ax.images[0].get_array().tolist() == table
    assert figure.axes[0].images[0].get_array().tolist() == table
    assert SHARDS.plot(ROWS, multilabel=True).get_ylabel() == "labels"
    pytest.importorskip("matplotlib.pyplot").close("all")


def test_a_sparse_table_stays_sparse():
    rows = sparse.identity(300_000, format="csr")
    shards = multilabel_dirichlet(rows, 2, alpha=1)
    assert shards.summary(rows, multilabel=True).classes_per_client.mean == 150_000


@pytest.mark.parametrize("rows", [ROWS, ROWS.tolist(), torch.tensor(ROWS), sparse.csr_array(ROWS)])
@pytest.mark.parametrize(
    "call", [lambda rows: dirichlet(rows, 2, alpha=1), SHARDS.counts, SHARDS.summary]
)
def test_single_label_calls_name_the_multi_label_ones(call, rows):
    with pytest.raises((TypeError, ValueError), match=r"multilabel_dirichlet.*multilabel=True"):
        call(rows)


def test_argmax_is_advised_only_where_it_loses_no_label():
    for rows, advised in ((ROWS, False), (np.eye(3), True)):
        with pytest.raises(ValueError, match="one-dimensional") as caught:
            dirichlet(rows, 2, alpha=1)
        assert ("argmax" in str(caught.value)) == advised


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 1, 1], r"not of shape \(3,\); for one label per sample, use dirichlet"),
        (np.ones((3, 0)), "not of shape"),
        ([], "labels is empty"),
        ([[0, 1], [-1, 1]], "row 1 has -1; .*labels > 0"),
        ([[0, 1], [np.nan, 1]], "row 1 has nan"),
        ([[0, 1], [None, 1]], "row 1 has None"),
        (sparse.coo_array(([1, 1], ([1, 1], [0, 0]))), "row 1 has 2"),
        ([[3], [1, 7]], "differ in length.*MultiLabelBinarizer"),
        (np.ma.masked_equal([[0, 1], [1, 9]], 9), "no value at row 1"),
        ([["a", "b"]], "table of 0 and 1"),
        (None, "table of 0 and 1"),
    ],
)
def test_bad_tables(rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        multilabel_dirichlet(rows, 1, alpha=1)


def test_too_few_rows():
    with pytest.raises(ValueError, match="labels has 10 entries"):
        SHARDS.counts(ROWS[:10], multilabel=True)
