"""``torchfedshard prepare``: writes each client's preprocessed files."""

import argparse
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from tqdm import tqdm

import torchfedshard
from torchfedshard._core.arrays import Array
from torchfedshard._core.files import as_path
from torchfedshard._formats.idx import read_idx
from torchfedshard._formats.labels.columns import listed
from torchfedshard.cli._schemes import add_scheme_arguments, partitioner_from
from torchfedshard.cli._subcommands import Subcommands

_Splits = dict[str, tuple[Array, Array]]
_IDX_PREFIXES = {"train": ("train",), "test": ("t10k", "test")}


def add_parser(subparsers: Subcommands) -> None:
    parser = subparsers.add_parser(
        "prepare",
        help="write preprocessed files for each client",
        description="Filter, partition and scale a dataset, and write a folder for each client. "
        "The folder that holds them is printed last. A second run finds it in the cache.",
    )
    parser.add_argument(
        "source",
        type=as_path,
        help="a folder with MNIST-style IDX files, gzipped or not; or an .npz file with x_train, "
        "y_train, x_test, y_test, and perhaps x_valid and y_valid (or x_val and y_val)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=as_path,
        metavar="FOLDER",
        help="the cache folder to write into (default: ~/.cache/torchfedshard)",
    )
    parser.add_argument("--keep-labels", metavar="A,B,...", help="keep only these labels")
    parser.add_argument("--flatten", action="store_true", help="make each item a vector")
    parser.add_argument("--one-hot", action="store_true", help="write the labels as one-hot rows")
    parser.add_argument(
        "--value-range",
        type=_value_range,
        default=(0, 255),
        metavar="LOW,HIGH",
        help="the values that become 0 and 1, or 'none' to leave them alone (default: 0,255)",
    )
    add_scheme_arguments(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    partitioner = partitioner_from(args)
    splits = _read_idx_folder(args.source) if args.source.is_dir() else _read_npz(args.source)
    with _progress_bar() as progress:
        data = torchfedshard.preprocess(
            splits["train"],
            splits["test"],
            valid=splits.get("valid"),
            partitioner=partitioner,
            keep_labels=_labels_named(args.keep_labels, splits["train"][1]),
            flatten=args.flatten,
            value_range=args.value_range,
            one_hot=args.one_hot,
            cache_dir=args.output,
            progress=progress,
        )
    sizes = data.partition.sizes
    print(
        f"{'Found' if data.from_cache else 'Wrote'} {len(sizes):,} clients of {sizes.min():,} to "
        f"{sizes.max():,} samples, and {len(data.test):,} test samples, in",
        file=sys.stderr,
    )
    print(data.folder)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], object]]:
    """The bar appears at the first report, so a run that finds its result shows none."""
    with ExitStack() as stack:
        bar = cache(lambda total: stack.enter_context(tqdm(total=total, unit=" samples")))
        yield lambda done, total: bar(total).update(done - bar(total).n)


def _value_range(text: str) -> tuple[float, float] | None:
    if text.lower() == "none":
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be LOW,HIGH or none, not {text}") from None
    return low, high


def _labels_named(text: str | None, labels: Array) -> list[object] | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if labels.dtype.kind in "SU":
        return [name.encode() if labels.dtype.kind == "S" else name for name in names]
    try:
        return [int(name) for name in names]
    except ValueError:
        raise ValueError(f"--keep-labels must be integers such as 0,1,2, not {text}") from None


def _read_idx_folder(folder: Path) -> _Splits:
    def read(split: str, content: str) -> Array:
        # torchvision keeps the files in ROOT/NAME/raw, often both gzipped and not.
        for below in ("", "raw/", "*/raw/"):
            found = {
                path.with_name(path.name.removesuffix(".gz")): path
                for prefix in _IDX_PREFIXES[split]
                for path in sorted(folder.glob(f"{below}*{prefix}-{content}[-.]idx*"), reverse=True)
                if not path.name.startswith(".")
            }
            if len(found) > 1:
                raise ValueError(
                    f"{folder} has several files of {split} {content}, such as "
                    f"{' and '.join(map(str, sorted(found)[:2]))}; name a folder with one dataset"
                )
            if found:
                return read_idx(*found.values())
        raise ValueError(
            f"{folder} has no IDX file of {split} {content}, named like "
            f"{_IDX_PREFIXES[split][0]}-{content}-idx{3 if content == 'images' else 1}-ubyte"
        )

    return {split: (read(split, "images"), read(split, "labels")) for split in _IDX_PREFIXES}


def _read_npz(path: Path) -> _Splits:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is neither a folder of IDX files nor a whole .npz file")
        file.seek(0)
        try:
            with np.load(file) as archive:
                suffixes = {"train": "train", "test": "test"} | _validation_suffix(archive.files)
                names = [f"{axis}_{suffix}" for suffix in suffixes.values() for axis in "xy"]
                if missing := [name for name in names if name not in archive]:
                    raise ValueError(f"it has {archive.files}, and lacks {', '.join(missing)}")
                if unused := [name for name in archive.files if name not in names]:
                    print(f"Not used: {listed(unused)} in {path}", file=sys.stderr)
                return {
                    split: (archive[f"x_{suffix}"], archive[f"y_{suffix}"])
                    for split, suffix in suffixes.items()
                }
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} cannot be read: {error}") from None


def _validation_suffix(names: list[str]) -> dict[str, str]:
    if "x_valid" in names:
        return {"valid": "valid"}
    found = (each for each in ("val", "validation") if {f"x_{each}", f"y_{each}"} <= set(names))
    return {"valid": suffix} if (suffix := next(found, None)) else {}
