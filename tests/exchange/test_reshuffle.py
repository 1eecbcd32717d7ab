"""Reshuffle, on shared storage."""

import pickle
from itertools import islice

import numpy as np
import pytest
import scipy.stats

import torchfedshard as tfs

SHARDS = tfs.partition.iid(9000, 5, sizes=[5, 0, 25, 1970, 7000])
PRIVATE = np.arange(9000) % 3 == 0


@pytest.mark.parametrize("private", [None, PRIVATE])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 1])
def test_each_client_gives_up_its_fraction_and_keeps_its_size(fraction, private):
    reshuffle = tfs.Reshuffle(SHARDS, fraction, private=private)
    assert reshuffle(0) == SHARDS
    is_private = np.zeros(9000, bool) if private is None else private
    for epoch in range(1, 4):
        before, after = reshuffle(epoch - 1), reshuffle(epoch)
        assert np.array_equal(np.sort(after.indices), np.arange(9000))
        given_up = changed = 0
        for old, new in zip(before, after, strict=True):
            assert np.array_equal(old[is_private[old]], new[is_private[old]])
            share = round(fraction * np.count_nonzero(~is_private[old]))
            assert np.count_nonzero(old != new) <= share
            given_up, changed = given_up + share, changed + np.count_nonzero(old != new)
        assert given_up - 6 <= changed  # A shuffle puts about one sample back in its own place.


def test_an_epoch_is_the_same_however_it_is_reached():
    stepwise, jumping = tfs.Reshuffle(SHARDS, 0.1, seed=5), tfs.Reshuffle(SHARDS, 0.1, seed=5)
    epochs = [stepwise(epoch) for epoch in range(6)]
    assert len(set(epochs)) == 6
    assert [jumping(epoch) for epoch in (5, 2, 2, 4, 0)] == [epochs[e] for e in (5, 2, 2, 4, 0)]
    assert pickle.loads(pickle.dumps(stepwise))(3) == epochs[3]
    assert tfs.Reshuffle(SHARDS, 0.1, seed=6)(1) != epochs[1]
    assert epochs[5].fingerprint == "a84f955c3eaae256912b24584ba01518"
    assert (
        tfs.Reshuffle(SHARDS, 0.3, private=PRIVATE)(2).fingerprint
        == "f15bc912780f81fe6be7edd388bc7f7f"
    )


def test_who_leaves_and_where_to_is_uniform():
    shards = tfs.Partition.from_indices([range(4), range(4, 12)])
    moved = np.zeros((12, 2))
    for seed in range(1500):
        for client, members in enumerate(tfs.Reshuffle(shards, 0.5, seed=seed)(1)):
            moved[members, client] += 1
    # A sample leaves half of the time, and then takes one of 2 places or one of 4.
    expected = 1500 * np.repeat([[1 / 2 + 1 / 6, 1 / 3], [1 / 6, 1 / 2 + 1 / 3]], [4, 8], axis=0)
    assert scipy.stats.chisquare(moved, expected, axis=1).pvalue.min() > 1e-3


@pytest.mark.parametrize("steps", [0, 7, 30])
def test_a_loader_resumes_over_it(steps):
    def build():
        reshuffle = tfs.Reshuffle(tfs.partition.iid(60, 3), 0.3)
        sampler = tfs.DistributedShardSampler(60, 3, 1, partition=reshuffle)
        return tfs.ShardLoader(range(60), 2, sampler=sampler), reshuffle

    (loader, reshuffle), (resumed, _) = build(), build()
    batches = loader.forever()
    read = list(islice(batches, steps))
    resumed.load_state_dict(loader.state_dict())
    rest = [batch.tolist() for batch in islice(resumed.forever(), 40 - steps)]
    assert rest == [batch.tolist() for batch in islice(batches, 40 - steps)]
    epochs = np.concatenate([*read, *rest]).reshape(4, 20)
    assert [sorted(epoch) for epoch in epochs] == [sorted(reshuffle(e)[1]) for e in range(4)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"partition": tfs.Partition.from_indices([[0, 1], [1]], allow_overlap=True)},
            ValueError,
            "index 1 twice",
        ),
        ({"partition": [[0], [1]]}, TypeError, "from_indices"),
        ({"fraction": 10}, ValueError, "^fraction must be at most 1"),
        ({"private": PRIVATE[:10]}, ValueError, "^private has 10 entries"),
        ({"private": np.arange(9000)}, TypeError, "boolean mask"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tfs.Reshuffle(**{"partition": SHARDS, "fraction": 0.1} | options)
