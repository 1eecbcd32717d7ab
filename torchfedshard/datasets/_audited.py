"""A dataset that counts its reads, to show what a job really read."""

from collections.abc import Set
from dataclasses import asdict, dataclass

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_flag, check_map_style
from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard._core.types import MapDataset, Sample
from torchfedshard._distributed.communicator import Communicator, describe_disagreement
from torchfedshard._distributed.ranks import Group
from torchfedshard.datasets._arrays.indices import Indices, as_rows
from torchfedshard.datasets._read_counts import ReadCounts
from torchfedshard.datasets._reading.rank_local import local_data_within
from torchfedshard.datasets._reading.silo_watch import may_hide_silo_dataset
from torchfedshard.datasets._reading.wrappers import Wrapper, describes


@dataclass(frozen=True)
class AuditReport:
    """What ``AuditedDataset.report`` found, over all ranks. It prints as a table."""

    once: int
    """How many samples were read exactly once."""
    never: int
    """How many samples no rank read."""
    repeated: int
    """How many samples were read more than once, by one rank or by several."""
    foreign: int
    """How many reads were of samples that the reading rank had not listed as ``expected``."""

    def __str__(self) -> str:
        names = ("samples read once", "samples never read", "samples repeated", "foreign reads")
        counts = [f"{count:,}" for count in asdict(self).values()]
        width = max(map(len, counts))
        return "\n".join(f"{n:<20}{c:>{width}}" for n, c in zip(names, counts, strict=True))


class AuditedDataset(Dataset[Sample]):
    """Returns the samples of ``dataset``, and counts each read, in a loader's workers too.

    It works under any loader or framework. A read counts when the sample is loaded, which workers
    do ahead of the training loop, so take a report between epochs.

    Every load counts, including a tail rule's repeats, a peek at the first batch, and the one
    sample that a loader reads to check ``columns``. Reads are counted by their index in
    ``dataset``, so wrap the whole dataset, and put any ``Subset`` or ``PaddedDataset`` around this
    one. Each placeholder of a ``PaddedDataset`` counts as a read of sample 0.

    Copies and child processes add to the same counts, but a dataset that is loaded from a pickle
    file starts from zero. The counts take 8 bytes a sample on each rank, in a memory-mapped
    temporary file. Windows is not supported.

    Args:
        dataset: A map-style dataset.

    Raises:
        TypeError: ``dataset`` is not map-style.

    Examples:
        >>> audited = AuditedDataset(["a", "b", "c", "d"])
        >>> [audited[index] for index in (0, 1, 1)]
        ['a', 'b', 'b']
        >>> print(audited.report(expected=[0, 3]))
        samples read once   1
        samples never read  2
        samples repeated    1
        foreign reads       2
    """

    def __init__(self, dataset: MapDataset[Sample]) -> None:
        check_map_style(dataset)
        self.dataset = dataset
        self._counts = ReadCounts(len(dataset))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        sample = self.dataset[index]
        self._count(index)
        return sample

    def report(
        self,
        expected: Indices | Set[int] | None = None,
        *,
        group: Group = None,
        shared: bool | None = None,
    ) -> AuditReport:
        """Return what was read since the dataset was built or reset, the same on every rank.

        Where there is a process group, it is a collective: every rank of ``group`` must call it.

        Args:
            expected: The indices that this rank should read, such as its client's. A read of any
                other index counts as *foreign*. By default, no read does.
            group: The process group or one-dimensional ``DeviceMesh`` whose reads are added up; by
                default all ranks.
            shared: Whether an index means the same sample on every rank. By default it does,
                except in a silo's dataset. Pass ``False`` if each rank has a dataset of its own.

        Raises:
            ValueError: ``expected`` has an index outside the dataset, or ranks that share the
                dataset disagree on its length.

        Examples:
            >>> dataset = AuditedDataset(range(4))
            >>> dataset[0], dataset[3]
            (0, 3)
            >>> dataset.report(expected=[0, 1])
            AuditReport(once=2, never=2, repeated=0, foreign=1)
        """
        ranks = Communicator(group, "AuditedDataset.report")
        with ranks.together():
            if len(self) != self._counts.size:
                raise ValueError(
                    f"the dataset had {self._counts.size} samples when it was wrapped and now has "
                    f"{len(self)}; build a new AuditedDataset"
                )
            if shared is None:
                shared = ranks.size == 1 or _is_shared(self.dataset)
            shared, counts = as_flag(shared, "shared"), self._counts.totals()
            foreign = 0 if expected is None else _reads_outside(expected, counts)
        settings = {"shared": shared, "the dataset's length": len(self) if shared else None}
        if disagreement := describe_disagreement(ranks.gather(settings)):
            raise ValueError(
                f"{disagreement}; if each rank has a dataset of its own, pass shared=False on all "
                "ranks"
            )
        times = np.minimum(counts, 2).astype(np.uint8)
        if shared:
            times = _sum_of_own_part(times, ranks)
        found = [int(np.count_nonzero(which)) for which in (times == 1, times == 0, times > 1)]
        return AuditReport(*map(sum, zip(*ranks.gather([*found, foreign]), strict=True)))

    def reset(self) -> None:
        """Start a new count on this rank, in its running workers too."""
        self._counts.reset()

    def _count(self, index: object) -> None:
        size = self._counts.size
        if type(index) is int and index < size:  # A stock loader comes here for every sample.
            self._counts.add(index)
            return
        if isinstance(index, tuple) and index:  # The first item of a tuple picks the samples.
            index = index[0]
        if isinstance(index, slice):
            index = np.arange(*index.indices(size))
        indices = np.asarray(to_numpy(index))
        if indices.dtype.kind == "b":
            indices = np.flatnonzero(indices)
        if indices.dtype.kind in "iu":  # A column's name reads no sample, nor does a placeholder.
            self._counts.add(indices[indices < size].astype(np.int64))


@describes(AuditedDataset)
class _AuditedWrapper(Wrapper):
    counts_reads = True

    def count(self, indices: IntArray) -> None:
        self.dataset._count(indices)


def _is_shared(dataset: MapDataset[object]) -> bool:
    if silos := local_data_within(dataset):
        return all(len(silo.sizes) == 1 for _, silo in silos)
    if may_hide_silo_dataset(dataset):
        raise ValueError(
            "the audited dataset has the length of a silo's dataset, and may read it; pass "
            "shared=False if each rank has samples of its own, or shared=True if all have the same"
        )
    return True


def _reads_outside(expected: Indices | Set[int], counts: IntArray) -> int:
    try:
        indices = as_rows(list(expected) if isinstance(expected, Set) else expected)
    except (TypeError, ValueError) as error:
        raise TypeError(f"expected must be this rank's indices: {error}") from None
    if len(outside := indices[(indices < 0) | (indices >= len(counts))]):
        raise ValueError(
            f"expected has the index {outside[0]}, but the dataset has {len(counts)} samples; pass "
            "indices into the dataset that was wrapped"
        )
    return int(np.delete(counts, indices).sum())


def _sum_of_own_part(times: Array, ranks: Communicator) -> Array:
    """Split the samples among the ranks, and add up all ranks' counts for this rank's part."""
    sizes = [len(part) for part in np.array_split(times, ranks.size)]
    received = np.empty(ranks.size * sizes[ranks.rank], times.dtype)
    with ranks.all_to_all(received, times, [sizes[ranks.rank]] * ranks.size, sizes):
        pass
    totals: Array = received.reshape(ranks.size, -1).sum(axis=0)
    return totals
