"""Resume through torchdata's StatefulDataLoader. One process plays every rank in turn."""

import io

import pytest
import torch

import torchfedshard as tfs

stateful = pytest.importorskip("torchdata.stateful_dataloader")

pytestmark = pytest.mark.filterwarnings(
    "ignore:'set_vital' is deprecated",
    "ignore:This DataLoader will create",
    "error:epoch .* was read twice",
)

SIZE, BATCH = 54, 4  # On 2 ranks: seven batches, more than workers read ahead, and the last short.
SHARDS = tfs.Partition.from_indices([range(20), range(20, SIZE)])

LOADERS = {
    "plain": {"batch_size": BATCH},
    "workers": {"batch_size": BATCH, "num_workers": 2},
    "persistent": {"batch_size": BATCH, "num_workers": 1, "persistent_workers": True},
    "unbatched": {"batch_size": None},
    "unbatched-workers": {"batch_size": None, "num_workers": 1},
}
POINTS = ("before first batch", "mid-epoch", "after last batch", "after loop")
every_loader = pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)


def make_loader(options, num_replicas=2, rank=0, **sampler_options):
    sampler = tfs.DistributedShardSampler(SIZE, num_replicas, rank, **sampler_options)
    return stateful.StatefulDataLoader(range(SIZE), sampler=sampler, **options)


def samples(batches):
    return [index for batch in batches for index in torch.as_tensor(batch).reshape(-1).tolist()]


def read(loader, epoch):
    loader.sampler.set_epoch(epoch)
    return samples(loader)


def order(epoch, num_replicas=2, rank=0, **sampler_options):
    sampler = tfs.DistributedShardSampler(SIZE, num_replicas, rank, **sampler_options)
    sampler.set_epoch(epoch)
    return list(sampler)


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def checkpoints(loader):
    """Read epochs 0 and 1. Return each point of epoch 1's state, and the samples before it."""
    read(loader, 0)
    loader.sampler.set_epoch(1)
    iterator, seen = iter(loader), []
    saved = [(through_file(loader.state_dict()), [])]
    for batch in iterator:
        seen = seen + samples([batch])
        saved.append((through_file(loader.state_dict()), seen))
    after_loop = (through_file(loader.state_dict()), seen)
    return dict(zip(POINTS, [saved[0], saved[2], saved[-1], after_loop], strict=True))


@pytest.fixture(scope="module", params=LOADERS.values(), ids=LOADERS)
def saved_run(request):
    return request.param, checkpoints(make_loader(request.param))


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("set_epoch", ["before load", "after load"])
def test_the_saved_epoch_gives_its_rest(saved_run, point, set_epoch):
    options, saved = saved_run
    state, seen = saved[point]
    loader = make_loader(options)
    if set_epoch == "before load":
        loader.sampler.set_epoch(1)
    loader.load_state_dict(state)
    if set_epoch == "after load":
        loader.sampler.set_epoch(1)
    assert seen + samples(loader) == order(1)
    assert read(loader, 2) == order(2)


@pytest.mark.parametrize("point", POINTS[1:])
@pytest.mark.parametrize("set_epoch", ["before load", "after load"])
def test_a_later_epoch_wins_over_the_state(saved_run, point, set_epoch):
    options, saved = saved_run
    loader = make_loader(options)
    if set_epoch == "before load":
        loader.sampler.set_epoch(2)
    loader.load_state_dict(saved[point][0])
    if set_epoch == "after load":
        loader.sampler.set_epoch(2)
    assert samples(loader) == order(2)


@pytest.mark.parametrize("point", POINTS)
def test_without_set_epoch_the_state_decides(saved_run, point):
    options, saved = saved_run
    state, seen = saved[point]
    loader = make_loader(options)
    loader.load_state_dict(state)
    assert samples(loader) == (order(1)[len(seen) :] or order(2))


@every_loader
def test_state_from_before_any_iterator(options):
    first, second = make_loader(options), make_loader(options)
    first.sampler.set_epoch(3)
    second.load_state_dict(through_file(first.state_dict()))
    assert samples(first) == samples(second) == order(3)


@pytest.mark.parametrize(
    ("point", "num_replicas"), [("mid-epoch", 1), ("mid-epoch", 3), ("after loop", 3)]
)
def test_rank_zeros_state_resumes_at_a_new_world_size(saved_run, point, num_replicas):
    options, saved = saved_run
    state, seen = saved[point]
    trained = seen + order(1, rank=1)[: len(seen)]
    for rank in range(num_replicas):
        loader = make_loader(options, num_replicas, rank)
        loader.load_state_dict(state)
        trained += read(loader, 1)
    assert set(trained) == set(range(SIZE))
    assert len(trained) - SIZE == (2 * len(seen) - SIZE) % num_replicas  # The tail's repeats.
    assert read(loader, 2) == order(2, num_replicas, rank)


@pytest.mark.parametrize("name", ["plain", "workers"])
def test_world_size_changes_twice_in_an_epoch(name):
    state, trained = {}, []
    for num_replicas, num_batches in [(2, 2), (3, 1), (2, 99)]:
        loaders = [make_loader(LOADERS[name], num_replicas, rank) for rank in range(num_replicas)]
        for loader in loaders:
            loader.load_state_dict(state)
            loader.sampler.set_epoch(1)
            trained += samples(batch for _, batch in zip(range(num_batches), loader, strict=False))
        state = through_file(loaders[0].state_dict())
    assert sorted(trained) == list(range(SIZE))


@pytest.mark.parametrize("name", ["plain", "workers"])
def test_rank_zeros_state_resumes_another_ranks_client(name):
    state, seen = checkpoints(make_loader(LOADERS[name], partition=SHARDS))["mid-epoch"]
    loader = make_loader(LOADERS[name], rank=1, partition=SHARDS)
    loader.load_state_dict(state)
    assert read(loader, 1) == order(1, rank=1, partition=SHARDS)[len(seen) :]

    unread = {*order(1, rank=1, partition=SHARDS)[len(seen) :], *SHARDS[0]} - {*seen}
    resized = [make_loader(LOADERS[name], 4, rank, partition=SHARDS) for rank in range(4)]
    for loader in resized:
        loader.load_state_dict(state)
    assert {index for loader in resized[2:] for index in read(loader, 1)} == unread - {*SHARDS[0]}
    assert {index for loader in resized[:2] for index in read(loader, 1)} >= unread & {*SHARDS[0]}


@pytest.mark.parametrize("name", ["plain", "workers", "persistent"])
@pytest.mark.parametrize(
    ("options", "sampler_options"),
    [
        ({"drop_last": True}, {}),
        ({"snapshot_every_n_steps": 4}, {}),
        ({}, {"partition": SHARDS, "tail": "uneven"}),
    ],
    ids=["drop_last", "rare snapshots", "short rank"],
)
def test_an_epoch_that_the_loader_ends_early_is_not_replayed(name, options, sampler_options):
    options = LOADERS[name] | options
    state, seen = checkpoints(make_loader(options, **sampler_options))["after loop"]
    loader = make_loader(options, **sampler_options)
    loader.load_state_dict(state)
    assert read(loader, 1) == []
    assert read(loader, 2) == order(2, **sampler_options)[: len(seen)]


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("batch_sampler", "num_replicas", "is_exact"),
    [
        (stateful.sampler.BatchSampler, 2, True),
        (stateful.sampler.BatchSampler, 4, True),
        (torch.utils.data.BatchSampler, 4, False),
    ],
)
def test_resume_through_a_batch_sampler(batch_sampler, num_replicas, is_exact, num_workers):
    def loader_for(num_replicas, rank):
        sampler = tfs.DistributedShardSampler(SIZE, num_replicas, rank)
        sampler.set_epoch(1)
        batches = batch_sampler(sampler, BATCH, False)
        return stateful.StatefulDataLoader(
            range(SIZE), batch_sampler=batches, num_workers=num_workers
        )

    first = loader_for(2, 0)
    seen = samples([next(iter(first))]) + order(1, rank=1)[:BATCH]
    state = through_file(first.state_dict())
    for rank in range(num_replicas):
        loader = loader_for(num_replicas, rank)
        loader.load_state_dict(state)
        if not is_exact:
            with pytest.raises(ValueError, match="only a count of batches"):
                samples(loader)
            return
        seen += samples(loader)
    tail = (2 * BATCH - SIZE) % num_replicas
    assert (len(set(seen)), len(seen)) == (SIZE, SIZE + tail)
