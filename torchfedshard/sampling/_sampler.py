"""The sampler: gives each rank its indices, epoch by epoch."""

import copy
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, Literal, TypeGuard, TypeVar

import numpy as np
from torch.utils.data import Dataset, DistributedSampler

from torchfedshard import _native
from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.labels import Labels
from torchfedshard._distributed.ranks import Group, ranks_of_reader
from torchfedshard.partition._partition import Partition
from torchfedshard.sampling._agreement import check_agreement
from torchfedshard.sampling._batches import ShardBatches
from torchfedshard.sampling._plan import IndexChunk
from torchfedshard.sampling._positions.state import State
from torchfedshard.sampling._positions.torchdata import TorchdataIterator
from torchfedshard.sampling._positions.tracker import Tracker
from torchfedshard.sampling._sharding import Sharding
from torchfedshard.sampling._stages.blocks import DEFAULT_WINDOW
from torchfedshard.sampling._stages.data import Data
from torchfedshard.sampling._stages.draws.base import Proportions, Weights
from torchfedshard.sampling._stages.draws.choice import draw_for
from torchfedshard.sampling._stages.options import Default, Options
from torchfedshard.sampling._stages.order import Order

_T = TypeVar("_T")
MAX_REPEATS = Default(50)


class DistributedShardSampler(DistributedSampler[int]):
    """Yields this rank's sample indices, for ``DataLoader(sampler=...)``.

    The first six arguments are those of torch's ``DistributedSampler``. Under a
    stock ``DataLoader``, call ``set_epoch`` before each epoch. Construction never communicates
    with other ranks.

    To set epochs from another thread, give that thread a ``copy.copy`` of the sampler, which has
    its own epoch and position. Pickling a sampler leaves out its ``group``.

    A rank's *source* is the samples that it draws from: the whole dataset, its clients' samples
    under ``partition``, or its own dataset under ``local_sizes``.

    Args:
        dataset: Anything with a length, or the number of samples.
        num_replicas: The number of ranks. By default it comes from the process group, or else from
            ``WORLD_SIZE``, or else is 1.
        rank: This rank. By default it comes from the process group, or else from ``RANK``, or else
            is 0.
        shuffle: Read in a new random order each epoch.
        seed: Any integer of up to 64 bits, the same on all ranks.
        drop_last: The same as ``tail="drop"``.
        partition: Each rank reads its own clients of this partition. To change the partition every
            epoch, pass a function from the epoch to a partition.
        local_sizes: The length of each rank's dataset, when each rank has one of its own.
        balance: One label per sample. Every label in a rank's source is then drawn equally often.
        max_repeats: With ``balance``, how often one sample may be drawn in an epoch; ``None`` for
            no limit.
        weights: One weight of at least 0 per sample. A sample is drawn its expected number of
            times, rounded up or down at random.
        proportions: One weight for each part of a ``ConcatDataset``, or with ``balance`` a dict
            from label to weight. Each part or label gets that proportion of the draws. Its samples
            are read in a cycle that continues from epoch to epoch.
        epoch_size: How many draws a source gives in an epoch, on all its ranks together; by
            default, as many as it has samples.
        blocks: For storage that reads samples in blocks: one size for all blocks, or a list of
            their sizes. The blocks are shuffled, and each rank reads a consecutive run of them. A
            ``FileDataset`` supplies its own blocks; pass 1 to shuffle it fully instead.
        block_window: With ``blocks``, how many blocks' samples are shuffled together.
        tail: What a rank does if it has fewer samples than others. With ``"repeat"``, it starts its
            source's order again. With ``"drop"``, all ranks stop with the shortest. With ``"pad"``,
            it yields placeholders, which are indices of at least ``len(dataset)``. With
            ``"uneven"``, it ends early. The default is ``"repeat"``, or ``"uneven"`` under a loader
            with ``train=False``.
        num_samples: Keep at most this many indices on each rank; ``None`` or 0 keeps all.
        num_padded: Add this many placeholders before shuffling, as MindRecord does.
        layout: With ``"stride"``, the default, the ranks take the samples in turn. With
            ``"block"``, each rank takes a consecutive run of them.
        offset: As in MindRecord: each rank takes a consecutive run, and nothing is repeated. If the
            runs differ in length, the longer ones go to rank ``offset`` and the following ranks.
        order: ``"native"`` needs constant memory. ``"torch"`` and ``"mindspore"`` reproduce those
            libraries' shuffles.
        group: A process group or a one-dimensional ``DeviceMesh``, such as ``mesh["dp"]``, among
            whose ranks the samples are split. It gives ``num_replicas`` and ``rank``.

    Raises:
        ValueError: Two options cannot be combined, an option does not fit the dataset's length, or
            a rank has no samples and the tail rule needs some.

    Examples:
        >>> [list(DistributedShardSampler(5, 2, rank, shuffle=False)) for rank in range(2)]
        [[0, 2, 4], [1, 3, 0]]
        >>> shards = Partition.from_indices([[0, 1, 2], [3, 4]])
        >>> sorted(DistributedShardSampler(5, 2, 1, partition=shards, tail="uneven"))
        [3, 4]
    """

    def __init__(
        self,
        dataset: Sized | Dataset[object] | int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        partition: Partition | Callable[[int], Partition] | None = None,
        local_sizes: Sequence[int] | Array | None = None,
        balance: Labels | None = None,
        max_repeats: int | None = MAX_REPEATS,
        weights: Weights | None = None,
        proportions: Proportions | None = None,
        epoch_size: int | None = None,
        blocks: int | Sequence[int] | Array | None = None,
        block_window: int = DEFAULT_WINDOW,
        tail: Literal["repeat", "drop", "pad", "uneven"] | None = None,
        num_samples: int | None = None,
        num_padded: int = 0,
        layout: Literal["stride", "block"] | None = None,
        offset: int | None = None,
        order: Literal["native", "torch", "mindspore"] = "native",
        group: Group = None,
    ) -> None:
        # The base class's constructor is skipped: it needs a process group and a sized dataset.
        ranks = ranks_of_reader(num_replicas, rank, group)
        options = Options(
            shuffle=shuffle,
            seed=seed,
            order=order,
            tail=tail,
            drop_last=drop_last,
            layout=layout,
            offset=offset,
            num_padded=num_padded,
            num_samples=num_samples,
            epoch_size=epoch_size,
            world_size=ranks.world_size,
        )
        data = Data(dataset, ranks, options, partition, local_sizes)
        if num_replicas is None:
            data.split_by_default()
        draw = draw_for(data, options, balance, max_repeats, weights, proportions)
        self._sharding = Sharding(Order(draw, blocks, block_window))
        self._tracker, self._group = Tracker(options.shuffle), group
        if not options.is_tail_named:
            self._sharding.plan(0).warn_of_costly_tail()

    # The base class keeps the following in plain attributes, where a write would go unnoticed.

    @property  # type: ignore[override]
    def dataset(self) -> Sized | int:
        """The dataset, or the number of samples, that the sampler was given."""
        dataset: Sized | int = self._sharding.data.dataset
        return dataset

    @dataset.setter
    def dataset(self, dataset: Sized | int) -> None:
        self._sharding.data.dataset = dataset

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or else that of the next pass."""
        return self._tracker.reported.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """How many ranks share the samples."""
        return self._sharding.ranks.world_size

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This rank."""
        return self._sharding.ranks.rank

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        """Whether each epoch has a new random order."""
        return self._sharding.options.shuffle

    @property
    def seed(self) -> int:  # type: ignore[override]
        """The seed, in [0, 2**64)."""
        return self._sharding.options.seed

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        """Whether the tail rule is ``"drop"``."""
        return self.tail == "drop"

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """How many indices a whole epoch yields on this rank."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """The longest rank's epoch times the number of ranks."""
        return self._sharding.plan(self.epoch).lengths().longest * self.num_replicas

    @property
    def tail(self) -> str:
        """The tail rule in force."""
        return self._sharding.options.tail

    @property
    def clients(self) -> IntArray | None:
        """The clients that this rank reads, ascending; ``None`` without a partition."""
        return self._sharding.plan(self.epoch).source.clients

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next pass, for this sampler and for each loader over it.

        Args:
            epoch: From 0, and the same on all ranks.
        """
        self._sharding.check_framework()
        self._tracker.set_epoch(as_int(epoch, "epoch"))

    def __len__(self) -> int:
        return self._sharding.plan(self.epoch).lengths().total

    def __iter__(self) -> Iterator[int]:
        # The pass begins at the first `next`, since loaders make iterators that they never use.
        counter = np.zeros(1, dtype=np.int64)
        iterator = _IndexIterator(self._chunks(counter), counter)
        iterator.on_restore = self._tracker.note_torchdata_restore
        return iterator

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return a small dict of plain values, equal on all ranks that have taken equal steps.

        Args:
            consumed: How many indices of the current iterator the training loop has finished.
                Pass it when workers read ahead. By default, as many as were yielded.

        Examples:
            >>> sampler = DistributedShardSampler(6, 1, 0, shuffle=False)
            >>> next(iter(sampler))
            0
            >>> resumed = DistributedShardSampler(6, 2, 0, shuffle=False)
            >>> resumed.load_state_dict(sampler.state_dict())
            >>> list(resumed)
            [1, 3, 5]
        """
        steps = ShardBatches(self._sharding)
        return steps.saved(self._tracker.reported.point_after(consumed, steps).position)

    def load_state_dict(self, state: State) -> None:
        """Make the next pass give the rest of the saved epoch.

        If the saved epoch was finished, the next pass reads the following epoch. Calling
        ``set_epoch`` with the finished epoch gives an empty pass instead. If you both load a state
        and set a later epoch, whichever call comes last wins. If you load a state from epoch 5 and
        then call ``set_epoch(0)``, ``set_epoch(1)`` and so on, the sampler reads the rest of epoch
        5, then epoch 6.

        Args:
            state: What ``state_dict`` returned, on any rank.

        Raises:
            ValueError: The state is from other settings, or cannot be split among these ranks.
        """
        self._tracker.load(ShardBatches(self._sharding).load(state))

    def check_ranks(self, group: Group = None, *, ids: Labels | None = None) -> None:
        """Raise on every rank unless their samplers together read the data as intended.

        It is a collective: every rank of ``group`` must call it.

        Args:
            group: The ranks to compare; by default the sampler's ``group``, or else all.
            ids: One value per sample, such as its file name. Ranks that share a dataset must have
                the same values in the same order.

        Raises:
            ValueError: The ranks differ in size, seed, options, partition, epoch or ``ids``. Or a
                rank has another rank's silo dataset, or no rank of the job reads some share of the
                samples.

        Examples:
            >>> DistributedShardSampler(2).check_ranks(ids=["a.png", "b.png"])
        """
        group = self._group if group is None else group
        check_agreement(self._sharding, self._sharding.settings, self.epoch, group, ids)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_group": None}  # A process group cannot leave its process.

    def __copy__(self) -> "DistributedShardSampler":
        sharding = copy.copy(self._sharding)
        sharding.data = copy.copy(sharding.data)
        return changed(self, _sharding=sharding, _tracker=self._tracker.copy())

    def __repr__(self) -> str:
        return (
            f"DistributedShardSampler(rank {self.rank} of {self.num_replicas}, "
            f"epoch {self.epoch}, {len(self):,} indices, tail={self.tail!r})"
        )

    def _chunks(self, counter: IntArray) -> Iterator[IndexChunk]:
        sharding = self._sharding
        sharding.check(self.epoch)
        with self._tracker.stock_pass(ShardBatches(sharding), counter) as start:
            sharding.data.reshuffle(start.epoch)
            chunks = sharding.chunks(start)
            if sharding.data.is_reshuffled:
                singly = ((place, table) for places, table in chunks for place in places[:, None])
                chunks = sharding.data.while_unchanged(singly)
            yield from chunks


class _IndexIterator(_native.BlockIterator, TorchdataIterator):
    """Yields chunks of indices as Python ints."""


def is_ours(sampler: object) -> TypeGuard[DistributedShardSampler]:
    """Return whether ``sampler`` yields our order. A subclass with its own ``__iter__`` may not."""
    return getattr(type(sampler), "__iter__", None) is DistributedShardSampler.__iter__


def tracker_of(sampler: DistributedShardSampler) -> Tracker:
    return sampler._tracker


def has_group(sampler: DistributedShardSampler) -> bool:
    return sampler._group is not None


def sharding_of(sampler: DistributedShardSampler) -> Sharding:
    return sampler._sharding


def without_repeats(sampler: DistributedShardSampler) -> DistributedShardSampler:
    """Return a sampler for evaluation, which shares the epoch of this one."""
    if sampler.num_replicas == 1 or not sampler._sharding.options.is_tail_default:
        return sampler
    return changed(sampler, _sharding=sampler._sharding.without_repeats())


def changed(original: _T, **attributes: object) -> _T:
    """Return a shallow copy that has these attributes replaced."""
    duplicate = object.__new__(type(original))
    vars(duplicate).update(vars(original), **attributes)
    return duplicate
