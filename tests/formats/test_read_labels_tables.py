"""Text tables as people save them: each gives the clean file's labels, or names the cause."""

import csv
import gzip
import random
import warnings

import numpy as np
import pytest

from torchfedshard import read_labels
from torchfedshard._formats.labels import limits

CLEAN = "file,age,label\na.png,31.5,cat\nb.png,4,sea lion\nc.png,7,cat\n"
LABELS = ["cat", "sea lion", "cat"]
HEADERLESS = CLEAN.partition("\n")[2]
CELEBA = "3\nRound Smiling Young\n01.jpg -1  1  1\n02.jpg  1 -1  1\n03.jpg  1  1 -1\n"
PETS = "#Image CLASS\n#a note\npet_1 1\npet_2 2\npet_3 1\n"

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def read(tmp_path):
    def read(content, column=None, *, name="labels.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_labels(tmp_path / name, column, **options).tolist()

    return read


SAME_TABLE = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("31.5", "31,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "padding": CLEAN.replace(",", " , "),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252 in another column": CLEAN.replace("a.png", "é.png").encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "no final newline": CLEAN.strip(),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "separators in quotes": CLEAN.replace("b.png", '"b,\n\n""x"";.png"'),
    "a document in a cell": CLEAN.replace("b.png", "b" * 200_000),
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n"),
    "empty rows at the end": CLEAN + ",,\n,,\n",
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "a title": "Pets, 2024\n\n" + CLEAN,
    "a padded title that is the name": "Label,,\n,,\n" + CLEAN,
    "comments": "# made by us, today, twice\n# more\n" + CLEAN,
    "letter case": CLEAN.replace("label", "LABEL"),
    "pandas' index": CLEAN.replace("file", ""),
}


@pytest.mark.parametrize("column", [None, "label", 2])
@pytest.mark.parametrize("variant", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(read, variant, column):
    assert read(SAME_TABLE[variant], column) == LABELS


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (HEADERLESS, {"column": 2}, LABELS),
        (HEADERLESS, {"column": 1}, [31.5, 4, 7]),
        (CLEAN, {"column": 1}, [31.5, 4, 7]),
        (CLEAN, {"column": 0, "header": True}, ["a.png", "b.png", "c.png"]),
        ("3\n1\n2\n\n\n", {}, [3, 1, 2]),
        ("digit\n3\n1\n", {}, [3, 1]),
        ("cat\nsea lion\ncat\n", {"name": "l.txt"}, LABELS),
        ("label\nsea lion\nred fox\n", {"name": "l.txt"}, ["sea lion", "red fox"]),
        ("Pets\n\nlabel\ncat\n", {}, ["cat"]),
        ("cat\ndog\n", {"header": False}, ["cat", "dog"]),
        ("y\nn\ny\n", {"header": False}, ["y", "n", "y"]),
        ("0\n3\n1\n", {"header": True}, [3, 1]),
        ("Label,label\n1,2\n", {"column": "label"}, [2]),
        ("a/x.jpg 3\nb/my cat, 2.jpg 0\nb/z.jpg   1 \n", {"name": "l.txt"}, [3, 0, 1]),
        ("a/x.mp4 3\nb/y.mp4 0\n", {}, [3, 0]),
        ("a.jpg,cat\nb.jpg,dog\n", {}, ["cat", "dog"]),
        ("Pets, 2024\n" + HEADERLESS, {"column": 2, "header": False}, LABELS),
        ("Pets,\n,\ntom,cat\nrex,dog\n", {"column": 1, "header": False}, ["cat", "dog"]),
        ("name,label\nfirst,a\nsecond,b\ntotal,a\n", {}, ["a", "b", "a"]),
        (CELEBA, {"name": "l.txt", "column": "Smiling"}, [1, -1, 1]),
        (CELEBA, {"name": "l.txt", "column": 2, "header": False}, [1, -1, 1]),
        (
            '"age" "kind"\n"1" 4 "cat"\n"2" 5 "dog"\n',
            {"name": "r", "column": "kind"},
            ["cat", "dog"],
        ),
        (PETS, {"name": "l.txt", "column": 1}, [1, 2, 1]),
        (PETS.replace("a note", "note"), {"name": "l.txt", "column": "class"}, [1, 2, 1]),
        ("#love,pos\nhello,neg\nhi,pos\n", {"column": 1}, ["pos", "neg", "pos"]),
        ("#,Name,Type\n1,Ivy,grass\n2,Sam,fire\n", {"column": "#"}, [1, 2]),
        ("# id,label\n0,1\n1,0\n2,1\n", {"column": "label"}, [1, 0, 1]),
        ("# id,kind\n0,1\n1,0\n2,1\n", {"column": 1, "header": True}, [1, 0, 1]),
        ("x,y\n0.5,1\n0.7,0\n", {}, [1, 0]),
        ("# 1 2,5\nx,6\n", {"column": 1}, [5, 6]),
        ("clip/a 300 5\nclip/b 120 6\n", {"name": "l.txt", "column": 2}, [5, 6]),
        ('text\tlabel\n"Yes\t1\nNo"\t0\n"So" it is\t"2"\n', {"name": "l.tsv"}, [1, 0, 2]),
        ('label\ttext\n1\t"two\nlines"\n0\tone\n', {"name": "l.tsv"}, [1, 0]),
    ],
)
def test_headers_and_lists(read, content, options, expected):
    assert read(content, **options) == expected


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["NA", "None", "null", "nan"], ["NA", "None", "null", "nan"]),
        (["007", "7", "07"], ["007", "7", "07"]),
        (["1_0", "1_1", "10"], ["1_0", "1_1", "10"]),
        (["+1", "-1"], [1, -1]),
        (["1.0", "2", "3e0"], [1, 2, 3]),
        (["0.5", "2"], [0.5, 2.0]),
        ([str(2**64 - 1), str(2**64 - 2)], [2**64 - 1, 2**64 - 2]),
        ([str(2**70), "1"], [str(2**70), "1"]),
        (["e\u0301", "\u00e9"], ["\u00e9", "\u00e9"]),
    ],
)
def test_labels_keep_their_meaning(read, texts, expected):
    assert repr(read("\n".join(["label", *texts]))) == repr(expected)


def test_a_word_among_numbers_makes_them_all_text(read):
    with pytest.warns(UserWarning, match="line 3: 'X' stands among numbers") as caught:
        assert read("label\n1\nX\n2\n") == ["1", "X", "2"]
    assert caught[0].filename == __file__


def test_spellings_of_one_word_are_named_but_letters_are_not(read):
    with pytest.warns(UserWarning, match=r"'cat', 'Cat', 'cat\.', which are read as 3 classes"):
        assert read("label\ncat\ndog\nCat\ncat.\n") == ["cat", "dog", "Cat", "cat."]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert read("label\nA\na\nC\nC++\nNA\n") == ["A", "a", "C", "C++", "NA"]
        assert read("label\n0.0\n-0.0\n2\n2.00\n0.5\n") == [0, 0, 2, 2, 0.5]


@pytest.mark.parametrize("separator", [" ", ",", "\t", ";"])
@pytest.mark.parametrize(
    "table",
    [
        '"label"\n"1"|"sea lion"\n"2"|"dog"\n',
        '"file"|"label"\n"1"|"a.png"|"sea lion"\n"2"|"b.png"|"dog"\n',
        '"id"|"label"|"age"\n"4"|7|"sea lion"|0.5\n"9"|8|"dog"|NA\n',
    ],
)
def test_a_table_as_r_writes_it(read, table, separator):
    assert read(table.replace("|", separator)) == ["sea lion", "dog"]


def test_a_long_cell_is_read(read):
    assert read(f'text,label\n"{"word, " * 50_000}",3\nshort,4\n') == [3, 4]


def test_a_label_that_equals_the_header_is_read_by_number(read):
    assert read("label\ncat\nlabel\n", column=0, header=True) == ["cat", "label"]


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        ("", None, "has no labels"),
        ("id,label\n", None, "no labels below its header"),
        (CLEAN, "kind", "no column 'kind' among 'file', 'age', 'label'"),
        (CLEAN, 3, "must be a number from 0 to 2, not 3"),
        (HEADERLESS, None, "no column with a usual name"),
        ("label,target\n1,2\n", None, "several columns that fit: 'label', 'target'"),
        ("cat\ndog\n", None, "line 1: 'cat' may be a header or a sample; pass header="),
        ("NA\n1\n2\n", None, "may be a header or a sample"),
        ("y\nn\ny\n", None, "'y' may be a column name or a label"),
        (",0\n0,5\n1,0\n", 1, "may be a header or a sample"),
        ("0,1\n5,1\n7,0\n", 1, "may be a header or a sample"),
        ("file.name,kind\na.png,cat\nb.png,dog\n", None, "may be a header or a sample"),
        ("label\n1\n\n2\n", None, "line 3: the row is empty"),
        ("\n1\n2\n", None, "line 1: the row is empty"),
        ('label\n1\n""\n', None, "line 3: the label is empty"),
        (CLEAN.replace("b.png,4,sea lion", ",,"), None, "line 3: the row is empty"),
        (CLEAN.replace("sea lion", ""), None, "line 3: the label is empty"),
        (CLEAN.replace("b.png", "b,c.png"), None, "line 3: expected 3 cells.*found 4"),
        (CLEAN.replace("b.png,", ""), None, "line 3: expected 3 cells.*found 2"),
        (CLEAN.replace("age,", ""), "label", "line 1: expected 3 cells"),
        ("image,x,y,w,h\na.png,1,2,3,4\n", None, "y may be a coordinate; name the label's column"),
        ("file,kind\na.png,cat\nb.png,dog\nfile,kind\nc.png,cat\n", None, "may be a header or"),
        ("id,kind\n1,cat\n2,dog\nid,kind\n3,cat\n", 1, "may be a header or a sample"),
        ("file,0\na.png,1\nb.png,0\n", 1, "may be a header or a sample"),
        ("0\ncat\ndog\ncat\n", None, "line 1: '0' may be a header or a sample"),
        ("y\nn\nn\n", None, "'y' may be a column name or a label"),
        ("7,target\n8,nontarget\n", None, "'target' may be a column name or a label"),
        ("a.png,class\nb.png,module\n", None, "'class' may be a column name or a label"),
        ("Pets\na.png,cat\nb.png,cat\n", 1, "pass header=False or --no-header"),
        ("#N/A\n1\n2\n", None, "may be a header or a sample"),
        (CLEAN.replace("b.png", '"b.png'), None, "line 3: .*close its quotes"),
        ('id,label\n1,"cat\n2,dog"\n3,cat\n', None, "line 3: .*stray quote"),
        (CLEAN + CLEAN, None, "line 5: the header is repeated"),
        ("id,label\na,1\nb,2\nTotal,3\n", None, "line 4: 'Total' looks like a row of totals"),
        ("id,label\n-,kg\na,1\nb,2\n", None, "below line 1: 'kg' stands between the header"),
        ("a;1,5\nb;2,5\n", 1, "could be separated by ',' or by ';'"),
        ("a/x.jpg 1\na/y.jpg\na/z.jpg 2\n", None, "line 2: expected 2 cells"),
        ("a/x.jpg 1\na/my y.jpg 1 2\na/z.jpg 2\n", None, "line 2: expected 2 cells"),
        ("label\ncaf\xe9\n".encode("cp1252"), None, "line 2: the label is not UTF-8"),
        (CLEAN.encode("utf-16-le"), None, "UTF-16 without a byte-order mark"),
        (CLEAN.encode("utf-16")[:-1], None, "damaged: it is not utf-16"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], None, "truncated"),
    ],
)
def test_what_could_lose_or_shift_a_row_is_refused(read, content, column, message):
    with pytest.raises(ValueError, match=message):
        read(content, column)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("label\n0\n0\nNaN\n0\n", {}, "line 4: 'NaN' among numbers"),
        ("label\n0\n1\nNA\n?\n0\n1\n", {}, "line 4: 'NA' among numbers"),
        ("label\n1\n2\n10\nn/a\n", {}, "line 5: 'n/a' among numbers"),
        ("id,label\na,007\nb,#DIV/0!\n", {}, "line 3: '#DIV/0!' among numbers"),
        ("label\n1.1\n1.10\n1.2\n", {}, "line 3: 1.10 and the earlier 1.1"),
        ("id;label\na;1\nb;999\nc;1.000\n", {}, "line 4: .*1.000 may separate thousands"),
        ("x,y,species\n3,4,cat\n", {}, "'x', 'y', 'species', so y may be a coordinate"),
        ("kind\ncat\nkind\ndog\n", {"column": "kind"}, "line 3: the header is repeated"),
        ("kind\ncat\nkind\ndog\n", {"header": True}, "line 3: the header is repeated"),
        ("id,label\na,1\nTotal,3\n", {"header": True}, "line 3: 'Total' looks like a row of"),
        ("tom\nrex,dog\nkit,cat\n", {"column": 1, "header": False}, "line 1: 'tom' may be a title"),
    ],
)
def test_what_is_in_doubt_is_refused(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_a_first_sample_without_a_label_is_no_title(read):
    with pytest.raises(ValueError, match="line 1: the label is empty"):
        read("a.png,\nb.png,cat\nc.png,dog\n", 1, header=False)


def test_a_header_with_one_name_of_two_is_not_taken_for_a_title(read):
    with pytest.raises(ValueError, match="line 1: 'kind', '' may be a title or the header"):
        read("kind,\ncat,1\ndog,2\n", 0, header=True)
    assert read("Pets,\n,\nkind,age\ncat,1\n", 0, header=True) == ["cat"]


@pytest.mark.parametrize("separator", ",;\t")
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, separator):
    warnings.filterwarnings("ignore", ".*write them alike")
    rng, path = random.Random(0), tmp_path / "random.csv"

    def text(alphabet):
        return "k" + "".join(rng.choices(alphabet, k=rng.randrange(6))) + "k"

    for _ in range(60):
        rows = [[text("ab ,;|\t\n\"'#"), text('ab ,;|"#é')] for _ in range(rng.randrange(1, 300))]
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([["text", "label"], *rows])
        assert read_labels(path).tolist() == [label for _, label in rows]


def test_what_savetxt_writes_is_read_back(tmp_path):
    np.savetxt(tmp_path / "l.txt", [[3, 0.5], [1, 0.25]], header="class weight")
    assert repr(read_labels(tmp_path / "l.txt", 0).tolist()) == "[3, 1]"
    assert read_labels(tmp_path / "l.txt", 1).tolist() == [0.5, 0.25]


def test_the_csv_modules_limit_is_put_back(read):
    original = csv.field_size_limit(1234)  # An earlier read must not have set the expected value.
    try:
        assert read(SAME_TABLE["a document in a cell"]) == LABELS
        assert csv.field_size_limit() == 1234
        with pytest.raises(ValueError, match="the label is empty"):
            read(CLEAN.replace("sea lion", ""))
        assert csv.field_size_limit() == 1234
    finally:
        csv.field_size_limit(original)


def test_files_past_the_limits_are_refused(read, monkeypatch):
    with pytest.raises(ValueError, match="line over the limit of 16,777,216"):
        read(gzip.compress(b"x" * (2**24 + 1), 1))
    monkeypatch.setattr(limits, "MAX_ROWS", 5000)
    with pytest.raises(ValueError, match="over 5,000 rows"):
        read("1\n" * 6000)
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 5000)
    with pytest.raises(ValueError, match="GiB of text"):
        read(gzip.compress(b"1" * 6000))
