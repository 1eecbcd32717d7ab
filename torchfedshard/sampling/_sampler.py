"""The sampler: gives each rank its indices, epoch by epoch."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import asdict
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._distributed.communicator import Communicator, describe_disagreement
from torchfedshard._distributed.ranks import confirm_ranks, discover_ranks, has_process_group
from torchfedshard.partition._partition import Partition, as_partition
from torchfedshard.sampling._epoch import Block, EpochPlan
from torchfedshard.sampling._iterator import IndexIterator
from torchfedshard.sampling._options import checked_options
from torchfedshard.sampling._source import (
    Source,
    as_local_sizes,
    declared_local_sizes,
    local_source,
    partition_source,
    shared_source,
)
from torchfedshard.sampling._state import Settings, check_settings, read_point, write_state
from torchfedshard.sampling._tracker import EpochTracker, ResumePoint


class DistributedShardSampler(DistributedSampler[int]):
    """Yields this rank's sample indices, for ``DataLoader(sampler=...)``.

    The first six arguments are those of torch's ``DistributedSampler``. Call :meth:`set_epoch`
    before each epoch. Construction never communicates with other ranks.

    Args:
        dataset: Anything with a length, or the number of samples.
        num_replicas: How many ranks; else from the process group, else ``WORLD_SIZE``, else 1.
        rank: This rank; else from the process group, else ``RANK``, else 0.
        shuffle: Read in a new random order each epoch.
        seed: Any integer of up to 64 bits, the same on all ranks.
        drop_last: The same as ``tail="drop"``.
        partition: Each rank reads its own clients of this partition. A function from the epoch to
            a partition gives a fresh one every epoch.
        local_sizes: The length of each rank's dataset, when each rank has one of its own.
        balance: One label a sample. Every label that a rank's source has is drawn equally often.
        max_repeats: With ``balance``, how often one sample may be drawn; ``None`` for no limit.
        tail: What ranks with fewer samples do. ``"repeat"`` (the default) wraps round; ``"drop"``
            stops all with the shortest; ``"pad"`` yields placeholders, which are indices of at
            least ``len(dataset)``; ``"uneven"`` ends early.
        num_samples: Keep at most this many indices a rank; ``None`` or 0 keeps all.
        num_padded: Add this many placeholders before shuffling, as MindRecord does.
        layout: Whether ranks take turns (``"stride"``, the default) or runs (``"block"``).
        offset: MindRecord's offset: uneven blocks, of which the longer begin at this rank.
        order: ``"native"`` needs constant memory. ``"torch"`` and ``"mindspore"`` reproduce those
            libraries' shuffles.

    Example:
        >>> [list(DistributedShardSampler(5, 2, rank, shuffle=False)) for rank in range(2)]
        [[0, 2, 4], [1, 3, 0]]
        >>> shards = Partition.from_indices([[0, 1, 2], [3, 4]])
        >>> sorted(DistributedShardSampler(5, 2, 1, partition=shards, tail="uneven"))
        [3, 4]
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        partition: Partition | Callable[[int], Partition] | None = None,
        local_sizes: Sequence[int] | Array | None = None,
        balance: Labels | None = None,
        max_repeats: int | None = 50,
        tail: Literal["repeat", "drop", "pad", "uneven"] | None = None,
        num_samples: int | None = None,
        num_padded: int = 0,
        layout: Literal["stride", "block"] | None = None,
        offset: int | None = None,
        order: Literal["native", "torch", "mindspore"] = "native",
    ) -> None:
        # The base class's constructor is skipped: it needs a process group and a sized dataset.
        self._ranks = discover_ranks(num_replicas, rank)
        if partition is None and local_sizes is None:
            local_sizes = declared_local_sizes(dataset, self._ranks)
        self._options = checked_options(
            world_size=self._ranks.world_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            partition=partition,
            local_sizes=local_sizes,
            balance=balance,
            max_repeats=max_repeats,
            tail=tail,
            num_samples=num_samples,
            num_padded=num_padded,
            layout=layout,
            offset=offset,
            order=order,
        )
        self.dataset = dataset
        self._size = _length_of(dataset)
        self._partition = partition
        self._local_sizes = (
            None if local_sizes is None else as_local_sizes(local_sizes, self._size, self._ranks)
        )
        self._balance_codes = None if balance is None else _balance_codes(balance, self._size)
        self._tracker = EpochTracker()
        self._warned = False
        self._planned_epoch, self._latest_plan = 0, self._make_plan(0)

    # The base class keeps these in plain attributes, where a write would go unnoticed.
    num_replicas: Any = property(lambda self: self._ranks.world_size, doc="How many ranks.")
    rank: Any = property(lambda self: self._ranks.rank, doc="This rank.")
    shuffle: Any = property(lambda self: self._options.shuffle, doc="Whether epochs are shuffled.")
    seed: Any = property(lambda self: self._options.seed, doc="The seed, in [0, 2**64).")
    drop_last: Any = property(lambda self: self.tail == "drop", doc="Whether the tail is dropped.")
    num_samples: Any = property(len, doc="How many indices a whole epoch yields on this rank.")
    total_size: Any = property(
        lambda self: self._plan(self.epoch).lengths().longest * self.num_replicas,
        doc="The longest rank's epoch times the number of ranks.",
    )
    epoch: Any = property(
        lambda self: self._tracker.next_point().epoch,
        lambda self, epoch: self.set_epoch(epoch),
        doc="The epoch that the next pass reads.",
    )

    @property
    def tail(self) -> str:
        """The tail rule in force."""
        return self._options.tail

    @property
    def clients(self) -> IntArray | None:
        """The clients that this rank reads, ascending; ``None`` without a partition."""
        return self._plan(self.epoch).source.clients

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next pass. Iterating never advances it."""
        self._tracker.set_epoch(as_int(epoch, "epoch"))

    def __len__(self) -> int:
        return self._plan(self.epoch).lengths().total

    def __iter__(self) -> Iterator[int]:
        # Nothing happens before the first `next`: loaders make iterators that they never use.
        counter = np.zeros(1, dtype=np.int64)
        iterator = IndexIterator(self._blocks(counter), counter)
        iterator.tracker = self._tracker
        return iterator

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return a small dict of plain values, equal on all ranks that have taken equal steps.

        Args:
            consumed: How many indices of the current iterator the training loop has finished.
                Pass it when workers read ahead. By default, as many as were yielded.

        Example:
            >>> sampler = DistributedShardSampler(6, 1, 0, shuffle=False)
            >>> next(iter(sampler))
            0
            >>> resumed = DistributedShardSampler(6, 2, 0, shuffle=False)
            >>> resumed.load_state_dict(sampler.state_dict())
            >>> list(resumed)
            [1, 3, 5]
        """
        point = self._point_after(None if consumed is None else as_int(consumed, "consumed"))
        return write_state(point, self._ranks.world_size, self._settings(point.epoch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of the saved epoch.

        A finished epoch rolls on to the next, unless :meth:`set_epoch` names the saved one. A later
        epoch from :meth:`set_epoch` wins over the state; an earlier one does not.

        Raises:
            ValueError: The state is from other settings, or cannot be split among these ranks.
        """
        point = read_point(state)
        position = 0 if self._tracker.overrides(point) else point.position
        check_settings(state, self._settings(point.epoch), self._ranks.world_size, position)
        source = self._plan(point.epoch).source
        if position and position * source.readers >= source.largest * self._ranks.world_size:
            raise ValueError(f"state is damaged: position {position} lies beyond the epoch")
        self._tracker.load(point)

    def check_ranks(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Raise on every rank if they disagree on size, seed, options, partition or epoch.

        It is a collective: every rank of ``group`` must call it.
        """
        if self._ranks.world_size == 1 and not has_process_group():
            return
        communicator = Communicator(group, "check_ranks")
        if communicator.size < self.num_replicas and not has_process_group():
            raise ValueError("check_ranks needs a process group; call init_process_group first")
        with communicator.together():
            confirm_ranks(self._ranks, "sampler")
            settings = self._settings(self.epoch) | {"epoch": self.epoch}
            report = {"settings": settings | {"num_replicas": self.num_replicas}, "rank": self.rank}
        reports = communicator.gather(report)
        problem = describe_disagreement([other["settings"] for other in reports])
        claimed = [other["rank"] for other in reports]
        if not problem and len(set(claimed)) < len(claimed) == self.num_replicas:
            problem = f"their rank arguments are {claimed}, so some read the same samples"
        if problem:
            raise ValueError(f"the ranks' samplers disagree: {problem}. Build them all alike")

    def __repr__(self) -> str:
        return (
            f"DistributedShardSampler(rank {self.rank} of {self.num_replicas}, "
            f"epoch {self.epoch}, {len(self):,} indices, tail={self.tail!r})"
        )

    def _blocks(self, counter: IntArray) -> Iterator[Block]:
        confirm_ranks(self._ranks, "sampler")
        self._check_length()
        plan = self._plan(self.epoch)
        this_pass = self._tracker.begin(counter)
        epoch, position, finished = this_pass.start
        if not finished:
            for block in plan.blocks(epoch, position, placeholder=self._size):
                self._check_length()
                yield block
        if self._tracker.end(this_pass) and self._options.shuffle and not self._warned:
            self._warned = True
            warnings.warn(
                f"epoch {epoch} was read twice, in the same order; call sampler.set_epoch(epoch) "
                "before each epoch",
                stacklevel=2,
            )

    def _check_length(self) -> None:
        if (size := _length_of(self.dataset)) != self._size:
            raise ValueError(
                f"the dataset had {self._size} samples when the sampler was built and now has "
                f"{size}; build a new sampler"
            )

    def _plan(self, epoch: int) -> EpochPlan:
        if callable(self._partition) and epoch != self._planned_epoch:
            self._planned_epoch, self._latest_plan = epoch, self._make_plan(epoch)
        return self._latest_plan

    def _make_plan(self, epoch: int) -> EpochPlan:
        source = self._source(epoch)
        return EpochPlan(source, self._options, self._ranks.world_size, self._balance_codes)

    def _source(self, epoch: int) -> Source:
        if self._local_sizes is not None:
            return local_source(self._local_sizes, self._ranks)
        if self._partition is None:
            return shared_source(self._size, self._options.num_padded, self._ranks)
        if callable(self._partition):
            partition = as_partition(self._partition(epoch), f"partition({epoch})")
        else:
            partition = as_partition(self._partition)
        return partition_source(partition, self._size, self._ranks)

    def _point_after(self, consumed: int | None) -> ResumePoint:
        """Return the point that training has reached after ``consumed`` indices of this pass."""
        current = self._tracker.current_pass
        if current is None and not consumed:
            return self._tracker.current_point()
        start = self._tracker.next_point() if current is None else current.start
        if start.finished or (consumed is None and current is not None and current.ended):
            return ResumePoint(start.epoch, finished=True)

        lengths = self._plan(start.epoch).lengths(start.position)
        available = lengths.total if current is None else int(current.counter[0])
        if consumed is None:
            consumed = available
        elif consumed > available:
            raise ValueError(
                f"consumed={consumed} exceeds the {available} indices that this pass has given; "
                "count the samples of the batches finished since the current iterator began"
            )
        if consumed >= lengths.longest:
            return ResumePoint(start.epoch, finished=True)
        return ResumePoint(start.epoch, start.position + consumed * self._ranks.world_size)

    def _settings(self, epoch: int) -> Settings:
        partition = self._plan(epoch).source.partition
        return self._fixed_settings | {
            "partition": None if partition is None else partition.fingerprint
        }

    @cached_property
    def _fixed_settings(self) -> Settings:
        # With local_sizes, the dataset and its labels differ from rank to rank.
        local = self._local_sizes is not None
        return asdict(self._options) | {
            "dataset_size": None if local else self._size,
            "local_sizes": _digest(self._local_sizes),
            "balance": self._balance_codes is not None if local else _digest(self._balance_codes),
        }


def _length_of(dataset: Any) -> int:
    if isinstance(dataset, Sized) and getattr(dataset, "ndim", 1) != 0:
        return len(dataset)
    if not hasattr(dataset, "__index__"):
        raise TypeError(
            f"dataset must have a length or be a number of samples, not {type(dataset).__name__}"
        )
    return as_int(dataset, "dataset")


def _balance_codes(balance: Labels, num_samples: int) -> Array:
    codes = encode(as_labels(balance, "balance")).codes
    if len(codes) != num_samples:
        raise ValueError(
            f"balance has {len(codes)} labels, but the dataset has {num_samples} samples; "
            "pass one label for each sample of the dataset"
        )
    return codes


def _digest(array: Array | None) -> str | None:
    if array is None:
        return None
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return hashlib.sha256(little_endian.data).hexdigest()[:16]
