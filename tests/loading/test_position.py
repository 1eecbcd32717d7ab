"""A loader's position is its own, and says what the loop has received."""

import gc
import json
import random
import time
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import torchfedshard as tfs

pytestmark = pytest.mark.filterwarnings("ignore:epoch .* was read twice")

SIZE, BATCH, STEPS = 58, 10, 6


@cache
def epoch_of(epoch):
    sampler = tfs.DistributedShardSampler(SIZE)
    sampler.set_epoch(epoch)
    return [batch.tolist() for batch in torch.tensor(list(sampler)).split(BATCH)]


def lists(batches):
    return [batch.tolist() for batch in batches]


def new_loader(dataset=range(SIZE), **options):
    return tfs.ShardLoader(dataset, BATCH, **{"seed": 0} | options)


def saved_at(state):
    """Return the epoch and the step at which a job would go on."""
    resumed = new_loader()
    resumed.load_state_dict(json.loads(json.dumps(state)))
    epoch, step = resumed.sampler.epoch, resumed.step
    assert lists(resumed) == epoch_of(epoch)[step:]
    return epoch, step


def state_at(epoch, step):
    loader = new_loader()
    loader.set_epoch(epoch)
    return loader.state_dict(consumed=step)


def sampler_state_at(epoch, step):
    sampler = tfs.DistributedShardSampler(SIZE)
    sampler.set_epoch(epoch)
    return sampler.state_dict(consumed=step * BATCH)


def second_loader(loader):
    return tfs.ShardLoader(range(SIZE), 7, sampler=loader.sampler)


def set_a_second_loaders_epoch(loader):
    other = second_loader(loader)
    other.set_epoch(9)
    next(iter(other))


TOUCHES = {
    "a peek at the sampler": lambda loader: next(iter(loader.sampler)),
    "the whole sampler": lambda loader: list(loader.sampler),
    "a second loader": lambda loader: list(second_loader(loader)),
    "a second loader's epoch": set_a_second_loaders_epoch,
}
INNER_PASSES = {"a peek": lambda loader: next(iter(loader)), "a whole pass": list}


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("touch", TOUCHES | INNER_PASSES)
def test_nothing_inside_the_loop_moves_its_position(touch, sets_epoch):
    loader, seen = new_loader(), []
    for epoch in range(2):
        if sets_epoch:
            loader.set_epoch(epoch)
        for step, batch in enumerate(loader, start=1):
            seen.append(batch.tolist())
            if step == 3:
                (TOUCHES | INNER_PASSES)[touch](loader)
                assert saved_at(loader.state_dict()) == (epoch, 3)
                assert (loader.sampler.epoch, loader.step) == (epoch, 3)
    assert seen == epoch_of(0) + epoch_of(1)


def test_the_epoch_that_is_said_is_the_one_that_is_read():
    loader = new_loader()
    loader.set_epoch(1)
    loader.sampler.set_epoch(5)
    assert (loader.sampler.epoch, saved_at(loader.state_dict())) == (5, (5, 0))
    batches = loader.forever()
    assert lists(islice(batches, 2)) == epoch_of(5)[:2]
    loader.set_epoch(7)
    assert saved_at(loader.state_dict()) == (7, 0)
    assert lists(islice(batches, STEPS + 1)) == [*epoch_of(7), epoch_of(8)[0]]


def test_an_epoch_that_is_set_within_a_loop_waits_for_its_end():
    loader = new_loader()
    for step, batch in enumerate(loader):
        loader.sampler.set_epoch(4)
        assert batch.tolist() == epoch_of(0)[step]
        assert saved_at(loader.state_dict()) == divmod(step + 1, STEPS)
    assert lists(loader) == epoch_of(4)


@pytest.mark.parametrize("through", [lambda loader: loader, lambda loader: loader.sampler])
@pytest.mark.parametrize(("step", "epochs"), [(2, [3, 4, 5]), (STEPS, [3, 4, 5, 6])])
def test_a_caller_that_counts_from_0_goes_on_from_the_loaded_epoch(through, step, epochs):
    loader, seen = new_loader(), []
    loader.load_state_dict(state_at(2, step))
    for number in range(4):
        through(loader).set_epoch(number)
        seen += lists(loader)
    assert seen == epoch_of(2)[step:] + [batch for epoch in epochs for batch in epoch_of(epoch)]


def test_a_job_that_counts_from_0_and_builds_a_loader_for_each_epoch_goes_on_too():
    sampler, seen = tfs.DistributedShardSampler(SIZE), []
    sampler.load_state_dict(sampler_state_at(2, 4))
    for number in range(3):
        sampler.set_epoch(number)
        seen += lists(new_loader(sampler=sampler))
    assert seen == epoch_of(2)[4:] + epoch_of(3) + epoch_of(4)


@pytest.mark.parametrize("sets", [lambda loader: loader, lambda loader: loader.sampler])
def test_between_a_load_and_a_later_epoch_the_last_call_wins(sets):
    loader = new_loader()
    sets(loader).set_epoch(5)
    loader.load_state_dict(state_at(1, 2))
    assert (loader.sampler.epoch, lists(loader)) == (1, epoch_of(1)[2:])
    loader.load_state_dict(state_at(1, 2))
    sets(loader).set_epoch(5)
    assert (loader.sampler.epoch, lists(loader)) == (5, epoch_of(5))


def test_a_finished_epoch_gives_one_empty_pass_however_often_it_is_set():
    loader = new_loader()
    loader.load_state_dict(state_at(1, STEPS))
    passes = [(loader.set_epoch(1), lists(loader))[1] for _ in range(3)]
    assert passes == [[], epoch_of(1), epoch_of(1)]


def test_an_epoch_that_is_set_within_a_loop_outlasts_a_peek():
    loader = new_loader()
    for step, _ in enumerate(loader):
        if step == 2:
            loader.set_epoch(4)
            next(iter(loader))
    assert lists(loader) == epoch_of(4)


def test_the_sampler_keeps_the_position_of_a_loader_that_is_gone():
    sampler = tfs.DistributedShardSampler(SIZE)
    loader = new_loader(sampler=sampler)
    list(loader), list(loader), list(islice(loader, 4))
    del loader
    gc.collect()
    assert saved_at(sampler.state_dict()) == (2, 4)
    list(new_loader(sampler=sampler, train=False))
    assert saved_at(sampler.state_dict()) == (2, 4)


def test_a_new_loader_starts_at_the_last_epoch_that_was_set():
    loader = new_loader()
    list(loader), list(loader)
    assert new_loader(sampler=loader.sampler).sampler.epoch == 0
    loader.set_epoch(7)
    list(islice(loader.forever(), 2 * STEPS))
    assert lists(new_loader(sampler=loader.sampler)) == epoch_of(7)


def test_a_forgotten_iterator_does_not_hold_the_position_for_ever():
    loader = new_loader()
    forgotten = iter(loader)
    next(forgotten), next(forgotten)
    list(loader), list(loader)
    assert (loader.sampler.epoch, saved_at(loader.state_dict())) == (3, (3, 0))


def rules_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/loader.md").read_text()
    table = page.partition("| The loops read |\n|---|---|---|\n")[2].partition("\n\n")[0]
    return [row.lower().strip(" |").split(" | ")[1:] for row in table.splitlines()]


def test_the_examples_in_the_manuals_table_of_rules():
    peeks = {"a peek": 1, "three peeks": 3}
    loads = {"load within epoch 5": 2, "load at the end of epoch 5": STEPS}
    answers = {"nothing": [], "the rest of 5": epoch_of(5)[2:]}
    rules = rules_in_the_manual()
    assert len(rules) == 9
    for calls, expected in rules:
        loader, seen = new_loader(), []
        for call in calls.split(", "):
            if call == "a loop":
                seen.append(lists(loader))
            elif call == "a new loader":
                loader = new_loader(sampler=loader.sampler)
            elif call in peeks:
                for _ in range(peeks[call]):
                    next(iter(loader))
            elif call in loads:
                loader.load_state_dict(state_at(5, loads[call]))
            else:
                loader.set_epoch(int(call.removeprefix("`set_epoch(").removesuffix(")`")))
        epochs = expected.split(", ")
        assert seen == [answers[e] if e in answers else epoch_of(int(e)) for e in epochs], calls


def test_step_counts_on_after_a_resume():
    loader = new_loader()
    loader.load_state_dict(state_at(1, 4))
    next(iter(loader))
    assert [(i, loader.step) for i, _ in enumerate(loader, loader.step + 1)] == [(5, 5), (6, 6)]
    assert (len(loader), loader.step) == (6, 0)


@pytest.mark.parametrize("endless", [False, True])
def test_the_state_can_be_told_what_a_prefetching_wrapper_has_handed_on(endless):
    loader = new_loader()
    loader.load_state_dict(state_at(0, 1))
    batches = loader.forever() if endless else iter(loader)
    next(batches), next(batches)
    for consumed in range(1, 15 if endless else STEPS):
        next(batches, None)
        assert saved_at(loader.state_dict(consumed)) == divmod(1 + consumed, STEPS)
    with pytest.raises(ValueError, match="consumed=99"):
        loader.state_dict(99)


def test_a_loader_without_state_is_saved_and_loaded_through_its_sampler():
    loader, resumed = (tfs.make_loader(range(SIZE), BATCH, num_workers=1) for _ in range(2))
    loader.sampler.set_epoch(2)
    list(islice(loader, 3))
    resumed.sampler.load_state_dict(loader.sampler.state_dict(consumed=2 * BATCH))
    assert (resumed.sampler.epoch, lists(resumed)) == (2, lists(loader)[2:])


class Slow:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.5 if index == 4 else 0)
        return index


def test_a_timeout_is_no_batch():
    loader = tfs.ShardLoader(Slow(), 2, shuffle=False, num_workers=1, timeout=0.1)
    batches, seen, timeouts = iter(loader), [], 0
    while len(seen) < 3:
        try:
            seen.append(next(batches).tolist())
        except RuntimeError:
            timeouts += 1
    resumed = tfs.ShardLoader(range(12), 2, shuffle=False)
    resumed.load_state_dict(loader.state_dict())
    assert timeouts > 1
    assert seen + lists(resumed) == lists(torch.arange(12).split(2))


class Faulty:
    """Raises ``error`` at its next read."""

    error = None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        error, self.error = self.error, None
        if error is not None:
            raise error
        return index


def test_forever_goes_on_after_an_error():
    loader = new_loader(dataset := Faulty())
    batches = loader.forever()
    next(batches)
    for is_new, step in [(True, 1), (False, 3)]:  # The same iterator skips the failed batch.
        batches = loader.forever()
        dataset.error = ZeroDivisionError
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert next(loader.forever() if is_new else batches).tolist() == epoch_of(0)[step]


def test_a_dropped_loader_frees_its_dataset_without_the_collector():
    class Watched(list):
        def __del__(self):
            freed.append(True)

    freed = []
    gc.disable()
    try:
        loader = new_loader(Watched(range(SIZE)))
        list(loader), next(iter(loader)), next(loader.forever())
        del loader
    finally:
        gc.enable()
    assert freed


class Model:
    """What the manual says, for one loader. A place is an epoch and a step."""

    def __init__(self, place=(0, 0)):
        self.saved = self.next = self.endless = place
        self.epoch_was_set = self.has_peeked = False
        self.loaded = place if place[1] else None

    def reached(self, epoch, step):
        """A pass that counts has got so far."""
        self.saved = self.endless = (epoch + step // STEPS, step % STEPS)
        if step == STEPS or (self.loaded and self.loaded[0] != epoch):
            self.loaded = None
        self.next = self.start_of(epoch) if self.epoch_was_set else (epoch + 1, 0)
        self.has_peeked = False

    def start_of(self, epoch):
        return self.loaded if self.loaded and self.loaded[0] == epoch else (epoch, 0)

    def peeked(self):
        epoch, step = self.next
        if self.has_peeked:
            self.reached(epoch, step + 1)
        else:
            self.saved, self.endless = (epoch + (step + 1) // STEPS, (step + 1) % STEPS), self.next
        self.has_peeked = True

    def set_epoch(self, epoch):
        self.epoch_was_set = True
        self.saved = self.next = self.endless = self.start_of(epoch)


def read_some(loader, model, rng):
    """Take two or more steps, with faults and inner passes between them."""
    (epoch, step), batches, dataset = model.next, iter(loader), loader.dataset
    first = step
    for _ in range(rng.randint(2, STEPS)):
        if step == STEPS:
            break
        if isinstance(dataset, Faulty) and step + 1 < STEPS and rng.random() < 0.2:
            dataset.error = error = rng.choice([OSError, KeyboardInterrupt])
            with suppress(error):
                next(batches)
            assert saved_at(loader.state_dict()) == (epoch, step)
            step += error is OSError
        assert next(batches).tolist() == epoch_of(epoch)[step]
        step += 1
        if step > first + 1 and rng.random() < 0.3:
            rng.choice(list((TOUCHES | INNER_PASSES).values()))(loader)
            assert saved_at(loader.state_dict()) == (epoch + step // STEPS, step % STEPS)
            if step < STEPS:
                assert next(batches).tolist() == epoch_of(epoch)[step]
                step += 1
    if step == STEPS:
        assert next(batches, None) is None
    model.reached(epoch, step)


@pytest.mark.parametrize("seed", range(60))
def test_any_sequence_of_calls_follows_the_model(seed):
    rng = random.Random(seed)
    dataset = rng.choice([Faulty(), tfs.ArrayDataset(np.arange(SIZE))])
    loader, model = new_loader(dataset), Model()
    for _ in range(25):
        call = rng.choice(["whole", "some", "peek", "forever", "set_epoch", "touch", "restart"])
        epoch, step = model.next
        if call == "whole":
            assert lists(loader) == epoch_of(epoch)[step:]
            model.reached(epoch, STEPS)
        elif call == "some":
            read_some(loader, model, rng)
        elif call == "peek":
            assert next(iter(loader)).tolist() == epoch_of(epoch)[step]
            model.peeked()
        elif call == "forever":
            (epoch, step), count = model.endless, rng.randint(1, 9)
            coming = [batch for e in range(epoch, epoch + 3) for batch in epoch_of(e)]
            assert lists(islice(loader.forever(), count)) == coming[step : step + count]
            later, step = divmod(step + count - 1, STEPS)
            model.reached(epoch + later, step + 1)
        elif call == "set_epoch":
            epoch = max(epoch, model.saved[0]) + rng.randint(1, 3) + 50
            rng.choice([loader, loader.sampler]).set_epoch(epoch)
            model.set_epoch(epoch)
        elif call == "touch":
            rng.choice(list(TOUCHES.values()))(loader)
        else:
            state, loader, model = loader.state_dict(), new_loader(dataset), Model(model.saved)
            loader.load_state_dict(state)
        assert saved_at(loader.state_dict()) == model.saved, call
