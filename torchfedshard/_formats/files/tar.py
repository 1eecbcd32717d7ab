"""tar files as WebDataset writes them: neighbouring members with one key are a sample."""

import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from torchfedshard._formats.files.columns import Numbers, Objects, Struct
from torchfedshard._formats.files.file import READ_AHEAD, File, Read, Readable, Stream
from torchfedshard._formats.files.file_set import Sample
from torchfedshard._formats.files.limits import MAX_BLOCK_BYTES, MAX_MEMBER_BYTES, check_size
from torchfedshard._formats.files.records import Decode, RecordFiles, RecordSummary, Scan
from torchfedshard._formats.files.values import Values

_KEY = "__key__"
_NAME = re.compile(r"(?!__[^/]*__/)((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
"""A key and an extension. Hidden files, ``README`` and ``__meta__/`` belong to no sample."""
_CHUNK = 1 << 16


class _Member(NamedTuple):
    key: str
    extension: str
    start: int
    stop: int


class TarFiles(RecordFiles):
    fields: ClassVar = [
        ("key", pa.large_string()),
        ("members", pa.large_list(pa.large_list(pa.int64()))),
    ]

    def records(self, scan: Scan) -> Iterator[tuple[int, int, str, list[tuple[int, int, int]]]]:
        name, columns, seen = scan.file.name, {_KEY: 0}, set()
        for key, neighbours in groupby(_members(scan), lambda member: member.key):
            members = list(neighbours)
            numbers = [columns.setdefault(each.extension, len(columns)) for each in members]
            if key in seen or len({0, *numbers}) <= len(numbers):
                raise ValueError(
                    f"the members of {key!r} in {name} lie apart, or one comes twice; write each "
                    "sample's members once and side by side, as `tar --sort=name` does"
                )
            seen.add(key)
            start, stop = members[0].start, members[-1].stop
            check_size(stop - start, MAX_BLOCK_BYTES, f"{key!r} in {name}", "split that sample")
            places = [(at, it.start, it.stop) for at, it in zip(numbers, members, strict=True)]
            yield start, stop, key, places
        scan.header["columns"] = list(columns)

    def row_type_of(self, files: list[tuple[File, RecordSummary]], names: list[str]) -> Struct:
        return Struct(dict.fromkeys(names, Objects()))

    def unpacked(self, file: File) -> Readable:
        """``tarfile`` tells gzip, bz2 and xz by their content, whatever the file's name says."""
        if file.compression in ("zstd", "lz4"):
            return super().unpacked(file)
        # The start is fetched first, since tarfile would take a failed request for a bad format.
        stream = Stream(file, [(0, min(READ_AHEAD, file.size))])
        try:
            unpacked = tarfile.open(fileobj=stream).fileobj  # noqa: SIM115
        except tarfile.TarError as error:
            raise _damaged(file.name, error) from None
        unpacked.seek(0)
        return unpacked

    def decoder(self, file: File, batch: pa.RecordBatch) -> Decode:
        names, chosen = self.index_of(file).header["columns"], self.row_type.fields
        wanted = {at: name for at, name in enumerate(names) if name in chosen}
        key_of = Values(batch["key"], Objects(), np.asarray).get
        members_of = Values(batch["members"], Numbers(np.dtype(np.int64), 2), np.asarray).get

        def decode(read: Read, row: int) -> Sample:
            sample = dict.fromkeys(chosen)
            if 0 in wanted:
                sample[_KEY] = key_of(row)
            if members := [each for each in members_of(row).tolist() if each[0] in wanted]:
                data = read(first := members[0][1], members[-1][2])
                for number, start, stop in members:
                    sample[wanted[number]] = data[start - first : stop - first]
            return sample

        return decode


def _members(scan: Scan) -> Iterator[_Member]:
    name, end = scan.file.name, 0
    try:
        with tarfile.open(
            fileobj=scan, mode="r|", bufsize=_CHUNK, encoding="utf-8", errors="backslashreplace"
        ) as archive:
            for member in archive:
                what, stop = f"{member.name!r} in {name}", member.offset_data + member.size
                check_size(member.size, MAX_MEMBER_BYTES, what, "split that member")
                end = stop + -stop % tarfile.BLOCKSIZE
                if member.isdir() or not (parts := _NAME.fullmatch(member.name)):
                    continue
                if not member.isreg() or member.issparse():
                    raise ValueError(
                        f"{what} is a link or a special file; write its bytes, as `tar "
                        "--dereference --hard-dereference` does"
                    )
                yield _Member(parts[1], parts[2].lower(), member.offset_data, stop)
    except tarfile.TarError as error:
        raise _damaged(name, error) from None
    while scan.read(_CHUNK):
        pass
    # tarfile takes a damaged or missing header for the end.
    if not scan.size_without_zeros <= end < scan.size:
        raise ValueError(
            f"{name} is truncated, damaged or several archives in a row: it has neither a member "
            f"nor an end marker at byte {end:,}"
        )


def _damaged(name: str, error: tarfile.TarError) -> ValueError:
    cause = " ".join(str(error).split())
    return ValueError(f"{name} is truncated, damaged or not a tar file: {cause}")
