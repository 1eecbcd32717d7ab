"""The adapters and recipes against the real frameworks, on two ranks and then on three.

They share one file because they share the two launches of ``jobs/frameworks.py``.
"""

import importlib.util
import json
import math
from itertools import product
from pathlib import Path

import pytest
from torch.utils.data import BatchSampler

import torchfedshard as tfs

# Only the jobs import them, which takes seconds.
for package in ("accelerate", "datasets", "lightning", "torchdata", "transformers", "trl"):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}", allow_module_level=True)

SIZE, BATCH, EPOCHS, SHORT_EPOCHS = 42, 6, 4, 3
STEPS = 4  # An epoch on two ranks; its last batch is short.
CLIENTS = [list(range(start, start + 7)) for start in range(0, SIZE, 7)]
TRL_CLIENTS = [list(range(8)), list(range(8, 16))]
GROWING = [[list(range(n)), list(range(21, 21 + n))] for n in (9, 21, 15)]
SOURCES = {
    "shared": None,
    "partition": tfs.Partition.from_indices(CLIENTS),
    "growing": lambda epoch: tfs.Partition.from_indices(GROWING[epoch]),
}
# None in epoch 0, where a forgotten epoch would not show, and two in one epoch.
STOPS = {"mid-epoch": STEPS + 1, "again": STEPS + 3, "edge": 2 * STEPS}
FRAMEWORKS = ["lightning", "fabric", "accelerate", "transformers"]
RECIPES = [
    *((name, "shared", 1) for name in FRAMEWORKS),
    *((name, "partition", 0) for name in FRAMEWORKS),
]
LIGHTNING_VARIANTS = {
    "saving_after_validation": list(STOPS.values()),
    "saving_after_epochs": [STOPS["edge"]],
    "counting_steps": [STOPS["edge"]],
    "estimating_steps": [STOPS["mid-epoch"]],
}
RESIZED = list(product(FRAMEWORKS[:3], ["mid-epoch", "edge"]))
# The steps after which each of the job's fits stops, and its limit_train_batches.
FITS = {
    "each step": ([1, 4, 5, 8, 10], None),
    "limit and workers": ([3, 4], 3),
    "max_steps": ([4, 6], None),
    "ended by max_steps": ([1, 4, 6], None),
    "exception": ([0, 3, 4, 6], None),
    "validation": ([2, 4, 5], None),
    "limit and validation": ([3, 6], 3),
    "epoch start": ([4, 8], None),
    "epoch end": ([4, 8], None),
    "estimate and reload": ([5], None),
    "pytorch_lightning": ([4, 5], None),
    "tokens": ([1, 6], None),
    "growing": ([2, 5], None),
}
DRAWN_FITS = {"epoch end": [4], "estimate and reload": [5]}
FABRIC = [
    {"sets_epoch": sets, "peeks": peeks, "saves_after_loop": after}
    for sets, peeks, after in product([False, True], repeat=3)
]
TOKENS = [(0.5, 0), (1.0, -100), (2.0, -100), (1.5, 1), (3.0, 1), (0.0, 0), (1.0, 1), (2.5, 1)]
BUDGET = [[1 + index % 5 for index in range(SIZE)], 16]
SETUP = {
    "budget": BUDGET,
    **{"size": SIZE, "batch": BATCH, "epochs": EPOCHS, "short epochs": SHORT_EPOCHS},
    **{"clients": CLIENTS, "growing": GROWING, "tokens": TOKENS, "stops": STOPS},
    **{"recipes": RECIPES, "lightning variants": LIGHTNING_VARIANTS, "resized": RESIZED},
    **{"fits": FITS, "stored": [1, 2, 3], "drawn fits": DRAWN_FITS, "fabric": FABRIC},
    "trl clients": TRL_CLIENTS,
    "fabric stops": [0, 1, 3, 4, 5, 6, 8],
}
ALL_ONCE = [SIZE, 0, 0, 0]

every_recipe = pytest.mark.parametrize(("framework", "source", "workers"), RECIPES)


@pytest.fixture(scope="module")
def launch(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    (folder / "setup.json").write_text(json.dumps(SETUP))
    job = Path(__file__).parent / "jobs" / "frameworks.py"
    on_cpu = {"ACCELERATE_USE_CPU": "true", "LT_ACCELERATOR": "cpu"}

    def reports(num_ranks):
        torchrun(num_ranks, job, folder, env=on_cpu, preload=["transformers.trainer", "datasets"])
        paths = (folder / f"rank {rank} of {num_ranks}.json" for rank in range(num_ranks))
        return [json.loads(path.read_text()) for path in paths]

    return reports


@pytest.fixture(scope="module")
def two_ranks(launch):
    return launch(2)


@pytest.fixture(scope="module")
def three_ranks(launch, two_ranks):
    return launch(3)


def joined(lists):
    return [item for part in lists for item in part]


def trained(runs):
    return joined(run["batches"] for run in runs)


def epoch_of(epoch, rank, source="shared", num_ranks=2):
    sampler = tfs.DistributedShardSampler(SIZE, num_ranks, rank, partition=SOURCES.get(source))
    sampler.set_epoch(epoch)
    if source == "tokens":
        return list(tfs.TokenBatchSampler(sampler, *BUDGET))
    return list(BatchSampler(sampler, BATCH, drop_last=False))


def unbroken(rank, source="shared", num_ranks=2, epochs=range(EPOCHS)):
    """Return the batches of a plain loop that never stops."""
    return joined(epoch_of(epoch, rank, source, num_ranks) for epoch in epochs)


def assert_messages(found, expected):
    assert {
        name: found[name] for name, text in expected.items() if text not in str(found[name])
    } == {}


# The recipes


@every_recipe
def test_each_epoch_has_every_sample_once_in_a_new_order(two_ranks, framework, source, workers):
    ranks = [trained(report[f"{framework} {source} {workers}"]) for report in two_ranks]
    epochs = [
        [joined(batches[epoch * STEPS :][:STEPS]) for batches in ranks] for epoch in range(EPOCHS)
    ]
    for first, second in epochs:
        assert sorted(first + second) == list(range(SIZE))
        if source == "partition":
            assert all(
                set(client) <= set(first) or set(client) <= set(second) for client in CLIENTS
            )
    assert len({tuple(first) for first, _ in epochs}) == EPOCHS


@every_recipe
def test_resumed_runs_equal_an_unbroken_one(two_ranks, framework, source, workers):
    for rank, report in enumerate(two_ranks):
        runs = report[f"{framework} {source} {workers}"]
        assert [len(run["batches"]) for run in runs] == [STEPS + 1, 2, 1, 2 * STEPS]
        assert trained(runs) == unbroken(rank, source)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_audit_finds_each_sample_read_once_by_its_own_rank(two_ranks, framework):
    assert two_ranks[0][f"audited {framework}"] == ALL_ONCE


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_five_samples_are_scored_once_each(two_ranks, three_ranks, framework):
    runs = [report[f"{framework} shared 1"][-1] for report in two_ranks]
    start = f"{framework} shared"
    runs += [run for found in three_ranks for name, run in found.items() if name.startswith(start)]
    assert len(runs) >= 5
    assert [run["result"] for run in runs] == pytest.approx([1 / 5] * len(runs))


@pytest.mark.parametrize(("framework", "stop"), RESIZED)
def test_resume_on_three_ranks(two_ranks, three_ranks, framework, stop):
    name, done = f"{framework} shared 1", STOPS[stop]
    epoch_one = joined(joined(trained(report[name])[STEPS:done]) for report in two_ranks)
    for rank, report in enumerate(three_ranks):
        batches = report[f"{name} at {done}"]["batches"]
        later = unbroken(rank, "shared", 3, range(2, EPOCHS))
        assert batches[-len(later) :] == later
        epoch_one += joined(batches[: -len(later)])
    assert sorted(epoch_one) == list(range(SIZE))


def test_stored_checkpoints_resume(two_ranks):
    for rank, report in enumerate(two_ranks):
        whole = unbroken(rank, epochs=range(SHORT_EPOCHS))
        for lightning, trainer in zip(
            report["lightning stored"], report["transformers stored"], strict=True
        ):
            assert [batch for *_, batch in lightning["batches"]] == whole[5:]
            assert trainer["batches"] == whole[3:]
            assert "seed was 0 and is now 1" in trainer["other"]


@pytest.mark.parametrize("loop", ["plain", "accelerate", "transformers", "lightning"])
def test_an_augmented_job_resumes_bit_for_bit_with_other_workers(two_ranks, loop):
    seen = []
    for report in two_ranks:
        whole, resumed = report[f"augmented {loop}"]
        assert resumed["batches"] == whole["batches"]
        # Lightning saves no random generator, so its dropout differs.
        assert (resumed["weights"] == whole["weights"]) == (loop != "lightning")
        seen += whole["batches"]
    assert len(set(seen)) == 2 * 3 * 3


# Lightning


@pytest.mark.parametrize("how", LIGHTNING_VARIANTS)
def test_the_lightning_recipe_resumes_from_other_checkpoints(two_ranks, how):
    for rank, report in enumerate(two_ranks):
        assert trained(report[f"{how} shared 0"]) == unbroken(rank)


@pytest.mark.parametrize("hook", ["on_exception", "on_train_epoch_end"])
def test_the_batches_of_an_open_accumulation_are_read_again(two_ranks, hook):
    for rank, report in enumerate(two_ranks):
        steps = report[f"lightning accumulating {hook}"]["batches"]
        assert steps[0][:2] == [1, 2]
        assert [batch for *_, batch in steps] == unbroken(rank, epochs=range(SHORT_EPOCHS))[6:]


def test_lightnings_tensor_parallel_peers_get_the_same_batches_or_an_error(two_ranks):
    for report in two_ranks:
        error, batches = report["lightning tensor parallel"]
        assert "group=" in error
        assert batches == epoch_of(0, 0, num_ranks=1)


@pytest.mark.parametrize("name", DRAWN_FITS)
def test_the_callback_carries_each_ranks_seed_through_checkpoints_and_reloads(two_ranks, name):
    runs = [trained(report[f"lightning drawn {name} []"]) for report in two_ranks]
    assert runs[0] != runs[1]
    for whole, report in zip(runs, two_ranks, strict=True):
        assert len({tuple(batch) for *_, batch in whole}) == SHORT_EPOCHS * STEPS
        assert trained(report[f"lightning drawn {name} {DRAWN_FITS[name]}"]) == whole


def test_a_second_fit_with_the_same_callback_draws_anew(two_ranks):
    first, second = two_ranks[0]["lightning twice"]
    assert first != second


def test_a_checkpoint_without_seeds_goes_on_in_the_order_of_seed_0(two_ranks):
    for report in two_ranks:
        read = joined(batch for *_, batch in report["lightning without seeds"]["batches"])
        assert read == joined(unbroken(0, num_ranks=1, epochs=range(1, SHORT_EPOCHS)))


def test_a_drawn_order_is_refused_where_the_processes_must_agree(two_ranks):
    for report in two_ranks:
        found = report["accelerate drawn"] | {
            "lightning": report["lightning tensor parallel drawn"]
        }
        names = ["split", "replica", "saved", "lightning"]
        assert_messages(found, dict.fromkeys(names, "the same seed= on all processes"))
    seeded = joined(joined(report["accelerate drawn"]["seeded"]) for report in two_ranks)
    assert set(seeded) == set(range(SIZE))


def test_under_accelerate_each_rank_resumes_with_its_own_draws(two_ranks):
    (first, first_resumed), (second, second_resumed) = (
        r["accelerate own draws"] for r in two_ranks
    )
    assert first == first_resumed != second == second_resumed


def test_a_peek_that_fabric_counts_costs_nothing_of_a_loaded_epoch(two_ranks):
    for rank, report in enumerate(two_ranks):
        assert report["fabric peek"] == unbroken(rank, epochs=range(2))[2:]


@pytest.mark.parametrize("name", FITS)
def test_the_callback_resumes_batches_and_counters_from_any_checkpoint(two_ranks, name):
    source, (stops, limit) = name if name in ("growing", "tokens") else "shared", FITS[name]
    for rank, report in enumerate(two_ranks):
        epochs = [epoch_of(epoch, rank, source)[:limit] for epoch in range(SHORT_EPOCHS)]
        steps = [
            [e, i, batch] for e, batches in enumerate(epochs) for i, batch in enumerate(batches)
        ]
        runs = report[f"lightning {name}"]
        assert trained(runs) == steps
        assert len(runs[-1]["batches"]) == len(steps) - stops[-1]
        ends = [number for number, (e, i, _) in enumerate(steps, 1) if i + 1 == len(epochs[e])]
        validated = range(1, len(steps) + 1) if name == "validation" else ends
        assert runs[-1]["result"] == [step for step in validated if step > stops[-1]]


def test_the_callback_resumes_two_loaders_of_which_one_cycles(two_ranks):
    for report in two_ranks:
        whole = trained(report["lightning two []"])
        assert len(whole) == SHORT_EPOCHS * STEPS
        assert trained(report["lightning two [2, 5]"]) == whole


def test_lightning_validates_at_the_true_end_of_an_epoch_that_more_ranks_resume(three_ranks):
    run = three_ranks[0]["lightning resized"]
    assert [step[:2] for step in run["batches"]] == [[1, 1], [1, 2], [2, 0], [2, 1], [2, 2]]
    assert run["result"] == [7, 10]


def test_lightning_packs_the_unread_tokens_anew_for_more_ranks(three_ranks):
    read = joined(epoch_of(0, rank, "tokens")[0] for rank in range(2))
    for report in three_ranks:
        steps = report["lightning tokens"]["batches"]
        read += joined(batch for epoch, _, batch in steps if epoch == 0)
    assert sorted(read) == list(range(SIZE))


def test_lightning_validates_tests_and_predicts_each_sample_once(two_ranks, three_ranks):
    for reports in (two_ranks, three_ranks):
        for name, found in reports[0]["lightning evaluations"].items():
            for stage in ("validate", "test"):
                assert found[stage] == pytest.approx({"mean": 1 / 5, "metric": 1 / 5}), name
            predicted = joined(each["lightning evaluations"][name]["predict"] for each in reports)
            assert sorted(joined(predicted)) == list(range(5)), name


def test_an_audit_shows_that_overfitting_reads_another_client_unless_it_gets_a_subset(two_ranks):
    found = two_ranks[0]["lightning overfitting"]
    assert found["sampler"] == [0, SIZE - 2 * BATCH, 2 * BATCH, 2 * BATCH]
    assert found["subset"] == [4 * BATCH, SIZE - 4 * BATCH, 0, 0]
    assert "overfit_batches" in found["callback"]


def test_the_callback_says_what_it_cannot_resume(two_ranks):
    expected = {
        "make_loader": "return a ShardLoader",
        "tokens": "use_distributed_sampler=False",
        "newer": "upgrade torchfedshard",
        "two loaders": "positions of 2 ShardLoaders",
        "no record": "mid-epoch without ShardCallback",
        "no callback after a step": "lightning.ShardCallback",
        "no callback after max_steps": "lightning.ShardCallback",
    }
    assert_messages(two_ranks[1]["lightning refusals"], expected)


@pytest.mark.parametrize("options", FABRIC, ids=lambda o: " ".join(filter(o.get, o)) or "plain")
def test_fabric_gives_the_batches_of_an_unbroken_run(two_ranks, options):
    for rank, report in enumerate(two_ranks):
        runs = report[f"fabric {list(options.values())}"]
        assert trained(runs) == unbroken(rank, epochs=range(SHORT_EPOCHS))


# Accelerate


def test_every_naive_way_into_accelerate_is_refused(two_ranks):
    for report in two_ranks:
        found = report["accelerate naive"]
        assert len(found) == 10
        assert_messages(found, dict.fromkeys(found, "integrations.accelerate.prepare"))
    assert two_ranks[0]["accelerate alone"] == ALL_ONCE


@pytest.mark.parametrize("source", ["shared", "tokens"])
def test_gradients_sync_at_the_last_batch_of_a_resumed_epoch(two_ranks, source):
    for rank, report in enumerate(two_ranks):
        batches, syncs = zip(*report[f"accelerate {source}"], strict=True)
        assert list(batches) == epoch_of(0, rank, source)
        assert [step for step, sync in enumerate(syncs, start=1) if sync] == [3, len(batches)]


def test_a_prepared_loader_advances_its_epoch_unless_one_is_named(two_ranks):
    for rank, report in enumerate(two_ranks):
        found = report["accelerate epochs"]
        assert found["passes"] == found["forever"] == unbroken(rank, epochs=range(2))
        assert found["named"] == epoch_of(1, rank)


def test_accelerate_evaluates_each_sample_once(two_ranks, three_ranks):
    for report in two_ranks + three_ranks:
        found = report["accelerate evaluations"]
        assert found["gathered"] == [list(range(size)) for size in range(1, 14)]
        assert (found["uneven"], found["partition"]) == ([SIZE + 1, 0, 0, 0], ALL_ONCE)


def test_prepare_keeps_the_loaders_device_unless_accelerate_places_the_batches(two_ranks):
    assert two_ranks[0]["accelerate devices"] == [["meta"] * 4] * 2


def test_prepare_tells_deepspeed_the_batch_size(two_ranks):
    assert two_ranks[0]["accelerate micro batch"] == [True, BATCH]


def test_prepare_refuses_what_would_be_wrong(two_ranks):
    expected = {
        "replica": "give it the data-parallel group=",
        "ulysses": "sp_size=2",
        "foreign": "leave this loader to accelerator.prepare",
        "split": "split_batches=True",
        "skip": "leave skip_first_batches out",
        "train": "train must be True or False",
    }
    assert_messages(two_ranks[1]["accelerate refusals"], expected)


# transformers


def test_the_trainer_resumes_with_accumulation_and_a_hugging_face_dataset(two_ranks):
    for rank, report in enumerate(two_ranks):
        runs = report["transformers accumulating"]
        assert trained(runs) == unbroken(rank, epochs=range(SHORT_EPOCHS))


def test_the_trainer_never_splits_a_silos_dataset(two_ranks):
    for report in two_ranks:
        assert report["transformers silos"]["audit"] == ALL_ONCE
        assert "evaluation set is a silo's own" in report["transformers silos"]["evaluation"]


def test_the_trainer_passes_any_option_to_the_sampler(two_ranks):
    read = joined(joined(report["transformers weights"]["batches"]) for report in two_ranks)
    assert (len(read), set(read)) == (SIZE // 2 + 1, set(range(1, SIZE, 2)))


def test_ranks_that_run_one_model_get_the_same_batches(two_ranks):
    for report in two_ranks:
        assert report["transformers one replica"]["batches"] == epoch_of(0, 0, num_ranks=1)


@pytest.mark.parametrize("source", ["shared", "partition"])
def test_the_trainer_resumes_on_more_ranks_with_as_many_samples_a_step(
    two_ranks, three_ranks, source
):
    name = f"transformers resizable {source}"
    read = joined(joined(report[name]["batches"][STEPS:]) for report in two_ranks)
    for rank, report in enumerate(three_ranks):
        batches = report[name]["batches"]
        assert joined(batches[-STEPS:]) == joined(epoch_of(2, rank, source, 3))
        read += joined(batches[:-STEPS])
    assert set(read) == set(range(SIZE))
    assert source == "partition" or len(read) == SIZE


@pytest.mark.parametrize("loader", ["ShardLoader", "make_loader"])
def test_a_trainer_gives_our_loaders_a_new_order_each_epoch(two_ranks, loader):
    for rank, report in enumerate(two_ranks):
        found = report[f"transformers {loader}"]
        assert found["batches"] == unbroken(rank, epochs=range(SHORT_EPOCHS))
        assert not any("read twice" in message for message in found["warnings"])


@pytest.mark.parametrize("loader", [f"DataLoader {BATCH}", "DataLoader 7"])
def test_a_trainer_with_a_plain_loader_is_warned_of_its_one_order(two_ranks, loader):
    messages = two_ranks[0][f"transformers {loader}"]["warnings"]
    assert sum("read twice" in message for message in messages) == 1


def test_the_trainer_refuses_what_would_be_wrong(two_ranks, three_ranks):
    expected = {
        "naive": "ShardTrainer",
        "naive with workers": "ShardTrainer",
        "both": "WithBoth overrides _get_train_sampler",
        "options": "sampler_options must be a dict",
        "uneven": "tail='uneven'",
        "growing": "epoch 1 has 4 batches",
        "strategy": "train_sampling_strategy must be one of",
        "split": "split_batches=True",
        "ulysses": "sp_size=2",
        "seed": "seed was 0 and is now 1",
        "batch": "keep the global batch size",
    }
    for report in two_ranks:
        assert_messages(report["transformers refusals"], expected)
    for report in three_ranks:
        assert "keep the global batch size" in report["transformers resized"]
        assert report["transformers anyway"] is None


def test_the_trainer_moves_batches_that_have_a_to_method(two_ranks):
    for report in two_ranks:
        assert report["transformers graphs"] == ["meta"] * STEPS


def test_the_trl_recipe_trains_each_client_on_new_rows_of_its_own(two_ranks):
    reports = [report["trl recipe"] for report in two_ranks]
    assert reports[0]["weights"] == reports[1]["weights"]
    assert reports[0]["is_the_average"]
    # A turn has two steps of one row on each rank. Both clients have a turn in both rounds.
    assert [[len(turn) for turn in report["turns"]] for report in reports] == [[2] * 4] * 2
    turns = [joined(ranks) for ranks in zip(*(report["turns"] for report in reports), strict=True)]
    by_client = [[turn for turn in turns if turn[0] in client] for client in TRL_CLIENTS]
    assert [sorted(joined(own)) for own in by_client] == TRL_CLIENTS


def test_under_trl_a_rank_reads_its_client_or_the_option_is_named(two_ranks):
    expected = {
        "shuffle_dataset": "under shuffle_dataset=True",
        "packing": "under packing=True",
        "weights": "weights in sampler_options",
        "set later": "under shuffle_dataset=True",
        "dropped": "turned its 16 rows into 15",
        "dropped, by position": "max_length",
    }
    for report, client in zip(two_ranks, TRL_CLIENTS, strict=True):
        assert sorted(report["trl partition"]) == client
        assert_messages(report["trl refusals"], expected)
    assert sorted(joined(report["trl shuffled"] for report in two_ranks)) == list(range(16))


def test_the_trainers_eval_loss_is_that_of_one_process(two_ranks, three_ranks):
    def loss(logit, label):
        return math.log(1 + math.exp(logit)) - logit * (label == 0)

    expected = {str(n): (loss(1, 0) + (n - 1) * loss(1, 1)) / n for n in (1, 5, 8, 10)}
    batches = [[loss(x, y) for x, y in part if y != -100] for part in (TOKENS[:4], TOKENS[4:])]
    expected["tokens"] = sum(sum(batch) / len(batch) for batch in batches) / 2
    for report in two_ranks + three_ranks:
        assert report["transformers losses"] == pytest.approx(expected, rel=1e-5)
