"""What arrives is right: it has no frozen draw, and its label means the same. For two ranks."""

import random
import warnings
from contextlib import closing

import datasets
import numpy as np
import pytest
import torch
from markers import recording_traffic
from silo_job import Wrapper, from_all_ranks, pass_on, raises_on
from silo_specimens import image_of
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchfedshard as tfs

REMEDY = "wrap the result in TransformedDataset"
IMAGES = tfs.ArrayDataset((torch.arange(8 * 12).byte().view(8, 1, 3, 4), torch.arange(8)))


def random_datasets():
    own_generator = np.random.default_rng(0)
    return [
        tfs.TransformedDataset(IMAGES, v2.RandomHorizontalFlip(p=1e-9)),
        tfs.TransformedDataset(IMAGES, lambda image: image + own_generator.random()),
        Wrapper(IMAGES, lambda _: np.random.rand()),  # noqa: NPY002
        Wrapper(IMAGES, lambda _: random.random()),
        tfs.ArrayDataset(torch.zeros(8, 2), batch_transform=torch.rand_like),
    ]


def check_a_random_transform_is_refused_before_anything_is_sent(rank, world_size, folder):
    for dataset in random_datasets():
        with recording_traffic() as traffic, raises_on(1, ValueError, REMEDY):
            pass_on(dataset if rank else IMAGES, store=folder, ids=range(8))
        assert b'"array"' not in traffic
        assert list(folder.iterdir()) == []


def check_a_random_transform_is_refused_by_a_reshuffle(rank, world_size, folder):
    for dataset in random_datasets():
        with raises_on(1, ValueError, REMEDY):
            tfs.ReshuffledDataset(dataset if rank else IMAGES, 0.5, store=folder)


def check_one_random_sample_among_many_is_refused(rank, world_size, folder):
    dataset = ConcatDataset([range(300), Wrapper([0], lambda _: torch.rand(1)), range(700)])
    with pytest.raises(ValueError, match=rf"dataset\[300\] draws .*{REMEDY}"):
        pass_on(dataset, store=folder)
    assert list(folder.iterdir()) == []
    data = tfs.ReshuffledDataset(dataset, 1)
    with closing(data), pytest.raises(ValueError, match=f"{REMEDY}|see that rank's log"):
        list(map(data.set_epoch, range(9)))


def check_draws_that_freeze_nothing_are_accepted(rank, world_size, folder):
    """Those of a generator that is seeded for each sample, and those of ``approve``."""
    seeded = tfs.TransformedDataset(range(4), lambda at: (torch.manual_seed(at), torch.rand(1))[1])
    assert list(pass_on(seeded, approve=lambda _: random.random() < 2)) == list(seeded)


def check_an_augmented_result_has_new_draws_for_all(rank, world_size, folder):
    result = tfs.exchange_samples(IMAGES, [0] * 8, transition=[[0.5, 0.5]])
    augmented = tfs.TransformedDataset(result, lambda image: image + torch.rand(1))
    assert not any(augmented[at][0].equal(augmented[at][0]) for at in range(8))
    assert tfs.labels_of(augmented).tolist() == result.origin[:, 1].tolist()


def folder_of(folder, names, kind=ImageFolder):
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        image_of("RGB").save(folder / name / "0.png")
    return kind(folder)


def table_of(**names):
    features = {column: datasets.ClassLabel(names=each) for column, each in names.items()}
    return datasets.Dataset.from_dict(dict.fromkeys(names, (0, 1)), datasets.Features(features))


def check_class_numbers_that_differ_are_refused(rank, world_size, folder):
    names = ["dog", "fox"] if rank else ["cat", "dog"]
    photos = folder_of(folder, names)
    message = f"class 'dog' is number {1 - rank} here, but {rank} on rank {1 - rank}.*class_to_idx"
    for dataset in (photos, Subset(photos, [1]), Wrapper(photos), table_of(label=names)):
        with pytest.raises(ValueError, match=message):
            pass_on(dataset)
        with pytest.raises(ValueError, match=message):
            tfs.ReshuffledDataset(dataset, 0.5)
    assert len(pass_on([] if rank else photos)) == 2 * rank


def check_one_number_for_two_classes_is_refused(rank, world_size, folder):
    names = ["cat", "fox" if rank else "dog"]
    with pytest.raises(ValueError, match=f"number 1 is the class '{names[1]}' here, but another"):
        pass_on(folder_of(folder / "public", names))
    # A private class is not told, so only its rank can notice.
    with raises_on(1, ValueError, "number 1 is the class 'fox' here"):
        tfs.exchange_samples(
            folder_of(folder / "private", names), names, private=[False, rank == 1]
        )


def check_each_label_column_has_its_own_numbers(rank, world_size, folder):
    pass_on(table_of(kind=["cat", "dog"], colour=["red", "tan"]))
    with pytest.raises(ValueError, match="would be mislabelled"):
        pass_on(
            table_of(left=["cat", "dog"][:: 1 - 2 * rank], right=["dog", "cat"][:: 1 - 2 * rank])
        )


class CommonNumbers(ImageFolder):
    def find_classes(self, directory):
        names, _ = super().find_classes(directory)
        return names, {name: ["cat", "dog", "fox"].index(name) for name in names}


def check_ranks_may_list_only_their_own_classes(rank, world_size, folder):
    names = ["dog", "fox"] if rank else ["cat", "dog"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = pass_on(folder_of(folder, names, CommonNumbers))
    assert [["cat", "dog", "fox"][label] for _, label in result] == from_all_ranks(names)[1 - rank]
