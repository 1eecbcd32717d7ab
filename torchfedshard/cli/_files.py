"""The flags that say how to read a label file, and the guard on outputs."""

import argparse
import re
from pathlib import Path

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import as_path
from torchfedshard._formats.labels.mindrecord import may_share_set
from torchfedshard._formats.labels.read import read_labels


def add_label_arguments(parser: argparse.ArgumentParser, *, optional: str | None = None) -> None:
    """Add LABELS or, given the help for an ``optional`` one, ``--labels``."""
    formats = ".npy, IDX, CSV, TSV, a text list, Parquet, LEAF JSON, MindRecord or an ImageFolder"
    name = "--labels" if optional else "labels"
    parser.add_argument(name, type=as_path, metavar="LABELS", help=optional or formats)
    parser.add_argument(
        "--column",
        type=lambda text: int(text) if re.fullmatch(r"-?[0-9]+", text) else text,
        metavar="C",
        help="the column of LABELS: its name, or its number from 0",
    )
    parser.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a text table starts with column names, where that is not evident",
    )


def labels_from(args: argparse.Namespace) -> Array | None:
    if args.labels is not None:
        return read_labels(args.labels, args.column, header=args.header)
    if args.column is not None or args.header is not None:
        raise ValueError("--column and --header describe a label file; pass --labels too")
    return None


def refuse_overwriting(output: Path | None, *inputs: Path | None) -> None:
    """Raise if ``output`` is one of the inputs, under whatever name, or a part of one."""
    if output is None or not output.is_file():
        return
    for source in inputs:
        if source is None or not source.exists():
            continue
        if source.samefile(output) or _is_inside(output, source) or may_share_set(source, output):
            raise ValueError(f"writing {output} would overwrite the input {source}; pick another")


def _is_inside(file: Path, folder: Path) -> bool:
    """Tell whether the file is where a folder of LEAF files or of classes keeps its samples."""
    folders = list(file.parent.resolve().parents)
    if file.suffix == ".json":
        folders.append(file.parent)
    return any(map(folder.samefile, folders))
