"""Keeps track of the silo datasets in this process: which exist, and when they are read.

A user's class or transform can reach a silo's dataset through a closure, a global variable or a
store that it opens late, and no search finds all of those. So each silo dataset reports here when
it is opened or read. Callers compare these counts before and after they run the user's code.
"""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._reading.description import describe
from torchfedshard.datasets._reading.readers import is_users_class


class _ReadsOfThread(threading.local):
    count = 0


@dataclass
class _PrivateUses:
    """Counted over all threads, because a user's class may read on a thread of its own."""

    opened: int = 0
    read: int = 0


_has_private_rows: WeakKeyDictionary[MapDataset[object], bool] = WeakKeyDictionary()
_reads, _private_uses = _ReadsOfThread(), _PrivateUses()


def note_opened(dataset: MapDataset[object], has_private_rows: bool) -> None:
    _has_private_rows[dataset] = has_private_rows
    _private_uses.opened += has_private_rows


def note_read(private: Array | None, rows: int | IntArray) -> None:
    """Count one read of a silo's dataset. ``private`` is ``None`` if no row is private."""
    _reads.count += 1
    # np.any would take longer than the read of a single sample.
    if private is not None and (private[rows] if isinstance(rows, int) else private[rows].any()):
        _private_uses.read += 1


def num_reads() -> int:
    """Return how often this thread has read a silo's dataset."""
    return _reads.count


def num_private_reads() -> int:
    return _private_uses.read


def num_private_opened() -> int:
    """Return how many silo datasets with private rows this process has made or opened."""
    return _private_uses.opened


def private_rows_exist() -> bool:
    return _exists(lambda dataset: _has_private_rows[dataset])


def may_hide_silo_dataset(dataset: MapDataset[object]) -> bool:
    """Whether ``dataset`` runs the user's code, and a silo's dataset of the same length exists."""
    if not _has_private_rows:
        return False
    description = describe(dataset)
    has_transform = any(wrapper.runs_users_code for wrapper in description.wrappers) or any(
        getattr(leaf.dataset, "batch_transform", None) for leaf in description.leaves
    )
    if not has_transform and not any(is_users_class(leaf.dataset) for leaf in description.leaves):
        return False
    return _exists(lambda other: len(other) == len(dataset))


def split_error(problem: str, world_size: int) -> ValueError:
    """Return the error for a dataset that may be a rank's own, and would be split by default."""
    return ValueError(
        f"dataset {problem}, but would be split among {world_size} ranks. If it is this rank's "
        "own, keep the silo's dataset in an attribute of your class, or pass "
        "sampler=DistributedShardSampler(dataset, local_sizes=result.sizes); if all ranks have the "
        f"same samples, pass num_replicas={world_size}"
    )


def _exists(matches: Callable[[MapDataset[object]], bool]) -> bool:
    if not any(map(matches, list(_has_private_rows))):
        return False
    gc.collect()  # A dataset that the user has dropped may still be in a cycle of references.
    return any(map(matches, list(_has_private_rows)))
