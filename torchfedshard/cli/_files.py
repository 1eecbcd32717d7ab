"""The flags that say how to read a label file, and the guard on outputs."""

import argparse
import re
from pathlib import Path

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import as_path
from torchfedshard._formats.labels.folders import is_part
from torchfedshard._formats.labels.mindrecord import may_share_set
from torchfedshard._formats.labels.read import read_labels
from torchfedshard._formats.labels.values import one_hot_classes
from torchfedshard.cli._multi_hot import read_hot_table


def add_label_arguments(parser: argparse.ArgumentParser, *, optional: str | None = None) -> None:
    """Add LABELS or, given the help for an ``optional`` one, ``--labels``."""
    if optional:
        meaning = f"{optional}; repeat it for several files"
        parser.add_argument("--labels", action="append", type=as_path, help=meaning)
    else:
        meaning = (
            "a table, JSON, .npy, .npz, .mat, IDX, Parquet, Feather or MindRecord file; several "
            "such files; a folder of parts; or an ImageFolder"
        )
        parser.add_argument("labels", nargs="+", type=as_path, metavar="LABELS", help=meaning)
    parser.add_argument(
        "--columns",
        metavar="A,B,...",
        help="the one-hot or multi-hot columns of LABELS: names, numbers, or ranges such as 1-40",
    )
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


def labels_from(args: argparse.Namespace, *, multilabel: bool = False) -> Array:
    """Return one label for each sample or, with ``multilabel``, a samples x labels table."""
    source = args.labels if len(args.labels) > 1 else args.labels[0]
    if args.columns is None and not multilabel:
        return read_labels(source, args.column, header=args.header)
    table = read_hot_table(source, args.column, args.columns, args.header)
    return table if multilabel else one_hot_classes(table, args.labels[0])


def optional_labels_from(args: argparse.Namespace, *, multilabel: bool = False) -> Array | None:
    if args.labels is not None:
        return labels_from(args, multilabel=multilabel)
    if multilabel or (args.column, args.columns, args.header) != (None, None, None):
        flags = "--multilabel, --columns, --column and --header"
        raise ValueError(f"{flags} describe a label file; pass --labels too")
    return None


def refuse_overwriting(output: Path | None, *inputs: Path | None) -> None:
    """Raise if ``output`` is one of the inputs, under whatever name, or a part of one."""
    if output is None or not output.is_file():
        return
    for source in inputs:
        if source is None or not source.exists():
            continue
        if source.samefile(output) or _is_inside(output, source) or may_share_set(source, output):
            raise ValueError(
                f"writing {output} would overwrite the input {source}; pick another output path"
            )


def _is_inside(file: Path, folder: Path) -> bool:
    """Tell whether the file is where a folder of parts or of classes keeps its samples."""
    folders = list(file.parent.resolve().parents)
    if file.suffix == ".json" or is_part(file):
        folders.append(file.parent)
    return any(map(folder.samefile, folders))
