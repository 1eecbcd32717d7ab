"""The type of the object to which each command adds its parser."""

import argparse
from typing import Protocol


class Subcommands(Protocol):
    """What ``ArgumentParser.add_subparsers`` returns. argparse has no public name for it."""

    def add_parser(
        self, name: str, *, help: str, description: str | None = ..., epilog: str | None = ...
    ) -> argparse.ArgumentParser: ...
