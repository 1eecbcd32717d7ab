"""``torchfedshard inspect``: a partition file's summary and picture."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from torchfedshard._core.arrays import Array
from torchfedshard._core.extras import import_extra
from torchfedshard._core.files import as_path, atomic_write
from torchfedshard.cli._files import add_label_arguments, optional_labels_from, refuse_overwriting
from torchfedshard.cli._subcommands import Subcommands
from torchfedshard.partition import Partition
from torchfedshard.partition._plot import KINDS

_PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


def add_parser(subparsers: Subcommands) -> None:
    purpose = "summarize or plot a partition file"
    parser = subparsers.add_parser("inspect", help=purpose, description=purpose)
    parser.add_argument("file", type=as_path, metavar="FILE", help="a partition file")
    add_label_arguments(parser, optional="a label file, for classes per client and skew")
    parser.add_argument("--multilabel", action="store_true", help="LABELS has multi-hot rows")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_argument(
        "--plot", type=as_path, metavar="OUT", help="write a picture: .png, .svg or .pdf"
    )
    parser.add_argument("--kind", choices=KINDS, help="the kind of picture; bars by default")
    parser.add_argument("--normalize", action="store_true", help="plot fractions instead of counts")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    refuse_overwriting(args.plot, args.file, *args.labels or ())
    _check_picture_flags(args)
    partition, multilabel = Partition.load(args.file), args.multilabel or args.columns is not None
    labels = optional_labels_from(args, multilabel=multilabel)
    summary = partition.summary(labels, multilabel=multilabel)
    if args.plot is not None and labels is not None:
        options = {"kind": args.kind or "bars", "normalize": args.normalize}
        _save_picture(partition, labels, args.plot, multilabel=multilabel, **options)
    print(json.dumps(dataclasses.asdict(summary), indent=2) if args.json else summary)


def _check_picture_flags(args: argparse.Namespace) -> None:
    if args.plot is None:
        if args.kind or args.normalize:
            raise ValueError("--kind and --normalize describe a picture; pass --plot too")
    elif args.labels is None:
        raise ValueError("--plot needs --labels: a partition file holds only indices")
    elif args.plot.suffix.lower() not in _PICTURE_SUFFIXES:
        raise ValueError(f"--plot must end in {' or '.join(_PICTURE_SUFFIXES)}, not {args.plot}")


def _save_picture(partition: Partition, labels: Array, path: Path, **options: Any) -> None:
    # A bare Figure, since pyplot would look for a display.
    figures = import_extra("matplotlib.figure", extra="plot", purpose="--plot")
    figure = figures.Figure(figsize=(8, 4), layout="constrained")
    partition.plot(labels, ax=figure.add_subplot(), **options)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:], dpi=200)
