"""What each client holds of each cluster before an exchange, and what of that may move."""

from dataclasses import dataclass

import numpy as np

from torchfedshard._core.arguments import as_weights
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard._core.cluster_index import encoding_of
from torchfedshard._core.grouping import Encoding, code_type
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.types import Mask
from torchfedshard.partition._cells import Cells
from torchfedshard.partition._partition import Partition, as_partition, at_members


@dataclass(frozen=True, eq=False)
class Holdings:
    partition: Partition
    keys: Array
    held: Cells
    movable: Cells
    movable_codes: Array
    """The cluster of each client's members in turn. A private member has ``len(keys)``."""
    num_samples: int | None = None
    """The length of the dataset. Pickles of version 0.1.0 lack it."""

    @classmethod
    def of(
        cls,
        partition: Partition,
        clusters: Labels,
        keys: Labels | None = None,
        private: Mask | None = None,
    ) -> "Holdings":
        partition = as_partition(partition)
        found, codes = encoding_of(clusters, "clusters")
        if keys is not None:
            found, codes = _renumbered(Encoding(found, codes), as_labels(keys, "keys"))
        member_codes = at_members(partition, codes, "clusters")
        held = Cells.tally(member_codes, partition.offsets, len(found))
        if private is None:
            return cls(partition, found, held, held, member_codes, len(codes))

        mask = as_private_mask(private, len(codes)).view(np.uint8)
        member_codes[at_members(partition, mask, "private") != 0] = len(found)
        cells = Cells.tally(member_codes, partition.offsets, len(found) + 1)
        free = cells.code < len(found)
        movable = Cells(held.shape, cells.client[free], cells.code[free], cells.count[free])
        return cls(partition, found, held, movable, member_codes, len(codes))

    @property
    def num_clients(self) -> int:
        return len(self.partition)

    @property
    def num_clusters(self) -> int:
        return len(self.keys)


def cells_of(table: IntArray) -> Cells:
    """Return the sparse form of a clients x clusters table."""
    client, cluster = np.nonzero(table)
    return Cells(table.shape, client, cluster, table[client, cluster])


def as_private_mask(private: object, num_samples: int) -> Array:
    mask = as_labels(private, "private")
    if len(mask) and mask.dtype.kind != "b":
        raise TypeError(f"private must be a boolean mask over the samples, not of {mask.dtype}")
    if len(mask) != num_samples:
        raise ValueError(
            f"private has {len(mask)} entries but clusters has {num_samples}; pass one entry for "
            "each sample"
        )
    return mask.astype(np.bool_, copy=False)


def as_uplink(uplink: object, num_clients: int) -> FloatArray:
    if uplink is None:
        return np.ones(num_clients)
    return as_weights(uplink, "uplink", (num_clients,), "each client's seconds per sample")


def as_downlink(downlink: object, num_clients: int) -> FloatArray:
    if downlink is None:
        return np.zeros(num_clients)
    return as_weights(downlink, "downlink", (num_clients,), "each client's seconds per sample")


def _renumbered(clusters: Encoding, keys: Array) -> Encoding:
    number_of = {key: number for number, key in enumerate(keys.tolist())}
    if len(number_of) < len(keys):
        repeated = next(key for at, key in enumerate(keys.tolist()) if number_of[key] != at)
        raise ValueError(f"keys lists {repeated!r} twice; list each cluster once")
    try:
        numbers = [number_of[key] for key in clusters.keys.tolist()]
    except KeyError as error:
        raise ValueError(f"keys lacks the cluster {error}; list every cluster") from None
    return Encoding(keys.copy(), np.array(numbers, dtype=code_type(len(keys)))[clusters.codes])
