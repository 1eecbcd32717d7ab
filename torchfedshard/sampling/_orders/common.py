"""What the orders that draw by label or by weight have in common."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array, FloatArray, IntArray, group_numbers
from torchfedshard._core.grouping import Encoding, Grouping, encode, gather, group
from torchfedshard._core.labels import as_labels
from torchfedshard.sampling._source import Source, Sources

DRAW_CONFLICTS = {
    "num_padded": "placeholders have no label or weight",
    "shuffle=False": "such an epoch is a random draw",
    "order": "only the native order can draw by label or weight",
    "a ReshuffledDataset": "an index means another sample in each epoch",
}


def encoded_balance(labels: Any, dataset_size: int) -> Encoding:
    # A schedule encodes once for all its samplers.
    encoding = labels if isinstance(labels, Encoding) else encode(as_labels(labels, "balance"))
    if len(encoding.codes) != dataset_size:
        raise ValueError(
            f"balance has {len(encoding.codes)} labels, but the dataset has {dataset_size} "
            "samples; pass one label for each sample of the dataset"
        )
    return encoding


def by_label(codes: Array, source: Source) -> Grouping:
    return group(codes if source.members is None else gather(codes, source.members))


def refuse_weightless(
    sources: Sources, weights_at: Callable[[IntArray], FloatArray], name: str
) -> None:
    """Raise if some source of a partition has samples, but none with a weight."""
    if (partition := sources.partition) is None or sources.source_of_client is None:
        return
    weighted_clients = group_numbers(partition.sizes)[weights_at(partition.indices) > 0]
    is_weightless = sources.sizes > 0
    is_weightless[sources.source_of_client[weighted_clients]] = False
    if is_weightless.any():
        client = np.argmax(is_weightless[sources.source_of_client] & (partition.sizes > 0))
        raise ValueError(
            f"{name} are 0 for every sample of client {client}, which leaves its rank nothing to "
            "draw; raise one, or leave the client out of partition"
        )
