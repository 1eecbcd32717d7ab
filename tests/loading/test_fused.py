"""The fused path gives the very batches of the ordinary path, or steps aside."""

import copy
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import torchfedshard as tfs
from torchfedshard import _native

pytestmark = pytest.mark.filterwarnings(
    "ignore:The transform `ToTensor", "ignore:This DataLoader", "ignore:epoch 0 was read twice"
)
both_versions = pytest.mark.parametrize("v", [v1, v2], ids=["v1", "v2"])
FUSED = type(tfs.fuse(abs))
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)
COLOURED, GREY = ["CIFAR10", "CIFAR100", "SVHN", "STL10"], ["FashionMNIST", "QMNIST", "USPS"]


def noise(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def stored(transform, name="CIFAR10", size=12, height=16, width=18):
    """One of torchvision's datasets without its files, with the strides that it gives its array."""
    dataset, labels = object.__new__(getattr(datasets, name)), np.arange(size)
    dataset.transform, dataset.target_transform = transform, None
    if name.startswith("CIFAR"):
        dataset.data = noise(size, 3, height, width).transpose(0, 2, 3, 1)
        dataset.targets = labels.tolist()
    elif name in COLOURED:
        dataset.data = noise(size, 3, width, height).transpose(0, 1, 3, 2)
        dataset.labels = labels.astype(np.uint8)
    elif name == "USPS":
        dataset.data, dataset.targets = noise(size, height, width), labels.tolist()
    else:
        dataset.data, dataset.compat = torch.tensor(noise(size, height, width)), True
        dataset.targets = torch.tensor(np.c_[labels, -labels] if name == "QMNIST" else labels)
    return dataset


def to_floats(v):
    return [v1.ToTensor()] if v is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def usual(v=v1):
    moves = [v.RandomCrop(16, 4), v.RandomHorizontalFlip()]
    return v.Compose([*moves, *to_floats(v), v.Normalize(list(MEAN), STD)])


class Real(Dataset):
    """Reads each sample alone, and with the real steps, also in a ``TransformedDataset``."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        with mock.patch.object(FUSED, "__call__", lambda self, *inputs: self.__wrapped__(*inputs)):
            return self.dataset[index]


def pair(dataset, batch_size=5, **options):
    options.setdefault("seed", 3)
    real = Real(dataset)
    if isinstance(dataset, tfs.PaddedDataset):
        real = tfs.PaddedDataset(Real(dataset.dataset))
    return [tfs.ShardLoader(each, batch_size, **options) for each in (dataset, real)]


def assert_same(ours, real):
    assert type(ours) is type(real)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.stride(), ours.device) == (real.dtype, real.stride(), real.device)
        assert ours.shape == real.shape if ours.is_meta else torch.equal(ours, real)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(real.items()))
    elif isinstance(ours, list | tuple):
        for each in zip(ours, real, strict=True):
            assert_same(*each)
    else:
        assert ours == real


@pytest.fixture
def calls(monkeypatch):
    """For each call of the kernel on batches, how many images it made."""
    made, run = [], _native.Chain.run_on_batches

    def counted(*arguments):
        made.append(len(images := run(*arguments)))
        return images

    monkeypatch.setattr(_native.Chain, "run_on_batches", counted)
    return made


@pytest.fixture
def check(calls):
    """Compare an epoch with the ordinary path's, and see that the kernel made every batch."""

    def compare(dataset, batch_size=5, **options):
        ours, real = pair(dataset, batch_size, **options)
        assert repr(ours).endswith(": fused path>")
        calls.clear()
        batches = list(ours)
        assert len(calls) == len(batches) > 0
        assert_same(batches, list(real))
        return batches

    return compare


def random_moves(rng, v, sides, channels, is_pil, has_floats):
    """Yield valid steps that move pixels, and keep ``sides`` up to date."""
    for _ in range(rng.randrange(4)):
        mode = rng.choice(["constant", "constant", "edge", "reflect", "symmetric"])
        most = 7 if is_pil or mode in ("constant", "edge") else min(sides) - 1
        padding = [rng.randint(0, min(most, 7)) for _ in range(rng.choice([1, 2, 4]))]
        left, top, right, bottom = (padding * 4)[:4]
        padded = [sides[0] + top + bottom, sides[1] + left + right]
        padding = padding[0] if len(padding) == 1 and rng.random() < 0.7 else padding
        values = [rng.uniform(-2, 2) if has_floats else rng.randrange(256) for _ in range(channels)]
        by_channel = mode == "constant" and (is_pil or v is v2) and rng.random() < 0.5
        fill = {"fill": tuple(values) if by_channel else values[0], "padding_mode": mode}
        kind = rng.randrange(7)
        if kind == 0:
            sides[:] = padded
            yield v.Pad(padding, **fill)
        elif kind == 1:
            sides[:] = [max(1, side + rng.randint(-7, 5)) for side in sides]
            yield v.CenterCrop(tuple(sides))
        elif kind in (2, 3):
            if kind == 3:
                padding, padded = None, sides
            grows = most == 7 and (is_pil or mode in ("constant", "edge")) and rng.random() < 0.4
            sides[:] = [max(1, side - rng.choice([0, 1, 6]) + 3 * grows) for side in padded]
            yield v.RandomCrop(tuple(sides), padding, pad_if_needed=grows, **fill)
        elif kind == 4 and not is_pil:
            scale, ratio = rng.choice([((0.02, 0.33), (0.3, 3.3)), ((0.5, 1), (1, 4))])
            yield v.RandomErasing(0.8, scale, ratio, rng.choice([values, values[0]]))
        else:
            flip = rng.choice([v.RandomHorizontalFlip, v.RandomVerticalFlip])
            yield flip(rng.choice([0, 0.3, 0.5, 1]))


def random_dataset(rng):
    v, name = rng.choice([v1, v2]), rng.choice([*COLOURED, *GREY, *["arrays"] * 4])
    sides = [rng.randint(1, 12), rng.randint(1, 40)]
    channels = rng.randint(1, 5) if name == "arrays" else 3 if name in COLOURED else 1
    if name == "arrays":
        layouts = noise(9, channels, *sides), noise(9, *sides, channels).transpose(0, 3, 1, 2)
        images = rng.choice([np.asarray, torch.from_numpy])(rng.choice(layouts))
        dataset = tfs.ArrayDataset((images, np.arange(9)))
        steps = [v.ToPILImage()] if channels in (1, 3) and rng.random() < 0.3 else []
    else:
        dataset, steps = stored(None, name, 9, *sides), []

    has_floats = False
    if name != "arrays" or steps:
        steps += random_moves(rng, v, sides, channels, is_pil=True, has_floats=False)
        steps += [rng.choice([v.ToTensor, v.PILToTensor, v.ToTensor if v is v1 else v2.ToImage])()]
        has_floats = isinstance(steps[-1], v.ToTensor)
    steps += random_moves(rng, v, sides, channels, is_pil=False, has_floats=has_floats)
    if rng.random() < 0.8:
        dtype = rng.choice([*[torch.float32] * 5, torch.float64, torch.float16, torch.bfloat16])
        steps += [v1.ConvertImageDtype(dtype) if v is v1 else v2.ToDtype(dtype, rng.random() < 0.8)]
        mean, std = ([rng.uniform(0.1, 0.9) for _ in range(channels)] for _ in range(2))
        steps += [v.Normalize(mean, std, inplace=rng.random() < 0.3)]
        steps += random_moves(rng, v, sides, channels, is_pil=False, has_floats=True)

    own = 0 if name == "arrays" else rng.choice([len(steps), rng.randint(0, len(steps))])
    if own:
        dataset.transform = v.Compose(steps[:own])
    if own < len(steps) or name == "arrays":
        dataset = tfs.TransformedDataset(wrapped(rng, dataset), v1.Compose(steps[own:]))
    return wrapped(rng, dataset)


def wrapped(rng, dataset):
    for kind in rng.sample(range(8), 2):
        if kind == 0:
            dataset = Subset(dataset, rng.choices(range(-len(dataset), len(dataset)), k=8))
        elif kind == 1:
            dataset = ConcatDataset([Subset(dataset, [2, 0]), dataset])
        elif kind == 2:
            dataset = tfs.AuditedDataset(dataset)
    return dataset


@pytest.mark.parametrize("seed", range(200))
def test_random_pipelines_equal_the_ordinary_path(seed, check):
    rng = random.Random(seed)
    _native.set_simd_level(rng.randint(0, _native.best_simd_level()))
    try:
        check(random_dataset(rng), rng.randint(1, 9), seed=seed)
    finally:
        _native.set_simd_level(_native.best_simd_level())


@both_versions
@pytest.mark.parametrize("size", [(16, 18), (16, 11), (9, 18), (9, 11)])
def test_each_sample_draws_in_the_real_order_and_count(v, size, check):
    dataset = stored(v.Compose([v.RandomCrop(size), v.RandomVerticalFlip(), v.PILToTensor()]))
    ((images, _),) = check(Subset(dataset, [0] * 30), 30)
    assert len(images.unique(dim=0)) > 1


@both_versions
@pytest.mark.parametrize("name", ["CIFAR10", "SVHN"])
def test_the_usual_transform(v, name, check):
    check(stored(usual(v), name, height=32, width=32))


def test_the_versions_keep_their_own_last_bits(check):
    first, second = (check(stored(v.Compose(to_floats(v))), 12)[0][0] for v in (v1, v2))
    assert torch.allclose(first, second)
    assert not torch.equal(first, second)


@both_versions
@pytest.mark.parametrize("difference", range(-5, 8))
def test_center_crop_rounds_and_pads_as_the_real_one(v, difference, check):
    steps = [v.CenterCrop((16 - difference, 17 + difference)), v.PILToTensor()]
    for order in (steps, steps[::-1]):
        check(stored(v.Compose(order), size=2))


@both_versions
def test_a_fill_goes_through_the_later_steps_on_every_channel(v, check):
    steps = [v.Pad(1, (255, 0, 51)), *to_floats(v), v.Normalize(MEAN, STD), v.Pad(1, 7)]
    images = check(stored(v.Compose(steps)))[0][0]
    assert (images[:, :, 0] == 7).all()
    expected = (torch.tensor([1, 0, 0.2]) - torch.tensor(MEAN)) / torch.tensor(STD)
    assert torch.allclose(images[:, :, 5, -2], expected)


@both_versions
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_modes_on_pil_images_and_tensors(v, mode, check):
    steps = [v.RandomCrop((23, 26), (1, 2, 3, 0), True, 9, mode), v.PILToTensor()]
    for order in (steps, steps[::-1]):
        check(stored(v.Compose(order)))


@both_versions
def test_only_pil_reflects_more_than_the_image(v, check):
    steps = [v.Pad(20, padding_mode="reflect"), v.PILToTensor()]
    check(stored(v.Compose(steps)))
    with pytest.raises(RuntimeError, match="Padding size"):
        next(iter(tfs.ShardLoader(stored(v.Compose(steps[::-1])), 4)))


@pytest.mark.parametrize("name", [*COLOURED, *GREY])
def test_the_layout_is_the_datasets_and_its_array_is_never_written(name, check):
    steps = [v1.PILToTensor(), v1.RandomErasing(1, inplace=True), v1.RandomHorizontalFlip()]
    dataset = stored(v1.Compose(steps), name, size=3, height=3, width=3)
    before = copy.deepcopy(dataset.data)
    for images, _ in check(dataset, 2):
        assert images.untyped_storage().nbytes() == images.nbytes
        images.zero_()
    assert np.array_equal(dataset.data, before)


@both_versions
def test_an_erased_side_that_torch_may_round_either_way_is_left_to_it(v, check):
    erasing = v.RandomErasing(0.5, scale=(4.5**2 / 288,) * 2, ratio=(1, 1))
    dataset = stored(v.Compose([v.RandomHorizontalFlip(), *to_floats(v), erasing]))
    check(dataset + dataset)


class Inverted(datasets.CIFAR10):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return -image, label


class RandomHorizontalFlip(v1.RandomHorizontalFlip):
    def forward(self, image):
        return image


def inverted():
    dataset = stored(usual())
    dataset.__class__ = Inverted
    return dataset


def hooked():
    dataset = stored(usual())
    dataset.transform.transforms[-1].register_forward_hook(lambda *call: -call[2])
    return dataset


def after_to_tensor(*steps):
    return lambda: stored(v1.Compose([v1.ToTensor(), *steps]))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: stored(v1.Compose([v1.GaussianBlur(3), v1.ToTensor()])), "step GaussianBlur"),
        (after_to_tensor(v2.Resize(9)), "Resize is not native, since it is native only on PIL"),
        (after_to_tensor(torch.neg), "unknown step neg"),
        (after_to_tensor(RandomHorizontalFlip()), "unknown step RandomHorizontalFlip"),
        (after_to_tensor(v1.RandomErasing(value="random")), "noise"),
        (after_to_tensor(v2.RandomErasing(value="random")), "noise"),
        (after_to_tensor(v1.Pad(-1)), "negative"),
        (after_to_tensor(v2.ToDtype(torch.uint8, scale=True)), "floats into integers"),
        (after_to_tensor(v1.Normalize(torch.rand(3, 16, 1), 1)), "from pixel to pixel"),
        (lambda: stored(v2.Compose([v2.ToTensor(), v2.Normalize(MEAN, STD)]), "USPS"), "channels"),
        (inverted, "samples of Inverted"),
        (hooked, "hook"),
        (lambda: tfs.TransformedDataset(stored(usual()), float, column=1), "the labels"),
        (
            lambda: tfs.TransformedDataset(tfs.ArrayDataset(np.ones((6, 4, 4))), v1.Pad(1)),
            "float64",
        ),
    ],
)
def test_anything_else_takes_the_ordinary_path_and_repr_says_why(build, reason):
    ours, real = pair(build())
    assert "ordinary path" in repr(ours)
    assert reason in repr(ours)
    assert_same(list(ours), list(real))


def test_repr_names_the_other_paths():
    arrays = tfs.ArrayDataset(np.arange(4))
    assert repr(tfs.ShardLoader(arrays, 2)) == "<ShardLoader over ArrayDataset: fast path>"
    assert "ordinary path, as it has workers" in repr(tfs.make_loader(arrays, 2, num_workers=1))
    assert "ordinary path, as it has a collate_fn" in repr(tfs.make_loader(arrays, collate_fn=list))


class DatasetSplit(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.dataset[index + 1]


def test_repr_names_the_native_steps_and_what_to_do_about_the_rest():
    def text(dataset):
        return repr(tfs.ShardLoader(dataset, 2)).removeprefix("<ShardLoader over ")[:-1]

    dataset = stored(v1.Compose([v1.Resize(9), v1.ToTensor()]))
    assert text(dataset) == "CIFAR10 (native: Resize, ToTensor): fused path"
    own = "ordinary path, as the samples of DatasetSplit are read one by one; to speed it up, "
    own += "use Subset instead of DatasetSplit, if that only picks rows"
    assert text(DatasetSplit(dataset)) == f"DatasetSplit: {own}, or wrap the transform in tfs.fuse"
    dataset.transform = tfs.fuse(dataset.transform)
    assert text(DatasetSplit(dataset)) == f"DatasetSplit (native: Resize, ToTensor): {own}"
    assert text(dataset).endswith(": fused path")
    dataset.transform.transforms.append(torch.neg)
    assert text(dataset) == (
        "CIFAR10 (native: Resize, ToTensor): ordinary path, "
        "as the transform has the unknown step neg"
    )


def test_repr_says_nothing_of_images_where_there_are_none():
    for dataset in (DatasetSplit(range(9)), tfs.TransformedDataset(["a", "b"], str.upper)):
        text = repr(tfs.ShardLoader(dataset, 2))
        assert text.endswith(": ordinary path, as its samples are read one by one>")


@pytest.fixture
def real_steps():
    """The classes of the steps that are called as torchvision's own."""
    kinds = set()
    with register_module_forward_pre_hook(lambda step, _: kinds.add(type(step))):
        yield kinds


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: Subset(it, [3, 1, 2]) + it])
def test_only_an_unknown_step_runs_as_the_real_one(wrap, real_steps):
    steps = [v1.RandomRotation(20), v1.GaussianBlur(3), v1.RandomCrop(9), v1.ToTensor()]
    dataset = stored(v1.Compose(steps))
    attributes = dict(vars(dataset))
    ours, real = pair(wrap(dataset))
    assert_same(list(ours), list(real))
    real_steps.clear()
    list(ours)
    assert real_steps == {v1.GaussianBlur}
    assert all(vars(dataset)[name] is value for name, value in attributes.items())


def test_a_transformed_dataset_is_fused_under_a_stock_loader(real_steps):
    dataset = tfs.TransformedDataset(DatasetSplit(stored(None)), usual())
    epochs = []
    for each in (Real(dataset), dataset, dataset):
        real_steps.clear()
        torch.manual_seed(0)
        epochs.append(list(DataLoader(each, 3)))
    assert_same(epochs[1], epochs[0])
    assert real_steps == set()
    dataset.transform = v1.PILToTensor()
    assert dataset[0][0].dtype == torch.uint8


@both_versions
@pytest.mark.parametrize(
    "name",
    ["RandAugment", "AutoAugment", "TrivialAugmentWide", "RandomGrayscale", "RandomEqualize"],
)
@pytest.mark.parametrize("dataset", ["CIFAR10", "STL10", "USPS"])
def test_steps_that_compute_pixels(v, name, dataset, check):
    steps = [
        v.RandomResizedCrop(14),
        v.RandomChoice([v.RandomRotation(9), v.ColorJitter(1, hue=0.2)]),
    ]
    check(stored(v.Compose([getattr(v, name)(), *steps, *to_floats(v)]), dataset))


def test_a_batch_that_the_real_steps_must_take_leaves_the_others_fused(calls):
    # On this width, torch may round a shift either way.
    steps = [v1.RandAugment(magnitude=7), v1.ToTensor()]
    ours, real = pair(stored(v1.Compose(steps), size=40, width=331), 2)
    assert_same(list(ours), list(real))
    assert 5 < len(calls) < 20


def mix_up(samples):
    return v2.MixUp(num_classes=12)(*default_collate(samples))


@both_versions
def test_a_collate_fn_gets_the_same_samples_and_draws(v, check):
    check(stored(usual(v)), collate_fn=mix_up)
    arrays = tfs.ArrayDataset({"image": noise(9, 3, 20, 20), "name": np.array(list("abcdefghi"))})
    flipped = tfs.TransformedDataset(arrays, v.RandomVerticalFlip(), column="image")
    check(ConcatDataset([Subset(flipped, [4, 2]), flipped]), collate_fn=list)
    check(stored(usual(v)), collate_fn=lambda samples: [list(map(type, it)) for it in samples])
    padded = tfs.PaddedDataset(stored(usual(), "SVHN"))
    sampler = tfs.DistributedShardSampler(padded, num_replicas=5, rank=4, tail="pad")
    check(padded, 2, sampler=sampler, collate_fn=list)


def test_images_of_floats(check):
    steps = [v2.RandomCrop(16, 4), v2.RandomHorizontalFlip(), v2.Normalize(MEAN, STD)]
    check(tfs.TransformedDataset(tfs.ArrayDataset(torch.rand(9, 3, 16, 16)), v2.Compose(steps)))


@pytest.mark.parametrize("options", [{}, {"collate_fn": mix_up}])
def test_resizing_uses_the_workers(options):
    dataset = stored(v1.Compose([v1.Resize(24), v1.ToTensor()]))
    ours = tfs.ShardLoader(dataset, 5, seed=3, num_workers=1, **options)
    assert repr(ours).endswith(": fused path in workers>")
    assert_same(list(ours), list(pair(dataset, **options)[1]))


def test_a_changed_torchvision_costs_only_speed(monkeypatch):
    monkeypatch.setattr(v1.functional, "hflip", v1.functional.vflip)
    dataset = stored(usual())
    dataset.transform.transforms[1].p = 0.5123  # No other test has had this step checked.
    ours, real = pair(dataset)
    assert "other pixels" in repr(ours)
    assert_same(list(ours), list(real))


CHANGES = {
    "replaced": lambda data, steps: setattr(data, "transform", v1.ToTensor()),
    "appended": lambda data, steps: steps.append(torch.neg),
    "probability": lambda data, steps: setattr(steps[1], "p", 1.0),
    "in a list": lambda data, steps: steps[-1].mean.reverse(),
    "in a tensor": lambda data, steps: steps[-1].std.mul_(2),
    "another tensor": lambda data, steps: setattr(steps[-1], "std", torch.ones(3)),
    "hook": lambda data, steps: steps[-1].register_forward_hook(lambda *call: -call[2]),
    "target_transform": lambda data, steps: setattr(data, "target_transform", float),
    "labels": lambda data, steps: data.targets.reverse(),
    "images": lambda data, steps: setattr(data, "data", data.data[::-1]),
    "smaller images": lambda data, steps: setattr(data, "data", data.data[:, :9]),
    "default dtype": lambda data, steps: torch.set_default_dtype(torch.float64),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_epoch_counts_from_the_next_batch(change):
    dataset = stored(usual())
    dataset.transform.transforms[-1].std = torch.tensor(STD)
    ours, real = pair(dataset, 4)
    assert "fused path" in repr(ours)
    batches = zip(ours.forever(), real.forever(), strict=True)
    assert_same(*next(batches))
    try:
        CHANGES[change](dataset, dataset.transform.transforms)
        for each in islice(batches, 4):
            assert_same(*each)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(12, dtype=np.int32),
        torch.arange(12),
        torch.rand(12, 3),
        [0.5] * 12,
        [True] * 12,
        list(np.arange(12)),
    ],
)
def test_labels_keep_their_types(labels, check):
    dataset = stored(usual())
    dataset.targets = labels
    check(dataset)


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda label: label - 1, True),
        (lambda label: torch.eye(12)[label], True),
        (lambda label: label + random.random(), True),
        (lambda label: label + torch.rand(()), False),
        (str, True),
        (lambda label: {"label": label, "name": str(label)}, True),
    ],
)
def test_target_transform(change, is_fused, check):
    dataset = stored(usual())
    dataset.target_transform = change
    assert ("fused path" in repr(tfs.ShardLoader(dataset, 5))) == is_fused
    if is_fused:
        check(dataset)
    for each in (audited := tfs.AuditedDataset(dataset), dataset + dataset):
        assert_same(*map(list, pair(each)))
    audited.reset()
    list(tfs.ShardLoader(audited, 5))
    assert audited.report().once == 12


def test_an_error_of_the_kernel_is_not_hidden(monkeypatch):
    loader = tfs.ShardLoader(stored(usual()), 4)
    assert "fused path" in repr(loader)
    monkeypatch.setattr(_native.Chain, "run_on_batches", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))


def test_parts_of_a_concatenation_take_turns_to_draw(check):
    larger = stored(v2.ToImage(), "STL10", 7, 20, 20)
    cropped = v2.Compose([v2.RandomCrop(16), v2.ToDtype(torch.float32)])
    parts = [stored(usual()), tfs.TransformedDataset(larger, cropped), stored(usual(v2), "SVHN")]
    check(ConcatDataset([parts[0], ConcatDataset(parts[1:])]), 8)


def test_columns_and_structures(check):
    images, flip = noise(9, 3, 4, 20), v2.RandomHorizontalFlip()
    named = tfs.ArrayDataset({"name": np.array(list("abcdefghi")), "image": images})
    check(tfs.TransformedDataset(named + named, flip, column="image"))
    check(tfs.TransformedDataset(tfs.ArrayDataset(images), flip))
    tensors = torch.utils.data.TensorDataset(torch.as_tensor(images), torch.arange(9))
    check(tfs.TransformedDataset(tensors, flip))
    check(tfs.TransformedDataset(tfs.ArrayDataset(images[:, 0]), torch.nn.Sequential(flip)))
    by_type = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    check(
        tfs.TransformedDataset(tfs.ArrayDataset(images[:, 0]), v2.Compose([v2.ToImage(), by_type]))
    )
    check(stored(usual()), columns=[1, 0], dtype=torch.float16)


def test_a_silos_result(check):
    arrays = tfs.ArrayDataset((noise(9, 3, 20, 20), np.arange(9) % 3))
    result = tfs.exchange_samples(arrays, np.arange(9) % 3, max_moves=0)
    check(tfs.TransformedDataset(result, v2.RandomCrop(16)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_device(device, check):
    assert check(stored(usual()), device=device)[0][0].device.type == device


@pytest.mark.parametrize("tail", ["pad", "repeat", "drop", "uneven"])
def test_tails(tail, check):
    dataset = tfs.PaddedDataset(stored(usual()))
    sampler = tfs.DistributedShardSampler(dataset, num_replicas=5, rank=4, tail=tail)
    check(dataset, 2, sampler=sampler)


def test_a_resumed_epoch_equals_an_unbroken_one():
    (first, real), (second, _) = pair(stored(usual()), 3), pair(stored(usual()), 3)
    batches = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert_same([*batches, *second], list(real))


def test_nothing_is_read_ahead_for_an_audit_or_of_a_foreign_sampler(check):
    audited, asked = tfs.AuditedDataset(stored(usual())), []
    next(iter(tfs.ShardLoader(audited, 5, num_workers=1)))
    assert audited.report().never == 7

    class Sampler:
        def __iter__(self):
            return (asked.append(index) or index for index in range(12))

    next(iter(tfs.make_loader(audited, 5, sampler=Sampler())))
    assert asked == [0, 1, 2, 3, 4]
    check(audited, None, batch_sampler=[[3, -1], [4]])


def test_a_bad_index_raises_at_its_batch():
    batches = iter(tfs.make_loader(stored(usual()), 1, sampler=[0, 12, 1]))
    next(batches)
    with pytest.raises(IndexError):
        next(batches)
    assert next(batches)[1].tolist() == [1]


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"pin_memory": True}])
def test_no_workers_are_started(options, calls):
    ours = tfs.ShardLoader(stored(usual()), 5, seed=3, num_workers=2, **options)
    real = pair(stored(usual()))[1]
    for _ in range(2):
        assert_same(list(ours), list(real))
    assert calls[-6:] == [5, 5, 2] * 2  # This process made them.


def always_flip(_):
    dataset = torch.utils.data.get_worker_info().dataset
    getattr(dataset, "dataset", dataset).transform.transforms[1].p = 1.0


def test_worker_init_fn_keeps_its_workers():
    ours, real = pair(stored(usual()), num_workers=1, worker_init_fn=always_flip)
    assert "fused path in workers" in repr(ours)
    assert_same(list(ours), list(real))


def test_the_global_generator_is_left_alone_also_by_the_check_in_a_thread():
    ours, real = pair(stored(v1.Compose([v1.RandomCrop(15, 3), v1.ToTensor()])))
    before = torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        batches = pool.submit(list, ours).result()
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(batches, list(real))


def test_threads_change_nothing(monkeypatch, check):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "3")
    steps = [v1.RandomCrop(96, 8), v1.ToTensor(), v1.RandomErasing()]
    check(stored(v1.Compose(steps), "STL10", 40, 96, 96), 40)


@pytest.mark.parametrize("device", [None, "meta"])
def test_a_cohorts_step_is_one_call(device, calls):
    fused = stored(usual(v2), size=30)
    ordinary = Real(fused)
    shards = tfs.Partition.from_indices([range(8), range(8, 19), range(19, 23), range(23, 30)])
    schedule = tfs.ClientSchedule(shards, 4)
    ours, real = (
        [(it.batch, it.mask) for it in schedule.batches(1, dataset, 4, epochs=2, device=device)]
        for dataset in (fused, ordinary)
    )
    assert_same(ours, real)
    assert calls[-6:] == [16, 15, 11, 11, 4, 3]


def test_torchvision_is_not_imported():
    code = """
import sys, numpy, torchfedshard as tfs
images = tfs.ArrayDataset(numpy.ones((2, 1, 2, 2), "uint8"))
list(tfs.ShardLoader(tfs.TransformedDataset(images, abs), 2))
sys.exit("torchvision" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
