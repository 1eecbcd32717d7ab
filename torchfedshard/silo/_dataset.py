"""What a rank holds after an exchange."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray, read_only
from torchfedshard._core.lazy import lazy_property
from torchfedshard.data._batches import BatchReader, as_rows, batch_reader, outside_error
from torchfedshard.sampling._local import LocalData, local_data
from torchfedshard.silo._encoded_samples import EncodedSamples
from torchfedshard.silo._encoding.keys import keys_from_json
from torchfedshard.silo._row_samples import RowSamples
from torchfedshard.silo._storage.reading import StoredFiles


class ExchangedDataset(Dataset[Any]):
    """The samples that stayed on this rank, then those that arrived.

    Get one from :func:`exchange_samples` or :func:`open_store`. It is this rank's alone: read it
    with ``DistributedShardSampler(result, local_sizes=result.sizes)``.

    Example:
        >>> from torchfedshard import exchange_samples
        >>> result = exchange_samples(["ant", "bee"], [6, 6], max_moves=0)
        >>> result.clusters.tolist(), result.origin.tolist(), result.sizes.tolist()
        ([6, 6], [[0, 0], [0, 1]], [2])
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError("use exchange_samples or open_store")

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
        if "private" not in self._files:
            return None
        mask = np.zeros(self._size, np.bool_)
        mask[self._table("private")] = True
        return read_only(mask)

    @property
    def sent(self) -> IntArray | None:
        """A row for each sample that left this rank in this exchange, by receiver.

        A row has the sample's position in the dataset that was passed, and the receiver's global
        rank. It is ``None`` for a store of version 1, which did not keep it.
        """
        return self._table("sent").reshape(-1, 2) if "sent" in self._files else None

    @property
    def sizes(self) -> IntArray:
        """The length of the result on each rank of the group."""
        return read_only(np.array(self._description["sizes"], np.int64))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        index = as_int(index, "index", minimum=-MAX_INDEX)
        if not -self._size <= index < self._size:
            raise outside_error(np.array([index]), self._size)
        return self._samples.read(index % self._size)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self._samples.read_many(self._positions(indices)) if len(indices) else []

    def __iter__(self) -> Iterator[Any]:
        # Python's default would take an IndexError inside the source for the end.
        return map(self._samples.read, range(self._size))

    def __repr__(self) -> str:
        own = len(self._samples.kept)
        place = self._files.store if isinstance(self._files, StoredFiles) else "memory"
        return f"ExchangedDataset({own:,} own samples, {self._size - own:,} arrivals in {place})"

    @classmethod
    def _of(
        cls, source: Any, files: Mapping[str, Array], description: dict[str, Any]
    ) -> "ExchangedDataset":
        dataset = object.__new__(cls)
        dataset.__setstate__((source, files, description))
        return dataset

    def __getstate__(self) -> tuple[Any, Mapping[str, Array], dict[str, Any]]:
        return self._samples.source, self._files, self._description

    def __setstate__(self, state: tuple[Any, Mapping[str, Array], dict[str, Any]]) -> None:
        source, self._files, self._description = state
        kept, parts = self._table("kept"), self._description["parts"]
        self._size: int = len(kept) + sum(parts)
        self._samples: EncodedSamples | RowSamples = (
            EncodedSamples(source, kept, self._files, parts, self._table("lengths"))
            if self._description["layout"] is None
            else RowSamples(source, kept, self._files, sum(parts))
        )

    @lazy_property
    def _clusters(self) -> Array:
        return read_only(keys_from_json(*self._description["keys"])[self._table("clusters")])

    def _positions(self, indices: Any) -> IntArray:
        positions = as_rows(indices)
        if not -self._size <= positions.min() <= positions.max() < self._size:
            raise outside_error(positions, self._size)
        return positions % self._size

    def _table(self, name: str) -> IntArray:
        return read_only(self._files[name].view("<i8").astype(np.int64, copy=False))


@batch_reader.register(ExchangedDataset)
def _result_reader(result: ExchangedDataset) -> BatchReader | None:
    samples = result._samples
    if not isinstance(samples, RowSamples):
        return None
    return lambda rows: samples.read_batch(result._positions(rows)) if len(rows) else None


@local_data.register(ExchangedDataset)
def _local_data(result: ExchangedDataset) -> LocalData:
    description = result._description
    return LocalData(result.sizes, description.get("rank"), description.get("exchange"))


def source_of(dataset: Any) -> Any:
    """Return the map-style dataset that ``dataset`` is, or that it came from by exchanges."""
    if isinstance(dataset, ExchangedDataset):
        return dataset._samples.source
    check_map_style(dataset)
    return dataset
