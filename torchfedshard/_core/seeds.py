"""From a user's seed to the 64-bit keys of the native random streams."""

import hashlib
import struct

from torchfedshard._core.arguments import as_int


def as_seed(seed: object) -> int:
    """Return ``seed`` in [0, 2**64). A negative one counts from 2**64 down, as in torch."""
    return as_int(seed, "seed", minimum=-(2**63), maximum=2**64 - 1) % 2**64


def derive_key(seed: int, purpose: str, *numbers: int) -> int:
    """Hash a seed, a purpose and numbers such as the epoch into a key.

    Each ``purpose`` is part of a released random stream: renaming one changes users' results.
    """
    words = struct.pack(f"<{len(numbers) + 1}Q", seed, *numbers)
    digest = hashlib.blake2b(purpose.encode() + b"\0" + words, digest_size=8).digest()
    return int.from_bytes(digest, "little")
