"""``partition``, ``inspect`` and ``export``, and how every command fails."""

import csv
import dataclasses
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard import Partition
from torchfedshard import partition as schemes
from torchfedshard.cli import main

LABELS = np.array(["ant", "bee", "cat", "NA"])[np.arange(200) % 4]
AGES = np.arange(200) * 37 % 200 / 8
SITES = np.arange(200) % 7
COUNTS = [[1, 0, 2, 1], [1, 3, 0, 0.5]]
TAGS = np.arange(200)[:, None] % [2, 3, 7] == 0
SHARDS = schemes.dirichlet(LABELS, 3, alpha=0.5)

SCHEMES = {
    "iid --clients 3 --column age": lambda: schemes.iid(200, 3),
    "iid --num-clients 3 --sizes 1,1,2 --seed -4": lambda: schemes.iid(
        200, 3, sizes=[1, 1, 2], seed=-4
    ),
    "iid --clients 3 --sizes lognormal:1 --seed 2": lambda: schemes.iid(
        200, 3, sizes=schemes.lognormal_sizes(3, sigma=1, seed=2), seed=2
    ),
    "dirichlet --clients 5 --alpha 0.1 --min-size 20 --self-balancing": lambda: schemes.dirichlet(
        LABELS, 5, alpha=0.1, min_size=20, self_balancing=True
    ),
    "client-dirichlet --clients 4 --alpha 1 --sizes dirichlet:2": lambda: schemes.client_dirichlet(
        LABELS, 4, alpha=1, sizes=schemes.dirichlet_sizes(4, alpha=2)
    ),
    "iid --clients 2 --sizes 5,20 --total 25": lambda: schemes.iid(200, 2, sizes=[5, 20], total=25),
    "dirichlet --clients 2 --alpha 1,5": lambda: schemes.dirichlet(LABELS, 2, alpha=[1, 5]),
    "sorted_shards --clients 4 --shards-per-client 3": lambda: schemes.sorted_shards(
        LABELS, 4, shards_per_client=3
    ),
    "unbalanced_shards --clients 4 --size-exponent 1 --sorted-fraction 0": lambda: (
        schemes.unbalanced_shards(LABELS, 4, size_exponent=1, sorted_fraction=0)
    ),
    "pathological --clients 4 --classes-per-client 2": lambda: schemes.pathological(
        LABELS, 4, classes_per_client=2
    ),
    "from_counts --counts counts.csv": lambda: schemes.from_counts(LABELS, COUNTS),
    "from_counts --counts counts.npy": lambda: schemes.from_counts(LABELS, COUNTS),
    "by_id --column Site": lambda: schemes.by_id(SITES),
    "by_id --column 0 --clients 2": lambda: schemes.by_id(SITES, 2),
    "by_value --column age --clients 4 --strictness 0.5": lambda: schemes.by_value(
        AGES, 4, strictness=0.5
    ),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{site},{age},{label}" for site, age, label in zip(SITES, AGES, LABELS, strict=True)]
    Path("labels.csv").write_text("\n".join(["site,age,label", *rows]))
    np.savetxt("counts.csv", COUNTS, delimiter=",")
    np.save("counts.npy", COUNTS)
    np.save("tags.npy", TAGS)
    rows = [f"{n}.png,{int(a)},{2 * b - 1},{c}" for n, (a, b, c) in enumerate(TAGS.tolist())]
    Path("tags.csv").write_text("\n".join(["file,sea,sky,sun", *rows]))
    SHARDS.save("shards")


@pytest.fixture
def run(capsys):
    def run(line):
        status, (out, err) = main(line.split()), capsys.readouterr()
        assert (status, err) == (0, "")
        return out

    return run


@pytest.fixture
def error_of(capsys):
    def error_of(line):
        before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        status, (out, err) = main(line.split()), capsys.readouterr()
        assert status in (1, 2)
        assert out == ""
        assert err.startswith("torchfedshard: error: ")
        assert err.count("\n") == 1
        assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
        return err

    return error_of


@pytest.mark.parametrize("flags", SCHEMES)
def test_partition_gives_what_python_gives(run, flags):
    out, expected = run(f"partition labels.csv --scheme {flags} -o out"), SCHEMES[flags]()
    assert Partition.load("out") == expected
    assert expected.fingerprint in out
    assert ("skew" in out) == ("--column" not in flags)


@pytest.mark.parametrize(
    "source", ["tags.npy", "tags.csv --columns sea,sky,sun", "tags.csv --columns 1-2,3 --header"]
)
def test_multi_hot_labels(run, source):
    out = run(f"partition {source} --scheme multilabel_dirichlet --clients 4 --alpha 0.5 -o out")
    expected = schemes.multilabel_dirichlet(TAGS, 4, alpha=0.5)
    assert Partition.load("out") == expected
    assert out == f"{expected.summary(TAGS, multilabel=True)}\n"
    assert run(f"inspect out --multilabel --labels {source}") == out


def test_a_picture_of_multi_hot_labels(run):
    imread = pytest.importorskip("matplotlib.image").imread
    run("inspect shards --labels tags.csv --columns sea,sun --plot a.png")
    pixels = imread("a.png")
    assert (pixels[..., 0] != pixels[..., 2]).mean() > 0.3


def test_matching(run):
    Path("test.csv").write_text("\n".join(["site", *map(str, SITES[:50])]))
    flags = "--like shards --like-labels labels.csv --column site --min-size 9 --seed 2"
    run(f"partition test.csv --scheme matching {flags} -o out")
    assert Partition.load("out") == schemes.matching(SHARDS, SITES, SITES[:50], min_size=9, seed=2)


def test_every_scheme_and_argument_has_a_flag(run):
    words = run("partition --help").replace(",", " ").split()
    for name in schemes.__all__:
        signature = inspect.signature(getattr(schemes, name))
        if signature.return_annotation is Partition:
            assert name in words
            for argument in list(signature.parameters)[3 if name == "matching" else 1 :]:
                assert f"--{argument.replace('_', '-')}" in words


def test_inspect_prints_the_summary(run):
    assert run("inspect shards") == f"{SHARDS.summary()}\n"
    assert run("inspect shards --labels labels.csv") == f"{SHARDS.summary(LABELS)}\n"
    printed = json.loads(run("inspect shards --labels labels.csv --column site --json"))
    assert printed == dataclasses.asdict(SHARDS.summary(SITES))


@pytest.mark.parametrize(
    ("flags", "magic"),
    [("a.png", b"\x89PNG"), ("a.SVG --kind heatmap --normalize", b"<?xml"), ("a.pdf", b"%PDF")],
)
def test_inspect_writes_a_picture(run, flags, magic):
    pytest.importorskip("matplotlib")
    assert json.loads(run(f"inspect shards --labels labels.csv --json --plot {flags}"))
    assert Path(flags.split()[0]).read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("flags", "options"),
    [("", {}), ("--kind heatmap", {"kind": "heatmap"}), ("--normalize", {"normalize": True})],
)
def test_the_picture_is_the_plot_that_python_draws(run, flags, options):
    figures = pytest.importorskip("matplotlib.figure")
    imread = pytest.importorskip("matplotlib.image").imread
    run(f"inspect shards --labels labels.csv --plot a.png {flags}")
    figure = figures.Figure(figsize=(8, 4), layout="constrained")
    SHARDS.plot(LABELS, ax=figure.add_subplot(), **options)
    figure.savefig("expected.png", dpi=200)
    pixels = imread("a.png")
    assert np.array_equal(pixels, imread("expected.png"))
    assert (pixels[..., 0] != pixels[..., 2]).mean() > 0.3  # Coloured, unlike axes and text.


def test_exported_json_reads_back(run):
    shards = Partition.from_indices([[], *([n + 20, n] for n in range(12)), []])
    shards.save("many")
    out = run("export many --format json")
    assert Partition.from_indices(json.loads(out)) == shards
    assert run("export many --format json -o many.json") == ""
    assert Path("many.json").read_text() == out


def test_exported_csv_has_a_row_for_each_sample(run):
    shards = schemes.iid(70_000, 3)
    shards.save("large")
    header, *rows = csv.reader(io.StringIO(run("export large --format csv")))
    assert header == ["client", "index"]
    assert rows == [[str(c), str(i)] for c, members in enumerate(shards) for i in members.tolist()]


def test_exported_labels_stay_text_in_a_spreadsheet(run):
    guarded = ["=1+1", "+a", "-a", "@a", " =a", "\ta", "007", "1e5", "1-2", "TRUE", "'a"]
    plain = ["cat", 'a, "b"', "3D", "é"]
    np.save("odd.npy", guarded + plain)
    Partition.from_indices([range(15)[::-1]]).save("one")
    rows = list(csv.DictReader(io.StringIO(run("export one --format csv --labels odd.npy"))))
    assert [row["label"] for row in rows[::-1]] == [f"'{text}" for text in guarded] + plain
    np.save("signed.npy", -np.arange(15))
    assert "\n0,14,-14\r\n" in run("export one --format csv --labels signed.npy")


PARTITION = "partition labels.csv -o out --scheme"
MULTILABEL = "multilabel_dirichlet --clients 2 --alpha 1"
MATCHING = "partition labels.csv --scheme matching --like shards"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("partition labels.csv --scheme iid", "required: -o/--output (see torchfedshard partition"),
        (f"{PARTITION} zipf", "invalid choice: 'zipf'"),
        (f"{PARTITION} iid --clients many", "invalid int value: 'many'"),
        (f"{PARTITION} dirichlet --clients 2 --al 1", "unrecognized arguments: --al"),
        (f"{PARTITION} dirichlet", "needs --clients and --alpha"),
        (f"{PARTITION} iid --clients 2 --alpha 0", "iid does not take --alpha"),
        (f"{PARTITION} by_id --seed 0", "by_id does not take --seed"),
        (f"{PARTITION} iid --clients 2 --self-balancing", "does not take --self-balancing"),
        (f"{PARTITION} from_counts --counts counts.npy --clients 2", "does not take --clients"),
        (f"{PARTITION} from_counts --counts labels.csv", "line 2: --counts needs numbers"),
        (f"{PARTITION} iid --clients 2 --sizes zipf:1", "--sizes must be weights"),
        (f"{PARTITION} iid --clients 2 --sizes 1,2,3", "sizes must have shape (2,)"),
        (f"{PARTITION} iid --clients 2000000000 --sizes dirichlet:1", "there are 200"),
        (f"{PARTITION} dirichlet --clients 2 --alpha nan", "alpha must be finite"),
        (f"{PARTITION} dirichlet --clients 2 --alpha 1 --column age", "4.625 at row 1"),
        (f"{PARTITION} by_value --clients 2", "but sample 0 has 'ant'"),
        (f"{PARTITION} by_id --column nurse", "no column 'nurse'"),
        (f"{PARTITION} dirichlet --clients 2 --alpha 1,x", "'1,x' is not a number"),
        (f"{PARTITION} iid --clients 2 --total 201", "total=201 exceeds"),
        (f"{PARTITION} iid --clients 2 --columns 0,1", "leave it out of --columns"),
        (f"{PARTITION} {MULTILABEL}", "as --columns A,B"),
        (
            f"{PARTITION} {MULTILABEL} --columns site",
            "'site' of labels.csv has the values [0, 1, 2",
        ),
        (f"{MATCHING} -o out", "needs --like-labels"),
        (f"{MATCHING} --like-labels labels.csv -o shards", "overwrite the input"),
        ("inspect shards --multilabel", "pass --labels too"),
        ("partition absent.csv --scheme by_id -o out", "absent.csv: No such file"),
        ("partition labels.csv --scheme by_id -o absent/out", "out: No such file"),
        ("inspect labels.csv", "not a partition file"),
        ("inspect shards --labels counts.npy --column 0", "labels has 2 entries"),
        ("inspect shards --plot a.png", "--plot needs --labels"),
        ("inspect shards --labels labels.csv --plot a.doc", "--plot must end in"),
        ("inspect shards --column 1", "pass --labels too"),
        ("inspect shards --kind heatmap", "pass --plot too"),
        ("export shards --format json --labels labels.csv", "holds only indices"),
        ("export shards --format csv --labels counts.npy --column 0 -o out", "has 2 entries"),
        ("partition labels.csv --scheme by_id -o ./labels.csv", "overwrite the input"),
        ("partition labels.csv --scheme from_counts --counts counts.npy -o counts.npy", "overwr"),
        ("export shards --format csv -o shards", "overwrite the input"),
        ("export shards --format csv --labels labels.csv -o labels.csv", "overwrite the input"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(error_of, line, message):
    assert message in error_of(line)


def test_an_input_is_safe_under_another_name(error_of):
    os.symlink("shards", "link.png")
    os.link("shards", "twin")
    assert "overwrite" in error_of("inspect shards --labels labels.csv --plot link.png")
    assert "overwrite" in error_of("export shards --format json -o twin")


def test_the_files_of_an_input_folder_are_safe(error_of, run):
    Path("images/cat").mkdir(parents=True)
    Path("images/cat/1.png").touch()
    assert "overwrite" in error_of("partition images --scheme by_id -o images/cat/1.png")
    for _ in range(2):
        run("partition images --scheme by_id -o images/shards.npz")


def test_the_other_files_of_a_mindrecord_set_are_safe(error_of, public_data):
    shutil.copytree(public_data / "mindrecord/v2_0_set", "set", copy_function=shutil.copyfile)
    os.chmod("set", 0o700)
    line = "partition set/aclImdb.mindrecord0 --scheme by_id -o set/aclImdb.mindrecord1"
    assert "overwrite" in error_of(line)


def test_a_missing_extra_gives_the_install_command(error_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "torchfedshard[plot]" in error_of("inspect shards --labels labels.csv --plot a.png")


def test_version(run):
    assert run("--version") == f"torchfedshard {tfs.__version__}\n"


@pytest.mark.parametrize("line", ["inspect shards", "export shards --format csv"])
def test_a_closed_pipe_ends_the_command_silently(line):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    command = [sys.executable, "-m", "torchfedshard", *line.split()]
    with os.fdopen(writing_end, "wb") as pipe:
        job = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (job.returncode, job.stderr) == (141, b"")


def test_the_commands_do_not_import_torch():
    script = """
import sys
from torchfedshard.cli import main
assert main("partition labels.csv --scheme by_id -o out".split()) == 0
assert main("inspect out --labels labels.csv".split()) == 0
assert main("export out --format csv".split()) == 0
assert "torch" not in sys.modules
"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
