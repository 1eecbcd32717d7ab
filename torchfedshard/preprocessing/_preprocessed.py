"""The result of ``preprocess``, and where its datasets lie in a cache entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from torchfedshard._core.arguments import as_client
from torchfedshard._core.arrays import Array
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._arrays.memory_maps import map_saved_array
from torchfedshard.datasets._client_mark import as_client_dataset
from torchfedshard.partition import Partition


@dataclass(frozen=True, eq=False, repr=False)
class Preprocessed:
    """What ``preprocess`` returns. A sample of each dataset is ``(item, label)``.

    Attributes:
        clients: One ``ArrayDataset`` for each client.
        test: The test split.
        valid: The validation split, or ``None``.
        partition: What the partitioner returned: it indexes the training samples that were kept.
        classes: The distinct labels of the training samples that were kept, sorted. With
            ``one_hot``, they are the columns.
        from_cache: Whether the files were there already.
        folder: Holds the folders ``client-0``, ``client-1``, ..., ``test`` and ``valid``; ``None``
            without the cache.
    """

    clients: Sequence[ArrayDataset]
    test: ArrayDataset
    valid: ArrayDataset | None
    partition: Partition
    classes: Array
    from_cache: bool
    folder: Path | None

    def __repr__(self) -> str:
        valid = "" if self.valid is None else f", {len(self.valid):,} validation"
        return (
            f"Preprocessed({len(self.clients):,} clients; {int(self.partition.sizes.sum()):,} "
            f"training{valid} and {len(self.test):,} test samples; from_cache={self.from_cache})"
        )


ITEMS_FILE, LABELS_FILE, CLASSES_FILE = "items.npy", "labels.npy", "classes.npy"


def client_name(client: int) -> str:
    return f"client-{client}"


def open_split(folder: Path) -> ArrayDataset:
    return ArrayDataset(tuple(map_saved_array(folder / name) for name in (ITEMS_FILE, LABELS_FILE)))


class StoredClients(Sequence[ArrayDataset]):
    """Maps a client's files when it is asked for."""

    def __init__(self, folder: Path, num_clients: int) -> None:
        self._folder, self._num_clients = folder, num_clients
        self._latest: tuple[int, ArrayDataset] | None = None

    def __len__(self) -> int:
        return self._num_clients

    @overload
    def __getitem__(self, client: int) -> ArrayDataset: ...
    @overload
    def __getitem__(self, client: slice) -> list[ArrayDataset]: ...
    def __getitem__(self, client: int | slice) -> ArrayDataset | list[ArrayDataset]:
        if isinstance(client, slice):
            return [self[number] for number in range(len(self))[client]]
        number = as_client(client, len(self))
        latest = self._latest
        if latest is None or latest[0] != number:
            dataset = as_client_dataset(open_split(self._folder / client_name(number)), number)
            latest = self._latest = number, dataset
        return latest[1]

    def __repr__(self) -> str:
        return f"<{len(self):,} clients in {self._folder}>"
