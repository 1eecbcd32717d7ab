"""NumPy's ``.npy`` files."""

from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import size_of_file


def map_npy(path: Path) -> Array:
    """Map the file, so that a size in its header is checked but never allocated."""
    size_of_file(path)
    try:
        with np.errstate(over="raise"):
            mapped: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy passes on whatever Python's own parser raises.
        if "Python objects" in str(error):
            raise ValueError(
                f"{path} holds pickled objects, which are never loaded; save "
                "labels.astype(str) or labels.astype(int) instead"
            ) from None
        raise ValueError(
            f"{path} is truncated, damaged or not a plain .npy file: {error}"
        ) from None
    return mapped
