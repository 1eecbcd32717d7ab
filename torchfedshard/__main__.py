"""Runs the command line as ``python -m torchfedshard``."""

import sys

from torchfedshard.cli import main

if __name__ == "__main__":
    sys.exit(main())
