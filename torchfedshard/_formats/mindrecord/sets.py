"""Finds the files that make up a dataset."""

import glob
import os
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path

from torchfedshard._formats.mindrecord.header import Header, damage_error, read_header

_PASS_A_LIST = "pass a list of the files to read"


def read_headers(files: object) -> list[Header]:
    """One path stands for its whole set, and a list for exactly those files."""
    if isinstance(files, str | os.PathLike):
        headers = _whole_set(read_header(_as_path(files)))
    elif isinstance(files, Iterable) and not isinstance(files, bytes):
        headers = [read_header(_as_path(file)) for file in files]
    else:
        raise TypeError(f"files must be a path or a list of paths, not {reprlib.repr(files)}")
    if not headers:
        raise ValueError("files is empty; pass at least one MindRecord file")
    first = headers[0]
    for other in headers[1:]:
        if (other.version, other.columns) != (first.version, first.columns):
            what = "columns" if other.version == first.version else "format versions"
            raise ValueError(
                f"{first.path} and {other.path} have different {what}; open them separately"
            )
    return headers


def _as_path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"files must hold paths, not {reprlib.repr(file)}")
    # Links are not followed, since the other files of a set lie beside the link.
    return Path(file).expanduser().absolute()


def _whole_set(given: Header) -> list[Header]:
    if len(given.set_names) == 1:
        _refuse_numbered_neighbours(given.path)
        return [given]
    headers = []
    for position, name in enumerate(_present_names(given)):
        path = given.path.parent / name
        if position != given.set_position and not os.path.exists(path):
            raise ValueError(
                f"the set of {given.path} is incomplete: {name} is missing; put it in that "
                f"folder, or {_PASS_A_LIST}"
            )
        header = given if position == given.set_position else read_header(path)
        if (header.set_position, header.set_names) != (position, given.set_names):
            raise ValueError(
                f"{path} is not file {position} of the set of {given.path}; {_PASS_A_LIST}"
            )
        headers.append(header)
    return headers


def _refuse_numbered_neighbours(path: Path) -> None:
    """``parallel_writer=True`` leaves numbered files that each claim to be a whole set."""
    if (stem := path.name.rstrip("0123456789")) == path.name:
        return
    numbered = re.compile(rf"{re.escape(stem)}[0-9]+")
    files = path.parent.glob(f"{glob.escape(stem)}*")
    if others := sorted(it.name for it in files if it != path and numbered.fullmatch(it.name)):
        raise ValueError(
            f"{path} was written as a complete dataset, so {reprlib.repr(others)} beside it would "
            f"not be read; {_PASS_A_LIST}, even if the list has only this file"
        )


def _present_names(given: Header) -> list[str]:
    """Return what the files of the set are called now."""
    names, folder = given.set_names, given.path.parent
    for name in names:
        if not re.fullmatch(r"[^/\\\0]{1,255}", name) or name in (".", "..") or Path(name).drive:
            raise damage_error(given.path, f"it names {reprlib.repr(name)} as a file of its set")
    old_name = names[given.set_position]
    if given.path.name == old_name:
        return names
    # The set may have been renamed as a whole, keeping the numbers at the end.
    numbers = [f"{position:0{len(str(len(names) - 1))}}" for position in range(len(names))]
    if (stem := given.path.name.removesuffix(numbers[given.set_position])) != given.path.name:
        renamed = [stem + number for number in numbers]
        if sum(os.path.exists(folder / name) for name in renamed) > 1:
            return renamed
    if os.path.exists(folder / old_name) and not given.path.samefile(folder / old_name):
        raise ValueError(
            f"{given.path} was written as {old_name}, which is now another file, so the other "
            f"files of its set cannot be found; {_PASS_A_LIST}"
        )
    return names
