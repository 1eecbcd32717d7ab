"""Each rank gets what ``Exchange.apply`` gives on shared storage."""

import gc
import shutil
import weakref

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from silo_job import (
    assert_as_on_shared_storage,
    exchange_and_compare,
    own_part,
    pass_on,
    random_transition,
)
from silo_specimens import TORCH_DTYPES, assert_same, image_of, specimens
from torchvision.datasets import FakeData, ImageFolder
from torchvision.transforms import v2

import torchfedshard as tfs

LABELS = np.arange(120) % 5
WORDS = [f"sample {index}" for index in range(len(LABELS))]


def skewed(world_size):
    return tfs.partition.dirichlet(LABELS, world_size, alpha=0.7, seed=1)


def array_dataset(**options):
    values = torch.arange(len(LABELS) * 6).reshape(-1, 2, 3)
    columns = {name: (values % 7).to(getattr(torch, name)) for name in TORCH_DTYPES.split()}
    columns["id"] = np.arange(len(LABELS), dtype=">i4")
    columns["word"], columns["nothing"] = np.array(WORDS), np.empty((len(LABELS), 0))
    return tfs.ArrayDataset(columns, **options)


def check_every_kind_of_sample(rank, world_size, folder):
    values = list(specimens().items())
    assert_same(list(pass_on(values)), values)
    assert_same(list(pass_on(values, chunk_bytes=1024, store=folder)), values)


def check_options(rank, world_size, folder):
    uplink = np.arange(world_size) + 0.1
    for options in ({}, {"seed": 3}, {"copy": True}, {"seed": -1, "copy": True, "uplink": uplink}):
        exchange_and_compare(WORDS, LABELS, skewed(world_size), **options)
    exchange_and_compare(WORDS, LABELS, skewed(world_size), keys=[4, 9, 0, 2, 1, 3], seed=0)


def check_ragged_samples_across_chunks(rank, world_size, folder):
    ragged = [
        {"ids": list(range(i % 9)), "wave": torch.arange(i * 5.0)} for i in range(len(LABELS))
    ]
    exchange_and_compare(ragged, LABELS, skewed(world_size), chunk_bytes=3000 + rank)


def check_array_datasets(rank, world_size, folder):
    exchange_and_compare(array_dataset(), LABELS, skewed(world_size), seed=1)
    exchange_and_compare(
        array_dataset(), LABELS, skewed(world_size), chunk_bytes=1024, store=folder
    )
    assert (folder / "exchanged/column-0.bin").exists()

    wide = torch.arange(3 * 70_000).reshape(3, -1)
    columns = wide, wide.T.contiguous().T, wide.numpy()[:, ::-7], wide[:, :3].bfloat16()[:, ::2]
    assert_same(list(pass_on(tfs.ArrayDataset(columns))), list(tfs.ArrayDataset(columns)))


def check_the_batch_transform_runs_once(rank, world_size, folder):
    doubled = tfs.ArrayDataset((np.arange(120.0), LABELS), batch_transform=lambda b: b[0] * 2)
    exchange_and_compare(doubled, LABELS, skewed(world_size))


def check_array_datasets_that_differ_between_ranks(rank, world_size, folder):
    def dataset_of(rank):
        return tfs.ArrayDataset(np.ones((2, rank + 1)), batch_transform=lambda x: x + rank)

    assert_same(list(pass_on(dataset_of(rank))), list(dataset_of((rank - 1) % world_size)))
    texts = tfs.ArrayDataset({"text": ["a", "bc"]})
    assert list(pass_on(texts)) == list(texts)


def check_torchvision(rank, world_size, folder):
    for index in range(24):
        (folder / f"class-{index % 3}").mkdir(parents=True, exist_ok=True)
        image_of("RGB", (4 + index, 5)).save(folder / f"class-{index % 3}/{index}.jpg")
    shards = tfs.partition.iid(24, world_size)
    to_tensor = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    for dataset in (
        ImageFolder(folder),
        ImageFolder(folder, to_tensor),
        FakeData(24, (3, 4, 4), 2),
    ):
        exchange_and_compare(dataset, [int(label) for _, label in dataset], shards, seed=0)


def check_hugging_face(rank, world_size, folder):
    columns = {
        "text": WORDS[:30],
        "tokens": [[[index] * (index % 3), []] for index in range(30)],
        "image": [image_of("P" if index % 2 else "L", (2 + index, 3)) for index in range(30)],
        "label": LABELS[:30],
    }
    dataset, shards = datasets.Dataset.from_dict(columns), tfs.partition.iid(30, world_size)
    for form in (None, "numpy", "torch"):
        exchange_and_compare(dataset.with_format(form), dataset["label"][:], shards)


def check_ranks_that_hold_or_send_nothing(rank, world_size, folder):
    last_has_all = tfs.Partition.from_indices([[]] * (world_size - 1) + [range(len(LABELS))])
    silent_first = random_transition(5)
    silent_first[0] = 0
    for dataset in (WORDS, array_dataset()):
        exchange_and_compare(dataset, LABELS, last_has_all)
        exchange_and_compare(dataset, LABELS, skewed(world_size), silent_first)
        exchange_and_compare(dataset, LABELS, skewed(world_size), silent_first * 0)
    exchange_and_compare(
        array_dataset(), LABELS, last_has_all, local=None if rank == world_size - 1 else []
    )
    assert tfs.exchange_samples([], []).sizes.tolist() == [0] * world_size
    emptied = pass_on(WORDS if rank == 0 else [], store=folder)
    assert list(emptied) == list(tfs.open_store(folder, emptied)) == (WORDS if rank == 1 else [])


def check_clusters_that_differ_between_ranks(rank, world_size, folder):
    shards = tfs.partition.sorted_shards(LABELS, world_size, shards_per_client=1)
    for names in (
        ["é", "b", "a", "", "B"],
        [b"\xff", b"b", b"a", b"c", b"d"],
        [-5, 10**12, 0, 7, -1],
        np.array([2**64 - 1, 0, 1, 2, 3], np.uint64),
        [False, False, True, True, True],
    ):
        exchange_and_compare(WORDS, np.array(names)[LABELS], shards, seed=2)


def check_planning(rank, world_size, folder):
    shards, private = skewed(world_size), np.arange(len(LABELS)) % 3 == 0
    ring = np.roll(np.eye(world_size, dtype=bool), 1, axis=1)
    for limits in (
        {},
        {"max_moves": 10},
        {"max_latency": 6, "uplink": np.arange(1, world_size + 1), "links": ring},
        {"private": private},
    ):
        exchange = tfs.plan_exchange(shards, LABELS, **limits)
        assert exchange.num_moved > 0
        if "private" in limits:
            limits["private"] = private[shards[rank]]
        local = own_part(WORDS, shards[rank])
        result = tfs.exchange_samples(local, LABELS[shards[rank]], seed=4, **limits)
        assert_as_on_shared_storage(result, WORDS, LABELS, shards, exchange, seed=4)


def check_private_samples_neither_leave_nor_join_the_pool(rank, world_size, folder):
    transition, private = [[0.4 / world_size] * world_size], np.arange(60) % 2 == 0
    result = tfs.exchange_samples(
        range(60), [0] * 60, transition=transition, private=private, seed=1
    )
    shared = [*result.pool, *np.flatnonzero(result.origin[:, 0] != rank)]
    assert len(shared) == 24
    assert all(result[position] % 2 for position in shared)


def check_exchanging_again(rank, world_size, folder):
    first = skewed(world_size)
    for kind, dataset in enumerate((WORDS, array_dataset())):
        shards, earlier = first, []
        result = local = own_part(dataset, first[rank])
        for turn, is_stored in enumerate((False, True, True, False, False, True)):
            transition, store = random_transition(5, turn), folder / f"{kind}-{turn}"
            exchange = tfs.Exchange.from_transition(shards, LABELS, transition)
            earlier.append(weakref.ref(result))
            result = tfs.exchange_samples(
                result,
                LABELS[shards[rank]],
                transition=transition[rank],
                seed=turn,
                store=store if is_stored else None,
            )
            shutil.rmtree(folder / f"{kind}-{turn - 1}", ignore_errors=True)
            assert_as_on_shared_storage(result, dataset, LABELS, first, exchange, seed=turn)
            shards = exchange.apply(seed=turn)
        gc.collect()
        assert [alive() for alive in earlier] == [local] + [None] * 5
        assert_as_on_shared_storage(
            tfs.open_store(store, local), dataset, LABELS, first, exchange, turn
        )


def check_what_moves_on_leaves_no_copy(rank, world_size, folder):
    for dataset in ([bytes(10_000)] * 9, tfs.ArrayDataset(np.zeros((9, 10_000), np.uint8))):
        for _ in range(3):
            dataset = pass_on(dataset)
        pass_on(dataset, store=folder)
        assert 90_000 < sum(path.stat().st_size for path in folder.rglob("*.bin")) < 91_000
        shutil.rmtree(folder)


def check_a_sub_group(rank, world_size, folder):
    members = list(range(1, world_size))
    group = dist.new_group(members)
    if rank not in members:
        with pytest.raises(ValueError, match="rank 0 is not in group"):
            tfs.exchange_samples([], [], group=group)
        return
    mirror = len(members) - 1 - members.index(rank)
    result = tfs.exchange_samples(
        [rank], [0], transition=np.eye(len(members))[[mirror]], group=group
    )
    assert (list(result), result.origin.tolist()) == ([members[mirror]], [[members[mirror], 0]])
    is_pooled = members[mirror] == rank
    receivers = [each for each in members if each != rank] if is_pooled else [members[mirror]]
    assert result.sent.tolist() == [[0, receiver] for receiver in receivers]
    tfs.DistributedShardSampler(result, len(members), members.index(rank)).check_ranks(group)
    with pytest.raises(ValueError, match=r"^rank 1 refused"):
        tfs.exchange_samples([rank], [0], approve=lambda _: rank != 1, group=group)
    planned = tfs.exchange_samples([rank] * 6, [rank] * 6, group=group)
    assert planned.sizes.tolist() == [6] * len(members)
    assert set(planned) == set(members)


def check_the_default_device(rank, world_size, folder):
    for dataset in ([torch.ones(2), torch.ones(0)], tfs.ArrayDataset(torch.ones(2, 2))):
        wanted = list(dataset)
        with torch.device("meta"):
            arrived = list(pass_on(dataset))
        assert_same(arrived, wanted)
