"""Label skew from shards of label-sorted samples."""

import numpy as np

from torchfedshard._core.arguments import as_int, as_number
from torchfedshard._core.arrays import IntArray, group_numbers
from torchfedshard._core.draws import apportion, even_split, random_order, shuffled
from torchfedshard._core.labels import Labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard.partition._partition import Partition
from torchfedshard.partition._schemes.dealing import as_num_clients, classes_of, deal_classes


def sorted_shards(
    labels: Labels, num_clients: int, *, shards_per_client: int = 2, seed: int = 0
) -> Partition:
    """Sort by label, cut into near-equal shards, and deal them at random (McMahan et al. 2017).

    Args:
        labels: One label per sample.
        num_clients: How many clients.
        shards_per_client: How many shards each client gets.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once.

    Raises:
        ValueError: There are more shards than samples.

    Examples:
        >>> labels = [0, 1, 2, 3] * 25
        >>> (sorted_shards(labels, 2).counts(labels) > 0).sum(axis=1).tolist()
        [2, 2]
    """
    classes, seed = classes_of(labels), as_seed(seed)
    num_samples = len(classes.order)
    shards_per_client = as_int(shards_per_client, "shards_per_client", minimum=1)
    num_clients = as_num_clients(num_clients, num_samples, shards_per_client, "shards_per_client")
    owners = _shard_owners(num_samples, num_clients, shards_per_client, seed)
    return deal_classes(classes, owners, num_clients, derive_key(seed, "shards members"))


def unbalanced_shards(
    labels: Labels,
    num_clients: int,
    *,
    size_exponent: float,
    sorted_fraction: float,
    shards_per_client: int = 2,
    seed: int = 0,
) -> Partition:
    """Deal part of the samples as ``sorted_shards``, and the rest by a power law.

    Args:
        labels: One label per sample.
        num_clients: How many clients.
        size_exponent: Client ``c`` gets the rest in proportion to ``(c + 1) ** -size_exponent``.
        sorted_fraction: The fraction of the samples, picked at random, that is dealt in shards.
        shards_per_client: How many shards each client gets.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once.

    Raises:
        ValueError: ``sorted_fraction`` leaves fewer samples than there are shards.

    Examples:
        >>> labels = [0, 1] * 60
        >>> unbalanced_shards(labels, 2, size_exponent=1, sorted_fraction=0.5).sizes.tolist()
        [70, 50]
    """
    classes, seed = classes_of(labels), as_seed(seed)
    num_samples = len(classes.order)
    num_clients = as_num_clients(num_clients, num_samples)
    shards_per_client = as_int(shards_per_client, "shards_per_client", minimum=1)
    exponent = as_number(size_exponent, "size_exponent")
    fraction = as_number(sorted_fraction, "sorted_fraction", minimum=0, maximum=1)
    num_sorted, num_shards = round(fraction * num_samples), num_clients * shards_per_client
    if fraction > 0 and num_sorted < num_shards:
        raise ValueError(
            f"sorted_fraction={fraction} gives {num_sorted} samples for {num_shards} shards; "
            "raise it, or lower num_clients or shards_per_client"
        )

    in_shards = random_order(num_samples, derive_key(seed, "shards subset")) < num_sorted
    owners = np.empty(num_samples, dtype=np.int64)
    if num_sorted:
        owners[in_shards] = _shard_owners(num_sorted, num_clients, shards_per_client, seed)
    # Relative to the largest client, so that no power overflows.
    ranks = np.arange(1, num_clients + 1) / (1 if exponent >= 0 else num_clients)
    rest = apportion(num_samples - num_sorted, ranks**-exponent, derive_key(seed, "rest sizes"))
    owners[~in_shards] = shuffled(group_numbers(rest), derive_key(seed, "rest owners"))
    return deal_classes(classes, owners, num_clients, derive_key(seed, "shards members"))


def _shard_owners(
    num_samples: int, num_clients: int, shards_per_client: int, seed: int
) -> IntArray:
    """Return the owner of each position among the sorted samples."""
    num_shards = num_clients * shards_per_client
    sizes = even_split(num_samples, num_shards, derive_key(seed, "shard sizes"))
    return np.repeat(random_order(num_shards, derive_key(seed, "shards")) % num_clients, sizes)
