import json
from collections import Counter
from itertools import chain, islice, product

import numpy as np
import pytest
import torch.distributed.checkpoint as checkpoint

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler
SIZE = 700
SHARDS = tfs.partition.iid(SIZE, 7, sizes=[1, 9, 2, 14, 3, 5, 1])


def job(ranks, state=None, **options):
    built = [Sampler(SIZE, ranks, r, **{"partition": SHARDS} | options) for r in range(ranks)]
    for sampler in built if state else []:
        sampler.load_state_dict(json.loads(json.dumps(state)))
    return built


def run(legs, **options):
    """Return what the ranks of each leg read, and the state after each."""
    seen, states = [], [None]
    for ranks, steps in legs:
        samplers = job(ranks, states[-1], **options)
        taken = [list(islice(sampler, steps)) for sampler in samplers]
        for sampler, own in zip(samplers, taken, strict=True):
            shards = options.get("partition", SHARDS)
            assert set(own) <= {SIZE, *chain(*(shards[client] for client in sampler.clients))}
        seen.append(taken)
        states.append(samplers[np.argmax([len(own) for own in taken])].state_dict())
    return seen, states[1:]


def test_larger_clients_get_more_ranks():
    clients = [int(sampler.clients[0]) for sampler in job(12, tail="uneven")]
    assert clients == [0, 1, 1, 2, 3, 3, 3, 3, 4, 5, 5, 6]
    assert Sampler(SIZE, 10**15, 10**15 - 1, partition=SHARDS, tail="pad").clients == [6]


@pytest.mark.parametrize(
    ("tail", "shuffle"), [*product(["uneven", "pad", "repeat"], [False, True]), ("drop", True)]
)
def test_seven_clients_on_3_9_2_and_5_ranks(tail, shuffle):
    legs = [(7, 4), (3, 10), (9, 5), (9, 1), (2, 70), (5, None)]
    seen, states = run(legs, tail=tail, shuffle=shuffle)
    counts = Counter(chain(*chain(*seen)))
    assert (counts.pop(SIZE, 0) > 0) == (tail == "pad")
    assert (len(counts) == SIZE) == (tail != "drop")
    assert (max(counts.values()) == 1) == (tail != "repeat")
    assert (len({len(own) for own in seen[-1]}) == 1) == (tail != "uneven")
    positions = [state["position"] for state in states]
    assert positions[:4] == [28, "28@7 30", "28@7 30@3 45", "28@7 30@3 54"]
    assert len({tuple(state) for state in states}) == 1


@pytest.mark.parametrize("tail", ["uneven", "pad", "repeat"])
def test_the_rest_resumes_at_every_step_and_the_next_epoch_is_whole(tail):
    _, (state,) = run([(2, 300)], tail=tail)
    unbroken = [list(sampler) for sampler in job(9, state, tail=tail)]
    for steps in range(0, max(map(len, unbroken)), 3):
        _, (_, later) = run([(2, 300), (9, steps)], tail=tail)
        resumed = job(9, later, tail=tail)
        assert [list(sampler) for sampler in resumed] == [own[steps:] for own in unbroken]
    for pair in zip(resumed, job(9, tail=tail), strict=True):
        assert len({(sampler.set_epoch(1), *sampler) for sampler in pair}) == 1


def test_a_sample_of_several_clients_is_read_once_for_each():
    shards = tfs.Partition.from_indices(
        [range(90), range(30, 50), range(40, 120)], allow_overlap=True
    )
    seen, _ = run([(1, 60), (3, 9), (2, None)], partition=shards, tail="uneven")
    assert sorted(chain(*chain(*seen))) == sorted(shards.indices)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_keeps_the_legs_and_lost_keys_are_noticed(tmp_path):
    def through_files(state, fresh, name):
        checkpoint.save({"sampler": state}, checkpoint_id=tmp_path / name)
        loaded = {"sampler": fresh.state_dict()}
        checkpoint.load(loaded, checkpoint_id=tmp_path / name)
        fresh.load_state_dict(loaded["sampler"])
        return list(fresh)

    _, (_, state) = run([(3, 10), (9, 5)], tail="pad")
    assert through_files(state, job(2, tail="pad")[0], "a") == list(job(2, state, tail="pad")[0])
    with pytest.raises(ValueError, match="lost the keys of epoch_size"):
        through_files(Sampler(9, epoch_size=5).state_dict(), Sampler(9), "b")


@pytest.mark.parametrize(
    "position", ["31@3 0", "30@3 1", "3000@3 0", "30@3 2000", "30@0 0", "30@3", "x", "0@3 2"]
)
def test_a_damaged_position_is_refused(position):
    _, (_, state) = run([(3, 10), (2, 5)], tail="pad")
    with pytest.raises((ValueError, TypeError), match=r"damaged|position"):
        job(2, state | {"position": position}, tail="pad")
