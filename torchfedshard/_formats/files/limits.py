"""How much one read may allocate, and how long it may take. docs/files.md states these figures."""

MAX_LINE_BYTES = 64 << 20
MAX_MEMBER_BYTES = 1 << 30
MAX_BLOCK_BYTES = 4 << 30
MAX_COLUMNS = 10_000
"""Of JSON and tar files, where a few keys in each row can add up to any number of columns."""
MAX_FIELDS = 1_000
"""A JSON object with more keys in all the rows is a lookup table, and is not split into columns."""
MAX_REQUEST_SECONDS = 90
MAX_LISTING_SECONDS = 900


def check_size(size: int, limit: int, what: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"{what} has over {limit >> 20:,} MiB, which is the limit; {remedy}")
