"""How much one read may allocate. docs/files.md states the same figures."""

MAX_LINE_BYTES = 64 << 20
MAX_MEMBER_BYTES = 1 << 30
MAX_BLOCK_BYTES = 4 << 30


def check_size(size: int, limit: int, what: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"{what} has over {limit >> 20:,} MiB, which is the limit; {remedy}")
