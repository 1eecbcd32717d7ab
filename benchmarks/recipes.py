"""Ten data pipelines as popular repositories write them, on one thread.

Each is timed as it is, with ``fuse`` around its transform, and with its transform moved into a
``TransformedDataset`` with a full cache. Times are for 1,000 samples.
"""

import io
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

import torchfedshard as tfs
from benchmarks.fused import MEAN, STD, STOCK, cifar, on_one_thread
from benchmarks.harness import Measurement, Row, agree, import_peer, measure
from benchmarks.photos import photo_folder, photo_paths
from benchmarks.training import drain

Image, ImageFilter = import_peer("PIL.Image"), import_peer("PIL.ImageFilter")
T, v2 = import_peer("torchvision.transforms"), import_peer("torchvision.transforms.v2")
vision = import_peer("torchvision.datasets")
Transform = Callable[[Any], Any]
BATCH_SIZE = 64


@dataclass(frozen=True)
class Recipe:
    name: str
    dataset: Callable[[Transform | None], Any]
    steps: list[Transform]
    around: Callable[[Transform], Transform] = lambda transform: transform
    """What the script wraps its ``Compose`` in."""
    collate_fn: Callable[[list[Any]], Any] | None = None
    column: str | None = None


class DatasetSplit(Dataset[Any]):
    def __init__(self, dataset: Any, indices: Any) -> None:
        self.dataset, self.indices = dataset, list(indices)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, item: int) -> Any:
        return self.dataset[self.indices[item]]


class OwnClass(Dataset[Any]):
    """Makes an image from each item with ``read``."""

    def __init__(self, items: Any, read: Transform, transform: Transform | None) -> None:
        self.items, self.read, self.transform = items, read, transform

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        image = self.read(self.items[index])
        return self.transform(image) if self.transform else image, index % 10


class IndexedCIFAR10(vision.CIFAR10):
    def __getitem__(self, index: int) -> Any:
        return *super().__getitem__(index), index


def run(scale: float) -> Iterator[Row]:
    with on_one_thread(), tempfile.TemporaryDirectory() as folder:
        times = {}
        for recipe in recipes(Path(folder), round(2_560 * scale), round(256 * scale)):
            times[recipe.name] = time = _times(recipe)
            yield Row(
                f"{recipe.name}, with `fuse`", STOCK, time["fuse"], time["stock"], faster_by=1
            )
            yield Row(f"{recipe.name}, cached", STOCK, time["cache"], time["stock"])
        stock, fused, cached = (
            Measurement(statistics.geometric_mean(time[way].seconds for time in times.values()))
            for way in ("stock", "fuse", "cache")
        )
        yield Row("Their geometric mean with `fuse`", STOCK, fused, stock, faster_by=3)
        yield Row("Their geometric mean, cached", STOCK, cached, stock, faster_by=10)
        yield _subset(round(2_560 * scale))


def recipes(folder: Path, small: int, large: int) -> Iterator[Recipe]:
    """``small`` and ``large`` are the numbers of samples with small and with large images."""
    pixels, floats = np.ascontiguousarray(cifar(small).data), [T.ToTensor(), T.Normalize(MEAN, STD)]
    crop, flip = T.RandomCrop(32, 4), T.RandomHorizontalFlip()
    yield Recipe(
        "A hand-written subset of MNIST",
        lambda transform: DatasetSplit(_mnist(small, transform), range(small)),
        [T.ToTensor(), T.Normalize((0.1307,), (0.3081,))],
    )
    pad = T.Lambda(lambda x: torch.nn.functional.pad(x[None], (4, 4, 4, 4), "reflect")[0])
    yield Recipe(
        "An own array class, with a `Lambda` that pads",
        lambda transform: OwnClass(pixels, lambda array: array, transform),
        [T.ToTensor(), pad, T.ToPILImage(), T.ColorJitter(0), T.RandomCrop(32), flip, *floats],
    )
    for name, steps in (
        ("rotation", [crop, flip, T.RandomRotation(15)]),
        ("`Resize`", [T.Resize(28)]),
    ):
        yield Recipe(
            f"An own array class, with {name}",
            lambda transform: OwnClass(pixels, Image.fromarray, transform),
            [*steps, *floats],
        )
    yield Recipe(
        "A subclass of `CIFAR10`",
        lambda transform: _indexed_cifar(small, transform),
        [flip, T.RandomCrop(32, 4, padding_mode="reflect"), *floats],
    )
    table = _hugging_face(small)
    yield Recipe(
        "Hugging Face's `with_transform` on PNG",
        lambda transform: _with_transform(table, transform),
        floats,
        column="img",
    )
    files = _thumbnails(folder, small, 64)
    yield Recipe(
        "An own class over 64 x 64 JPEG files",
        lambda transform: OwnClass(files, lambda path: Image.open(path).convert("RGB"), transform),
        floats,
    )

    squares = folder / "squares"
    _thumbnails(squares / "class", large, 227)
    photos, jitter = photo_folder(folder / "photos", large), T.ColorJitter(0.4, 0.4, 0.4, 0.1)
    yield Recipe(
        "`ImageFolder` at 227 x 227, with `ColorJitter`",
        lambda transform: vision.ImageFolder(squares, transform),
        [T.RandomResizedCrop(224, (0.7, 1)), flip, jitter, T.RandomGrayscale(), *floats],
    )
    automatic = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    to_floats = [T.PILToTensor(), T.ConvertImageDtype(torch.float32), floats[1]]
    mix_up = v2.MixUp(num_classes=10)
    yield Recipe(
        "`ImageFolder` of photos, with `TrivialAugmentWide` and MixUp",
        lambda transform: vision.ImageFolder(photos, transform),
        [T.RandomResizedCrop(224), flip, automatic, *to_floats, T.RandomErasing(0.1)],
        collate_fn=lambda samples: mix_up(*default_collate(samples)),
    )
    colours = [T.RandomApply([jitter], 0.8), T.RandomGrayscale(0.2)]
    yield Recipe(
        "`ImageFolder` of photos, with two views and a hand-written blur",
        lambda transform: vision.ImageFolder(photos, transform),
        [T.RandomResizedCrop(224, (0.2, 1)), *colours, T.RandomApply([_blur]), flip, *floats],
        around=lambda transform: lambda image: [transform(image), transform(image)],
    )


def _times(recipe: Recipe) -> dict[str, Measurement]:
    transform = T.Compose(recipe.steps)
    fused = recipe.around(tfs.fuse(transform))
    cached = tfs.TransformedDataset(recipe.dataset(None), fused, recipe.column, cache_bytes=2**30)
    datasets = {"stock": recipe.dataset(recipe.around(transform)), "fuse": recipe.dataset(fused)}
    drain(cached)
    samples = [_first_image(dataset, recipe) for dataset in (*datasets.values(), cached)]
    agree(all(torch.equal(samples[0], sample) for sample in samples), "the pixels")
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "collate_fn": recipe.collate_fn}
    loaders = {way: DataLoader(dataset, **options) for way, dataset in datasets.items()}
    loaders["cache"] = tfs.ShardLoader(cached, **options)
    return _for_1000(loaders)


def _for_1000(loaders: dict[str, Any]) -> dict[str, Measurement]:
    work = {way: lambda loader=loader: drain(loader) for way, loader in loaders.items()}
    times = measure(work, repeats=5, budget=0.5)
    return {
        way: Measurement(times[way].seconds * 1000 / len(loaders[way].dataset)) for way in times
    }


def _subset(size: int) -> Row:
    dataset = _mnist(size, T.Compose([T.ToTensor(), T.Normalize((0.1307,), (0.3081,))]))
    stock = DataLoader(DatasetSplit(dataset, range(size)), BATCH_SIZE, shuffle=True)
    ours = tfs.ShardLoader(Subset(dataset, list(range(size))), BATCH_SIZE)
    times = _for_1000({"stock": stock, "ours": ours})
    return Row("That subset of MNIST as a `Subset`", STOCK, times["ours"], times["stock"])


def _first_image(dataset: Any, recipe: Recipe) -> torch.Tensor:
    torch.manual_seed(0)
    random.seed(0)
    image = dataset[0][recipe.column or 0]
    return torch.stack(image) if isinstance(image, list) else image


def _blur(image: Any) -> Any:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def _mnist(size: int, transform: Transform | None) -> Any:
    dataset = object.__new__(vision.MNIST)
    dataset.data = torch.from_numpy(cifar(size).data[:, :28, :28, 0].copy())
    dataset.targets = torch.arange(size) % 10
    dataset.transform, dataset.target_transform = transform, None
    return dataset


def _indexed_cifar(size: int, transform: Transform | None) -> Any:
    dataset = object.__new__(IndexedCIFAR10)
    vars(dataset).update(vars(cifar(size)), transform=transform)
    return dataset


def _shrunk_photos(count: int, side: int) -> list[Any]:
    images = [Image.open(path).convert("RGB").resize((side, side)) for path in photo_paths()]
    return [images[number % len(images)] for number in range(count)]


def _thumbnails(folder: Path, count: int, side: int) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path, image in zip(paths, _shrunk_photos(count, side), strict=True):
        image.save(path)
    return paths


def _hugging_face(size: int) -> Any:
    datasets, rows = import_peer("datasets"), []
    for image in _shrunk_photos(size, 32):
        image.save(file := io.BytesIO(), "PNG")
        rows.append({"bytes": file.getvalue(), "path": None})
    table = datasets.Dataset.from_dict({"img": rows, "label": np.arange(size) % 10})
    return table.cast_column("img", datasets.Image())


def _with_transform(table: Any, transform: Transform | None) -> Any:
    if transform is None:
        return table
    return table.with_transform(lambda batch: batch | {"img": list(map(transform, batch["img"]))})
