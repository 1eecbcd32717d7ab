"""Our schemes inside Flower Datasets, and its partitioners as a ``Partition``.

``FederatedDataset`` shuffles the rows before a partitioner sees them. Indices here count the rows
in their original order instead, which is the order of ``datasets.load_dataset``.
"""

import copy
import reprlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torchfedshard._core.arguments import as_choice, as_client, as_flag
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.extras import import_extra
from torchfedshard.partition._partition import Partition, as_partition, extent_of

if TYPE_CHECKING:
    from datasets import Dataset
    from flwr_datasets.partitioner import Partitioner as FlowerPartitioner

__all__ = ["Partitioner", "to_partition"]

_flower = import_extra("flwr_datasets.partitioner", extra="flower", purpose="Flower's integration")

_ROW = "torchfedshard row"
_ORDER_LOST = (
    "the original order of the rows cannot be traced: a preprocessor has rewritten or dropped "
    "some, or they were loaded with keep_in_memory=True. Preprocess each client's dataset instead"
)


class Partitioner(_flower.Partitioner):  # type: ignore[name-defined,misc]
    """A partitioner for ``FederatedDataset`` that splits by one of our schemes.

    The clients are those that the scheme gives for the unshuffled dataset, whatever Flower's
    ``shuffle`` and ``seed`` are.

    Args:
        scheme: A function from a NumPy array of labels to a partition, or a partition itself.
        column: The column that the function gets.

    Raises:
        ValueError: Raised when a client is loaded, if the column is missing, or if ``scheme`` is a
            partition that cannot be matched to rows that Flower has rewritten.

    Examples:
        >>> from datasets import Dataset
        >>> from torchfedshard.partition import by_id
        >>> partitioner = Partitioner(by_id, "writer")
        >>> partitioner.dataset = Dataset.from_dict({"writer": ["bo", "al", "bo"]})
        >>> partitioner.num_partitions, len(partitioner.load_partition(1))
        (2, 2)
    """

    def __init__(
        self, scheme: Callable[[Array], Partition] | Partition, column: str | None = None
    ) -> None:
        super().__init__()
        if not isinstance(scheme, Partition) and not callable(scheme):
            raise TypeError(
                "scheme must be a function from labels to a Partition, or a Partition, "
                f"not {reprlib.repr(scheme)}"
            )
        if callable(scheme) and not isinstance(column, str):
            raise TypeError(f"column must name the column that scheme gets, not {column!r}")
        self._scheme, self._column = scheme, column
        self._split: tuple[Partition, IntArray] | None = None

    @property
    def num_partitions(self) -> int:
        """How many clients there are."""
        return len(self._partition_and_positions()[0])

    def load_partition(self, partition_id: int) -> "Dataset":
        """Return a client's rows as a ``datasets.Dataset``, in the order of the partition."""
        partition, positions = self._partition_and_positions()
        return self.dataset.select(positions[partition[as_client(partition_id, len(partition))]])

    def _partition_and_positions(self) -> tuple[Partition, IntArray]:
        """Return the partition, and where each of its samples is after Flower's shuffle."""
        if self._split is not None:
            return self._split
        dataset = self.dataset
        rows = _stored_rows(dataset)
        positions = np.argsort(rows, kind="stable")
        if not isinstance(self._scheme, Partition):
            column = dataset.data.column(as_choice(self._column, "column", dataset.column_names))
            labels = np.asarray(column)[rows[positions]]
            partition = as_partition(self._scheme(labels), "the result of scheme")
        elif _has_original_order(dataset):
            partition = self._scheme
        else:
            raise ValueError(f"{_ORDER_LOST}, or pass a function of the labels as scheme")
        if extent_of(partition) > len(dataset):
            raise ValueError(
                f"the partition has the index {extent_of(partition) - 1}, but the dataset has "
                f"{len(dataset)} rows; use it for the split that it was made for"
            )
        self._split = partition, positions
        return self._split


def to_partition(partitioner: "FlowerPartitioner", *, original_order: bool = True) -> Partition:
    """Return the clients of any Flower partitioner that splits rows.

    Args:
        partitioner: A partitioner whose dataset is set, such as
            ``federated.partitioners["train"]``.
        original_order: Count the rows as they were before any shuffle or sort. Otherwise the
            indices are for ``partitioner.dataset``.

    Returns:
        A partition in which client ``c`` has the rows of ``load_partition(c)``, in their order.

    Raises:
        ValueError: There is no dataset yet, its original order is lost, or columns are split.

    Examples:
        >>> from datasets import Dataset
        >>> from flwr_datasets.partitioner import NaturalIdPartitioner
        >>> theirs = NaturalIdPartitioner("writer")
        >>> theirs.dataset = Dataset.from_dict({"writer": ["bo", "al", "cy"]}).shuffle()
        >>> [members.tolist() for members in to_partition(theirs)]
        [[1], [0], [2]]
    """
    if not isinstance(partitioner, _flower.Partitioner):
        raise TypeError(
            f"partitioner must be one of Flower's, not {type(partitioner).__name__}; "
            'a FederatedDataset has them as .partitioners["train"]'
        )
    if not partitioner.is_dataset_assigned():
        raise ValueError(
            "the partitioner has no dataset yet; set its .dataset, or take it from a "
            'FederatedDataset as .partitioners["train"]'
        )
    # This makes the partitioner draw its clients, and it may also sort its dataset.
    partitioner.load_partition(0)
    dataset = partitioner.dataset
    numbers = np.arange(dataset.data.num_rows)
    if not as_flag(original_order, "original_order"):
        numbers[_stored_rows(dataset)] = np.arange(len(dataset))
    elif not _has_original_order(dataset):
        raise ValueError(
            f"{_ORDER_LOST}, or pass original_order=False for indices into partitioner.dataset"
        )
    # A partitioner returns rows and not their indices. So a copy of it gets numbered rows.
    numbered = type(dataset)(
        dataset.data.table.append_column(_ROW, [numbers]),
        indices_table=dataset._indices,
        fingerprint=secrets.token_hex(8),  # Without one, the whole table is hashed.
    )
    twin = copy.deepcopy(partitioner, {id(dataset): numbered})
    clients = []
    for client in range(twin.num_partitions):
        part = twin.load_partition(client)
        if set(part.column_names) != set(numbered.column_names):
            raise ValueError(
                f"{type(partitioner).__name__} does not give its clients whole rows of its "
                "dataset, so a Partition cannot describe it"
            )
        clients.append(np.asarray(part.data.column(_ROW).take(_stored_rows(part))))
    return Partition.from_indices(clients, allow_overlap=True)


def _stored_rows(dataset: "Dataset") -> IntArray:
    """Return each row's place in the Arrow table, which a shuffle or a sort leaves as it is."""
    if dataset._indices is None:  # Hugging Face has no public name for this mapping.
        return np.arange(len(dataset), dtype=np.int64)
    return np.asarray(dataset._indices.column(0)).astype(np.int64)


def _has_original_order(dataset: "Dataset") -> bool:
    """Tell whether the dataset has each row of its table once, and the table is the loaded one."""
    size = dataset.data.num_rows
    if not np.array_equal(np.sort(_stored_rows(dataset)), np.arange(size)):
        return False
    if dataset.info.builder_name is None:  # Made by hand, so not by FederatedDataset.
        return True
    split = (dataset.info.splits or {}).get(str(dataset.split)) if dataset.split else None
    # map() and the like write a new table, in the shuffled order, to a file of this name.
    tables = [Path(file["filename"]).name for file in dataset.cache_files]
    is_loaded_table = bool(tables) and not tables[0].startswith("cache-")
    return is_loaded_table and (split is None or split.num_examples == size)
