"""Moves a rank from epoch to epoch, and fetches the next epoch's arrivals meanwhile."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._distributed.communicator import Communicator, LostContactError
from torchfedshard.partition._partition import Partition
from torchfedshard.silo._reshuffling.agreement import Setup
from torchfedshard.silo._reshuffling.arrivals import START, EncodedArrivals, RowArrivals
from torchfedshard.silo._reshuffling.owners import Moves
from torchfedshard.silo._storage.sinks import EncodedSink, RowSink, check_complete
from torchfedshard.silo._transport.channel import Channel, Stream

_CHUNK_BYTES = 2**22
_T = TypeVar("_T")


class Epoch(NamedTuple):
    number: int
    partition: Partition
    table: IntArray
    """Where this rank finds its samples; see ``arrivals``."""


class _Fetch(NamedTuple):
    epoch: Epoch
    """The epoch to fetch. Its table does not list the new arrivals yet."""
    moves: Moves
    streams: dict[int, Stream]


class Epochs:
    """Holds a rank's current epoch, and fetches the next one on a background thread.

    The caller's thread and the background thread never use the communicator at the same time.
    """

    def __init__(
        self,
        communicator: Communicator,
        setup: Setup,
        arrivals: RowArrivals | EncodedArrivals,
        reads_in_background: bool,
    ) -> None:
        self._communicator, self._setup, self._arrivals = communicator, setup, arrivals
        self._reads_in_background = reads_in_background
        self._next: Future[Epoch] | None = None
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self.current = self._without_arrivals(0, setup.reshuffle(0))

    def move_to(self, number: int) -> None:
        """Switch to epoch ``number``. It is a collective. If it raises, the epoch is unchanged."""
        self.wait()
        upcoming, self._next = self._next, None
        if upcoming is not None and isinstance(error := upcoming.exception(), LostContactError):
            raise error
        self._agree(f"moves to epoch {number}")
        if upcoming is not None and number == self.current.number + 1:
            self.current = upcoming.result()
        else:
            self.current = self._fetch(number, partial(self._plan, number))

    def compact(self) -> None:
        """Close the gaps in the file. It is a collective. An error may damage the arrivals."""
        if isinstance(self._arrivals, EncodedArrivals):
            with self._communicator.together():
                self._arrivals.compact(self.current.table)

    def prefetch(self) -> None:
        """Start to fetch the next epoch. Any error is raised when that epoch is asked for."""
        if self._next is not None:
            return
        number = self.current.number + 1
        plan: Callable[[], _Fetch] = partial(self._plan, number)
        if not self._reads_in_background:
            # The samples are read now, on this thread. In the background, the user's code could
            # draw from a global generator, or hold a lock while a worker forks.
            read: Future[_Fetch] = Future()
            _run_into(read, partial(self._plan_and_read, number))
            plan = read.result
        self._next = Future()
        work = self._next, partial(self._fetch, number, plan)
        # The thread is a daemon. Otherwise Python would wait for it to end before running the exit
        # handler that stops it.
        self._thread = threading.Thread(target=_run_into, args=work, name="reshuffle", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait for the background work."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def stop(self) -> None:
        """End the background work, on the other ranks too.

        A thread that is still inside gloo when Python exits would abort the process.
        """
        self._is_stopped = True
        self.wait()
        self._next = None

    def _agree(self, action: str) -> None:
        actions = self._communicator.gather(action)
        for rank, other in enumerate(actions):
            if other != actions[0]:
                raise ValueError(
                    f"ReshuffledDataset {actions[0]} on rank 0, but {other} on rank {rank}; every "
                    "rank must read the same epochs in the same order"
                )

    def _without_arrivals(self, number: int, partition: Partition) -> Epoch:
        numbers = partition[self._communicator.rank]
        positions = self._setup.owners.position_of(numbers)
        table = np.column_stack([numbers, positions, np.zeros_like(numbers)])
        return Epoch(number, partition, table)

    def _plan(self, number: int) -> _Fetch:
        owners, rank, old = self._setup.owners, self._communicator.rank, self.current
        new = self._without_arrivals(number, self._setup.reshuffle(number))
        moves = owners.moves(old.partition, new.partition, rank)
        is_same = old.partition[rank] == new.partition[rank]
        np.copyto(new.table, old.table, where=is_same[:, None])
        new.table[moves.staying] = old.table[moves.stayed_at]
        receivers = np.flatnonzero(owners.silos != owners.silos[rank]).tolist()
        streams = self._arrivals.streams({to: moves.outgoing[to] for to in receivers})
        return _Fetch(new, moves, streams)

    def _plan_and_read(self, number: int) -> _Fetch:
        plan = self._plan(number)
        return plan._replace(streams={to: list(stream) for to, stream in plan.streams.items()})

    def _fetch(self, number: int, make_plan: Callable[[], _Fetch]) -> Epoch:
        """Transfer the samples of epoch ``number``, and return that epoch. A collective."""
        communicator = self._communicator
        self._agree(f"fetches epoch {number}")
        with communicator.together():
            epoch, moves, streams = make_plan()
            counts = [len(places) for places in moves.incoming]
            sinks: Sequence[EncodedSink | RowSink] = self._arrivals.sinks(
                self.current.table, counts
            )
        Channel(communicator, _CHUNK_BYTES).send(
            {receiver: self._until_stopped(stream) for receiver, stream in streams.items()},
            {sender: sinks[sender] for sender in streams},  # These are the ranks of other silos.
        )
        with communicator.together():
            check_complete(zip(range(communicator.size), sinks, counts, strict=True))
            for places, sink in zip(moves.incoming, sinks, strict=True):
                epoch.table[places, START:] = sink.extents()
        return epoch

    def _until_stopped(self, stream: Iterable[_T]) -> Iterator[_T]:
        for piece in stream:
            if self._is_stopped:
                raise RuntimeError("ReshuffledDataset was closed, or its process is ending")
            yield piece


def _run_into(future: "Future[_T]", work: Callable[[], _T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
