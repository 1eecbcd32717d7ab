"""A digest of one value per sample, which tells datasets apart without reading them."""

import hashlib
import json
import os

from torchfedshard._core.labels import as_column, as_labels

_AT_ONCE = 2**16


def digest_of_ids(ids: object, num_samples: int) -> str:
    """Equal values in the same order give the same digest, whatever container holds them."""
    column = as_column(ids, "ids")
    if column.dtype.kind == "O":
        ids = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in column]
    values = as_labels(ids, "ids")
    if len(values) != num_samples:
        raise ValueError(
            f"ids has {len(values)} values, but the dataset has {num_samples} samples; pass one "
            "value for each sample, such as its file name"
        )
    digest = hashlib.sha256()
    for start in range(0, num_samples, _AT_ONCE):
        digest.update(json.dumps(values[start : start + _AT_ONCE].tolist(), default=repr).encode())
    return digest.hexdigest()[:32]
