"""Each wrapper and pair of wrappers, over each kind of leaf, on each read path.

The reference is always ``dataset[index]``, one sample after another.
"""

import random
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    default_collate,
)

import torchfedshard as tfs

v2 = pytest.importorskip("torchvision.transforms.v2")
pa = pytest.importorskip("pyarrow")

SIZE, BATCH_SIZE = 10, 4
IMAGES = torch.arange(SIZE * 48).view(SIZE, 3, 4, 4).to(torch.uint8)
LABELS = torch.arange(SIZE) * 3
PRIVATE = np.arange(SIZE) % 3 == 0


class Own(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return IMAGES[index], LABELS[index]


class OwnByBatch(Own):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def result_of(source):
    return tfs.exchange_samples(source, [0] * SIZE, max_moves=0, private=PRIVATE)


def table_of_rows():
    return {"image": IMAGES.view(SIZE, -1).tolist(), "label": LABELS.tolist()}


def files(folder):
    import pyarrow.parquet as pq

    pq.write_table(pa.table(table_of_rows()), folder / "rows.parquet", row_group_size=4)
    return tfs.FileDataset(folder / "rows.parquet", cache_dir=folder / "cache")


def hugging_face(folder):
    return pytest.importorskip("datasets").Dataset.from_dict(table_of_rows()).with_format("torch")


def torchvision_mnist(folder):
    from torchvision.datasets import MNIST

    dataset = object.__new__(MNIST)
    vars(dataset).update(data=IMAGES[:, 0], targets=LABELS, target_transform=None)
    dataset.transform = v2.PILToTensor()
    return dataset


LEAVES = {
    "list": lambda _: list(zip(IMAGES, LABELS, strict=True)),
    "own class": lambda _: Own(),
    "own __getitems__": lambda _: OwnByBatch(),
    "tensors": lambda _: TensorDataset(IMAGES, LABELS),
    "arrays": lambda _: tfs.ArrayDataset((IMAGES, LABELS.numpy())),
    "batch_transform": lambda _: tfs.ArrayDataset(
        (IMAGES, LABELS), batch_transform=lambda batch: (batch[0] // 2, batch[1])
    ),
    "files": files,
    "hugging face": hugging_face,
    "torchvision": torchvision_mnist,
    "result of rows": lambda _: result_of(tfs.ArrayDataset((IMAGES, LABELS))),
    "result of samples": lambda _: result_of(TensorDataset(IMAGES, LABELS)),
}


class Case(NamedTuple):
    """A dataset, with what a test needs to know about how it was built."""

    dataset: object
    audits: tuple = ()
    num_paddings: int = 0


def subset(case):
    indices = random.Random(0).choices(range(-len(case.dataset), len(case.dataset)), k=9)
    return case._replace(dataset=Subset(case.dataset, indices))


def concatenated(case):
    backwards = Subset(case.dataset, np.arange(5, 0, -1))
    parts = [backwards, Subset(case.dataset, []), case.dataset]
    return case._replace(dataset=ConcatDataset(parts))


def beside_a_list(case):
    copies = [case.dataset[index] for index in range(3)]
    return case._replace(dataset=ConcatDataset([case.dataset, copies]))


def transformed(case, transform):
    if case.num_paddings:  # The first item is then the whole sample.
        return case._replace(dataset=tfs.TransformedDataset(case.dataset, lambda sample: sample))
    column = "image" if isinstance(case.dataset[0], dict) else None
    return case._replace(dataset=tfs.TransformedDataset(case.dataset, transform, column))


def relabelled(case):
    def changed(label):
        return label + 1

    if case.num_paddings:
        return case
    column = "label" if isinstance(case.dataset[0], dict) else 1
    return case._replace(dataset=tfs.TransformedDataset(case.dataset, changed, column))


def audited(case):
    dataset = tfs.AuditedDataset(case.dataset)
    return case._replace(dataset=dataset, audits=(*case.audits, dataset))


def padded(case):
    return case._replace(
        dataset=tfs.PaddedDataset(case.dataset), num_paddings=case.num_paddings + 1
    )


WRAPPERS = {
    "none": lambda case: case,
    "subset": subset,
    "concat": concatenated,
    "beside a list": beside_a_list,
    "transform": lambda case: transformed(case, lambda image: image + 1),
    "fusable": lambda case: transformed(case, v2.ToDtype(torch.float32)),
    "relabelled": relabelled,
    "audited": audited,
    "padded": padded,
}
PATHS = {
    "stock loader": DataLoader,
    "our loader": tfs.ShardLoader,
    "collate_fn": lambda *args, **options: tfs.ShardLoader(
        *args, collate_fn=lambda samples: default_collate(samples), **options
    ),
    "foreign sampler": lambda dataset, size, sampler: tfs.make_loader(
        dataset, size, sampler=list(sampler)
    ),
}


def cases(leaf):
    for inner, outer in product(WRAPPERS, repeat=2):
        yield f"{outer}({inner})", WRAPPERS[outer](WRAPPERS[inner](Case(leaf)))


def comparable(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.tolist()
    if isinstance(batch, dict):
        return {key: comparable(column) for key, column in batch.items()}
    return type(batch), list(map(comparable, batch))


def observed(case, read):
    """Return the batches that ``read`` gives, and how each audit has counted every sample."""
    for audit in case.audits:
        audit.reset()
    batches = list(map(comparable, read()))
    counts = [
        [audit.report(expected=[index], shared=True).foreign for index in range(len(audit))]
        for audit in case.audits
    ]
    return batches, counts


def sample_by_sample(dataset, order):
    for start in range(0, len(order), BATCH_SIZE):
        yield default_collate([dataset[index] for index in order[start : start + BATCH_SIZE]])


def assert_reads_sample_by_sample(name, case, make, **options):
    dataset = case.dataset
    sampler = tfs.DistributedShardSampler(dataset, **options)
    expected = observed(case, lambda: sample_by_sample(dataset, list(sampler)))
    assert observed(case, lambda: make(dataset, BATCH_SIZE, sampler=sampler)) == expected, name


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("leaf", LEAVES)
def test_batches_and_audit_counts(leaf, path, tmp_path):
    for name, case in cases(LEAVES[leaf](tmp_path)):
        assert_reads_sample_by_sample(name, case, PATHS[path])


@pytest.mark.parametrize("leaf", ["own class", "arrays", "files", "result of samples"])
def test_batches_and_audit_counts_in_a_worker(leaf, tmp_path):
    def make(*arguments, **options):
        return tfs.ShardLoader(*arguments, num_workers=1, multiprocessing_context="fork", **options)

    dataset = LEAVES[leaf](tmp_path)
    for name, wrapper in WRAPPERS.items():
        assert_reads_sample_by_sample(name, wrapper(audited(Case(dataset))), make)


@pytest.mark.parametrize("outer", ["none", "transform", "audited", "padded"])
@pytest.mark.parametrize("leaf", LEAVES)
def test_placeholders(leaf, outer, tmp_path):
    dataset = LEAVES[leaf](tmp_path)
    for (name, inner), has_own in product(WRAPPERS.items(), (False, True)):
        case = padded(inner(Case(dataset)))
        case.dataset.padded_sample = case.dataset.dataset[1] if has_own else None
        options = {"num_replicas": 4, "rank": 3, "tail": "pad"}
        if leaf.startswith("result"):  # It is one rank's own, and is padded to another's length.
            size = len(case.dataset)
            options = {"num_replicas": 2, "rank": 0, "tail": "pad", "local_sizes": [size, size + 3]}
        assert_reads_sample_by_sample(name, WRAPPERS[outer](case), tfs.ShardLoader, **options)


def label_of(case, sample):
    for _ in range(case.num_paddings):
        sample, _ = sample
    return int(sample["label" if isinstance(sample, dict) else 1])


@pytest.mark.parametrize("leaf", LEAVES)
def test_labels(leaf, tmp_path):
    for name, case in cases(LEAVES[leaf](tmp_path)):
        if name != "beside a list(padded)":  # The pairs in the list do not say which is the label.
            dataset = case.dataset
            expected = [label_of(case, dataset[index]) for index in range(len(dataset))]
            assert tfs.labels_of(dataset).tolist() == expected, name


@pytest.mark.parametrize("leaf", ["result of rows", "result of samples"])
def test_private_masks_and_origins(leaf, tmp_path):
    for name, case in cases(LEAVES[leaf](tmp_path)):
        if "beside a list" not in name:  # The list holds copies, which no mask covers.
            dataset = case.dataset
            rows = [label_of(case, dataset[index]) // 3 for index in range(len(dataset))]
            again = tfs.exchange_samples(dataset, [0] * len(dataset), max_moves=0)
            assert again.private.tolist() == PRIVATE[rows].tolist(), name
            assert again.origin[:, 1].tolist() == rows, name


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_batch_transform_gets_all_its_rows_of_a_batch_at_once(wrapper):
    def noted(batch):
        sizes.append(len(batch[1]))
        return batch

    sizes = []
    case = Case(tfs.ArrayDataset((IMAGES, LABELS), batch_transform=noted))
    dataset = ConcatDataset([WRAPPERS[wrapper](case).dataset])
    sizes.clear()
    list(tfs.ShardLoader(dataset, len(dataset)))
    assert sizes == {"subset": [9], "concat": [5, SIZE]}.get(wrapper, [SIZE])


def test_a_users_class_and_its_transforms_draw_in_the_order_of_a_stock_loader():
    class Noisy(Own):
        def __getitem__(self, index):
            return torch.rand(())

    def with_noise(dataset):
        return tfs.TransformedDataset(dataset, lambda value: value * 10 + torch.rand(()))

    dataset = with_noise(ConcatDataset([with_noise(Noisy()), torch.zeros(3), Noisy()]))
    ours = tfs.ShardLoader(dataset, 5, seed=0)
    plain = tfs.ShardLoader(Hidden(dataset), 5, seed=0)
    assert torch.cat(list(ours)).equal(torch.cat(list(plain)))


class Hidden(Dataset):
    """A user's wrapper, behind which each sample is read by ``dataset[index]``."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def test_keys_that_are_no_positions():
    pandas = pytest.importorskip("pandas")
    by_name = {"a": 1, "b": 2, "c": 3}
    for dataset in (
        Subset(by_name, ["c", "a"]),
        Subset([1, 2, 3], pandas.Series([0, 2], index=[1, 0])),
    ):
        assert next(iter(tfs.ShardLoader(dataset, 2, shuffle=False))).tolist() == [3, 1]
    loader = tfs.make_loader(tfs.AuditedDataset(by_name), 2, sampler=["c", "a"])
    assert next(iter(loader)).tolist() == [3, 1]
