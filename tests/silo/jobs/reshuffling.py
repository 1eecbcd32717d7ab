"""ReshuffledDataset holds what Reshuffle lists. These checks run on any number of ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from silo_job import Wrapper, own_part
from silo_specimens import assert_same
from torch.nn.parallel import DistributedDataParallel

import torchfedshard as tfs


def blocks(sizes):
    ends = np.cumsum(sizes)
    return tfs.Partition.from_indices(np.split(np.arange(ends[-1]), ends[:-1]))


def arrays(size, width=5):
    numbers = np.arange(size)
    return tfs.ArrayDataset((torch.arange(size * width).view(size, width).float(), numbers))


def nested(size):
    return [
        {"id": i, "tokens": np.arange(i * 7 % 23), "parts": ("x" * (i % 5), [torch.ones(i % 3)])}
        for i in range(size)
    ]


def assert_holds(data, whole, members):
    wanted = [whole[index] for index in members.tolist()]
    assert_same(list(data), wanted)
    assert_same(
        next(iter(tfs.ShardLoader(data, batch_sampler=[range(len(data))[::-1]], collate_fn=list))),
        wanted[::-1],
    )


def assert_follows(whole, sizes, fraction, epochs=(0, 1, 2, 3, 9, 2, 0), private=None, **options):
    rank, first = dist.get_rank(), blocks(sizes)
    own_mask = None if private is None else private[first[rank]]
    data = tfs.ReshuffledDataset(
        own_part(whole, first[rank]), fraction, private=own_mask, **options
    )
    listed = tfs.Reshuffle(first, fraction, private=private, seed=options.get("seed", 0))
    for epoch in epochs:
        data.set_epoch(epoch)
        members = listed(epoch)[rank]
        assert_holds(data, whole, members)
        assert [first[home][at] for home, at in data.origin] == members.tolist()
        assert (data.epoch, data.sizes.tolist()) == (epoch, list(sizes))
        assert private is None or data.private.tolist() == private[members].tolist()
    data.close()


def check_arrays_and_nested_samples_at_each_fraction(rank, ranks, folder):
    sizes = [30, 11, 0, 24][:ranks]
    for fraction in (0, 0.1, 1):
        assert_follows(arrays(sum(sizes)), sizes, fraction, seed=3)
        assert_follows(nested(sum(sizes)), sizes, fraction, store=folder.parent / "shared")
    dist.barrier()
    assert list((folder.parent / "shared").iterdir()) == []


def check_samples_wider_than_a_chunk(rank, ranks, folder):
    whole = arrays(3 * ranks, width=2**20 + 3)
    assert_follows(whole, [3] * ranks, 1, epochs=(0, 1, 2))
    assert_follows(Wrapper(whole), [3] * ranks, 1, epochs=(0, 1, 2))


def check_torchvision_images(rank, ranks, folder):
    from torchvision.datasets import ImageFolder

    for number in range(6 * ranks):
        (folder / "images" / f"class-{number % 2}").mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (4 + number, 5), (number, 0, 0))
        image.save(folder / "images" / f"class-{number % 2}" / f"{number}.png")
    assert_follows(ImageFolder(folder / "images"), [6] * ranks, 0.5)


def check_private_samples_are_never_read_to_be_sent(rank, ranks, folder):
    private = np.arange(20 * ranks) % 4 == 0
    assert_follows(arrays(20 * ranks), [20] * ranks, 1, private=private)
    read = set()
    data = tfs.ReshuffledDataset(Wrapper(range(20), read.add), 1, private=private[:20])
    for epoch in range(8):
        data.set_epoch(epoch)
    assert read == set(np.flatnonzero(~private[:20]).tolist())
    with pytest.raises(TypeError, match="holds a ReshuffledDataset"):
        tfs.exchange_samples(Wrapper(data), [0] * 20, max_moves=2)

    earlier = tfs.exchange_samples(range(20), [0] * 20, max_moves=0, private=private[:20])
    data = tfs.ReshuffledDataset(earlier, 1)
    data.set_epoch(4)
    assert data.origin[private[:20]].tolist() == [[rank, at] for at in range(0, 20, 4)]


def check_loaders_beside_the_collectives_of_ddp(rank, ranks, folder):
    whole, first = arrays(24 * ranks), blocks([24] * ranks)
    listed = tfs.Reshuffle(first, 0.5)
    model = DistributedDataParallel(torch.nn.Linear(5, 1))
    workers = {"num_workers": 1, "persistent_workers": True}
    cases = [(lambda own: own, {}), (Wrapper, workers | {"multiprocessing_context": "fork"})]
    if ranks == 2:  # Spawning is slow.
        cases += [(lambda own: own, workers | {"multiprocessing_context": "spawn"})]
        cases += [(lambda own: own, {"num_workers": 1, "multiprocessing_context": "fork"})]
    for wrap, options in cases:
        data = tfs.ReshuffledDataset(wrap(own_part(whole, first[rank])), 0.5)
        for make in (tfs.ShardLoader, tfs.make_loader)[
            : 1 + (options.get("multiprocessing_context") != "spawn")
        ]:
            loader = make(wrap(data), 4, **options)
            loader.sampler.check_ranks()
            for epoch in range(4):
                loader.sampler.set_epoch(epoch)
                read = []
                for inputs, numbers in loader:
                    model(inputs).sum().backward()
                    assert inputs[:, 0].equal(numbers * 5.0)
                    read += numbers.tolist()
                assert sorted(read) == sorted(listed(epoch)[rank])
        data.close()
