"""A result knows its rank and its exchange."""

import numpy as np
import pytest
import torch.distributed as dist
from silo_job import Wrapper, from_all_ranks, pass_on
from silo_stored import STORED, exchange_of_version_2, source_of
from torch.utils.data import Subset

import torchfedshard as tfs


def shuffled(dataset, seed, **options):
    ranks = dist.get_world_size()
    options |= {"transition": [[1 / ranks] * ranks], "seed": seed}
    return tfs.exchange_samples(dataset, [0] * len(dataset), **options)


def own_samples(rank):
    return range(100 * rank, 100 * rank + 12)


def check_stores_of_different_exchanges(rank, world_size, folder):
    own = own_samples(rank)
    for seed in (0, 1):
        shuffled(own, seed, store=folder / str(seed))
    tfs.DistributedShardSampler(tfs.open_store(folder / "0", own)).check_ranks()
    mixed = tfs.open_store(folder / str(int(rank == 1)), own)
    for dataset, sizes in ((mixed, None), (mixed, mixed.sizes), (Wrapper(mixed), None)):
        with pytest.raises(ValueError, match="exchange"):
            tfs.DistributedShardSampler(dataset, local_sizes=sizes).check_ranks()


def check_the_store_of_another_rank(rank, world_size, folder):
    own, names = own_samples(rank), [f"{value}.png" for value in own_samples(rank)]
    shuffled(own, 0, store=folder / "plain")
    shuffled(own, 0, store=folder / "named", ids=names)
    neighbour = folder.with_name(str((rank + 1) % world_size))
    with pytest.raises(ValueError, match="the store belongs to another silo"):
        tfs.open_store(neighbour / "plain", own)
    theirs = tfs.open_store(neighbour / "plain", own_samples((rank + 1) % world_size))
    for dataset, sizes in ((theirs, None), (theirs, theirs.sizes), (Wrapper(theirs), None)):
        with pytest.raises(ValueError, match=f"rank {rank} has the silo dataset of rank"):
            tfs.DistributedShardSampler(dataset, local_sizes=sizes).check_ranks()
    with pytest.raises(ValueError, match=f"store of global rank ., but this is global rank {rank}"):
        pass_on(Subset(theirs, [0, 1]))
    with pytest.raises(ValueError, match="ids differs"):
        tfs.open_store(neighbour / "named", own, ids=names)


def check_a_state_belongs_to_its_exchange(rank, world_size, folder):
    own = own_samples(rank)
    first = shuffled(own, 0, store=folder)
    sampler = tfs.DistributedShardSampler(first)
    order, state = list(sampler), sampler.state_dict(consumed=5)
    assert from_all_ranks(state) == [state] * world_size

    for same in (tfs.open_store(folder, own), shuffled(own, 0, chunk_bytes=2048, ids=own)):
        resumed = tfs.DistributedShardSampler(same)
        resumed.load_state_dict(state)
        assert [same[at] for at in resumed] == [first[at] for at in order[5:]]
    for other in (
        shuffled(own, 1),
        shuffled(own, None),
        shuffled(first, 0),
        shuffled(Wrapper(first), 0),
    ):
        assert other.sizes.tolist() == first.sizes.tolist()
        with pytest.raises(ValueError, match="exchange"):
            tfs.DistributedShardSampler(other).load_state_dict(state)


def check_the_choice_of_one_rank_changes_the_id(rank, world_size, folder):
    transition = np.eye(world_size)[[(rank + 1) % world_size]] / 2
    states = [
        tfs.DistributedShardSampler(
            tfs.exchange_samples("ab", [0, 0], transition=transition, private=[keeps_a, False])
        ).state_dict()
        for keeps_a in (False, rank == 1)
    ]
    assert states[0] != states[1]


def check_the_id_of_an_exchange_is_frozen(rank, world_size, folder):
    """Saved states hold it, so a job that repeats its exchange after an upgrade needs the same."""
    pair = dist.new_group([0, 1])
    if rank < 2:
        result = exchange_of_version_2(group=pair)
    if rank == 0:
        stored = tfs.open_store(STORED / "silo-store-v2", source_of("rows", 0), ids=list("abcd"))
        options = {"num_replicas": 2, "rank": 0, "tail": "repeat"}
        now, then = (tfs.DistributedShardSampler(each, **options) for each in (result, stored))
        assert now.state_dict() == then.state_dict()


def check_a_wrapped_result_is_read_whole(rank, world_size, folder):
    augmented = Wrapper(shuffled(own_samples(rank), 0))
    read = [value.item() for value in tfs.make_loader(augmented, 1)]
    everything = [value for each in range(world_size) for value in own_samples(each)]
    assert sorted(value for each in from_all_ranks(read) for value in each) == everything
