"""The steps that the schemes share: checking a request, and turning owners into a partition."""

import numpy as np

from torchfedshard._core.arguments import as_int, as_weights
from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.cluster_index import grouping_of
from torchfedshard._core.draws import apportion, even_split, shuffled_within
from torchfedshard._core.grouping import Grouping, group
from torchfedshard._core.labels import Labels
from torchfedshard.partition._partition import Partition, from_flat


def classes_of(labels: Labels, name: str = "labels") -> Grouping:
    classes = grouping_of(labels, name)
    if len(classes.order) == 0:
        raise ValueError(f"{name} is empty, so there is nothing to partition")
    return classes


def as_num_clients(num_clients: int, num_samples: int, samples_each: int = 1, why: str = "") -> int:
    """Check that every client can have ``samples_each``, which the argument ``why`` asked for."""
    num_clients = as_int(num_clients, "num_clients", minimum=1, maximum=2**31 - 1)
    if num_clients * samples_each > num_samples:
        asked = f" with {why}={samples_each}" if why else ""
        raise ValueError(
            f"num_clients={num_clients}{asked} needs {num_clients * samples_each} samples, but "
            f"there are {num_samples}; lower num_clients{f' or {why}' if why else ''}"
        )
    return num_clients


def as_total(total: int | None, num_samples: int) -> int:
    """Return how many of the samples to use."""
    if total is None:
        return num_samples
    if (total := as_int(total, "total", minimum=1)) > num_samples:
        raise ValueError(f"total={total} exceeds the {num_samples} samples there are; lower it")
    return total


def client_sizes(num_samples: int, num_clients: int, sizes: object, key: int) -> IntArray:
    """Return equal sizes, or sizes in proportion to the weights ``sizes``."""
    if sizes is None:
        return even_split(num_samples, num_clients, key)
    weights = as_weights(sizes, "sizes", (num_clients,), "one weight per client")
    if not weights.any():
        raise ValueError("sizes are all 0; give at least one client a positive weight")
    return apportion(num_samples, weights, key)


def from_owners(owners: IntArray, num_clients: int) -> Partition:
    """Make the partition in which sample ``i`` belongs to client ``owners[i]``, or none if -1."""
    by_owner = group(owners)
    sizes = np.zeros(num_clients + 1, dtype=np.int64)
    sizes[by_owner.keys + 1] = by_owner.counts
    members = by_owner.order[sizes[0] :].copy() if sizes[0] else by_owner.order
    return from_flat(members, offsets_of(sizes[1:]))


def from_order(order: IntArray, owners: IntArray, num_clients: int) -> Partition:
    """Make the partition in which sample ``order[i]`` belongs to client ``owners[i]``."""
    owner_of_sample = np.empty(len(order), dtype=np.int64)
    owner_of_sample[order] = owners
    return from_owners(owner_of_sample, num_clients)


def deal_classes(classes: Grouping, owners: IntArray, num_clients: int, key: int) -> Partition:
    """Assign random members of each class; ``owners`` lists their clients, class by class."""
    return from_order(shuffled_within(classes.order, classes.offsets, key), owners, num_clients)
