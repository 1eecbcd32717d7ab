"""A folder with one subfolder of images for each class, read as torchvision's ImageFolder does."""

import os
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import IntArray, group_numbers

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def read_image_folder(root: Path) -> IntArray:
    """Return class numbers. ImageFolder lists its samples class by class, so counts are enough."""
    classes = sorted(entry.name for entry in root.iterdir() if entry.is_dir())
    if not classes:
        raise ValueError(
            f"{root} has neither a subfolder for each class nor LEAF .json files; name a file"
        )
    counts = [_count_images(root / name, (root.resolve(),)) for name in classes]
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
