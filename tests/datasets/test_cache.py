"""``TransformedDataset`` with ``cache_bytes``: the same samples, read once."""

import copy
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchfedshard as tfs

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
SIZE, PLENTY = 12, 2**24


def augmentation():
    return v1.Compose([v1.Resize(16), v1.RandomCrop(12), v1.RandomHorizontalFlip(), v1.ToTensor()])


class Photos(Dataset):
    """Counts its reads in all processes."""

    def __init__(self, size=SIZE, side=20):
        self.size, self.side, self.reads = size, side, torch.zeros(size).share_memory_()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        index = range(self.size)[index]
        self.reads[index] += 1
        shape = self.side, self.side + index % 3, 3
        pixels = np.random.default_rng([index, self.size]).integers(256, size=shape, dtype=np.uint8)
        return Image.fromarray(pixels), index


def cached(dataset, transform=None, **options):
    return tfs.TransformedDataset(
        dataset, transform or augmentation(), **{"cache_bytes": PLENTY} | options
    )


def assert_same(ours, real):
    assert type(ours) is type(real)
    if isinstance(ours, torch.Tensor | np.ndarray):
        assert (ours.dtype, ours.tolist()) == (real.dtype, real.tolist())
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(real.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, real, strict=True):
            assert_same(*pair)
    else:
        assert ours == real


def epochs(dataset, loader=DataLoader, count=3, **options):
    torch.manual_seed(0)
    batches = loader(dataset, 5, shuffle=True, **options)
    return [list(batches) for _ in range(count)]


def uncached(dataset):
    return tfs.TransformedDataset(dataset.dataset, dataset.transform, dataset.column)


@pytest.mark.parametrize("loader", [DataLoader, tfs.ShardLoader])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"collate_fn": lambda samples: default_collate(samples)},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=["alone", "collate_fn", "forked", "persistent"],
)
def test_each_sample_is_read_once_and_gives_the_same_batches(loader, options):
    dataset = cached(Photos())
    ours = epochs(dataset, loader, **options)
    assert dataset.dataset.reads.tolist() == [1] * SIZE
    list(dataset)  # The cache has outlived the loader and its workers.
    assert dataset.dataset.reads.tolist() == [1] * SIZE
    assert_same(ours, epochs(uncached(dataset), loader, **options))


def test_spawned_workers_share_it():
    arrays = [(np.full((20, 20, 3), index, np.uint8), index) for index in range(4)]
    dataset = cached(arrays, v1.Compose([v1.ToPILImage(), v1.Resize(4), v1.PILToTensor()]))
    dataset[0]
    arrays[0][0].fill(99)
    context = multiprocessing.get_context("spawn")
    ((images, _),) = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=context)
    assert images[:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    arrays[3][0].fill(99)
    assert dataset[3][0][0, 0, 0] == 3


def test_a_full_cache_is_read_by_batch():
    loader = tfs.ShardLoader(cached(Photos()), 5, num_workers=1)
    assert "ordinary path, as its cache is still empty" in repr(loader)
    list(loader)
    assert repr(loader).endswith(": fused path>")


def test_entries_follow_the_rows_of_the_leaves():
    first, second = Photos(), Photos(7)
    subset = Subset(ConcatDataset([first, second, first]), [0, -1, 13, 19])
    dataset = cached(subset, v1.Compose([v1.Resize((8, 8)), v1.PILToTensor()]))
    for indices in ([0, -1, 13, 19], torch.tensor([11, 13, 5, 12]), np.arange(-31, 0)):
        subset.indices = indices
        for loader in (tfs.ShardLoader, tfs.ShardLoader, DataLoader):
            before = [each.reads.clone() for each in (first, second)]
            real = epochs(uncached(dataset), loader, 1)
            for each, reads in zip((first, second), before, strict=True):
                each.reads.copy_(reads)
            assert_same(epochs(dataset, loader, 1), real)
    assert first.reads.tolist() + second.reads.tolist() == [1] * 19
    for index in (31, -32):
        with pytest.raises(IndexError):
            dataset[index]


class Named(Subset):
    name = "a subclass that reads as its base does"


class Backwards(ConcatDataset):
    def __getitem__(self, index):
        return super().__getitem__(-1 - index)


@pytest.mark.parametrize("loader", [DataLoader, tfs.ShardLoader])
def test_subclasses_of_torchs_wrappers(loader):
    photos = Photos()
    parts = [Named(photos, [-2, 3]), Backwards([photos]), Subset(photos, {0: 5, 1: 0})]
    dataset = cached(ConcatDataset(parts))
    assert_same(epochs(dataset, loader), epochs(uncached(dataset), loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_another_dataset_in_its_place_gets_entries_of_its_own(workers):
    dataset = cached(Subset(Photos(), range(7)))
    for size in (8, 9):
        dataset.dataset.dataset = Photos(size)
        ours = epochs(dataset, num_workers=workers)
        assert dataset.dataset.dataset.reads.sum() == 7
        assert_same(ours, epochs(uncached(dataset), num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loader", [DataLoader, tfs.ShardLoader])
def test_only_a_change_of_what_is_kept_empties_it(workers, loader):
    dataset = cached(photos := Photos())
    changes = [
        (lambda: None, 1),
        (lambda: setattr(dataset.transform.transforms[2], "p", 1.0), 0),
        (lambda: setattr(dataset, "transform", augmentation()), 0),
        (lambda: setattr(dataset.transform.transforms[0], "size", 14), 1),
        (lambda: dataset.transform.transforms.insert(0, v1.Grayscale(3)), 1),
    ]
    for change, reads in changes:
        change()
        photos.reads.zero_()
        ours = epochs(dataset, loader, 2, num_workers=workers)
        assert photos.reads.tolist() == [reads] * SIZE
        assert_same(ours, epochs(uncached(dataset), loader, 2, num_workers=workers))


def test_a_change_of_the_inner_transform_empties_it():
    dataset = cached(inner := tfs.TransformedDataset(Photos(), v1.CenterCrop(9)), v1.PILToTensor())
    assert dataset[0][0].shape == (3, 9, 9)
    inner.transform.size = 5, 6
    assert dataset[0][0].shape == (3, 5, 6)
    inner.transform = lambda image: image.resize((2, 2))
    assert dataset[0][0].shape == (3, 2, 2)


def with_info():
    image = Image.new("L", (3, 2), 7)
    image.info["exif"] = b"turned"
    return image


SAMPLES = {
    "array": np.arange(24, dtype=np.uint8).reshape(2, 4, 3),
    "grey array": (np.ones((2, 4), np.uint8), "name"),
    "tensor": (torch.ones(3, 2, 2, dtype=torch.uint8), torch.arange(9)[4], torch.empty(0, 2)),
    "floats": (torch.rand(2, 3, 4).permute(2, 0, 1), torch.ones(2, dtype=torch.bfloat16)),
    "marked": (tv_tensors.Image(torch.rand(1, 2, 2)), {"tags": ["a"]}),
    "palette": (Image.linear_gradient("L").convert("RGB").convert("P"), 1),
    "info": (with_info(), 1),
    "dict": {"text": "ant", "ids": [1, 2]},
    "path": ("no such file.jpg", 0),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_any_sample_comes_back_as_a_copy(name):
    def keep(item):
        seen.append(item)
        return item

    samples, seen = [copy.deepcopy(SAMPLES[name])], []
    dataset = cached(samples, keep)
    dataset[0]
    samples[0] = None
    for _ in range(2):
        assert_same(dataset[0], SAMPLES[name])
        if isinstance(seen[-1], torch.Tensor):
            assert seen[-1].stride() == seen[0].stride()
        if isinstance(seen[-1], torch.Tensor | np.ndarray):
            seen[-1][...] = 0


def test_named_and_several_columns():
    rows = [{"name": str(at), "image": Photos()[at][0], "label": at} for at in range(SIZE)]
    dataset = cached(rows, column="image")
    assert_same(epochs(dataset, tfs.ShardLoader), epochs(uncached(dataset), tfs.ShardLoader))
    pairs = [(torch.rand(1, 9, 9), tv_tensors.Mask(torch.rand(9, 9) < 0.5)) for _ in range(5)]
    dataset = cached(pairs, v2.Compose([v2.CenterCrop(8), v2.RandomCrop(4)]), column=(0, 1))
    assert_same(epochs(dataset), epochs(uncached(dataset)))


def test_a_sample_that_cannot_be_pickled_is_read_each_time():
    samples = [(1, lambda: 0)]
    dataset = cached(samples, abs)
    dataset[0]
    samples[0] = -2, None
    assert dataset[0] == (2, None)


@pytest.mark.parametrize("budget", [0, 8192, PLENTY])
@pytest.mark.parametrize("first", [[], [v1.Resize(18)]])
def test_an_image_folder(budget, first, tmp_path):
    (tmp_path / "a").mkdir()
    for index in range(SIZE):
        Photos()[index][0].save(tmp_path / "a" / f"{index}.{'jpg' if index % 4 else 'png'}")
    transform = v1.Compose([*first, v1.RandomResizedCrop(8), v1.ToTensor()])
    dataset = cached(ImageFolder(tmp_path), transform, cache_bytes=budget)
    real = epochs(ImageFolder(tmp_path, transform))
    assert_same(epochs(dataset), real)
    if budget == PLENTY:
        for file in (tmp_path / "a").iterdir():
            file.unlink()
        assert_same(epochs(dataset), real)


def cache_files():
    links = Path("/proc/self/fd").iterdir()
    return {it for it in links if it.exists() and "torchfedshard-cache" in os.readlink(it)}


@ON_LINUX
@pytest.mark.parametrize("budget", [5_000, 100_000, 1_000_003])
def test_it_stays_within_its_budget_and_is_private(budget):
    others = cache_files()
    dataset = cached(photos := Photos(400, side=32), v1.PILToTensor(), cache_bytes=budget)
    list(DataLoader(dataset, None, num_workers=2, collate_fn=len))
    (file,) = cache_files() - others
    status = file.stat()
    assert budget - 8192 < status.st_blocks * 512 <= budget
    assert (status.st_nlink, status.st_mode & 0o077) == (0, 0)

    for _ in range(2):  # Nothing is evicted.
        list(dataset)
    kept = (photos.reads == 1).sum()
    assert kept + (photos.reads == 3).sum() == 400
    assert kept >= (budget - 4096) * 0.95 // (3 * 32 * 33)
    del dataset
    assert cache_files() == others


@ON_LINUX
def test_no_room_costs_only_speed_and_a_killed_job_leaves_nothing(tmp_path):
    code = """
import os, resource, signal, torchfedshard as tfs
samples = [(bytes([at]) * 9_000, at) for at in range(20)]
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
late = tfs.TransformedDataset(samples, len, cache_bytes=2**20)
late[0]
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # Writes past this fail.
for dataset in (late, tfs.TransformedDataset(samples, len, cache_bytes=2**20)):
    assert list(dataset) == list(dataset) == [(9_000, at) for at in range(20)]
os.kill(os.getpid(), signal.SIGKILL)
"""
    job = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert job.returncode == -signal.SIGKILL
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_copy_has_a_cache_of_its_own():
    dataset = cached(samples := [(1, 0)], abs)
    dataset[0]
    samples[0] = 2, 0
    for other in (copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert other[0] == (2, 0)
        other.dataset[0] = 3, 0
        assert other[0] == (2, 0)
        samples[0] = 2, 0
    assert dataset[0] == (1, 0)


class Noisy(Dataset):
    def __init__(self, draw):
        self.draw, self.generator = draw, np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.draw(self), index


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: torch.rand(1) < 2,
        lambda _: random.random(),
        lambda _: np.random.rand(),  # noqa: NPY002
        lambda dataset: dataset.generator.random(),
    ],
)
def test_a_dataset_that_draws_is_refused(draw):
    with pytest.raises(ValueError, match=r"draws random numbers for sample 2.*move the random"):
        cached(Noisy(draw), abs)[2]


def test_what_changes_or_counts_reads_is_refused():
    class ByEpoch(Photos):
        def set_epoch(self, epoch):
            pass

    with pytest.raises(ValueError, match="ByEpoch has set_epoch"):
        cached(Subset(ByEpoch(), [0]))
    with pytest.raises(ValueError, match="dataset is audited"):
        cached(tfs.AuditedDataset(Photos()))
    with pytest.raises(ValueError, match="cache_bytes"):
        cached(Photos(), cache_bytes=-1)
    audited = tfs.AuditedDataset(cached(Photos()))
    for _ in range(2):
        audited.reset()
        list(tfs.ShardLoader(audited, 5))
        assert audited.report().once == SIZE


def test_a_silos_private_rows_stay_private():
    images, private = torch.ones(6, 1, 4, 4, dtype=torch.uint8), np.arange(6) < 2
    result = tfs.exchange_samples(tfs.ArrayDataset(images), [0] * 6, max_moves=0, private=private)
    dataset = cached(result, v2.CenterCrop(2))
    list(dataset)
    again = tfs.exchange_samples(dataset, [0] * 6, max_moves=0)
    assert np.array_equal(again.private, result.private)
