"""Reads a samples x labels table, from a ``.npy`` matrix or from columns of any label file."""

import argparse
import re
import reprlib
from collections.abc import Iterator

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.npy import map_npy
from torchfedshard._formats.labels.read import read_labels


def add_columns_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        metavar="A,B,...",
        help="the multi-hot columns of LABELS: names, numbers from 0, or ranges such as 1-40",
    )


def multi_hot_from(args: argparse.Namespace) -> Array:
    if args.labels is None:
        raise ValueError("--multilabel and --columns describe a label file; pass --labels too")
    if args.column is None and args.columns is not None:
        return np.stack([_read_column(args, column) for column in _columns(args.columns)], axis=1)
    if args.column is None and args.labels.suffix.lower() == ".npy":
        return map_npy(args.labels)
    raise ValueError(
        "multi-hot labels are a whole .npy matrix, or one column for each label; "
        f"list those of {args.labels} as --columns A,B,..., and leave out --column"
    )


def _columns(text: str) -> Iterator[int | str]:
    for column in map(str.strip, text.split(",")):
        if numbers := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", column):
            ends = int(numbers[1]), int(numbers[2] or numbers[1])
            yield from range(min(ends), max(ends) + 1)
        else:
            yield column


def _read_column(args: argparse.Namespace, column: int | str) -> Array:
    values = read_labels(args.labels, column, header=args.header)
    for yes, no in ((1, 0), (1, -1), ("True", "False"), ("true", "false")):
        if ((values == yes) | (values == no)).all():
            return np.asarray(values == yes)
    raise ValueError(
        f"column {column!r} of {args.labels} has the values "
        f"{reprlib.repr(np.unique(values).tolist())}, but a multi-hot column has 0 and 1, "
        "-1 and 1, or False and True; leave it out of --columns"
    )
