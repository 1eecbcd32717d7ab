"""Has a stock ``DataLoader`` run a ``Batcher`` in its workers, and pin the batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from torchfedshard.datasets._arrays.indices import Rows
from torchfedshard.loading._batcher import Batcher
from torchfedshard.loading._collate import Collate
from torchfedshard.loading._epochs import set_dataset_epoch

WORKER_OPTIONS = (
    *("in_order", "multiprocessing_context", "num_workers", "persistent_workers", "pin_memory"),
    *("pin_memory_device", "prefetch_factor", "timeout", "worker_init_fn"),
)


class Task(NamedTuple):
    """One batch to read. It comes back with its ``number``, since a timeout loses none."""

    pass_key: int
    epoch: int | None
    """What the dataset's ``set_epoch`` was last given."""
    number: int
    rows: Rows
    seed: int


class Workers:
    """Reads as ``loader``'s options say. Persistent workers last as long as this does."""

    def __init__(
        self, loader: DataLoader[Any], collate: Collate, epoch: int | None, *, only_pins: bool
    ) -> None:
        self._tasks, self._generator = _Tasks(), torch.Generator()
        dataset: Any = _TaskDataset(loader.dataset, _Worker(collate, epoch))
        names = ("pin_memory", "pin_memory_device") if only_pins else WORKER_OPTIONS
        options = {name: getattr(loader, name) for name in names}
        self._loader = DataLoader(
            dataset,
            None,
            sampler=self._tasks,
            collate_fn=_same,
            generator=self._generator,
            **options,
        )

    def read(self, tasks: Iterator[Task], pass_key: int) -> Iterator[tuple[int, Any]]:
        self._tasks.upcoming = tasks
        self._generator.manual_seed(pass_key)  # From which the workers get their `seed`.
        return iter(self._loader)


class _Tasks:
    """Persistent workers keep one sampler, so each pass puts its tasks in here."""

    upcoming: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.upcoming


class _Worker:
    def __init__(self, collate: Collate, epoch: int | None) -> None:
        self._collate, self._epoch = collate, epoch
        self._latest: tuple[int, Batcher] | None = None

    def run(self, dataset: Any, task: Task) -> tuple[int, Any]:
        if self._latest is None or self._latest[0] != task.pass_key:
            if task.epoch not in (None, self._epoch) and get_worker_info() is not None:
                assert task.epoch is not None
                set_dataset_epoch(dataset, task.epoch, collectives=False)
                self._epoch = task.epoch
            self._latest = task.pass_key, Batcher(dataset, self._collate)
        return task.number, self._latest[1].read(task.rows, task.seed)


class _TaskDataset:
    """Runs tasks, and is otherwise the dataset: users find it as ``get_worker_info().dataset``."""

    __slots__ = ("__dataset", "__worker")

    def __init__(self, dataset: Any, worker: _Worker) -> None:
        object.__setattr__(self, "_TaskDataset__dataset", dataset)
        object.__setattr__(self, "_TaskDataset__worker", worker)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Task):
            return self.__worker.run(self.__dataset, index)
        return self.__dataset[index]

    def __len__(self) -> int:
        return len(self.__dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__dataset, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__dataset, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _TaskDataset, (self.__dataset, self.__worker)


def _same(batch: Any) -> Any:
    return batch
