"""Private samples stay, and each rank knows what left."""

import random
from itertools import groupby
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from markers import MARKER
from silo_job import Wrapper, from_all_ranks, pass_on, raises_on
from silo_stored import STORED, source_of
from torch.utils.data import ConcatDataset, StackDataset, Subset

import torchfedshard as tfs


def send_half(dataset, **options):
    ranks = dist.get_world_size()
    transition = np.eye(ranks)[[(dist.get_rank() + 1) % ranks]] / 2
    return tfs.exchange_samples(dataset, [0] * len(dataset), transition=transition, **options)


def check_a_private_sample_stays_in_a_second_exchange(rank, world_size, folder):
    own, mask = [f"{rank}-{index}" for index in range(4)], [False, True, False, False]
    first = send_half(own, private=mask, store=folder)
    for result in (first, tfs.open_store(folder, own)):
        assert (result[0], result.private.tolist()) == (own[1], [True, False, False, False])
        for again in (None, mask):
            second = send_half(result, private=again)
            assert (second[0], second.private[0]) == (own[1], True)
            assert second.private[1] == (again is not None)
        with pytest.raises(ValueError, match="only 3 are not private"):
            pass_on(result)


def moves_among(sent, pool_size):
    """Each receiver's rows end with the pool."""
    by_receiver = [list(rows) for _, rows in groupby(sent, lambda row: row[1])]
    return [row for rows in by_receiver for row in rows[: len(rows) - pool_size]]


class Chain:
    """A dataset, beside a plain list of what it should hold: (value, private, origin) each."""

    def __init__(self, seed, folder):
        self.rank, self.ranks, self.folder = dist.get_rank(), dist.get_world_size(), folder
        self.common, self.rng = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.values = iter(range(self.rank * 10**6, (self.rank + 1) * 10**6))
        self.dataset, self.model = self.new_samples(20, as_rows=seed % 2)

    def new_samples(self, count, as_rows):
        values = [next(self.values) for _ in range(count)]
        dataset = tfs.ArrayDataset(np.array(values)) if as_rows else values
        return dataset, [(value, False, None) for value in values]

    def subset(self):
        size = len(self.model)
        indices = self.rng.choices(range(-size, size), k=self.rng.randint(10, 20))
        kind = self.rng.choice((list, np.array, torch.tensor))
        return Subset(self.dataset, kind(indices)), [self.model[index] for index in indices]

    def wrap(self):
        if self.rng.random() < 0.25:
            self.dataset = tfs.TransformedDataset(self.dataset, int)
            return
        if self.rng.random() < 0.5:
            self.dataset, self.model = self.subset()
            return
        parts = [self.subset(), self.new_samples(4, as_rows=True), (self.dataset, self.model)]
        parts = self.rng.sample(parts, 2)
        self.dataset = ConcatDataset([dataset for dataset, _ in parts])
        self.model = [entry for _, model in parts for entry in model]

    def exchange(self, turn):
        size, rng = len(self.model), self.rng
        is_marked = turn == 0 or rng.random() < 0.3
        mask = [rng.random() < 0.25 for _ in range(size)] if is_marked else None
        model = [
            (value, private or bool(mask and mask[at]), origin or [self.rank, at])
            for at, (value, private, origin) in enumerate(self.model)
        ]
        options = {"seed": self.common.choice((None, turn)), "copy": self.common.random() < 0.3}
        if self.common.random() < 0.3:
            clusters = [self.rank if rng.random() < 0.8 else 0 for _ in range(size)]
        else:  # Nearly all that is not private is sent or pooled.
            clusters, free = [0] * size, sum(not private for _, private, _ in model)
            options["transition"] = [[free / size / self.ranks] * self.ranks]
        store = self.folder / str(turn) if rng.random() < 0.5 else None
        result = tfs.exchange_samples(self.dataset, clusters, private=mask, store=store, **options)
        self.dataset = tfs.open_store(store, self.dataset) if store else result

        sent = self.dataset.sent.tolist()
        assert not any(model[at][1] for at, _ in sent)
        sent = moves_among(sent, len(self.dataset.pool))
        ledgers = from_all_ranks([(model[at], receiver) for at, receiver in sent])
        gone = set() if options["copy"] else {at for at, _ in sent}
        self.model = [entry for at, entry in enumerate(model) if at not in gone]
        self.model += [entry for ledger in ledgers for entry, to in ledger if to == self.rank]
        found = map(int, self.dataset), self.dataset.private.tolist(), self.dataset.origin.tolist()
        assert list(zip(*found, strict=True)) == self.model
        assert not any(self.model[at][1] for at in self.dataset.pool)
        return len(sent), len(self.dataset.pool), self.dataset.private.sum()


def check_random_chains(rank, world_size, folder):
    totals = np.zeros(3)
    for seed in range(8):
        chain = Chain(seed, folder / str(seed))
        for turn in range(4):
            totals += chain.exchange(turn)
            for _ in range(chain.rng.choice((0, 0, 1, 2))):
                chain.wrap()
    assert totals.min() > 50


def check_other_wrappers(rank, world_size, folder):
    class Backwards(Subset):
        def __getitem__(self, index):
            return super().__getitem__(-1 - index)

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    result = send_half(range(4), private=[True, False, False, False])
    for wrapped in (
        Wrapper(result),
        Backwards(result, range(4)),
        Subset(Wrapper(Subset(result, [0, 1])), [0, 1]),
        ConcatDataset([result, StackDataset(result)]),
    ):
        with raises_on(1, ValueError, r".* behind a wrapper .* pass private="):
            send_half(wrapped if rank == 1 else result)
    both = send_half(ConcatDataset([result, Wrapper(result)]), private=np.arange(8) == 4)
    assert [both[at] for at in np.flatnonzero(both.private)] == [0, 0]
    many = send_half(ConcatDataset([[7]] * 100 + [result]))
    assert [many[at] for at in np.flatnonzero(many.private)] == [0]
    del result, wrapped, both, many
    assert len(send_half(Wrapper(send_half(range(4)))).sent) == 2


def check_a_store_of_version_1_needs_a_mask(rank, world_size, folder):
    old = tfs.open_store(STORED / "silo-store-v1-records", list("abcd"))
    for dataset in (old, Subset(old, [0, 1]), Wrapper(old)):
        with pytest.raises(ValueError, match=r"kept no mask .* pass private="):
            send_half(dataset)
        send_half(send_half(dataset, private=[False] * len(dataset)))


def check_an_old_store_sends_what_its_transform_returns(rank, world_size, folder):
    own = tfs.ArrayDataset(source_of("rows", 0).data, batch_transform=lambda batch: batch["id"])
    old = tfs.open_store(STORED / "silo-store-v1-rows", own)
    new = pass_on(old, private=[False] * 7, store=folder)
    assert list(map(int, old)) == list(map(int, new)) == [1, 2, 3, 10, 11, 12, 13]
    assert b"pair" not in b"".join(path.read_bytes() for path in folder.rglob("*.*"))


def check_relays_and_the_mask_that_stops_them(rank, world_size, folder):
    first = send_half([rank] * 8, seed=0)
    relayed, stopped = pass_on(first), send_half(first, private=first.origin[:, 0] != rank, seed=0)
    assert (rank - 2) % world_size in relayed.origin[4:, 0]
    assert set(stopped.origin[:, 0]) == {(rank - 1) % world_size}


def check_chunks_hold_nothing_of_earlier_ones(rank, world_size, folder):
    """Rank 0 sends long marked rows to the last rank, and short ones, in many chunks, to rank 1."""
    rows = np.zeros((40, 300), np.uint8)
    rows[:30] = rows[-1] = list(MARKER * 50)
    transition = np.zeros((2, world_size))
    transition[0, -1 if world_size > 2 else 0] = transition[1, 1] = rank == 0
    clusters, private = [0] * 30 + [1] * 9 + [0], np.arange(40) == 39
    transition[0] *= 30 / 31
    for kind, dataset in enumerate((list(rows), tfs.ArrayDataset(rows))):
        received, deliver = bytearray(), dist.all_to_all_single

        def recorded(output, *arguments, received=received, deliver=deliver, **options):
            deliver(output, *arguments, **options).wait()
            received.extend(output.cpu().numpy().tobytes())
            return mock.Mock()

        options = {"transition": transition, "private": private, "store": folder / str(kind)}
        with mock.patch.object(dist, "all_to_all_single", recorded):
            result = tfs.exchange_samples(dataset, clusters, chunk_bytes=1024, **options)
        assert result.sizes[1] == 49
        assert (MARKER in received) == (rank == world_size - 1 > 1)


def check_a_veto(rank, world_size, folder):
    reads, asked = [], []
    dataset = Wrapper(range(4), reads.append)

    def approve(sent):
        asked.append((sent, list(reads)))
        with pytest.raises(ValueError, match="read-only"):
            sent[0] = 0
        return np.True_

    for refusal in (lambda _: False, lambda _: None, lambda _: "no", lambda _: 1 / 0):
        with pytest.raises(ValueError, match=r"^rank 1 refused the exchange") as caught:
            send_half(dataset, approve=refusal if rank == 1 else None, store=folder)
    assert isinstance(caught.value.__cause__, ZeroDivisionError) == (rank == 1)
    with pytest.raises(ValueError, match=r"^rank 0 and rank 1 .*refused"):
        send_half(dataset, approve=lambda _: False, store=folder)
    with pytest.raises(TypeError, match="approve must be a function, not True"):
        send_half(dataset, approve=True)
    assert (reads, list(folder.iterdir())) == ([], [])

    result = send_half(dataset, approve=approve)
    [(sent, reads_before)] = asked
    receiver = (rank + 1) % world_size
    assert sent.tolist() == result.sent.tolist() == [[0, receiver], [1, receiver]]
    assert (reads_before, set(reads)) == ([], {0, 1})
