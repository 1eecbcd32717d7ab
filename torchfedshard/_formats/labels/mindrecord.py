"""One column of a MindRecord set."""

from pathlib import Path

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.columns import Column, choose_column
from torchfedshard._formats.mindrecord.sets import read_headers
from torchfedshard.data._mindrecord_dataset import MindRecordDataset


def is_mindrecord(path: Path, head: bytes) -> bool:
    """There is no magic number: a file opens with the 64-bit length of a JSON header."""
    return head[4:9] == b"\0\0\0\0{" or path.suffix.rstrip("0123456789") == ".mindrecord"


def may_share_set(source: Path, other: Path) -> bool:
    """Tell whether reading ``source`` may read ``other`` too, as a member of its set."""
    paths = (source, other)
    if not all(map(Path.is_file, paths)) or not source.parent.samefile(other.parent):
        return False
    return all(is_mindrecord(path, _head(path)) for path in paths)


def read_mindrecord(path: Path, column: Column) -> Array:
    names = sorted(read_headers(path)[0].columns)
    name = names[choose_column(column, names, path)]
    return MindRecordDataset(path, [name]).column(name)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)
