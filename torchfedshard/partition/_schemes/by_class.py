"""Label skew that says outright who holds which classes."""

from collections.abc import Sized

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, as_weights
from torchfedshard._core.arrays import IntArray, concatenated_ranges, group_numbers
from torchfedshard._core.draws import apportion, capped_even_split, random_order, shuffled_within
from torchfedshard._core.grouping import group
from torchfedshard._core.labels import Labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._core.types import Numbers
from torchfedshard.partition._partition import Partition
from torchfedshard.partition._schemes.dealing import as_num_clients, classes_of, deal_classes


def pathological(
    labels: Labels, num_clients: int, *, classes_per_client: int, seed: int = 0
) -> Partition:
    """Give each client exactly ``classes_per_client`` classes, each split evenly among its holders.

    A class's *holders* are the clients that get it. The classes' numbers of holders differ by at
    most one, except that no class has more holders than samples.

    Args:
        labels: One label per sample.
        num_clients: How many clients.
        classes_per_client: How many classes each client gets.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once.

    Raises:
        ValueError: The clients cannot cover all classes, or the classes have too few samples for
            their holders.

    Examples:
        >>> labels = list(range(10)) * 30
        >>> shards = pathological(labels, 5, classes_per_client=4)
        >>> (shards.counts(labels) > 0).sum(axis=1).tolist()
        [4, 4, 4, 4, 4]
    """
    classes, seed = classes_of(labels), as_seed(seed)
    set_size = as_int(classes_per_client, "classes_per_client", minimum=1)
    num_clients = as_num_clients(num_clients, len(classes.order), set_size, "classes_per_client")
    holders = _count_holders(classes.counts, num_clients, set_size, seed)

    # Assigned in turn, no client gets a class twice. Random swaps then remove the pattern.
    class_order = random_order(len(holders), derive_key(seed, "pathological deck"))
    repeated = np.repeat(class_order, holders[class_order])
    class_sets = repeated.reshape(set_size, num_clients).T.flatten()
    _native.swap_classes(
        class_sets, set_size, len(holders), derive_key(seed, "pathological trades")
    )

    by_class = group(class_sets)
    holder_places = shuffled_within(
        by_class.order, by_class.offsets, derive_key(seed, "pathological")
    )
    place_among_holders = concatenated_ranges(np.zeros_like(holders), holders)
    share, extra = np.divmod(classes.counts, holders)
    amounts = np.repeat(share, holders) + (place_among_holders < np.repeat(extra, holders))
    owners = np.repeat(holder_places // set_size, amounts)
    return deal_classes(classes, owners, num_clients, derive_key(seed, "pathological members"))


def from_counts(labels: Labels, counts: Numbers, *, seed: int = 0) -> Partition:
    """Divide each class among the clients in proportion to a clients x labels table.

    The columns are the sorted distinct labels. Each column is scaled to the size of its class, so a
    column that already sums to that size gives exact counts.

    Args:
        labels: One label per sample.
        counts: A row for each client, of counts or of weights in any scale.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once.

    Raises:
        ValueError: ``counts`` has the wrong shape or a negative entry, or gives a label to no
            client.

    Examples:
        >>> labels = ["a"] * 4 + ["b"] * 6
        >>> from_counts(labels, [[3, 0.5], [1, 0.5]]).counts(labels).tolist()
        [[3, 3], [1, 3]]
    """
    classes, seed = classes_of(labels), as_seed(seed)
    if not isinstance(counts, Sized) or len(counts) == 0:
        raise ValueError(f"counts must be a table with a row for each client, not {counts!r}")
    shape = (len(counts), len(classes.keys))
    table = as_weights(counts, "counts", shape, "clients x sorted distinct labels")
    owners = []
    for k, (size, shares) in enumerate(zip(classes.counts.tolist(), table.T, strict=True)):
        if not shares.any():
            raise ValueError(
                f"counts gives label {classes.keys.tolist()[k]!r} (column {k}) to no client, so "
                f"its {size} samples would be lost; give some client a positive count of it, or "
                "remove those samples"
            )
        owners.append(group_numbers(apportion(size, shares, derive_key(seed, "from_counts", k))))
    key = derive_key(seed, "from_counts members")
    return deal_classes(classes, np.concatenate(owners), len(table), key)


def _count_holders(class_sizes: IntArray, num_clients: int, set_size: int, seed: int) -> IntArray:
    num_classes, num_holders = len(class_sizes), num_clients * set_size
    request = f"num_clients={num_clients} with classes_per_client={set_size}"
    if set_size > num_classes:
        raise ValueError(
            f"classes_per_client={set_size} exceeds the {num_classes} classes there are; lower it"
        )
    if num_holders < num_classes:
        raise ValueError(
            f"{request} covers only {num_holders} of the {num_classes} classes, so samples would "
            "be lost; raise one of the two"
        )
    most_holders = np.minimum(class_sizes, num_clients)
    if most_holders.sum() < num_holders:
        raise ValueError(
            f"{request} needs {num_holders} pairs of a client and a class, but the classes have "
            f"samples for only {most_holders.sum()}; lower one of the two"
        )
    return capped_even_split(num_holders, most_holders, derive_key(seed, "pathological holders"))
