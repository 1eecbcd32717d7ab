import copy
import json
import pickle

import numpy as np
import pytest
import torch

import torchfedshard as tfs

from_indices = tfs.Partition.from_indices


def as_lists(partition):
    return [members.tolist() for members in partition]


def test_keeps_order_and_empty_clients():
    shards = from_indices([[4, 0], [], torch.tensor([3]), range(1, 3), {9, 8}, np.array([7.0])])
    assert as_lists(shards) == [[4, 0], [], [3], [1, 2], [8, 9], [7]]
    assert shards.sizes.tolist() == [2, 0, 1, 2, 2, 1]
    assert shards[-1].tolist() == shards[np.int64(5)].tolist() == [7]
    assert as_lists(shards[::-2]) == [[7], [1, 2], []]
    with pytest.raises(IndexError, match="client 6"):
        shards[6]


def test_selects_clients_by_number_or_mask():
    shards = from_indices([[4, 0], [], [3], [1, 2]])
    for chosen in ([3, 0], [-1, 0], np.array([3, 0], np.uint8), torch.tensor([3, 0])):
        assert as_lists(shards[chosen]) == [[1, 2], [4, 0]]
    assert as_lists(shards[shards.sizes > 1]) == [[4, 0], [1, 2]]
    assert as_lists(shards[[2]]) == as_lists(shards[range(2, 3)]) == [[3]]
    assert shards[torch.tensor(2)].tolist() == [3]


@pytest.mark.parametrize(
    ("chosen", "error", "message"),
    [
        ([0, 2], IndexError, "client 2 is not among"),
        ([-3], IndexError, "client -3 is not among"),
        ([True], IndexError, "mask has 1 entries for 2"),
        ([1, -1], ValueError, "client 1 is selected twice"),
        ([], ValueError, "selects none"),
        ([False, False], ValueError, "selects none"),
        (slice(2, None), ValueError, "selects none"),
        (["a"], TypeError, "integers or a mask"),
        ((0, 1), TypeError, "must be an integer"),
    ],
)
def test_bad_selections(chosen, error, message):
    with pytest.raises(error, match=message):
        from_indices([[0], [1]])[chosen]


def test_owners_inverts_the_partition():
    shards = from_indices([[4, 0], [], [3, 3]], allow_overlap=True)
    assert shards.owners(6).tolist() == [0, -1, -1, 2, 0, -1]
    with pytest.raises(ValueError, match="n=4, but the partition has the index 4"):
        shards.owners(4)
    with pytest.raises(ValueError, match="sample 1 has no single owner: clients 0 and 2"):
        from_indices([[0, 1], [], [1]], allow_overlap=True).owners(2)


def test_dict_keys_sort_as_numbers_when_they_are_digits():
    clients = {10: [0], 2: [1], 1: [2]}
    assert as_lists(from_indices(clients)) == [[2], [1], [0]]
    assert from_indices(json.loads(json.dumps(clients))) == from_indices(clients)
    assert as_lists(from_indices({"c2": [0], "c10": [1]})) == [[1], [0]]


@pytest.mark.parametrize(
    ("clients", "error", "message"),
    [
        ([[0, 1], [], [1]], ValueError, "index 1 is listed twice, by client 0 and by client 2"),
        ([[3, 3]], ValueError, "allow_overlap"),
        ([[0], [-1]], ValueError, "client 1 has the index -1"),
        ([[2**63]], ValueError, "index"),
        ([[0.5]], ValueError, "0.5"),
        ([[True, False]], TypeError, "flatnonzero"),
        ([["a"]], TypeError, "integer indices"),
        ([0, 1], TypeError, "client 0"),
        ([], ValueError, "at least one client"),
        ({1: [0], "a": [1]}, TypeError, "keys"),
        (7, TypeError, "list or dict"),
    ],
)
def test_bad_index_lists(clients, error, message):
    with pytest.raises(error, match=message):
        from_indices(clients)


def test_overlap_on_request():
    assert as_lists(from_indices([[0, 1], [1]], allow_overlap=True)) == [[0, 1], [1]]


def test_is_immutable_also_after_pickling():
    source = np.array([2, 1])
    original = from_indices([source])
    source[0] = 9
    for shards in (original, pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        assert as_lists(shards) == [[2, 1]]
        for array in (shards[0], shards.sizes):
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True


def test_equality_and_fingerprint_see_order_and_boundaries():
    variants = [[[0, 1], [2]], [[1, 0], [2]], [[0], [1, 2]], [[0, 1], [2], []], [[0, 1, 2]]]
    for a in variants:
        for b in variants:
            p, q = from_indices(a), from_indices(b)
            assert (p == q) == (p.fingerprint == q.fingerprint) == (hash(p) == hash(q)) == (a == b)
    assert from_indices([[0]]) != [[0]]


def test_counts_and_skew_follow_their_definitions():
    rng = np.random.default_rng(0)
    labels = rng.integers(-3, 300, size=2_000)
    clients = np.split(rng.permutation(2_000)[:1_500], [0, 10, 700])
    table = np.array([[(labels[c] == key).sum() for key in np.unique(labels)] for c in clients])
    mix = table.sum(axis=0) / 1_500
    skew = sum(row.sum() * np.abs(row / row.sum() - mix).sum() / 2 for row in table[1:]) / 1_500
    assert np.array_equal(from_indices(clients).counts(labels), table)
    assert from_indices(clients).skew(labels) == pytest.approx(skew)
    assert from_indices([[0], [1]]).skew(["a", "b"]) == 0.5
    assert from_indices([[]]).skew([]) == 0


def test_too_few_labels():
    with pytest.raises(ValueError, match="labels has 2 entries, but the partition has the index 5"):
        from_indices([[0, 5]]).counts([1, 2])


@pytest.mark.parametrize("fraction", [0, 0.1, 0.29, 0.5, 1])
@pytest.mark.parametrize("stratified", [False, True])
def test_split_holds_out_its_share_of_each_client(fraction, stratified):
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=900)
    shards = from_indices(np.split(rng.permutation(900), [0, 1, 101, 400, 400]))
    rest, held = shards.split(fraction, labels=labels if stratified else None, seed=3)
    for whole, kept, out in zip(shards, rest, held, strict=True):
        is_out = np.isin(whole, out)
        assert (whole[is_out].tolist(), whole[~is_out].tolist()) == (out.tolist(), kept.tolist())
    assert np.abs(held.sizes - fraction * shards.sizes).max() < 1
    assert held.sizes[2] == round(100 * fraction)
    if stratified:
        assert np.abs(held.counts(labels) - fraction * shards.counts(labels)).max() < 1


def test_split_favours_no_label_and_follows_its_seed():
    labels = np.tile([0, 1], 500)
    pairs = from_indices(np.arange(1_000).reshape(-1, 2))
    held = pairs.split(0.5, labels=labels)[1]
    assert 200 < held.counts(labels)[:, 0].sum() < 300
    assert held == pairs.split(0.5, labels=labels)[1] != pairs.split(0.5, labels=labels, seed=1)[1]
    with pytest.raises(ValueError, match="fraction"):
        pairs.split(20)
