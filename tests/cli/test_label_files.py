"""``--counts`` tables, one-hot labels, and several label files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torchfedshard as tfs
from torchfedshard.cli import main

LABELS = np.array(["ant", "bee", "cat"])[np.arange(60) % 3]
COUNTS = [[10, 0, 1], [10, 20, 19]]
FROM_COUNTS = "partition labels.npy --scheme from_counts --counts counts.csv -o out"


@pytest.fixture(autouse=True)
def _with_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("labels.npy", LABELS)


@pytest.mark.parametrize(
    ("table", "flag"),
    [
        ("10,0,1\n10,20,19\n", ""),
        ("10 0 1\n10  20 19\n", ""),
        ("10;0;1\r\n\r\n10;20;19\r\n;;\r\n", ""),
        ("10\t0\t1\n10\t20\t19", ""),
        ("#sites\n10,0,1 # north, east\n# more\n10,20,19\n", ""),
        ("first,second,third\n10,0,1\n10,20,19\n", ""),
        ("Samples by site\n\nsite,cat,ant,bee\nnorth,1,10,0\nsouth,19,10,20\n", ""),
        (",0,1,2\n0,10,0,1\n1,10,20,19\n", ""),
        ("0,1,2\n10,0,1\n10,20,19\n", "--counts-header"),
        ("10;0;1;\n10;20;19;\n", ""),
    ],
)
def test_counts_read_like_any_table(capsys, table, flag):
    Path("counts.csv").write_bytes(table.encode())
    assert (main(f"{FROM_COUNTS} {flag}".split()), capsys.readouterr().err) == (0, "")
    assert tfs.Partition.load("out").counts(LABELS).tolist() == COUNTS


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("0,1,2\n10,0,1\n10,20,19\n", "line 1: '0', '1', '2' may be a header or a client"),
        ("#N/A,5,5\n10,5,5\n10,10,10\n", "line 1: '#N/A', '5', '5' may be a header or a client"),
        ("10,5,5\n#DIV/0!,5,5\n", "line 2: --counts needs numbers such as 1234.5, not '#DIV/0!'"),
        ("10,5,5\n,5,5\n", "line 2: --counts needs numbers"),
        (",5,5\n10,5,5\n", "line 1: '', '5', '5' may be a header or a client"),
        ("10,5,5\n10,5\n1,1,1\n", "line 2: expected 3 cells"),
        ("10\n10,5,5\n1,1,1\n", "line 1: expected 3 cells"),
        ("cat,ant,be\n1,2,3\n", "names some labels, but not 'bee'"),
        ("ant,bee,cat\n", "has no rows"),
    ],
)
def test_counts_that_could_gain_or_lose_a_client_are_refused(capsys, table, message):
    Path("counts.csv").write_text(table)
    assert main(FROM_COUNTS.split()) == 1
    assert message in capsys.readouterr().err


def test_a_client_may_look_like_a_header(capsys):
    Path("counts.csv").write_text("0,1,2\n2,1,0\n")
    assert main(FROM_COUNTS.split()) == 1
    assert "may be a header or a client" in capsys.readouterr().err
    assert main(f"{FROM_COUNTS} --no-counts-header".split()) == 0
    assert tfs.Partition.load("out").counts(LABELS).tolist() == [[0, 10, 20], [20, 10, 0]]


@pytest.mark.parametrize(
    "source", ["hot.npy", "hot.parquet", "hot.csv --columns ant,bee,cat", "a.npy b.npy"]
)
def test_one_hot_labels_and_several_files_are_split_by_class(source):
    hot = np.eye(3, dtype=int)[np.arange(60) % 3]
    np.save("hot.npy", hot)
    np.save("a.npy", LABELS[:25])
    np.save("b.npy", LABELS[25:])
    pq.write_table(pa.table({"label": hot.tolist()}), "hot.parquet")
    np.savetxt("hot.csv", hot, "%d", ",", header="ant,bee,cat")
    assert main(f"partition {source} --scheme dirichlet --clients 3 --alpha 1 -o out".split()) == 0
    assert tfs.Partition.load("out") == tfs.partition.dirichlet(LABELS, 3, alpha=1)


def test_the_advice_on_multi_hot_rows_can_be_followed(capsys):
    tags = (np.arange(60)[:, None] % [2, 3, 7] == 0).astype(int)
    pq.write_table(pa.table({"label": tags.tolist()}), "tags.parquet")
    line = "partition tags.parquet --clients 3 --alpha 1 -o out --scheme"
    assert main(f"{line} dirichlet".split()) == 1
    assert "use --scheme multilabel_dirichlet" in capsys.readouterr().err
    assert main(f"{line} multilabel_dirichlet".split()) == 0
    assert tfs.Partition.load("out") == tfs.partition.multilabel_dirichlet(tags, 3, alpha=1)


def test_labels_may_be_repeated_and_no_part_is_overwritten(capsys):
    Path("parts").mkdir()
    for name, labels in (("a", LABELS[:25]), ("b", LABELS[25:])):
        pq.write_table(pa.table({"label": labels}), f"parts/{name}.parquet")
    tfs.partition.iid(60, 2).save("out")
    assert (
        main(["inspect", "--labels", "parts/a.parquet", "--labels", "parts/b.parquet", "out"]) == 0
    )
    assert main(["partition", "parts", "--scheme", "by_id", "-o", "parts/b.parquet"]) == 1
    assert "would overwrite the input" in capsys.readouterr().err
