"""What a rank holds after an exchange."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, as_number, check_map_style
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray, read_only
from torchfedshard._core.files import PathLike, as_path
from torchfedshard.data._batches import BatchReader, as_rows, batch_reader, outside_error
from torchfedshard.silo._encoded_samples import EncodedSamples
from torchfedshard.silo._encoding.keys import keys_from_json
from torchfedshard.silo._row_samples import RowSamples, layout_of
from torchfedshard.silo._storage.manifest import damaged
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

    @property
    def _local_sizes(self) -> IntArray:
        """Marks this dataset as one that the ranks do not share."""
        return self.sizes

    @cached_property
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


def open_store(store: PathLike, dataset: Any) -> ExchangedDataset:
    """Return the result of an earlier ``exchange_samples(dataset, ..., store=store)``.

    It needs no other rank. All of the store is read once, and compared with its checksums.

    Args:
        store: This rank's folder.
        dataset: This rank's own dataset, as it was before any exchange. The store holds only what
            arrived, and which of these samples stayed.

    Example:
        >>> from torchfedshard import exchange_samples
        >>> result = exchange_samples(["ant", "bee"], [6, 6], max_moves=0, store="arrivals")
        >>> list(open_store("arrivals", ["ant", "bee"]))
        ['ant', 'bee']
    """
    folder = as_path(store, "store").absolute()
    source = source_of(dataset)
    files = StoredFiles(folder)
    files.verify()
    description = files.description
    if description.get("source_length") != len(source):
        raise ValueError(
            f"dataset has {len(source)} samples, but the store {folder} was made from one with "
            f"{description.get('source_length')}; pass this rank's dataset from before any exchange"
        )
    if description.get("layout") not in (None, layout_of(source)):
        raise ValueError(
            f"the store {folder} holds rows of the columns {description['layout']}; pass the "
            f"ArrayDataset that it was made from, not {source!r:.200}"
        )
    try:
        return _checked(ExchangedDataset._of(source, files, description))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise damaged(folder, f"its parts do not fit together ({error!r})") from error


def source_of(dataset: Any) -> Any:
    """Return the map-style dataset that ``dataset`` is, or that it came from by exchanges."""
    if isinstance(dataset, ExchangedDataset):
        return dataset._samples.source
    check_map_style(dataset)
    return dataset


def _checked(result: ExchangedDataset) -> ExchangedDataset:
    description = result._description
    for count in description["parts"] + description["sizes"]:
        as_int(count, "a size")
    as_number(description["pool_latency"], "pool_latency", minimum=0)
    if not len(result) == len(result.origin) == len(result.clusters):
        raise ValueError("its tables differ in length")
    for name, limit in (
        ("kept", description["source_length"]),
        ("pool", len(result)),
        ("clusters", len(description["keys"][1])),
    ):
        if ((result._table(name) < 0) | (result._table(name) >= limit)).any():
            raise ValueError(f"{name}.bin has an entry out of range")
    return result
