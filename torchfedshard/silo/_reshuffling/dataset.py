"""``ReshuffledDataset``, and how our loaders read it."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, as_positive
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray, read_only
from torchfedshard._core.files import PathLike, as_path, make_private_folder
from torchfedshard._core.temporary import Temporary
from torchfedshard._core.types import MapDataset, Mask
from torchfedshard._distributed.communicator import Communicator, SideCommunicator
from torchfedshard._distributed.ranks import Group
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._arrays.forms import Fields
from torchfedshard.datasets._arrays.indices import Rows, outside_error, rows_within
from torchfedshard.datasets._arrays.tree import Batch, named_columns
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks, Need
from torchfedshard.datasets._reading.rank_local import LocalData, local_data
from torchfedshard.datasets._reading.readers import Reader, reads
from torchfedshard.datasets._reading.silo_watch import note_opened, note_read
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.silo._reshuffling.agreement import agree_on_setup
from torchfedshard.silo._reshuffling.arrivals import (
    LENGTH,
    NUMBER,
    START,
    EncodedArrivals,
    RowArrivals,
)
from torchfedshard.silo._reshuffling.epochs import Epochs


class ReshuffledDataset(Dataset[Any]):
    """This rank's samples, of which a fraction changes ranks every epoch, with no shared storage.

    In each epoch, a rank holds the samples that ``Reshuffle`` would give it if the ranks' datasets
    were concatenated, in the same order. The next epoch's arrivals travel in the background.
    Building the dataset is a collective, and so is changing its epoch. Our sampler and loaders set
    its epoch for you.

    Raw samples leave their rank, unencrypted. ``dataset`` is never changed.

    Args:
        dataset: This rank's own map-style dataset. Its samples may be anything that
            ``exchange_samples`` can send. A random transform is refused: wrap the result in
            ``TransformedDataset`` instead.
        fraction: The fraction of its samples that a rank gives up before each epoch, from 0 to 1.
        silo: A number for the storage that this rank reads, such as its node. Ranks with the same
            number must pass the same dataset. They split it in consecutive blocks, and read each
            other's samples directly instead of sending them. By default, each rank is a silo.
        private: A boolean mask over ``dataset``, of the samples that never leave their rank. All
            ranks learn it. Samples that were private in an earlier exchange stay private.
        store: The folder for arrivals, which ranks may share; by default a temporary one. A later
            job never reuses its files, because it could not tell whether the senders' data has
            changed.
        seed: Picks the samples that move. It must be the same on all ranks.
        group: The ranks that take part; by default all. Samples travel on a new gloo group.
        timeout: The seconds to wait for a rank that neither answers nor dies.

    Raises:
        ValueError: An argument is wrong on any rank, the ranks disagree or number their classes
            differently, or reading a sample is random.
        RuntimeError: The ranks cannot connect; ``GLOO_SOCKET_IFNAME`` chooses the interface.

    Examples:
        >>> # Under torchrun, each rank passes its own data.
        >>> data = ReshuffledDataset(["ant", "bee", "cat"], 1.0)
        >>> data.set_epoch(1)
        >>> sorted(data), data.origin[:, 0].tolist()
        (['ant', 'bee', 'cat'], [0, 0, 0])
        >>> data.close()
    """

    def __init__(
        self,
        dataset: MapDataset[object],
        fraction: float,
        *,
        silo: int | None = None,
        private: Mask | None = None,
        store: PathLike | None = None,
        seed: int = 0,
        group: Group = None,
        timeout: float = 1800,
    ) -> None:
        caller = Communicator(group, "ReshuffledDataset")
        with caller.together():
            seconds = as_positive(timeout, "timeout")
            path = as_path(tempfile.gettempdir() if store is None else store, "store").absolute()
        setup = agree_on_setup(caller, dataset, fraction, silo, private, seed)
        self._owners, self._private, self._digest = setup.owners, setup.private, setup.digest
        self._source, self._rank, self._process = dataset, caller.rank, os.getpid()
        self._global_ranks = np.array(caller.gather(caller.global_rank))
        arrays = dataset if setup.has_rows and isinstance(dataset, ArrayDataset) else None
        columns = [] if arrays is None else [each for _, each in named_columns(arrays.data, "")]
        self._tensors = [column for column in columns if isinstance(column, torch.Tensor)]

        with ExitStack() as resources:
            with caller.together():
                folder = _new_folder(path, resources)
                self._arrivals = (
                    EncodedArrivals(dataset, folder, is_declared=private is not None)
                    if arrays is None
                    else RowArrivals(arrays, folder)
                )
                # The table's last row holds the epoch, or -1 once the dataset is closed.
                self._shared = torch.zeros(len(self) + 1, 3, dtype=torch.int64, device="cpu")
                self._table: IntArray = self._shared.share_memory_().numpy()
            resources.callback(self._table[-1].fill, -1)
            communicator = SideCommunicator(caller, seconds)
            resources.callback(communicator.close)
            is_plain = setup.has_rows and all(tensor.is_cpu for tensor in self._tensors)
            self._epochs: Epochs | None = Epochs(communicator, setup, self._arrivals, is_plain)
            resources.callback(self._epochs.stop)
            self._publish(self._epochs)
            self._close = weakref.finalize(self, _close_in, self._process, resources.pop_all())
        self._has_private = bool(self.private.any())
        note_opened(self, self._has_private)

    @property
    def epoch(self) -> int:
        """The epoch whose samples the dataset holds now."""
        self._check_open()
        return int(self._table[-1, 0])

    @property
    def origin(self) -> IntArray:
        """For each sample, its owner's global rank and its position in that rank's dataset."""
        numbers = self._table[:-1, NUMBER]
        owners = self._global_ranks[self._owners.rank_at(numbers)]
        return read_only(np.column_stack([owners, self._owners.position_of(numbers)]))

    @property
    def private(self) -> Array:
        """The mask of this dataset's samples that never leave this rank."""
        return read_only(self._private[self._table[:-1, NUMBER]])

    @property
    def sizes(self) -> IntArray:
        """The length of the dataset on each rank of the group. It never changes."""
        return read_only(self._owners.sizes.copy())

    def set_epoch(self, epoch: int) -> None:
        """Switch to the samples of ``epoch``, and start to fetch the next epoch's. A collective.

        An iterator that is still reading another epoch raises an error at its next step.

        Args:
            epoch: From 0, and the same on all ranks.

        Raises:
            ValueError: The ranks ask for different epochs.
            TypeError: A sample cannot travel.
            RuntimeError: Reading a sample failed on any rank, or a rank is lost.
            OSError: A store cannot be written.
        """
        epoch, current = as_int(epoch, "epoch"), self.epoch
        if self._epochs is None or os.getpid() != self._process:
            raise ValueError("only the process that built a ReshuffledDataset can set its epoch")
        if epoch != current:
            self._epochs.move_to(epoch)
            try:
                self._epochs.compact()
            except BaseException:
                self.close()
                raise
            self._publish(self._epochs)
        self._epochs.prefetch()

    def close(self) -> None:
        """End the background work, and free the store. It also happens when the process ends."""
        if self._epochs is not None:
            self._close()
            self._epochs = None

    def __len__(self) -> int:
        return int(self._owners.sizes[self._rank])

    def __getitem__(self, index: int) -> Any:
        self._check_open()
        index, size = as_int(index, "index", minimum=-MAX_INDEX), len(self._table) - 1
        if not -size <= index < size:
            raise outside_error(np.array([index]), size)
        number, start, length = self._table[index % size].tolist()
        note_read(self._private if self._has_private else None, number)
        return self._arrivals.read(start, length)

    def __iter__(self) -> Iterator[Any]:
        # Python's default iteration would stop silently at an IndexError inside the source.
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        state = "closed" if self._table[-1, 0] < 0 else f"epoch {self.epoch}"
        return f"ReshuffledDataset({len(self):,} samples, {state})"

    def __getstate__(self) -> dict[str, object]:
        # Spawning a worker moves tensors to shared memory and frees their old memory. So wait until
        # the background thread has finished reading them.
        if self._epochs is not None and not all(tensor.is_shared() for tensor in self._tensors):
            self._epochs.wait()
        return vars(self) | {"_epochs": None, "_close": None, "_table": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _table=state["_shared"].numpy())
        if not self._shared.is_shared():  # Only a worker's copy sees the epoch change.
            self._table[-1] = -1

    def _check_open(self) -> None:
        if self._table[-1, 0] < 0:
            raise ValueError(
                "this ReshuffledDataset is closed, or is a copy that cannot follow the original; "
                "build a new one"
            )

    def _publish(self, epochs: Epochs) -> None:
        self._table[:-1], self._table[-1] = epochs.current.table, epochs.current.number

    def _rows(self, indices: Rows) -> IntArray:
        """Return these places' rows of the table, and record that they are read."""
        self._check_open()
        rows = self._table[:-1].take(rows_within(indices, len(self)), axis=0)
        note_read(self._private if self._has_private else None, rows[:, NUMBER])
        return rows


@reads(ReshuffledDataset)
class _ReshuffledReader(Reader):
    in_arrays = True
    dataset: ReshuffledDataset

    def samples(self, rows: Rows) -> list[object]:
        return self.dataset._arrivals.read_many(self.dataset._rows(rows)) if len(rows) else []

    def batch(self, rows: Rows) -> Batch | None:
        arrivals = self.dataset._arrivals
        if not isinstance(arrivals, RowArrivals) or len(rows) == 0:
            return None
        return arrivals.read_batch(self.dataset._rows(rows))

    def form(self) -> Fields | None:
        return reader_of(self.dataset._source).form()

    def draws(self) -> bool:
        return reader_of(self.dataset._source).draws()

    def blocks(self) -> Blocks | None:
        """Return the blocks of the samples that the dataset holds in this epoch."""
        if (of_source := reader_of(self.dataset._source).blocks()) is None:
            return None
        table = self.dataset._table[:-1]
        is_own = table[:, LENGTH] == 0
        # An arrival is quick to read from anywhere. It counts as part of the block that its index
        # had in epoch 0, so the blocks keep about their sizes.
        first = self.dataset._owners.firsts[self.dataset._rank]
        rows = np.where(is_own, table[:, START], first + np.arange(len(table)))
        return of_source.at(rows)._replace(identity="")

    def block_finder(self) -> FindBlocks | None:
        if (find := reader_of(self.dataset._source).block_finder()) is None:
            return None

        def find_own(rows: IntArray) -> list[Need]:
            table = self.dataset._table[rows_within(rows, len(self.dataset))]
            return find(table[table[:, LENGTH] == 0, START])

        return find_own


@local_data.register(ReshuffledDataset)
def _local_data(dataset: ReshuffledDataset) -> LocalData:
    epoch = partial(getattr, dataset, "epoch")
    return LocalData(dataset.sizes, dataset._rank, dataset._digest, dataset.set_epoch, epoch)


def _new_folder(store: Path, resources: ExitStack) -> Path:
    """Return a folder of this rank's own within ``store``, which many ranks and jobs may share."""
    if store.exists() and not store.is_dir():
        raise ValueError(f"store={str(store)!r} is a file; pass a folder")
    make_private_folder(store)
    temporary = Temporary.within(store)
    resources.callback(temporary.close)
    temporary.path.mkdir(0o700)
    return temporary.path


def _close_in(process: int, resources: ExitStack) -> None:
    if os.getpid() == process:  # A forked worker has the finalizer too.
        resources.close()
