import copy
import io
import json
import pickle
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler
SIZE, RANKS = 23, 3
LABELS = np.arange(SIZE) ** 2 % 5
SHARDS = tfs.partition.iid(SIZE, 3, sizes=[1, 2, 3])
STRETCHED = [{"layout": "block"}, {"layout": "block", "tail": "uneven"}, {"blocks": 4}]
RIGID = [
    {"offset": 1},
    {"num_padded": 1},
    {"num_samples": 5},
]
PARTITIONED = [
    {"partition": SHARDS},
    {"partition": SHARDS, "tail": "pad", "balance": LABELS},
    {"partition": SHARDS, "tail": "drop"},
    {"partition": SHARDS, "tail": "uneven"},
    {"partition": lambda epoch: tfs.partition.iid(SIZE, 7, seed=epoch)},
]
ELASTIC = [
    *({"tail": tail} for tail in ("repeat", "drop", "pad", "uneven")),
    {"shuffle": False},
    {"order": "torch"},
    {"order": "mindspore"},
    {"balance": LABELS},
]


def state_after(steps, sampler):
    list(islice(sampler, steps))
    return json.loads(json.dumps(sampler.state_dict()))


def epoch_of(epoch):
    sampler = Sampler(SIZE)
    sampler.set_epoch(epoch)
    return list(sampler)


def saved(epoch, steps):
    sampler = Sampler(SIZE)
    sampler.set_epoch(epoch)
    return state_after(steps, sampler)


@pytest.mark.parametrize("options", RIGID + STRETCHED + PARTITIONED + ELASTIC)
def test_every_resume_point_equals_an_unbroken_run(read, samplers, options):
    unbroken = read(SIZE, RANKS, 2, **options)
    for steps in range(max(map(len, unbroken)) + 1):
        states = [state_after(steps, s) for s in samplers(SIZE, RANKS, 2, **options)]
        states = [s for s, epoch in zip(states, unbroken, strict=True) if len(epoch) >= steps]
        assert all(state == states[0] for state in states)
        for sampler, epoch in zip(samplers(SIZE, RANKS, 2, **options), unbroken, strict=True):
            sampler.load_state_dict(states[0])
            assert sampler.state_dict() == states[0]
            assert len(sampler) == len(epoch)
            assert list(sampler) == epoch[steps:]


@pytest.mark.parametrize("options", ELASTIC)
@pytest.mark.parametrize("seed", range(10))
def test_world_size_changes_repeatedly(read, samplers, options, seed):
    rng, (order,) = np.random.default_rng(seed), read(SIZE, 1, 1, **options)
    line, state = [], samplers(SIZE, 2, 1, **options)[0].state_dict()
    while not state["finished"]:
        ranks, steps = int(rng.integers(1, 6)), int(rng.integers(1, 4))
        job = samplers(SIZE, ranks, **options)
        for sampler in job:
            sampler.load_state_dict(state)
        taken = [list(islice(sampler, steps)) for sampler in job]
        line += [shard[step] for step in range(steps) for shard in taken if step < len(shard)]
        state = job[0].state_dict()

    tail = options.get("tail", "repeat")
    assert abs(len(line) - SIZE) < ranks
    assert line[:SIZE] == (order[: len(line)] if tail == "drop" else order)
    extra = len(line[SIZE:])
    assert line[SIZE:] == {"repeat": order[:extra], "pad": [SIZE] * extra}.get(tail, [])


def test_48_samples_from_two_ranks_to_three(samplers):
    before, after = samplers(48, 2), samplers(48, 3)
    seen = [list(islice(sampler, 9)) for sampler in before]
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
    assert sorted(chain(*seen, *after)) == list(range(48))


@pytest.mark.parametrize("options", RIGID)
def test_other_options_change_world_size_only_between_epochs(read, samplers, options):
    new_options = options | ({"num_padded": 7} if "num_padded" in options else {})
    resized = Sampler(SIZE, 6, 0, **new_options)
    old = samplers(SIZE, RANKS, **options)[0]
    with pytest.raises(ValueError, match="mid-epoch with num_replicas=3"):
        resized.load_state_dict(state_after(1, old))
    list(old)
    resized.load_state_dict(old.state_dict())
    assert list(resized) == read(SIZE, 6, 1, **new_options)[0]


def test_read_ahead_does_not_count():
    sampler = Sampler(40)
    batches = iter(DataLoader(range(40), batch_size=4, sampler=sampler, num_workers=2))
    first = next(batches).tolist()
    assert sampler.state_dict()["position"] > 4
    checkpoint = io.BytesIO()
    torch.save(sampler.state_dict(consumed=4), checkpoint)
    resumed = Sampler(40)
    resumed.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
    assert first + list(resumed) == list(Sampler(40))


def test_consumed_counts_from_the_current_iterator():
    sampler = Sampler(SIZE)
    sampler.load_state_dict(saved(0, 10))
    list(islice(sampler, 5))
    assert sampler.state_dict(consumed=2) == saved(0, 12)
    for bad in (6, -1):
        with pytest.raises(ValueError, match="consumed"):
            sampler.state_dict(consumed=bad)


@pytest.mark.parametrize("named_first", [False, True])
@pytest.mark.parametrize(
    ("steps", "named", "expected"),
    [
        (5, None, epoch_of(3)[5:]),
        (5, 3, epoch_of(3)[5:]),
        (5, 0, epoch_of(3)[5:]),
        (0, None, epoch_of(3)),
        (SIZE, None, epoch_of(4)),
        (SIZE, 3, []),
        (SIZE, 4, epoch_of(4)),
    ],
)
def test_set_epoch_and_loaded_state_in_either_order(named_first, steps, named, expected):
    sampler = Sampler(SIZE)
    early_iterator = iter(sampler)
    calls = [lambda: sampler.load_state_dict(saved(3, steps))]
    if named is not None:
        calls.insert(not named_first, lambda: sampler.set_epoch(named))
    for call in calls:
        call()
        iter(sampler)
    assert list(early_iterator) == expected


@pytest.mark.parametrize(("steps", "loaded"), [(5, epoch_of(3)[5:]), (SIZE, epoch_of(4))])
def test_between_a_load_and_a_later_epoch_the_last_call_wins(steps, loaded):
    sampler = Sampler(SIZE)
    sampler.load_state_dict(saved(3, steps))
    sampler.set_epoch(6)
    assert list(sampler) == epoch_of(6)
    sampler.set_epoch(7)
    sampler.load_state_dict(saved(3, steps))
    assert list(sampler) == loaded


@pytest.mark.filterwarnings("ignore:epoch 3 was read")
@pytest.mark.parametrize("steps", [5, SIZE])
def test_a_loaded_position_serves_one_pass(steps):
    sampler = Sampler(SIZE)
    sampler.load_state_dict(saved(3, steps))
    sampler.set_epoch(3)
    assert (list(sampler), list(sampler)) == (epoch_of(3)[steps:], epoch_of(3))


def test_a_caller_that_counts_from_0_goes_on_from_the_loaded_epoch():
    sampler, passes = Sampler(SIZE), []
    sampler.load_state_dict(saved(2, 5))
    for epoch in range(4):
        sampler.set_epoch(epoch)
        passes.append(list(sampler))
    assert passes == [epoch_of(2)[5:], *map(epoch_of, (3, 4, 5))]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"weights": LABELS + 1}, {"weights": LABELS + 2}),
        ({}, {"weights": LABELS + 2}),
        (
            {"balance": LABELS % 2, "proportions": {0: 1, 1: 1}},
            {"balance": LABELS % 2, "proportions": {0: 1, 1: 3}},
        ),
        ({"blocks": 4}, {"dataset": 30, "blocks": 4}),
        ({"balance": LABELS}, {"dataset": 30, "balance": np.arange(30) % 3}),
    ],
)
def test_weights_proportions_and_the_data_may_change_only_between_epochs(before, after):
    new, expected = (Sampler(**{"dataset": SIZE} | after) for _ in range(2))
    with pytest.raises(ValueError, match="other settings"):
        new.load_state_dict(state_after(5, Sampler(SIZE, **before)))
    new.load_state_dict(state_after(SIZE, Sampler(SIZE, **before)))
    expected.set_epoch(1)
    assert list(new) == list(expected)


def test_a_dataset_that_has_shrunk_is_refused_between_epochs_too():
    with pytest.raises(ValueError, match="dataset_size was 23"):
        Sampler(20).load_state_dict(saved(0, SIZE))


def test_rolls_back_within_one_process():
    sampler = Sampler(SIZE)
    sampler.set_epoch(9)
    list(sampler)
    sampler.load_state_dict(saved(3, 5))
    assert (sampler.epoch, list(sampler)) == (3, epoch_of(3)[5:])
    sampler.set_epoch(4)
    assert sampler.state_dict() == saved(4, 0)


def test_can_be_copied_in_mid_pass():
    sampler = Sampler(SIZE, partition=SHARDS, balance=LABELS)
    running = iter(sampler)
    first = next(running)
    clones = [copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))]
    assert [list(clone) for clone in clones] == [[first, *running]] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dataset", 24),
        ("seed", 1),
        ("shuffle", False),
        ("order", "torch"),
        ("tail", "pad"),
        ("layout", "block"),
        ("num_samples", 9),
        ("balance", LABELS),
        ("partition", SHARDS),
    ],
)
def test_other_settings_are_refused_by_name(name, value):
    sampler = Sampler(**{"dataset": SIZE, name: value})
    with pytest.raises(ValueError, match=rf"{name}\w* was"):
        sampler.load_state_dict(saved(2, 5))
    assert sampler.epoch == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "newer"),
        ({"position": SIZE}, "beyond"),
        ({"epoch": -1}, "epoch"),
        ({"colour": "red"}, r"keys \['colour'\], which are unknown"),
    ],
)
def test_damaged_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Sampler(SIZE).load_state_dict(saved(2, 5) | change)


@pytest.mark.parametrize("options", [{}, {"partition": SHARDS, "tail": "pad"}])
def test_fuzzed_state_loads_or_is_refused(options):
    rng = np.random.default_rng(0)
    junk = [None, -1, 0, 1, 7, 2**63 - 1, 2**200, 0.5, "x", [], {}, True, np.arange(3), b"\0"]
    state, refused = state_after(2, Sampler(SIZE, 3, 1, **options)), 0
    for _ in range(1_500):
        damaged = dict(state)
        for key in rng.choice(list(state), size=rng.integers(1, 3), replace=False):
            if rng.random() < 0.2:
                del damaged[key]
            else:
                damaged[key] = junk[rng.integers(len(junk))]
        sampler = Sampler(SIZE, 3, 1, **options)
        try:
            sampler.load_state_dict(damaged)
        except (ValueError, TypeError):
            refused += 1
        else:
            rest = list(islice(sampler, 100))
            assert len(rest) <= len(sampler)
            assert all(0 <= index <= SIZE for index in rest)
    assert 1_000 < refused < 1_500
