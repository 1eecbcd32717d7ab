"""How many threads a kernel is given. test_native.py checks that they run."""

import pytest
from torch.utils.data import DataLoader

import torchfedshard as tfs
from torchfedshard import _native


def threads_given(**options):
    counts, kernel = [], _native.group_dense

    def recording(labels, threads):
        counts.append(threads)
        return kernel(labels, threads)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "group_dense", recording)
        tfs.ClusterIndex([1], **options)
    (count,) = counts
    return count


def test_the_argument_comes_before_the_variable(monkeypatch):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "7")
    assert (threads_given(), threads_given(num_threads=5)) == (7, 5)
    assert threads_given(num_threads=10**9) == 1024


def test_settings_are_checked(monkeypatch):
    with pytest.raises(ValueError, match="num_threads"):
        tfs.ClusterIndex([1], num_threads=0)
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="TORCHFEDSHARD_NUM_THREADS"):
        tfs.ClusterIndex([1])


def test_a_worker_uses_one_thread_unless_asked(monkeypatch):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "7")
    loader = DataLoader(
        [{}, {"num_threads": 5}],
        collate_fn=lambda batch: threads_given(**batch[0]),
        num_workers=1,
        multiprocessing_context="fork",
    )
    assert list(loader) == [1, 5]
