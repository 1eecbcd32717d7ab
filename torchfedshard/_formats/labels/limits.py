"""How much a label file may hold. docs/label-files.md states the same figures."""

from pathlib import Path

MAX_ROWS = 200_000_000
MAX_TEXT_BYTES = 4 * 2**30
MAX_ARRAY_BYTES = 4 * 2**30
MAX_LINE_LENGTH = 2**24


def check_rows(num_rows: int, path: Path) -> None:
    if num_rows > MAX_ROWS:
        raise ValueError(
            f"{path} has over {MAX_ROWS:,} rows, which is the limit; load the labels yourself, "
            "and pass them to a scheme in Python"
        )


def check_text_bytes(num_bytes: int, path: Path) -> None:
    if num_bytes > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} has over {MAX_TEXT_BYTES >> 30} GiB of text, which is the limit; save the "
            "labels alone, or as .npy or Parquet"
        )


def check_array_bytes(num_bytes: int, path: Path) -> None:
    if num_bytes > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{path} has an array of over {MAX_ARRAY_BYTES >> 30} GiB, which is the limit; name "
            "the array of labels, not of samples, or save it as .npy"
        )
