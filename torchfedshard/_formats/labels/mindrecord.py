"""One column of a MindRecord set."""

from pathlib import Path

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.columns import ColumnKey, choose_column
from torchfedshard._formats.memory_map import map_file
from torchfedshard._formats.mindrecord.reader import MindRecordReader


def is_mindrecord(path: Path, head: bytes) -> bool:
    """There is no magic number: a file opens with the 64-bit length of a JSON header."""
    return head[4:9] == b"\0\0\0\0{" or path.suffix.rstrip("0123456789") == ".mindrecord"


def may_share_set(source: Path, other: Path) -> bool:
    """Tell whether reading ``source`` may read ``other`` too, as a member of its set."""
    paths = (source, other)
    if not all(map(Path.is_file, paths)) or not source.parent.samefile(other.parent):
        return False
    return all(is_mindrecord(path, bytes(map_file(path)[0][:9])) for path in paths)


def read_mindrecord(files: Path | list[Path], column: ColumnKey, first: Path) -> Array:
    reader = MindRecordReader(files)
    names = list(reader.schema)
    return reader.read_column(names[choose_column(column, names, first)])
