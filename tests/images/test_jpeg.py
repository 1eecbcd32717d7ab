"""Image files give the pixels of ``Image.open(...).convert("RGB")``, or Pillow's error."""

import io
import random
import struct
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import Subset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchfedshard as tfs
from torchfedshard import _native

CROPS = v1.Compose([v1.RandomResizedCrop(24, (0.01, 1), (0.3, 3)), v1.ToTensor()])
HAS_LIBJPEG = _native.Jpeg.decoder_version() is not None


def picture(height=75, width=93, mode="RGB"):
    coarse = np.random.default_rng(width).integers(256, size=(height // 2 + 1, width // 2 + 1, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize((width, height)).convert(mode)


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def resampled(subsampling, factors, height, width):
    """Pillow writes only three subsamplings. Any with as many blocks has the same coded data."""
    content = bytearray(encoded(picture(96, 96), subsampling=subsampling))
    struct.pack_into(
        ">HHBBB", content, content.index(b"\xff\xc0") + 5, height, width, 3, 1, factors
    )
    return bytes(content)


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(picture(), exif=exif)


BASELINE = {
    "4:4:4": encoded(picture(), subsampling="4:4:4"),
    "4:2:2": encoded(picture(), subsampling="4:2:2"),
    "4:2:0": encoded(picture(), subsampling="4:2:0"),
    "4:4:0": resampled("4:2:2", 0x12, 93, 91),
    "4:1:1": resampled("4:2:0", 0x41, 93, 91),
    "grey": encoded(picture(mode="L")),
    "not YCbCr": encoded(picture(), keep_rgb=True),
    "restart markers": encoded(picture(), restart_marker_blocks=2),
    "optimised": encoded(picture(), optimize=True, quality=98),
    "EXIF orientation": rotated_by_exif(),
    "trailing bytes": encoded(picture()) + b"\0more",
    "two pictures": encoded(picture(), "MPO", save_all=True, append_images=[picture(9, 9)]),
    "narrow": encoded(picture(40, 3)),
    "one pixel": encoded(picture(1, 1)),
}
OTHERS = {
    "progressive": encoded(picture(), progressive=True),
    "CMYK": encoded(picture(mode="CMYK")),
    "PNG": encoded(picture(mode="RGBA"), "PNG"),
    "palette": encoded(picture(mode="P"), "GIF"),
}
FILES = BASELINE | OTHERS


def by_pillow(transform):
    return lambda content: transform(Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.fixture
def pillow_decodes(monkeypatch):
    """The files whose pixels Pillow has been asked for."""
    tfs.fuse(CROPS)(BASELINE["4:2:0"])  # The first file compares the two decoders.
    images, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda it: images.append(it) or load(it))
    return images


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file(name, compare, pillow_decodes):
    tfs.fuse(CROPS)(FILES[name])
    assert bool(pillow_decodes) == (name in OTHERS or not HAS_LIBJPEG)
    compare(by_pillow(CROPS), FILES[name], seeds=25, fused=tfs.fuse(CROPS))


@pytest.mark.parametrize("name", ["4:4:4", "4:2:2", "4:2:0", "4:4:0", "4:1:1", "restart markers"])
@pytest.mark.parametrize("size", [(1, 1), (2, 17), (74, 90), (74, 2), (1, 90)])
def test_crops_at_each_edge(name, size, compare):
    crop = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(size), v2.PILToTensor()])
    compare(by_pillow(crop), FILES[name], seeds=20, fused=tfs.fuse(crop))


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(40), v1.CenterCrop(20), v1.ToTensor()],
        [v1.RandomCrop(60, 9), v1.ColorJitter(contrast=0.9)],
        [v1.GaussianBlur(3), v1.RandomCrop(9)],
        [v1.RandomCrop(80)],
    ],
)
def test_any_steps_after_a_file(steps, compare):
    transform = v1.Compose(steps)
    compare(by_pillow(transform), FILES["4:2:0"], fused=tfs.fuse(transform), native=False)


def test_paths_and_rows_of_hugging_face(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(content := FILES["4:2:0"])
    fused = tfs.fuse(transform := v2.Compose([v2.CenterCrop(20), v2.PILToTensor()]))
    rows = {"bytes": content, "path": None}, {"bytes": None, "path": str(path)}
    for value in (path, str(path), bytearray(content), *rows):
        assert torch.equal(fused(value), by_pillow(transform)(content))
    with pytest.raises(FileNotFoundError, match="missing"):
        fused(tmp_path / "missing.jpg")


def test_the_users_own_first_step_gets_the_path():
    for first in (len, v1.Lambda(len), v2.Lambda(len)):
        assert tfs.fuse(v1.Compose([first]))("a.jpg") == 5


def damaged(content, rng):
    content, at = bytearray(content), rng.randrange(len(content))
    kind = rng.randrange(5)
    if kind == 0:
        return bytes(content[:at])
    if kind == 1:
        at = rng.randrange(min(len(content), 640))  # The header has about this many bytes.
    stray_marker = bytes([0xFF, rng.randrange(0xC0, 0x100)])
    new = [rng.randbytes(1), rng.randbytes(1), stray_marker, b""][kind - 1]
    content[at : at + (len(new) or rng.randint(1, 300))] = new
    return bytes(content)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("name", ["4:2:0", "4:4:4", "grey", "restart markers", "EXIF orientation"])
def test_a_damaged_file_gives_pillows_pixels_or_error(name, compare, capfd, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    rng, fused = random.Random(name), tfs.fuse(CROPS)
    errors = 0
    for _ in range(250):
        content, results = damaged(FILES[name], rng), []
        for read in (fused, by_pillow(CROPS)):
            torch.manual_seed(len(content))
            try:
                results.append(read(content).numpy().tobytes())
            except Exception as error:
                results.append(type(error))
        assert results[0] == results[1]
        errors += isinstance(results[0], type)
    assert 30 < errors < 200
    assert capfd.readouterr() == ("", "")


def folder_of(root, contents, transform, **options):
    for number, content in enumerate(contents):
        (root / f"class {number % 2}").mkdir(exist_ok=True)
        (root / f"class {number % 2}" / f"{number}.jpg").write_bytes(content)
    return ImageFolder(root, transform, **options)


def with_a_stray_marker_at_the_end():
    content = encoded(picture(400, 64))
    return content[:-40] + b"\xff\xc0" + content[-38:]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (encoded(picture(400, 64))[:-20], OSError),
        (with_a_stray_marker_at_the_end(), OSError),
        (b"no image", Image.UnidentifiedImageError),
        (b"", Image.UnidentifiedImageError),
        (resampled("4:2:0", 0x22, 60_000, 60_000), Image.DecompressionBombError),
    ],
    ids=["cut", "damaged below the crop", "text", "empty", "oversized"],
)
@pytest.mark.parametrize("more", [[], [torch.neg]], ids=["by batch", "by sample"])
def test_a_bad_file_fails_as_under_pillow_and_is_named(content, error, more, tmp_path):
    transform = v1.Compose([v1.CenterCrop(8), v1.ToTensor(), *more])
    folder = folder_of(tmp_path, [FILES["grey"], content], transform)
    with pytest.raises(error):
        folder[1]
    with pytest.raises(error, match=r"class 1.1\.jpg"):
        list(tfs.ShardLoader(folder, 2))


def test_pillows_switch_for_cut_files_holds(monkeypatch, compare):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    compare(by_pillow(CROPS), FILES["4:2:0"][:-900], fused=tfs.fuse(CROPS))


class ByPillow(torch.utils.data.Dataset):
    def __init__(self, dataset, transform):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        image, label = self.dataset[index]
        return self.transform(image), label


def assert_same_epoch(dataset, real, **options):
    ours, real = (tfs.ShardLoader(each, 5, seed=1, **options) for each in (dataset, real))
    for batch, real_batch in zip(ours, real, strict=True):
        assert all(map(torch.equal, batch, real_batch))
    return repr(ours)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"collate_fn": lambda it: default_collate(it)}]
)
def test_an_unchanged_image_folder(options, tmp_path):
    # libjpeg warns of the last file, which lacks some of its data.
    contents = [*FILES.values(), FILES["4:2:0"][:700] + b"\xff\xd9"]
    folder = folder_of(tmp_path, contents, CROPS, target_transform=float)
    plain = ImageFolder(tmp_path, target_transform=float)
    text = assert_same_epoch(folder, ByPillow(plain, CROPS), **options)
    assert "fused path" in text
    assert ("libjpeg-turbo" if HAS_LIBJPEG else "install libjpeg-dev") in text
    rows = [7, 3, 3, 18, 0, 1]
    outer = tfs.TransformedDataset(Subset(plain, rows) + plain, CROPS)
    assert_same_epoch(outer, ByPillow(Subset(plain, rows) + plain, CROPS), **options)


def test_only_the_crop_is_decoded_before_an_unknown_step(tmp_path, pillow_decodes):
    transform = v1.Compose([CROPS, torch.neg])
    folder, plain = folder_of(tmp_path, BASELINE.values(), transform), ImageFolder(tmp_path)
    for dataset in (folder, tfs.TransformedDataset(plain, transform)):
        assert "unknown step neg" in assert_same_epoch(dataset, ByPillow(plain, transform))
        pillow_decodes.clear()
        list(tfs.ShardLoader(dataset, 5))
        assert bool(pillow_decodes) != HAS_LIBJPEG


def test_a_loader_of_the_users_own_is_called(tmp_path):
    def loader(path):
        return Image.open(path).convert("L")

    folder = folder_of(tmp_path, BASELINE.values(), CROPS, loader=loader)
    assert_same_epoch(folder, ByPillow(ImageFolder(tmp_path, loader=loader), CROPS))


def test_tar_members_and_a_parquet_image_column(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    contents = list(FILES.values())
    with tarfile.open(tmp_path / "images.tar", "w") as archive:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo(f"{number:03}.jpg")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    rows = [{"bytes": content, "path": "a.jpg"} for content in contents]
    pq.write_table(pa.table({"image": rows, "name": list(FILES)}), tmp_path / "images.parquet")
    transform = v1.Compose([v1.Resize((20, 20)), v1.ToTensor()])
    expected = torch.stack(list(map(by_pillow(transform), contents)))
    for name, column in (("images.tar", "jpg"), ("images.parquet", "image")):
        files = tfs.FileDataset(tmp_path / name, cache_dir=tmp_path / "index")
        loader = tfs.ShardLoader(tfs.TransformedDataset(files, transform, column), 99, train=False)
        assert repr(loader).endswith(": fused path>")
        assert torch.equal(next(iter(loader))[column], expected)
        ours, real = (
            tfs.ShardLoader(tfs.TransformedDataset(files, each, column), 5, seed=0)
            for each in (CROPS, lambda value: tfs.fuse(CROPS)(value))
        )
        for batch, real_batch in zip(ours, real, strict=True):
            assert torch.equal(batch.pop(column), real_batch.pop(column))
            assert (batch, type(next(iter(batch.values())))) == (real_batch, list)


def test_real_photos(repository, compare):
    if not (photos := sorted((repository.parent / "shared/data/photos").glob("*.JPEG"))):
        pytest.skip("needs the photos in ../shared/data")
    training = v1.Compose([v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor()])
    validation = v1.Compose([v1.Resize(256), v1.CenterCrop(224), v1.ToTensor()])
    contents = [photo.read_bytes() for photo in photos]
    for transform in (training, validation):
        compare(by_pillow(transform), *contents, seeds=1, fused=tfs.fuse(transform))
