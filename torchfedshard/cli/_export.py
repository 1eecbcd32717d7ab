"""``torchfedshard export``: a partition file as JSON or CSV, for other frameworks."""

import argparse
import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from torchfedshard._core.arrays import Array, group_numbers
from torchfedshard._core.files import as_path, atomic_write
from torchfedshard.cli._files import add_label_arguments, optional_labels_from, refuse_overwriting
from torchfedshard.cli._subcommands import Subcommands
from torchfedshard.partition import Partition
from torchfedshard.partition._partition import at_members

_ROWS_A_BLOCK = 2**16
# What a spreadsheet would take for a formula, a number, a date or a bool; and the guard itself.
_NOT_PLAIN_TEXT = re.compile(
    r"\s*[-=+@']|[\t\r\n]|\s*[.$(]?\d[\d\s.,:/%)e+-]*$|(true|false)$", re.I
)


def add_parser(subparsers: Subcommands) -> None:
    purpose = "write a partition file as JSON or CSV"
    parser = subparsers.add_parser("export", help=purpose, description=purpose)
    parser.add_argument("file", type=as_path, metavar="FILE", help="a partition file")
    parser.add_argument(
        "--format",
        required=True,
        choices=("json", "csv"),
        help="json: each client's list of indices; csv: rows of client and index",
    )
    parser.add_argument(
        "-o", "--output", type=as_path, metavar="OUT", help="by default, standard output"
    )
    add_label_arguments(parser, optional="a label file, to add a label column to the CSV")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    if args.format == "json" and args.labels is not None:
        raise ValueError("--format json holds only indices; drop --labels, or use --format csv")
    refuse_overwriting(args.output, args.file, *args.labels or ())
    partition, labels = Partition.load(args.file), optional_labels_from(args)
    pieces = _as_json(partition) if args.format == "json" else _as_csv(partition, labels)
    with atomic_write(args.output) if args.output else nullcontext(sys.stdout.buffer) as file:
        for piece in pieces:
            file.write(piece.encode())


def _as_json(partition: Partition) -> Iterator[str]:
    for client, members in enumerate(partition):
        yield f'{"," if client else "{"}\n"{client}": {json.dumps(members.tolist())}'
    yield "\n}\n"


def _as_csv(partition: Partition, labels: Array | None) -> Iterator[str]:
    columns: dict[str, Array] = {
        "client": group_numbers(partition.sizes),
        "index": partition.indices,
    }
    if labels is not None:
        rows = at_members(partition, np.arange(len(labels), dtype=np.int64), "--labels")
        columns["label"] = labels[rows]
    yield ",".join(columns) + "\r\n"
    for start in range(0, len(partition.indices), _ROWS_A_BLOCK):
        block = [column[start : start + _ROWS_A_BLOCK].tolist() for column in columns.values()]
        if labels is not None and labels.dtype.kind in "OSU":
            block[-1] = [_as_spreadsheet_text(label) for label in block[-1]]
        text = io.StringIO()
        csv.writer(text).writerows(zip(*block, strict=True))
        yield text.getvalue()


def _as_spreadsheet_text(label: object) -> str:
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    return f"'{text}" if _NOT_PLAIN_TEXT.match(text) else text
