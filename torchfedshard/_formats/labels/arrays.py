"""Arrays in NumPy's ``.npy`` and ``.npz`` files, and in MATLAB's ``.mat`` files."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import size_of_file
from torchfedshard._formats.labels.columns import ColumnKey, check_shape, choose_column
from torchfedshard._formats.labels.limits import check_array_bytes


def map_npy(path: Path) -> Array:
    """Map the file, so that a size in its header is checked but never allocated."""
    size_of_file(path)
    with _parsing(path, ".npy"), np.errstate(over="raise"):
        mapped: Array = np.lib.format.open_memmap(path, mode="r")
    return mapped


def read_npz(path: Path, column: ColumnKey) -> Array:
    """Return the array that ``column`` names."""
    with _parsing(path, ".npz"):
        archive = zipfile.ZipFile(path)
    with archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        member = archive.infolist()[choose_column(column, names, path)]
        check_array_bytes(member.file_size, path)
        with _parsing(path, ".npz"), archive.open(member) as file:
            array: Array = np.lib.format.read_array(file)
    check_shape(array.shape, path)
    return array


def read_mat(path: Path, column: ColumnKey) -> Array:
    """Return the variable that ``column`` names. MATLAB has no vectors, so a single row counts."""
    from scipy.io import loadmat, whosmat

    with _parsing(path, ".mat"):
        variables = whosmat(path)
    name, shape, _ = variables[choose_column(column, [each[0] for each in variables], path)]
    check_shape(tuple(size for size in shape if size != 1) or (1,), path)
    check_array_bytes(8 * math.prod(shape), path)
    with _parsing(path, ".mat"):
        array = np.atleast_1d(loadmat(path, variable_names=[name], squeeze_me=True)[name])
    # The rows of a character matrix are padded with spaces.
    return np.char.rstrip(array) if array.dtype.kind == "U" else array


@contextmanager
def _parsing(path: Path, suffix: str) -> Iterator[None]:
    """The libraries pass on whatever their parsers raise."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        if "Python objects" in str(error) or "allow_pickle" in str(error):
            raise ValueError(
                f"{path} holds pickled objects, which are never loaded; save "
                "labels.astype(str) or labels.astype(int) instead"
            ) from None
        raise ValueError(
            f"{path} is truncated, damaged or not a plain {suffix} file: {error}"
        ) from None
