"""``torchfedshard partition``: from a label file to a partition file."""

import argparse

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import as_path
from torchfedshard.cli._files import add_label_arguments, labels_from, refuse_overwriting
from torchfedshard.cli._schemes import add_scheme_arguments, partitioner_from
from torchfedshard.cli._subcommands import Subcommands


def add_parser(subparsers: Subcommands) -> None:
    purpose = "split the samples of a label file among clients"
    parser = subparsers.add_parser("partition", help=purpose, description=purpose)
    add_label_arguments(parser)
    parser.add_argument(
        "-o", "--output", required=True, type=as_path, metavar="FILE", help="the file to write"
    )
    add_scheme_arguments(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    partitioner = partitioner_from(args)
    refuse_overwriting(args.output, *args.labels, args.counts, args.like, args.like_labels)
    multilabel = args.scheme == "multilabel_dirichlet"
    labels = labels_from(args, multilabel=multilabel)
    if args.scheme == "by_value" and labels.dtype.kind in "OU":
        labels = _as_numbers(labels)
    partition = partitioner(labels)
    are_classes = args.scheme not in ("by_id", "by_value") and labels.dtype.kind != "f"
    summary = partition.summary(
        labels if are_classes or multilabel else None, multilabel=multilabel
    )
    partition.save(args.output)
    print(summary)


def _as_numbers(texts: Array) -> Array:
    """Read values that were kept as text, such as 007, or name the one that is no number."""
    for row, text in enumerate(texts.tolist()):
        try:
            float(text)
        except (TypeError, ValueError):
            raise ValueError(
                f"--scheme by_value needs numbers such as 1234.5, but sample {row} has {text!r}"
            ) from None
    return texts.astype(float)
