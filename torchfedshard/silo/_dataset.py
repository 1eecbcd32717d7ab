"""What a rank holds after an exchange."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch.distributed as dist
from torch.utils.data import Dataset

from torchfedshard._core.arguments import check_map_style
from torchfedshard._core.arrays import Array, IntArray, read_only
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._reading.rank_local import LocalData, local_data
from torchfedshard.datasets._reading.silo_watch import note_opened, note_read
from torchfedshard.silo._encoded_samples import EncodedSamples
from torchfedshard.silo._encoding.keys import keys_from_json
from torchfedshard.silo._gather_pool import gather_pool
from torchfedshard.silo._row_samples import RowSamples
from torchfedshard.silo._sample_dataset import SampleDataset
from torchfedshard.silo._storage.reading import StoredFiles


class ExchangedDataset(SampleDataset):
    """The samples that stayed on this rank, then those that arrived.

    Get one from ``exchange_samples`` or ``open_store``. It belongs to one rank, so our sampler and
    loaders do not split it among the ranks. Augment it with ``TransformedDataset``.

    Examples:
        >>> from torchfedshard import exchange_samples
        >>> result = exchange_samples(["ant", "bee"], [6, 6], max_moves=0)
        >>> result.clusters.tolist(), result.origin.tolist(), result.sizes.tolist()
        ([6, 6], [[0, 0], [0, 1]], [2])
    """

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError(
            "ExchangedDataset cannot be built directly; use exchange_samples or open_store"
        )

    @property
    def clusters(self) -> Array:
        """The cluster of each sample."""
        return self._clusters

    @property
    def origin(self) -> IntArray:
        """For each sample, the global rank and the position that it had before any exchange."""
        return self._table("origin").reshape(-1, 2)

    @property
    def pool(self) -> IntArray:
        """The positions in this dataset of the samples that this rank offers for distillation."""
        return self._table("pool")

    @property
    def pool_latency(self) -> float:
        """The seconds that all ranks together need to upload their pools."""
        return float(self._description["pool_latency"])

    @property
    def private(self) -> Array | None:
        """The mask of this dataset's samples that no later exchange sends or pools.

        It is ``None`` for a store of version 1, which did not keep it.
        """
        return self._private

    @property
    def sent(self) -> IntArray | None:
        """The ledger of what left: a row for each sample and each other rank that gets it.

        A row has the sample's position in the dataset that was passed, and the receiver's global
        rank. The rows are sorted by receiver. For each receiver, they list the samples that the
        exchange sent there, and then this rank's pool. A store of version 2 does not list the pool,
        and for a store of version 1 this is ``None``.
        """
        return self._table("sent").reshape(-1, 2) if "sent" in self._files else None

    @property
    def sizes(self) -> IntArray:
        """The length of the result on each rank of the group."""
        return read_only(np.array(self._description["sizes"], np.int64))

    def gather_pool(self, *, group: "dist.ProcessGroup | None" = None) -> Dataset[Any]:
        """Send this rank's ``pool`` to all ranks, and return the whole pool. A collective.

        The pool's samples leave their rank whole and unencrypted, labels included. They are the
        samples that ``approve`` saw at the exchange, and that ``sent`` lists. Each call sends them
        again. If one rank fails, all ranks raise an error. If one rank does not make the call,
        nothing is sent.

        Args:
            group: The process group that ``exchange_samples`` was given; by default all ranks.

        Returns:
            A map-style dataset in memory, in the order of ``Exchange.pool``: by rank, then by
            cluster. Every rank gets the same samples, so a sampler splits it among the ranks.

        Raises:
            ValueError: If the ranks' results are of different exchanges or of another group, a rank
                has another rank's result, or reading a sample is random.
            TypeError: If a sample cannot travel.
            RuntimeError: If reading a sample fails, data is damaged on the way, or a rank is lost.

        Examples:
            >>> from torchfedshard import exchange_samples
            >>> result = exchange_samples(["ant", "bee", "cat", "dog"], [6, 6, 4, 4], pool_size=2)
            >>> list(result.gather_pool())
            ['cat', 'ant']
        """
        is_safe = len(self.pool) == 0 or not may_mask_others(self)
        return gather_pool(self._samples, self.pool, self._description, is_safe, group)

    def __repr__(self) -> str:
        own = len(self._samples.kept)
        place = self._files.store if isinstance(self._files, StoredFiles) else "memory"
        return f"ExchangedDataset({own:,} own samples, {self._size - own:,} arrivals in {place})"

    def __str__(self) -> str:
        """After a planned exchange, also show the round's time, the skew and the binding limit."""
        outcome = self._description.get("outcome")
        return f"{self!r}\n{outcome}" if outcome else repr(self)

    @classmethod
    def _of(
        cls, source: MapDataset[object], files: Mapping[str, Array], description: dict[str, object]
    ) -> "ExchangedDataset":
        dataset = object.__new__(cls)
        dataset.__setstate__((source, files, description))
        return dataset

    def __getstate__(self) -> tuple[object, Mapping[str, Array], dict[str, object]]:
        return self._samples.source, self._files, self._description

    def __setstate__(
        self, state: tuple[MapDataset[object], Mapping[str, Array], dict[str, Any]]
    ) -> None:
        source, self._files, self._description = state
        kept, parts = self._table("kept"), self._description["parts"]
        self._size = len(kept) + sum(parts)
        self._samples = (
            EncodedSamples(source, kept, self._files, parts, self._table("lengths"))
            if self._description["layout"] is None
            else RowSamples(cast(ArrayDataset, source), kept, self._files, sum(parts))
        )
        self._private: Array | None = None
        if "private" in self._files:
            mask = np.zeros(self._size, np.bool_)
            mask[self._table("private")] = True
            self._private = read_only(mask)
        self._has_private = self._private is not None and bool(self._private.any())
        # A store of version 1 has no mask, so any of its samples may be private.
        note_opened(self, has_private_rows=self._has_private or self._private is None)

    def _note_read(self, positions: int | IntArray) -> None:
        note_read(self._private if self._has_private else None, positions)

    @lazy_property
    def _clusters(self) -> Array:
        return read_only(keys_from_json(*self._description["keys"])[self._table("clusters")])

    def _table(self, name: str) -> IntArray:
        return read_only(self._files[name].view("<i8").astype(np.int64, copy=False))


@local_data.register(ExchangedDataset)
def _local_data(result: ExchangedDataset) -> LocalData:
    description = result._description
    return LocalData(result.sizes, description.get("rank"), description.get("exchange"))


def may_mask_others(result: ExchangedDataset) -> bool:
    """Return whether the result's ``private`` mask may point at the wrong samples.

    A store of version 2 without ids cannot tell whether its dataset has been reordered since.
    """
    is_checked = "fingerprint" in result._description or result._description.get("ids")
    return not is_checked and result.private is not None and bool(result.private.any())


def source_of(dataset: MapDataset[object]) -> MapDataset[object]:
    """Return the rank's original dataset if ``dataset`` is a result, and else ``dataset``."""
    if isinstance(dataset, ExchangedDataset):
        return dataset._samples.source
    check_map_style(dataset)
    return dataset
