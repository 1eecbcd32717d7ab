"""Runs the suites at full size and at a tenth, and prints the tables as Markdown."""

import argparse
import importlib
import sys

from benchmarks.harness import Row, UnavailableError
from benchmarks.report import comparison_table, growth_table, machine, meets_target

SUITES = (
    "sampling",
    "grouping",
    "partitioning",
    "loading",
    "datasets",
    "speed",
    "fused",
    "recipes",
    "photos",
    "defaults",
    "gpu",
    "transport",
    "reshuffling",
    "orders",
    "auditing",
    "mindrecord",
    "files",
    "hugging_face",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="of the full size of each job")
    parser.add_argument("--no-tenth", action="store_true", help="skip the run at a tenth")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")

    rows: list[Row] = []
    tenths: list[Row] = []
    skipped = []
    for name in args.suites or SUITES:
        print(f"running {name}", file=sys.stderr)
        try:
            suite = importlib.import_module(f"benchmarks.{name}")
            rows += list(suite.run(args.scale))
            tenths += [] if args.no_tenth else list(suite.run(args.scale / 10))
        except UnavailableError as error:
            skipped.append(f"Skipped {name}: {error}")

    if args.scale != 1:
        print(f"All jobs are at {args.scale:g} times the size that their row names.\n")
    print(machine(), comparison_table(rows), sep="\n\n")
    if tenths:
        print("", growth_table(rows, tenths), sep="\n")
    print("", *skipped, sep="\n")
    return int(args.check and (bool(skipped) or not all(map(meets_target, rows))))


if __name__ == "__main__":
    sys.exit(main())
