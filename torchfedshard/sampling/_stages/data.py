"""What a sampler knows of its dataset: its length, its sources, and whose it is."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any, TypeAlias, TypeVar

import numpy as np
from torch.utils.data import RandomSampler, Sampler, SequentialSampler

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray
from torchfedshard._core.labels import as_labels
from torchfedshard._distributed.ranks import Ranks, confirm_ranks
from torchfedshard.datasets._client_mark import holds_one_client
from torchfedshard.datasets._reading.blocks import Blocks
from torchfedshard.datasets._reading.rank_local import LocalData, local_data_within
from torchfedshard.datasets._reading.silo_watch import may_hide_silo_dataset, split_error
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.partition._partition import Partition
from torchfedshard.sampling._positions.state import Settings, digest
from torchfedshard.sampling._stages.options import Options, refuse_beside
from torchfedshard.sampling._stages.source import (
    PartitionByNumber,
    Sources,
    partition_sources,
    shared_source,
)

_T = TypeVar("_T")
LocalSizes: TypeAlias = Sequence[int] | Array


class Data:
    """``dataset`` is anything with a length, or the number of samples."""

    def __init__(
        self,
        dataset: Any,
        ranks: Ranks,
        options: Options,
        partition: PartitionByNumber | None,
        local_sizes: LocalSizes | None,
    ) -> None:
        _refuse_sampler(dataset)
        self.dataset, self.size, self.ranks = dataset, _length_of(dataset), ranks
        self.partition, self._num_padded = partition, options.num_padded
        found = local_data_within(dataset)
        if found and partition is None and local_sizes is None and ranks.world_size > 1:
            local_sizes = _implied_local_sizes(found, self.size)
        self.holds_silo = bool(found)
        self._changing = [silo for _, silo in found if silo.set_epoch is not None]
        # A silo's dataset from a group of another size numbers its ranks in another way.
        self._silos = [silo for _, silo in found if len(silo.sizes) == ranks.world_size]

        self.is_local = local_sizes is not None
        """Whether each rank has a dataset of its own."""
        if partition is not None:
            why = "a partition indexes one dataset that all ranks can read"
            refuse_beside("partition", why, {"local_sizes": self.is_local})
        if partition is not None or self.is_local:
            refuse_beside(
                "local_sizes (or a silo's dataset)" if self.is_local else "partition",
                "that applies only where the ranks share the whole dataset",
                {
                    "offset": options.offset is not None,
                    "layout='block'": options.layout == "block",
                    "num_padded": options.num_padded > 0,
                },
            )
        self._local_sizes = None if local_sizes is None else self._checked_sizes(local_sizes)
        self.is_split_unasked = False
        """Whether the ranks split the samples only because that is the default."""

    def split_by_default(self) -> None:
        """Note that the user gave no ``num_replicas``. Raise if a split may then be a mistake."""
        world_size = self.ranks.world_size
        if self.partition is not None or self.is_local or world_size == 1:
            return
        self.is_split_unasked = True
        if holds_one_client(self.dataset):
            raise ValueError(
                f"dataset is one client's, and would be split among {world_size} ranks. If "
                "each rank has its own client, pass num_replicas=1, or give the sampler "
                "local_sizes= for equal steps; if the ranks share this client, pass "
                f"num_replicas={world_size}"
            )
        if may_hide_silo_dataset(self.dataset):
            raise split_error("has the length of a silo's dataset and may read it", world_size)

    def blocks(self) -> Blocks | None:
        """Return the dataset's own blocks. Those of a reshuffled dataset change with the epoch."""
        return reader_of(self.dataset).blocks()

    @property
    def is_reshuffled(self) -> bool:
        """Whether an index means another sample in each epoch."""
        return bool(self._changing)

    def sources(self, partition: Partition | None, world_size: int) -> Sources:
        """Return the sources of a job with the same settings and any number of ranks."""
        if self._local_sizes is not None:
            return Sources(self._local_sizes, np.ones_like(self._local_sizes))
        if partition is None:
            return shared_source(self.size, self._num_padded, world_size)
        return partition_sources(partition, self.size, world_size)

    def digest(self, array: Array) -> bool | str:
        """Return what a state holds of ``array``, which has a value for each sample.

        That is its digest, or only ``True`` if each rank has its own dataset and so its own array.
        """
        return self.is_local or digest(array)

    def settings(self) -> Settings:
        sizes = self._local_sizes
        exchanges = " ".join(silo.exchange for silo in self._silos if silo.exchange)
        settings: Settings = {
            "dataset_size": self.size if sizes is None else None,
            "local_sizes": None if sizes is None else digest(sizes),
            "balance": None if sizes is None else False,
        }
        if exchanges:
            settings["exchange"] = exchanges
        return settings

    def check(self) -> None:
        """Raise if the job is no longer the one that the sampler was built for."""
        confirm_ranks(self.ranks, "sampler")
        self.check_length()
        if (owner := self._other_owner()) is not None:
            raise ValueError(
                f"rank {self.ranks.rank} has the silo dataset of rank {owner}; open each rank's "
                "own store"
            )

    def check_length(self) -> None:
        if (size := _length_of(self.dataset)) != self.size:
            raise ValueError(
                f"the dataset had {self.size} samples when the sampler was built and now has "
                f"{size}; build a new sampler"
            )

    def reshuffle(self, epoch: int) -> None:
        """Make a reshuffled dataset hold the samples of ``epoch``, which is a collective."""
        for silo in self._changing:
            assert silo.set_epoch is not None
            silo.set_epoch(epoch)

    def while_unchanged(self, parts: Iterator[_T]) -> Iterator[_T]:
        """Yield ``parts``, and raise once a reshuffled dataset holds another epoch's samples."""
        held = [(silo.epoch, silo.epoch()) for silo in self._changing if silo.epoch is not None]
        for part in parts:
            for epoch_now, epoch in held:
                if epoch_now() != epoch:
                    raise RuntimeError(
                        f"this iterator reads epoch {epoch}, but its dataset has moved to epoch "
                        f"{epoch_now()}; finish one epoch's iterator before another epoch is set"
                    )
            yield part

    def _other_owner(self) -> int | None:
        owners = (silo.rank for silo in self._silos)
        return next((rank for rank in owners if rank not in (None, self.ranks.rank)), None)

    def _checked_sizes(self, local_sizes: LocalSizes) -> IntArray:
        sizes, rank = _as_local_sizes(local_sizes, self.ranks), self.ranks.rank
        # If the dataset is another rank's, the error is left to `check`, so that `check_ranks` can
        # report it on all ranks.
        if sizes[rank] != self.size and self._other_owner() is None:
            raise ValueError(
                f"local_sizes[{rank}] is {sizes[rank]}, but this rank's dataset has {self.size} "
                "samples; pass the length of each rank's own dataset"
            )
        return sizes


def _implied_local_sizes(found: list[tuple[int, LocalData]], num_samples: int) -> IntArray:
    """Return each rank's length of a dataset that holds those in ``found``."""
    sizes = found[0][1].sizes
    for length, data in found:
        if length != num_samples or not np.array_equal(data.sizes, sizes):
            raise ValueError(
                f"dataset has {num_samples} samples and holds a silo's dataset of {length}, which "
                "is this rank's own, so the other ranks' lengths are unknown; pass "
                "DistributedShardSampler(dataset, local_sizes=) with the length on each rank"
            )
    return sizes


def _as_local_sizes(local_sizes: LocalSizes, ranks: Ranks) -> IntArray:
    sizes = as_labels(local_sizes, "local_sizes")
    if len(sizes) != ranks.world_size:
        raise ValueError(
            f"local_sizes has {len(sizes)} entries for {ranks.world_size} ranks; pass one for each"
        )
    if sizes.dtype.kind not in "iu" or not 0 <= int(sizes.min()) <= int(sizes.max()) <= MAX_INDEX:
        raise ValueError(f"local_sizes must be integers of at least 0, not {sizes}")
    return sizes.astype(np.int64)


def _length_of(dataset: object) -> int:
    if isinstance(dataset, Sized) and getattr(dataset, "ndim", 1) != 0:
        return len(dataset)
    if not hasattr(dataset, "__index__"):
        raise TypeError(
            f"dataset must have a length or be a number of samples, not {type(dataset).__name__}"
        )
    return as_int(dataset, "dataset")


def _refuse_sampler(dataset: object) -> None:
    """Raise if ``dataset`` is a sampler. Only its length would count, and not what it draws."""
    if isinstance(dataset, SequentialSampler | RandomSampler):
        if len(dataset) == len(dataset.data_source):
            return
    elif not isinstance(dataset, Sampler):
        return
    raise ValueError(
        f"dataset is a {type(dataset).__name__}, whose weights or indices would be ignored; pass "
        "the dataset itself, with weights= and epoch_size=, or a Subset of it"
    )
