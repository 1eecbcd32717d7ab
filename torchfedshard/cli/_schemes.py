"""The flags that choose a scheme. Which ones apply follows from the scheme's signature."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any

from torchfedshard import partition
from torchfedshard._core.arrays import Array
from torchfedshard._core.files import as_path
from torchfedshard._formats.labels.read import read_labels
from torchfedshard.cli._counts import read_counts
from torchfedshard.partition import Partition


def _matching(
    labels: Array, *, like: Partition, like_labels: Array, min_size: int = 1, seed: int = 0
) -> Partition:
    """As for the other schemes, the labels to split come first."""
    return partition.matching(like, like_labels, labels, min_size=min_size, seed=seed)


def _alpha(text: str) -> float | list[float]:
    try:
        return [float(number) for number in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number, or a list such as 1,2"
        ) from None


_SCHEMES: dict[str, Callable[..., Partition]] = {
    "iid": partition.iid,
    "dirichlet": partition.dirichlet,
    "multilabel_dirichlet": partition.multilabel_dirichlet,
    "client_dirichlet": partition.client_dirichlet,
    "sorted_shards": partition.sorted_shards,
    "unbalanced_shards": partition.unbalanced_shards,
    "pathological": partition.pathological,
    "from_counts": partition.from_counts,
    "by_id": partition.by_id,
    "by_value": partition.by_value,
    "matching": _matching,
}

# A scheme's argument: its type (bool is a switch), its placeholder and its help.
_ARGUMENTS: dict[str, tuple[Callable[[str], object], str, str]] = {
    "num_clients": (int, "N", "how many clients"),
    "alpha": (_alpha, "A", "Dirichlet concentration, or a list; the smaller, the more skew"),
    "min_size": (int, "N", "the fewest samples that a client gets"),
    "self_balancing": (bool, "", "give no further class to a client of at least the mean size"),
    "sizes": (str, "SIZES", "weights such as 1,1,2, or dirichlet:ALPHA, or lognormal:SIGMA"),
    "total": (int, "N", "use only this many samples"),
    "shards_per_client": (int, "N", "how many shards each client gets"),
    "size_exponent": (float, "E", "the power law of the client sizes"),
    "sorted_fraction": (float, "F", "the fraction of the samples that is dealt in shards"),
    "classes_per_client": (int, "N", "how many classes each client gets"),
    "counts": (as_path, "FILE", "a clients x labels table: .npy, or a text table"),
    "strictness": (float, "S", "from 0 (random) to 1 (disjoint ranges)"),
    "like": (as_path, "FILE", "the partition file whose label mixes to follow"),
    "like_labels": (as_path, "LABELS", "the labels of the set that --like splits"),
    "seed": (int, "S", "picks the partition"),
}


def add_scheme_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scheme")
    group.add_argument(
        "--scheme",
        required=True,
        type=lambda name: name.replace("-", "_"),
        choices=list(_SCHEMES),
        metavar="NAME",
        help=", ".join(_SCHEMES),
    )
    for name, (kind, placeholder, meaning) in _ARGUMENTS.items():
        users = [scheme for scheme in _SCHEMES if name in _parameters(scheme)]
        others = [scheme for scheme in _SCHEMES if scheme not in users]
        scope = ", ".join(users) if len(others) > 1 else f"all but {others[0]}"
        flags = [_flag(name), *(["--num-clients"] if name == "num_clients" else [])]
        how: dict[str, Any] = (
            {"action": "store_true"} if kind is bool else {"type": kind, "metavar": placeholder}
        )
        group.add_argument(*flags, dest=name, default=None, help=f"{meaning} ({scope})", **how)
    group.add_argument(
        "--counts-header",
        action=argparse.BooleanOptionalAction,
        help="whether --counts starts with column names, where that is not evident",
    )


def partitioner_from(args: argparse.Namespace) -> Callable[[Array], Partition]:
    """Check the flags against the scheme, and return the function from labels to partition."""
    parameters = _parameters(args.scheme)
    given = {name: getattr(args, name) for name in _ARGUMENTS if getattr(args, name) is not None}
    if stray := [_flag(name) for name in given if name not in parameters]:
        raise ValueError(
            f"--scheme {args.scheme} does not take {' or '.join(stray)}; "
            f"it takes {', '.join(map(_flag, parameters))}"
        )
    required = [name for name, it in parameters.items() if it.default is inspect.Parameter.empty]
    if missing := [_flag(name) for name in required if name not in given]:
        raise ValueError(f"--scheme {args.scheme} needs {' and '.join(missing)}")
    if args.counts_header is not None and "counts" not in given:
        raise ValueError("--counts-header describes the file of --counts; leave it out")
    if "like" in given:
        column, header = getattr(args, "column", None), getattr(args, "header", None)
        given["like"] = Partition.load(args.like)
        given["like_labels"] = read_labels(args.like_labels, column, header=header)
    scheme = _SCHEMES[args.scheme]

    def partitioner(labels: Array) -> Partition:
        options = dict(given)
        if "sizes" in options:
            options["sizes"] = _weights(args.sizes, args.num_clients, args.seed or 0, len(labels))
        if "counts" in options:
            options["counts"] = read_counts(args.counts, args.counts_header, labels)
        # iid needs only the count, so it takes fractional values too.
        return scheme(len(labels) if scheme is partition.iid else labels, **options)

    return partitioner


def _parameters(scheme: str) -> dict[str, inspect.Parameter]:
    """Return the scheme's parameters after the labels."""
    return dict(list(inspect.signature(_SCHEMES[scheme]).parameters.items())[1:])


def _flag(name: str) -> str:
    return "--clients" if name == "num_clients" else f"--{name.replace('_', '-')}"


def _weights(text: str, num_clients: int, seed: int, num_samples: int) -> object:
    law, _, numbers = text.rpartition(":")
    try:
        values = [float(number) for number in numbers.split(",")]
    except ValueError:
        values = []
    if num_clients > num_samples:
        return None  # The scheme refuses this, so draw no weights for what may be a huge typo.
    if values and not law:
        return values
    if len(values) == 1 and law == "dirichlet":
        return partition.dirichlet_sizes(num_clients, alpha=values[0], seed=seed)
    if len(values) == 1 and law == "lognormal":
        return partition.lognormal_sizes(num_clients, sigma=values[0], seed=seed)
    raise ValueError(
        f"--sizes must be weights such as 1,1,2, or dirichlet:ALPHA, or lognormal:SIGMA, not {text}"
    )
