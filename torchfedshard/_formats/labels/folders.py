"""Folders: of the parts of one table, or of images in a subfolder for each class."""

import os
import re
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import IntArray, group_numbers

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_PART = re.compile(r"[^._].*\.(parquet|feather|arrow|mindrecord\d*|jsonl)", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


def is_part(path: Path) -> bool:
    return _PART.fullmatch(path.name) is not None


def parts_in(root: Path) -> list[Path]:
    """Return the files of a table that was saved in parts, in the order of their names."""
    folders = [entry for entry in root.iterdir() if entry.is_dir() and entry.name[0] not in "._"]
    if not all("=" in folder.name for folder in folders):
        return []
    tables = [
        path
        for path in root.rglob("*")
        if is_part(path) and all("=" in name for name in path.relative_to(root).parts[:-1])
    ]
    leaf_files = [] if folders else sorted(root.glob("*.json"))
    if not tables or (leaf_files and tables[0].suffix == ".jsonl"):
        return leaf_files
    splits = {found[0] for path in tables if (found := _SPLIT.search(path.name.lower()))}
    if len(splits) > 1:
        raise ValueError(
            f"{root} has files of several splits, {' and '.join(sorted(splits))}; list the files "
            "of one split"
        )
    return sorted(tables, key=Path.as_posix)


def read_image_folder(root: Path) -> IntArray:
    """Return the targets of torchvision's ImageFolder, which lists samples class by class."""
    classes = sorted(entry.name for entry in root.iterdir() if entry.is_dir())
    if not classes:
        raise ValueError(
            f"{root} has neither a subfolder for each class, nor Parquet, Arrow, MindRecord or "
            "JSON files; name the files to read"
        )
    counts = [_count_images(root / name, (root.resolve(),)) for name in classes]
    if not any(counts):
        raise ValueError(
            f"{root} has no images in its subfolders; name the file of labels, or the folder that "
            "holds its parts"
        )
    if 0 in counts:
        raise ValueError(
            f"{root / classes[counts.index(0)]} has no images, but would count as a class and "
            "shift the numbers of the others; remove it"
        )
    return group_numbers(np.array(counts))


def _count_images(folder: Path, ancestors: tuple[Path, ...]) -> int:
    real = folder.resolve()
    if real in ancestors:
        raise ValueError(f"{folder} links back to {real}, so its images repeat; remove the link")
    with os.scandir(folder) as entries:
        return sum(
            _count_images(Path(entry.path), (*ancestors, real))
            if entry.is_dir()
            else entry.name.lower().endswith(_IMAGE_SUFFIXES)
            for entry in entries
        )
