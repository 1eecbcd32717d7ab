"""ShardLoader(device=), and arrays that live on a device. Without a GPU, on the meta device."""

import gc
import importlib
import multiprocessing
import subprocess
import sys
from collections import OrderedDict, UserDict
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import Subset, TensorDataset

import torchfedshard as tfs

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
X = torch.arange(60.0).view(20, 3)


@pytest.fixture(params=["meta", CUDA])
def device(request):
    return request.param


def assert_on(device, tensors, expected):
    for tensor, wanted in zip(tensors, expected, strict=True):
        assert (tensor.device.type, tensor.shape) == (device, wanted.shape)
        assert tensor.is_meta or tensor.cpu().equal(wanted)


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    note: str


def nested(samples):
    x = torch.stack(samples)
    others = x[:1].expand(4, 3), x.to_sparse(), pack_sequence(samples), np.ones(2), ["a", "b"], 7
    return OrderedDict(deep=[(x, UserDict(x=x))], record=Record(x, "kept"), others=others)


def test_nested_batches_arrive_in_their_own_types(device):
    batch = next(iter(tfs.ShardLoader(X, 4, train=False, collate_fn=nested, device=device)))
    ((x, mapping),), record = batch["deep"], batch["record"]
    expanded, sparse, packed, array, *plain = batch["others"]
    assert (type(batch), type(mapping), record.note) == (OrderedDict, UserDict, "kept")
    assert_on(device, [x, mapping["x"], record.x, expanded], [X[:4]] * 3 + [X[[0] * 4]])
    assert (sparse.device.type, packed.data.device.type) == (device, device)
    assert packed.batch_sizes.is_cpu
    assert (type(array), plain) == (np.ndarray, [["a", "b"], 7])


def hard_to_pin(samples):
    x = torch.stack(samples)
    return {"x": x, "expanded": x[:1].expand(4, 3), "record": Record(x[:, :1].expand(4, 3), "kept")}


@pytest.mark.parametrize("pin_memory", [None, False])
def test_expanded_tensors_arrive_from_workers(device, pin_memory):
    options = {"num_workers": 1, "collate_fn": hard_to_pin, "pin_memory": pin_memory}
    batches = list(tfs.ShardLoader(X, 4, train=False, device=device, **options))
    for batch, x in zip(batches, X.split(4), strict=True):
        tensors = [batch["x"], batch["expanded"], batch["record"].x]
        assert_on(device, tensors, [x, x[[0] * 4], x[:, [0] * 3]])


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_any_dataset_arrives_and_resumes(device, workers):
    loader = tfs.ShardLoader(list(X), 6, train=False, device=device, **workers)
    assert_on(device, islice(loader, 2), X.split(6)[:2])
    loader.load_state_dict(loader.state_dict())
    assert_on(device, loader, X.split(6)[2:])
    assert_on(device, loader, X.split(6))


def test_a_foreign_sampler_and_the_cpu(device):
    batches = iter(tfs.ShardLoader(tfs.ArrayDataset(X), 2, sampler=[5, 0, 3, 1], device=device))
    assert len(batches) == 2
    assert_on(device, batches, [X[[5, 0]], X[[3, 1]]])
    assert_on("cpu", tfs.ShardLoader(tfs.ArrayDataset(X), 6, train=False, device="cpu"), X.split(6))


class FailsAtOne:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.zeros(index + 1 + 0 // (index - 1))


def test_an_error_that_was_read_ahead_waits_for_its_batch_and_workers_end(device):
    before = set(multiprocessing.active_children())
    batches = iter(tfs.ShardLoader(FailsAtOne(), 1, train=False, num_workers=1, device=device))
    assert next(batches).shape == (1, 1)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch.shape for batch in batches] == [(1, 3)]
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


def test_a_worker_outlives_the_last_batch_that_it_made_on_the_device(device):
    before = set(multiprocessing.active_children())
    worker = {"num_workers": 1, "multiprocessing_context": "spawn" if device == "cuda" else "fork"}
    dataset = tfs.TransformedDataset(X, partial(torch.ones_like, device=device))
    for batch in tfs.ShardLoader(dataset, 10, train=False, device=device, **worker):
        assert set(multiprocessing.active_children()) - before
        assert_on(device, [batch], [torch.ones(10, 3)])


@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"device": "same"}])
@pytest.mark.filterwarnings("error")
def test_arrays_on_the_device_are_gathered_there(device, options):
    options = {name: device if value == "same" else value for name, value in options.items()}
    seen, resident = [], X.to(device)

    def noted(batch):
        seen.append(batch.device.type)
        return batch

    transformed = tfs.ArrayDataset(resident, batch_transform=noted)
    seen.clear()  # If torchvision is imported, building the dataset has tried the transform once.
    for dataset in (
        tfs.ArrayDataset(resident),
        transformed,
        Subset(tfs.ArrayDataset(resident), range(-20, 0)),
    ):
        batches = list(tfs.ShardLoader(dataset, 6, train=False, **options))
        assert_on(device, batches, X.split(6))
        assert all(batch.untyped_storage().nbytes() == batch.nbytes for batch in batches)
    assert seen == [device] * 4
    padded = tfs.ShardLoader(tfs.PaddedDataset(dataset), 6, train=False, **options)
    assert_on(device, [x for x, _ in padded], X.split(6))


def test_a_bad_index_never_reaches_the_device(device):
    with pytest.raises(IndexError, match="index 20 is outside"):
        tfs.ArrayDataset(X.to(device))[[0, 20]]


@pytest.mark.parametrize("bad", [20, -21])
@pytest.mark.parametrize("batch_transform", [None, torch.clone])
def test_a_bad_index_on_the_fast_path_fails_its_own_batch(device, batch_transform, bad):
    arrays = tfs.ArrayDataset(X.to(device), batch_transform=batch_transform)
    loader = tfs.ShardLoader(Subset(arrays, [0, -1, 2, bad, 4, 5]), 2, train=False, device=device)
    assert "fast path" in repr(loader)
    batches = iter(loader)
    assert_on(device, [next(batches)], [X[[0, 19]]])
    with pytest.raises(IndexError, match=f"index {bad} is outside"):
        next(batches)
    assert_on(device, batches, [X[4:6]])  # After a failed assertion, a GPU would be unusable.


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"pin_memory": True}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        TensorDataset,
        lambda x: tfs.ArrayDataset((x,)),
        lambda x: tfs.ArrayDataset((x.T.contiguous().T,)),
        lambda x: Subset(TensorDataset(x), range(20)),
        lambda x: TensorDataset(x[:7]) + TensorDataset(x[7:]),
        lambda x: tfs.ArrayDataset((x[:7],)) + tfs.ArrayDataset((x[7:],)),
        lambda x: tfs.TransformedDataset(TensorDataset(x), torch.clone),
    ],
)
def test_the_default_device_leaves_rows_on_the_cpu_as_they_are(device, make, options):
    with torch.device(device):
        loader = tfs.ShardLoader(make(X), 6, **options)
        batches = [x for (x,) in loader]
    loader.sampler.set_epoch(0)
    assert_on("cpu", batches, X[list(loader.sampler)].split(6))


@pytest.mark.parametrize("make", [tfs.ShardLoader, tfs.make_loader])
def test_forked_workers_are_refused_for_arrays_on_a_device(device, make):
    arrays = tfs.ArrayDataset({"y": np.arange(20), "x": X.to(device)})
    for dataset in (arrays, Subset(arrays, [0, 1]), TensorDataset(X.to(device))):
        with pytest.raises(ValueError, match=f"arrays on {device}.*leave num_workers out"):
            make(dataset, 2, num_workers=1, multiprocessing_context="fork")
    assert make(arrays, 2, num_workers=1, multiprocessing_context="spawn").num_workers == 1


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("gpu", ValueError, "device must be a torch device.*'gpu'"),
        (1.5, TypeError, "device must be a torch device"),
        ("cuda:99", ValueError, r"device is cuda:99, but torch finds \d+ CUDA"),
    ],
)
def test_a_bad_device_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        tfs.ShardLoader(range(4), 2, device=given)


def keep_busy():
    """Queue some milliseconds of work, so that the host runs ahead of the GPU."""
    square = torch.ones(4096, 4096, device="cuda")
    return square @ square


@pytest.mark.cuda
@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("kind", ["arrays", "transform", "workers"])
def test_a_slow_step_reads_its_own_batch_in_bounded_memory(kind, own_stream):
    x = torch.arange(600, dtype=torch.int32)[:, None].repeat(1, 2**17)  # 300 MiB
    dataset = tfs.ArrayDataset(x, batch_transform=torch.clone if kind == "transform" else None)
    loader = tfs.ShardLoader(
        dataset, 4, train=False, device="cuda", num_workers=int(kind == "workers")
    )
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        keep_busy()
        torch.cuda.reset_peak_memory_stats()
        before, extremes = torch.cuda.memory_reserved(), []
        for batch in loader:
            keep_busy()
            extremes.append(torch.stack(batch.aminmax(dim=1)))
        assert torch.cat(extremes, dim=1).tolist() == [list(range(600))] * 2
    assert torch.cuda.max_memory_reserved() - before < x.nbytes * 0.75


@pytest.mark.cuda
def test_arrays_on_the_gpu_are_gathered_without_waiting_for_it():
    dataset = tfs.ArrayDataset(X.cuda())
    schedule = tfs.ClientSchedule(tfs.partition.iid(20, 4), 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(tfs.ShardLoader(dataset, 6, train=False, device="cuda"))
        batches += [x for x, _ in tfs.ShardLoader(tfs.PaddedDataset(dataset), 6, train=False)]
        steps = list(schedule.batches(0, dataset, 5))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_on("cuda", batches, X.split(6) * 2)
    assert steps[0].mask.is_cuda


@pytest.mark.cuda
def test_spawned_workers_read_arrays_on_the_gpu():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "device": "cuda"}
    loader = tfs.ShardLoader(tfs.ArrayDataset(X.cuda()), 6, train=False, **options)
    assert_on("cuda", loader, X.split(6))


def noise_like(batch):
    return torch.rand(batch.shape, device="cuda")


class OwnClassOnGpu:
    """Nothing about it tells the loader that it draws on a GPU."""

    def __init__(self, device="cuda"):
        self.x = X.to(device)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return torch.rand_like(self.x[index])


def draws_of(batches):
    return [tuple(batch.flatten().tolist()) for batch in batches]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "make",
    [
        lambda: tfs.ArrayDataset(X.cuda(), batch_transform=noise_like),
        lambda: tfs.ArrayDataset(X, batch_transform=noise_like),
        lambda: tfs.TransformedDataset(tfs.ArrayDataset(X.cuda()), noise_like),
        OwnClassOnGpu,
        pytest.param(lambda: OwnClassOnGpu("cuda:1"), marks=pytest.mark.cuda(2)),
    ],
)
def test_draws_on_a_gpu_are_seeded_for_each_batch_and_put_back(make):
    importlib.import_module("torchvision.transforms")  # A batch_transform then gets a trial call.
    before = torch.cuda.get_rng_state_all()
    dataset = make()

    def loader_of(rank):
        sampler = tfs.DistributedShardSampler(dataset, 2, rank)
        return tfs.ShardLoader(dataset, 2, sampler=sampler, seed=0)

    unbroken, of_other_rank = draws_of(loader_of(0)), draws_of(loader_of(1))
    assert len(set(unbroken + of_other_rank)) == 10
    assert all(map(torch.equal, before, torch.cuda.get_rng_state_all()))

    torch.cuda.manual_seed_all(1)
    stopped, resumed = loader_of(0), loader_of(0)
    first = draws_of(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert first + draws_of(resumed) == unbroken


@pytest.mark.cuda
def test_a_spawned_worker_draws_on_the_gpu_what_the_main_process_does():
    dataset = tfs.TransformedDataset(tfs.ArrayDataset(X.cuda()), torch.rand_like)
    worker = {"num_workers": 1, "multiprocessing_context": "spawn"}
    in_worker = draws_of(tfs.ShardLoader(dataset, 5, seed=0, device="cuda", **worker))
    assert in_worker == draws_of(tfs.ShardLoader(dataset, 5, seed=0))


@pytest.mark.cuda
def test_seeding_batches_does_not_shift_the_dropout_of_a_recurrent_layer():
    layer = torch.nn.LSTM(3, 8, num_layers=2, dropout=0.5).cuda()

    def outputs(batches):
        torch.cuda.manual_seed(0)
        return torch.stack([layer(batch.cuda())[0] for batch in batches])

    dataset = tfs.TransformedDataset(X, torch.clone)
    ours = outputs(tfs.ShardLoader(dataset, 5, train=False))
    torch.testing.assert_close(ours, outputs(X.split(5)))


@pytest.mark.cuda
def test_a_draw_on_a_gpu_is_noticed_even_if_it_seldom_changes_a_sample(tmp_path):
    dataset = tfs.TransformedDataset(X.cuda(), lambda x: x + (noise_like(x) < 1e-9))
    with pytest.raises(ValueError, match="draws random numbers"):
        tfs.exchange_samples(dataset, [0] * 20, store=tmp_path)


ONLY_ON_GPU_1 = """
import sys
import torch
import torchfedshard as tfs

x = torch.arange(60.0).view(20, 3)
loaders = {
    "worker": tfs.ShardLoader(list(x), 6, train=False, device="cuda:1", num_workers=1),
    "arrays": tfs.ShardLoader(tfs.ArrayDataset(x), 6, train=False, device="cuda:1"),
}
assert torch.cat(list(loaders[sys.argv[1]])).cpu().equal(x)
assert torch.cuda.current_device() == 0
print([torch._C._cuda_hasPrimaryContext(gpu) for gpu in (0, 1)])
"""


@pytest.mark.cuda(2)
@pytest.mark.parametrize("kind", ["worker", "arrays"])
def test_without_set_device_only_the_loaders_gpu_gets_a_context(kind):
    command = [sys.executable, "-c", ONLY_ON_GPU_1, kind]  # This process has contexts already.
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.stdout.strip() == "[False, True]", job.stderr


@pytest.mark.cuda(2)
@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
def test_batches_arrive_on_a_gpu_that_is_not_the_current_one(home):
    batches = list(tfs.ShardLoader(tfs.ArrayDataset(X.to(home)), 6, train=False, device="cuda:1"))
    assert {batch.device.index for batch in batches} == {1}
    assert_on("cuda", batches, X.split(6))
