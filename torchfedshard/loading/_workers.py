"""Has a stock ``DataLoader`` run a ``Batcher`` in its workers, and pin the batches."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from torchfedshard.datasets._arrays.indices import Rows
from torchfedshard.loading._batcher import Batcher
from torchfedshard.loading._device import BatchToPin
from torchfedshard.loading._epochs import set_dataset_epoch

_PIN_OPTIONS = ("pin_memory", "pin_memory_device")
WORKER_OPTIONS = (
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class Task(NamedTuple):
    """One batch to read."""

    pass_key: int
    epoch: int | None
    """What the dataset's ``set_epoch`` was last given."""
    number: int
    """The batch's number in its pass. It comes back with the batch, because counting the calls of
    ``next`` would go wrong when one of them times out."""
    rows: Rows
    seed: int


class Workers:
    """Reads batches in workers. Persistent workers last as long as this object does.

    Args:
        loader: Has the dataset, and the options for workers and for pinning.
        batcher: Each worker builds one like it for every pass.
        epoch: What the dataset's ``set_epoch`` was last given.
        device: Where the caller will move the batches.
        only_pins: Start no workers: read in this process, and let torch pin the batches.
    """

    def __init__(
        self,
        loader: DataLoader[object],
        batcher: Batcher,
        epoch: int | None,
        device: torch.device | None,
        *,
        only_pins: bool,
    ) -> None:
        self._tasks, self._generator = _Tasks(), torch.Generator()
        self._processes: set[BaseProcess] = set()
        names = _PIN_OPTIONS if only_pins else WORKER_OPTIONS
        options = {name: getattr(loader, name) for name in names}
        options["worker_init_fn"] = _WorkerStart(options.get("worker_init_fn"))
        before_sending: Callable[[object], object] = _same
        if loader.pin_memory and device is not None and device.type == "cuda":
            before_sending = partial(BatchToPin, device=device)
        self._loader = DataLoader(
            _TaskRunner(loader.dataset, batcher.renewal(), epoch),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=before_sending,
            generator=self._generator,
            **options,
        )

    def read(self, tasks: Iterator[Task], pass_key: int) -> Iterator[tuple[int, object]]:
        """Start a pass, and return the number and the batch of each task."""
        self._tasks.upcoming = tasks
        self._generator.manual_seed(pass_key)  # Each worker's `get_worker_info().seed` follows.
        before = set(multiprocessing.active_children())
        # torch draws the workers' seeds on the default device, but our generator is on the CPU.
        # The context is entered only if needed, since it slows every torch call in forked workers.
        is_default_cpu = torch.get_default_device().type == "cpu"
        with nullcontext() if is_default_cpu else torch.device("cpu"):
            batches = iter(self._loader)
        self._processes |= set(multiprocessing.active_children()) - before
        return batches

    def are_alive(self) -> bool:
        """Return whether the persistent workers can read another pass."""
        return all(process.is_alive() for process in self._processes)


class _Tasks:
    """The sampler of the stock loader. That loader keeps it, so each pass puts its tasks in it."""

    upcoming: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.upcoming


class _TaskRunner(Dataset[tuple[int, object]]):
    """The dataset of the stock loader: its keys are tasks, and its samples are whole batches."""

    def __init__(
        self, dataset: object, new_batcher: Callable[[], Batcher], epoch: int | None
    ) -> None:
        self.dataset, self._epoch = dataset, epoch
        self._new_batcher = new_batcher
        self._latest: tuple[int, Batcher] | None = None

    def __getitem__(self, task: Task) -> tuple[int, object]:
        if self._latest is None or self._latest[0] != task.pass_key:
            # A persistent worker has its own copy of the dataset, which needs the new epoch too.
            if task.epoch is not None and task.epoch != self._epoch and get_worker_info():
                set_dataset_epoch(self.dataset, task.epoch, collectives=False)
                self._epoch = task.epoch
            self._latest = task.pass_key, self._new_batcher()
        return task.number, self._latest[1].read(task.rows, task.seed)


class _WorkerStart(NamedTuple):
    """Makes ``get_worker_info().dataset`` the user's dataset, and runs their ``worker_init_fn``."""

    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        info = get_worker_info()
        assert info is not None
        assert isinstance(info.dataset, _TaskRunner)
        object.__setattr__(info, "dataset", info.dataset.dataset)  # `info` is read-only.
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)


def _same(batch: object) -> object:
    return batch
