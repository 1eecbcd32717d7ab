"""ImageNet's recipes on real photos: decoding, the cache and workers. Times are for 1,000 images.

``PHOTOS_ROOT`` names a folder of JPEG files of ImageNet's usual size. DALI is left out unless
``nvidia.dali`` can be imported.
"""

import importlib.util
import io
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchfedshard as tfs
from benchmarks.fused import MEAN, STD, STOCK, on_one_thread
from benchmarks.harness import Measurement, Row, UnavailableError, agree, import_peer, measure
from benchmarks.training import drain

BATCH_SIZE = 64


def run(scale: float) -> Iterator[Row]:
    size = max(1, round(6 * scale)) * BATCH_SIZE
    with on_one_thread(), tempfile.TemporaryDirectory() as name:
        folder = photo_folder(Path(name) / "photos", size)
        yield from _single_calls()
        yield from _folders(folder, size)
        yield from _containers(folder, size)
        yield _overlap(folder, size)


def photo_paths() -> list[Path]:
    root = Path(os.environ.get("PHOTOS_ROOT", Path(__file__).parents[2] / "shared/data/photos"))
    if not (
        paths := sorted(it for it in root.rglob("*") if it.suffix.lower() in (".jpg", ".jpeg"))
    ):
        raise UnavailableError("set PHOTOS_ROOT to a folder of JPEG photos")
    return paths


def photo_folder(root: Path, size: int) -> Path:
    """Fill ``root`` with copies of the photos, as an ``ImageFolder`` of ten classes."""
    paths = photo_paths()
    for number in range(size):
        (root / str(number % 10)).mkdir(parents=True, exist_ok=True)
        shutil.copy(paths[number % len(paths)], root / str(number % 10) / f"{number}.jpg")
    return root


def training_recipe() -> Any:
    v1 = import_peer("torchvision.transforms")
    floats = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    return v1.Compose([v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), *floats])


def _for_1000(work: dict[str, Callable[[], object]], size: int) -> dict[str, Measurement]:
    times = measure(work, repeats=5, budget=1)
    return {name: Measurement(time.seconds * 1000 / size) for name, time in times.items()}


def _epoch(loader: Any) -> Callable[[], None]:
    return lambda: drain(loader)


def _single_calls() -> Iterator[Row]:
    v1, pil = import_peer("torchvision.transforms"), import_peer("PIL.Image")
    photos = [pil.open(path).convert("RGB") for path in photo_paths()[:80]]
    floats = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    small = v1.Compose([v1.RandomCrop(32, 4), v1.RandomHorizontalFlip(), *floats])
    for name, transform, images, target in (
        (
            "Crop, flip and normalise at 32 x 32",
            small,
            [it.resize((32, 32)) for it in photos] * 20,
            10,
        ),
        (
            "`RandomResizedCrop(224)` of a decoded photo",
            v1.Compose([v1.RandomResizedCrop(224), *floats]),
            photos,
            8,
        ),
        (
            "`ColorJitter` with hue at 224 x 224",
            v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
            [it.resize((224, 224)) for it in photos],
            10,
        ),
    ):
        ways = {"ours": tfs.fuse(transform), "real": transform}
        work = {way: lambda f=f, images=images: drain(map(f, images)) for way, f in ways.items()}
        times = _for_1000(work, len(images))
        yield Row(name, "the real transform", times["ours"], times["real"], faster_by=target)


def _folders(folder: Path, size: int) -> Iterator[Row]:
    v1, vision = import_peer("torchvision.transforms"), import_peer("torchvision.datasets")
    training = vision.ImageFolder(folder, training_recipe())
    steps = [v1.Resize(256), v1.CenterCrop(224), *training.transform.transforms[2:]]
    validation = vision.ImageFolder(folder, v1.Compose(steps))
    cached = tfs.TransformedDataset(
        vision.ImageFolder(folder), training.transform, cache_bytes=2**30
    )
    ours, stock = tfs.ShardLoader(validation, 8, train=False), DataLoader(validation, 8)
    agree(torch.equal(next(iter(ours))[0], next(iter(stock))[0]), "the pixels")

    by_path = vision.ImageFolder(folder, tfs.fuse(training.transform), loader=str)
    work = {
        "ours": _epoch(tfs.ShardLoader(training, BATCH_SIZE)),
        "stock": _epoch(DataLoader(training, BATCH_SIZE, shuffle=True)),
        "by path": _epoch(DataLoader(by_path, BATCH_SIZE, shuffle=True)),
        "tensors": _epoch(DataLoader(_on_tensors(folder), BATCH_SIZE, shuffle=True)),
        "cached": _epoch(tfs.ShardLoader(cached, BATCH_SIZE)),
        "our validation": _epoch(tfs.ShardLoader(validation, BATCH_SIZE, train=False)),
        "stock validation": _epoch(DataLoader(validation, BATCH_SIZE)),
    }
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        work["dali"] = _dali(folder, size)
    times = _for_1000(work, size)
    name = "The training recipe on an unchanged `ImageFolder`"
    yield Row(name, STOCK, times["ours"], times["stock"], faster_by=3)
    yield Row(name, "torchvision's v2 on tensors", times["ours"], times["tensors"])
    if "dali" in times:
        yield Row(name, "DALI on the CPU", times["ours"], times["dali"], faster_by=2)
    yield Row(
        "The same with `fuse` and `loader=str`, in a stock loader",
        STOCK,
        times["by path"],
        times["stock"],
    )
    yield Row("The same from a full cache", STOCK, times["cached"], times["stock"], faster_by=12)
    ours, stock = times["our validation"], times["stock validation"]
    yield Row("The validation recipe", STOCK, ours, stock, faster_by=2.5)


def _on_tensors(folder: Path) -> Any:
    v2, codecs = import_peer("torchvision.transforms.v2"), import_peer("torchvision.io")
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *floats])
    return import_peer("torchvision.datasets").ImageFolder(
        folder, transform, loader=lambda path: codecs.decode_image(path, "RGB")
    )


def _dali(folder: Path, size: int) -> Callable[[], None]:
    dali = import_peer("nvidia.dali")
    fn = dali.fn

    @dali.pipeline_def(
        batch_size=BATCH_SIZE,
        num_threads=1,
        device_id=None,
        exec_async=False,
        exec_pipelined=False,
        exec_dynamic=False,
    )
    def pipeline() -> Any:
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=64)
        images = fn.decoders.image_random_crop(files, random_area=[0.08, 1], num_attempts=10)
        images = fn.resize(images, size=[224, 224], antialias=True)
        mean, std = ([255 * value for value in each] for each in (MEAN, STD))
        flips = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=flips), labels

    built = pipeline()
    return lambda: drain(built.run() for _ in range(size // BATCH_SIZE))


def _containers(folder: Path, size: int) -> Iterator[Row]:
    pa, pq, pil = import_peer("pyarrow"), import_peer("pyarrow.parquet"), import_peer("PIL.Image")
    paths, transform = sorted(folder.rglob("*.jpg")), training_recipe()
    with tarfile.open(folder.parent / "photos.tar", "w") as archive:
        for path in paths:
            archive.add(path, path.name)
    rows = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    pq.write_table(pa.table({"image": rows}), folder.parent / "photos.parquet", row_group_size=100)

    def by_pillow(value: Any) -> Any:
        content = value["bytes"] if isinstance(value, dict) else value
        return transform(pil.open(io.BytesIO(content)).convert("RGB"))

    for name, file, column in (
        ("tar members", "photos.tar", "jpg"),
        ("a Parquet image column", "photos.parquet", "image"),
    ):
        files = tfs.FileDataset(folder.parent / file, cache_dir=folder.parent / "index")
        work = {
            way: _epoch(
                tfs.ShardLoader(tfs.TransformedDataset(files, function, column), BATCH_SIZE)
            )
            for way, function in (("ours", transform), ("pillow", by_pillow))
        }
        times = _for_1000(work, size)
        against = "Pillow, then the real transform"
        yield Row(
            f"The training recipe on {name}", against, times["ours"], times["pillow"], faster_by=2.5
        )


def _overlap(folder: Path, size: int) -> Row:
    """The training step sleeps for as long as the workers take to load a batch."""
    dataset = import_peer("torchvision.datasets").ImageFolder(folder, training_recipe())
    repeated = torch.utils.data.ConcatDataset([dataset] * 8)
    loader = tfs.ShardLoader(repeated, BATCH_SIZE, num_workers=2, persistent_workers=True)
    step = _for_1000({"loading": _epoch(loader)}, 8 * size)["loading"]

    def train() -> None:
        for _ in loader:
            time.sleep(step.seconds * BATCH_SIZE / 1000)

    times = _for_1000({"loading": _epoch(loader), "both": train}, 8 * size)
    both, alone = times["both"], max(step, times["loading"], key=lambda each: each.seconds)
    name = "Two workers, and a training step that sleeps as long as its batch loads"
    return Row(name, "either alone", both, alone, within=1.15)
