import copy
import warnings
from pathlib import Path
from unittest import mock

import pytest
from torch.utils.data import DataLoader, DistributedSampler

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler
SHARDS = tfs.Partition.from_indices([[0, 1], [2, 3]])


def test_stands_in_for_torchs_sampler():
    sampler = Sampler(range(10), 4, 1, True, 7, True)
    assert isinstance(sampler, DistributedSampler)
    assert (
        vars(DistributedSampler(range(10), 4, 1, True, 7, True)).items()
        <= {name: getattr(sampler, name) for name in dir(sampler)}.items()
    )
    with pytest.raises(AttributeError):
        sampler.seed = 8


def test_ranks_come_from_the_arguments_then_the_environment(monkeypatch):
    assert (Sampler(8).rank, Sampler(8).num_replicas) == (0, 1)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert list(Sampler(8, shuffle=False)) == [2, 6]
    assert list(Sampler(8, rank=1, shuffle=False)) == [1, 5]
    assert len(Sampler(8, num_replicas=1)) == 8
    monkeypatch.delenv("RANK")
    with pytest.raises(ValueError, match="rank is unknown"):
        Sampler(8)
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(ValueError, match="RANK must be"):
        Sampler(8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_replicas": 0}, ValueError, "^num_replicas"),
        ({"num_replicas": 2.0}, TypeError, "^num_replicas"),
        ({"rank": 2}, ValueError, "^rank"),
        ({"rank": -1}, ValueError, "^rank"),
        ({"num_replicas": None, "rank": 1}, ValueError, "pass num_replicas"),
        ({"dataset": 0}, ValueError, "no samples"),
        ({"dataset": -1}, ValueError, "^dataset"),
        ({"dataset": 2**63}, ValueError, "^dataset"),
        ({"dataset": iter([1])}, TypeError, "^dataset"),
        ({"seed": 1.0}, TypeError, "^seed"),
        ({"shuffle": "no"}, TypeError, "^shuffle"),
        ({"tail": "wrap"}, ValueError, "^tail must be one of 'repeat'"),
        ({"layout": "blocks"}, ValueError, "^layout"),
        ({"order": "numpy"}, ValueError, "^order"),
        ({"order": "mindspore", "dataset": 2**31}, ValueError, "order='native'"),
        ({"num_samples": -1}, ValueError, "^num_samples"),
        ({"num_padded": 1}, ValueError, "do not divide"),
        ({"offset": -1}, ValueError, "pass None"),
        ({"balance": [0, 1]}, ValueError, "^balance has 2 labels"),
        ({"balance": [0] * 4, "max_repeats": 0}, ValueError, "^max_repeats"),
        ({"max_repeats": 50}, ValueError, "^max_repeats=50 would be ignored"),
        (
            {"balance": [0] * 4, "proportions": {0: 1}, "max_repeats": 3},
            ValueError,
            "^max_repeats=3 would be ignored",
        ),
        ({"block_window": "x"}, ValueError, "^block_window='x' would be ignored"),
        ({"block_window": 8}, ValueError, "^block_window=8 would be ignored"),
        ({"partition": [[0], [1]]}, TypeError, "from_indices"),
        ({"partition": lambda epoch: None}, TypeError, r"partition\(0\)"),
        ({"partition": SHARDS, "dataset": 3}, ValueError, "has the index 3"),
        ({"local_sizes": [4]}, ValueError, "1 entries for 2 ranks"),
        ({"local_sizes": [5, 4]}, ValueError, r"local_sizes\[0\] is 5"),
        ({"local_sizes": [4, -1]}, ValueError, "at least 0"),
        ({"drop_last": True, "tail": "pad"}, ValueError, "contradicts"),
        ({"offset": 0, "tail": "repeat"}, ValueError, "contradicts"),
        ({"offset": 0, "drop_last": True}, ValueError, "contradicts"),
        ({"partition": SHARDS, "local_sizes": [4, 4]}, ValueError, "cannot be combined"),
        ({"partition": SHARDS, "layout": "block"}, ValueError, "cannot be combined"),
        ({"partition": SHARDS, "offset": 0}, ValueError, "cannot be combined"),
        ({"local_sizes": [4, 4], "num_padded": 2}, ValueError, "cannot be combined"),
        ({"balance": [0] * 4, "num_padded": 2}, ValueError, "cannot be combined"),
        ({"balance": [0] * 4, "shuffle": False}, ValueError, "cannot be combined"),
        ({"balance": [0] * 4, "order": "torch"}, ValueError, "cannot be combined"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Sampler(**{"dataset": 4, "num_replicas": 2, "rank": 0} | options)


def test_a_forgotten_set_epoch_warns_once():
    sampler = Sampler(9)
    with pytest.warns(UserWarning, match="set_epoch") as caught:
        passes = [list(sampler) for _ in range(4)]
    assert len(caught) == 1
    assert passes[0] == passes[3]


def test_proper_use_does_not_warn():
    shuffled, ordered = Sampler(9), Sampler(9, shuffle=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for epoch in range(3):
            shuffled.set_epoch(epoch)
            next(iter(shuffled))
            assert sorted(shuffled) == list(ordered)


@pytest.mark.parametrize("change", [list.pop, lambda data: data.append(0)])
def test_a_dataset_that_changed_length(change):
    dataset = list(range(9))
    sampler = Sampler(dataset)
    change(dataset)
    with pytest.raises(ValueError, match="had 9 samples"):
        list(sampler)


def test_check_ranks_without_a_process_group():
    assert Sampler(9).check_ranks() is None
    with pytest.raises(ValueError, match="needs a process group"):
        Sampler(9, 2, 0).check_ranks()


@pytest.mark.parametrize("variable", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
@pytest.mark.filterwarnings("error")
def test_other_tasks_without_a_process_group_are_warned_of(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    for build in (Sampler, lambda _, **options: tfs.ClientSchedule(SHARDS, 1, **options)):
        with pytest.warns(UserWarning, match=f"{variable} is 2.*num_replicas=1"):
            build(4)
        build(4, num_replicas=1)
    monkeypatch.setenv(variable, "1")
    Sampler(4)


@pytest.mark.filterwarnings("error")
def test_a_costly_tail_is_warned_of_unless_it_was_named():
    shards = tfs.Partition.from_indices([range(900), range(900, 1000)])
    with pytest.warns(UserWarning, match="1,800 reads of 1,000 samples.*tail='repeat'") as caught:
        Sampler(1000, 2, 0, partition=shards)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="200 reads of 1,000 samples.*tail='drop'"):
        Sampler(900, 2, 0, local_sizes=[900, 100], drop_last=True)
    Sampler(1000, 2, 0, partition=shards, tail="repeat")
    Sampler(1000, 3, 0, partition=tfs.partition.iid(1000, 3))


def test_one_rank_that_repeats_much_is_warned_of_among_many():
    shards = tfs.partition.iid(15_010, 16, sizes=[10] + [1_000] * 15)
    with pytest.warns(UserWarning, match="a rank with 10 reads 1,000"):
        Sampler(15_010, 16, 3, partition=shards)


def test_a_copy_has_an_epoch_and_a_position_of_its_own():
    sampler = Sampler(9, shuffle=False)
    indices = iter(sampler)
    next(indices)
    duplicate = copy.copy(sampler)
    next(indices)
    assert (sampler.state_dict()["position"], duplicate.state_dict()["position"]) == (2, 1)
    duplicate.set_epoch(3)
    assert (sampler.epoch, duplicate.epoch) == (0, 3)


def loading_at(consumed, workers):
    sampler = Sampler(12, shuffle=False)
    state = sampler.state_dict(consumed=consumed)
    return sampler, state, DataLoader(range(12), sampler=sampler, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaded_position_outlasts_a_peek_through_a_stock_loader(workers):
    sampler, state, loader = loading_at(6, workers)
    sampler.load_state_dict(state)
    next(iter(loader))
    assert [batch.item() for batch in loader] == [6, 7, 8, 9, 10, 11]


def test_a_peek_whose_workers_read_to_the_end_is_warned_of():
    sampler, state, loader = loading_at(11, workers=1)
    sampler.load_state_dict(state)
    next(iter(loader))
    with pytest.warns(UserWarning, match="used up the loaded position.*ShardLoader"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_load_after_a_stock_loader_has_begun_is_warned_of(workers):
    sampler, state, loader = loading_at(6, workers)
    batches = iter(loader)
    next(batches)
    sampler.load_state_dict(state)
    with pytest.warns(UserWarning, match="loaded position.*ShardLoader") as caught:
        list(batches)
    assert [warning.filename for warning in caught] == [__file__]


def test_ids_are_checked_in_one_process_too():
    Sampler(2).check_ranks(ids=[Path("a"), Path("b")])
    with pytest.raises(ValueError, match="ids has 1 values"):
        Sampler(2).check_ranks(ids=["a"])


def test_a_mock_can_stand_in_for_a_dataset():
    dataset = mock.MagicMock()
    dataset.__len__.return_value = 3
    assert sorted(Sampler(dataset)) == [0, 1, 2]
