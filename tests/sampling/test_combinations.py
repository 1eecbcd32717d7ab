"""Every order with every other option: it works, or is refused as docs/sampler.md says."""

import json
from collections import Counter
from itertools import chain, islice, product

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

import torchfedshard as tfs
from torchfedshard.datasets._reading.rank_local import LocalData, local_data

SIZE, RANKS = 60, 3
RNG = np.random.default_rng(0)
DATASET = ConcatDataset([range(45), range(45, SIZE)])
LABELS, LENGTHS = RNG.integers(3, size=SIZE), RNG.integers(1, 20, SIZE)
ORDERS = {
    "plain": {},
    "balance": {"balance": LABELS},
    "weights": {"weights": RNG.random(SIZE)},
    "parts": {"proportions": [1, 2]},
    "labels": {"balance": LABELS, "proportions": {0: 1, 1: 5, 2: 2}},
    "epoch_size": {"epoch_size": 77},
    "short balance": {"balance": LABELS, "epoch_size": 31},
    "long weights": {"weights": RNG.random(SIZE), "epoch_size": 83},
    "blocks": {"blocks": 7, "block_window": 2},
    "balance in blocks": {"balance": LABELS, "blocks": 7, "block_window": 3},
    "weights in blocks": {"weights": RNG.random(SIZE), "blocks": 7, "epoch_size": 83},
    "parts in blocks": {"proportions": [1, 2], "blocks": 5, "block_window": 2},
    "epoch_size in blocks": {"epoch_size": 41, "blocks": 7, "block_window": 2},
}
OTHERS = {
    "alone": {},
    "packed clients": {"partition": tfs.partition.iid(SIZE, 5, sizes=[1, 2, 3, 4, 7])},
    "split clients": {"partition": tfs.partition.iid(SIZE, 2, sizes=[1, 3])},
    "function": {"partition": lambda epoch: tfs.partition.iid(SIZE, 4, seed=epoch)},
    "local_sizes": {"local_sizes": [SIZE] * RANKS},
    "num_samples": {"num_samples": 8},
    "block layout": {"layout": "block"},
    "stride layout": {"layout": "stride"},
    "offset": {"offset": 1},
    "num_padded": {"num_padded": 3},
    "unshuffled": {"shuffle": False},
    "torch": {"order": "torch"},
}
DRAWS = {"num_padded", "unshuffled", "torch"}
REFUSED = {
    "balance": DRAWS,
    "weights": DRAWS,
    "proportions": DRAWS | {"function"},
    "epoch_size": {"num_padded", "torch"},
    "blocks": {"stride layout", "offset", "num_padded", "torch"},
}
RIGID = {"local_sizes", "num_samples", "offset", "num_padded"}
TAILS = ["repeat", "drop", "pad", "uneven"]


def job(options, tokens=False, ranks=RANKS, state=None):
    built = [tfs.DistributedShardSampler(DATASET, ranks, r, **options) for r in range(ranks)]
    if tokens:
        built = [tfs.TokenBatchSampler(each, LENGTHS, 40, padded=False) for each in built]
    for each in built:
        each.set_epoch(2)
        if state is not None:
            each.load_state_dict(json.loads(json.dumps(state)))
    return built


def is_refused(order, other, tail, tokens):
    if any(other in REFUSED[keyword] for keyword in ORDERS[order].keys() & REFUSED):
        return True
    if other == "offset" and tail != "uneven":
        return True
    return tokens and (
        tail == "pad" or other == "num_padded" or (other == "local_sizes" and tail != "uneven")
    )


def counted(epochs, tokens):
    counts = Counter(chain(*chain(*epochs)) if tokens else chain(*epochs))
    del counts[SIZE]
    return counts


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_works_or_is_refused_when_built(order, tokens):
    for other, tail in product(OTHERS, TAILS):
        options, case = ORDERS[order] | OTHERS[other] | {"tail": tail}, (other, tail)
        if is_refused(order, other, tail, tokens):
            with pytest.raises(ValueError, match=r"cannot be combined|cannot take|contradicts"):
                job(options, tokens)
            continue
        built = job(options, tokens)
        epochs = [list(each) for each in built]
        steps = [len(own) for own in epochs]
        assert steps == [len(each) for each in built], case
        assert tail == "uneven" or len(set(steps)) == 1, case
        for each, own in zip(built, epochs, strict=True):
            if (clients := getattr(each, "sampler", each).clients) is not None:
                shards = options["partition"](2) if other == "function" else options["partition"]
                members = set(chain(*(shards[client] for client in clients)))
                assert set(counted([own], tokens)) <= members, case

        counts, draws = counted(epochs, tokens), counted(job(options | {"tail": "uneven"}), False)
        assert {
            "repeat": counts >= draws and counts.keys() == draws.keys(),
            "drop": counts <= draws,
        }.get(tail, counts == draws) or other == "num_samples", case
        if tokens and (tail != "repeat" or other == "packed clients"):
            assert counts == counted(job(options), False), case

        longest = job(options, tokens)[np.argmax(steps)]
        list(islice(longest, 1))
        state = longest.state_dict()
        resumed = [list(each) for each in job(options, tokens, state=state)]
        assert resumed == [own[1:] for own in epochs], case
        if other in ("local_sizes", "num_padded") or max(steps) == 1:
            continue
        if other in RIGID:
            with pytest.raises(ValueError, match="mid-epoch"):
                job(options, tokens, 4, state)
        elif tail in ("pad", "uneven"):
            first, rest = [own[:1] for own in epochs], job(options, tokens, 4, state)
            assert counted(first + rest, tokens) == counts, case


@pytest.mark.parametrize("order", ORDERS)
def test_workers_give_the_samplers_order_and_resume(order):
    def loader(workers):
        sampler = job(ORDERS[order])[1]
        return tfs.ShardLoader(DATASET, 4, sampler=sampler, num_workers=workers)

    first, resumed = loader(1), loader(0)
    seen = next(iter(first)).tolist()
    resumed.load_state_dict(first.state_dict())
    assert [*seen, *chain(*(batch.tolist() for batch in resumed))] == list(job(ORDERS[order])[1])


@pytest.mark.parametrize(
    ("first", "second"),
    [("weights", "balance"), ("weights", "parts")],
)
def test_orders_that_exclude_each_other(first, second):
    with pytest.raises(ValueError, match=f"^{first} cannot be combined"):
        job(ORDERS[first] | ORDERS[second])


@pytest.mark.parametrize("order", ORDERS)
def test_a_state_fits_no_other_order(order):
    state = job(ORDERS[order])[0].state_dict(consumed=1)
    for other in ORDERS.keys() - {order}:
        with pytest.raises(ValueError, match=r"other settings|unknown to this sampler"):
            job(ORDERS[other], state=state)


@pytest.mark.parametrize("order", ORDERS)
def test_a_rank_without_samples(order):
    shards = tfs.Partition.from_indices([range(30), [], range(30, SIZE)])
    options = ORDERS[order] | {"partition": shards, "tail": "uneven"}
    for tokens in (False, True):
        assert [len(list(each)) > 0 for each in job(options, tokens)] == [True, False, True]


def test_samples_that_change_each_epoch_have_no_fixed_weight_or_length():
    class Reshuffled(list):
        pass

    local_data.register(Reshuffled, lambda _: LocalData(np.array([SIZE]), 0, None, print))
    dataset = Reshuffled(range(SIZE))
    for order in ("balance", "weights", "labels"):
        with pytest.raises(ValueError, match="combined with a ReshuffledDataset"):
            tfs.DistributedShardSampler(dataset, **ORDERS[order])
    with pytest.raises(ValueError, match="with a ReshuffledDataset"):
        tfs.TokenBatchSampler(tfs.DistributedShardSampler(dataset), LENGTHS, 40)
