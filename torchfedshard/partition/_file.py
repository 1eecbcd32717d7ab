"""The partition file: an uncompressed ``.npz`` archive, laid out in docs/formats.md."""

import hashlib
import io
import math
import warnings
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from torchfedshard._core.arguments import check_version
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray
from torchfedshard._core.files import PathLike, as_path, atomic_write, size_of_file

_FORMAT = "torchfedshard-partition"
_VERSION = 1
_ZIP_MAGIC = b"PK\x03\x04"
_FIRST_NAME = b"format.npy"
_FIRST_NAME_AT = 30  # Where a zip archive has the name of its first member.


class _DamageError(Exception):
    """Says what is wrong inside the file."""


def fingerprint_of(indices: IntArray, offsets: IntArray) -> str:
    digest = hashlib.sha256((len(offsets) - 1).to_bytes(8, "little"))
    for array in (offsets, indices):
        digest.update(array.astype("<i8", copy=False).data)
    return digest.hexdigest()[:32]


def save_partition(indices: IntArray, offsets: IntArray, fingerprint: str, path: PathLike) -> None:
    arrays = {
        "format": np.array(_FORMAT, dtype=f"<U{len(_FORMAT)}"),
        "version": np.array(_VERSION, dtype="<i8"),
        "fingerprint": np.array(fingerprint, dtype="<U32"),
        "offsets": offsets.astype("<i8", copy=False),
        "indices": indices.astype("<i8", copy=False),
    }
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # A bare ZipInfo has a fixed date, so saving twice gives the same bytes.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def load_partition(path: PathLike) -> tuple[IntArray, IntArray]:
    """Return the indices and the offsets."""
    path = as_path(path)
    size = size_of_file(path)
    try:
        with path.open("rb") as file, _open_archive(file, path) as archive:
            _check_format(archive, size, path)
            fingerprint = _read_member(archive, size, "fingerprint", "<U32", ndim=0)
            offsets = _read_member(archive, size, "offsets", "<i8", ndim=1)
            indices = _read_member(archive, size, "indices", "<i8", ndim=1)
        _check_arrays(indices, offsets)
        if fingerprint.tobytes() != fingerprint_of(indices, offsets).encode("utf-32-le"):
            raise _DamageError("the indices do not match their checksum")
    except _DamageError as error:
        raise ValueError(f"{path} is damaged: {error}; copy or save it again") from None
    return np.require(indices, np.int64, "A"), np.require(offsets, np.int64, "A")


def _open_archive(file: BinaryIO, path: Path) -> zipfile.ZipFile:
    head = file.read(_FIRST_NAME_AT + len(_FIRST_NAME))
    starts_right = _ZIP_MAGIC.startswith(head[:4]) and _FIRST_NAME.startswith(head[_FIRST_NAME_AT:])
    try:
        if zipfile.is_zipfile(file):
            archive = zipfile.ZipFile(file)
            if starts_right or _FIRST_NAME.decode() in archive.namelist():
                return archive
            raise _foreign(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, OSError, OverflowError) as error:
        raise _DamageError(f"its table of contents is unreadable ({error})") from None
    if not starts_right:
        raise _foreign(path)
    raise ValueError(f"{path} is truncated: its end is missing; copy or save it again")


def _foreign(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not a partition file; Partition.save writes those, and "
        "Partition.from_indices takes lists of indices"
    )


def _check_format(archive: zipfile.ZipFile, file_size: int, path: Path) -> None:
    name = _read_member(archive, file_size, "format", f"<U{len(_FORMAT)}", ndim=0)
    if name.tobytes() != _FORMAT.encode("utf-32-le"):
        raise _foreign(path)
    version = int(_read_member(archive, file_size, "version", "<i8", ndim=0))
    if version < 1:
        raise _DamageError(f"its version is {version}")
    check_version(version, _VERSION, str(path))


def _read_member(
    archive: zipfile.ZipFile, file_size: int, name: str, dtype: str, *, ndim: int
) -> Array:
    """Return a view of the member's bytes, so that no size in a header is ever allocated."""
    data = _member_bytes(archive, file_size, name)
    stream = io.BytesIO(data)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            np.lib.format.read_magic(stream)
            shape, _, stored_type = np.lib.format.read_array_header_1_0(stream)
    except Exception:  # NumPy passes on whatever Python's own parser raises.
        raise _DamageError(f"the header of {name} is unreadable") from None
    if stored_type != np.dtype(dtype) or len(shape) != ndim:
        raise _DamageError(f"{name} is not a {ndim}-dimensional array of {dtype}")
    claimed, held = math.prod(shape) * stored_type.itemsize, len(data) - stream.tell()
    if claimed != held:
        raise _DamageError(f"{name} claims {claimed:,} bytes but has {held:,}")
    array = np.frombuffer(data, stored_type, offset=stream.tell())
    return array if ndim else array.reshape(())


def _member_bytes(archive: zipfile.ZipFile, file_size: int, name: str) -> bytes:
    if f"{name}.npy" not in archive.namelist():
        raise _DamageError(f"{name} is missing")
    entry = archive.getinfo(f"{name}.npy")
    if entry.compress_type != zipfile.ZIP_STORED:
        raise _DamageError(f"{name} is compressed, which the format does not allow")
    claimed = max(entry.file_size, entry.compress_size)
    if not 0 <= entry.header_offset <= file_size - claimed:
        raise _DamageError(f"{name} claims {claimed:,} bytes that lie outside the file")
    try:
        return archive.read(entry)
    except (zipfile.BadZipFile, EOFError, RuntimeError, UnicodeError) as error:
        raise _DamageError(f"{name} is unreadable ({error})") from None


def _check_arrays(indices: Array, offsets: Array) -> None:
    spans_indices = len(offsets) >= 2 and offsets[0] == 0 and offsets[-1] == len(indices)
    if not spans_indices or (offsets[1:] < offsets[:-1]).any():
        raise _DamageError("the offsets do not rise from 0 to the number of indices")
    if indices.min(initial=0) < 0 or indices.max(initial=0) == MAX_INDEX:
        raise _DamageError("an index is out of range")
