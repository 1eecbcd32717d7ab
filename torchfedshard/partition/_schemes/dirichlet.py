"""Label skew drawn from a Dirichlet distribution, by class or by client."""

from collections.abc import Sequence

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_flag, as_int, as_positive
from torchfedshard._core.arrays import (
    Array,
    IntArray,
    concatenated_ranges,
    group_numbers,
    offsets_of,
)
from torchfedshard._core.draws import apportion, shuffled, shuffled_within
from torchfedshard._core.grouping import group
from torchfedshard._core.labels import Labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._core.threads import thread_count
from torchfedshard.partition._partition import Partition
from torchfedshard.partition._schemes.dealing import (
    as_num_clients,
    classes_of,
    client_sizes,
    deal_classes,
)


def dirichlet(
    labels: Labels,
    num_clients: int,
    *,
    alpha: float,
    min_size: int = 1,
    self_balancing: bool = False,
    seed: int = 0,
) -> Partition:
    """Share each class among the clients by a draw from Dir(alpha). Client sizes vary.

    Args:
        labels: One label per sample.
        num_clients: How many clients.
        alpha: Near 0, each class goes to one client; when large, to all alike.
        min_size: Smaller clients are topped up from the others, moving the fewest samples.
        self_balancing: As in NIID-Bench, a client that holds ``N / num_clients`` samples gets no
            further class.
        seed: Picks the partition.

    Example:
        >>> shards = dirichlet([0, 1, 2, 3] * 250, 20, alpha=0.01, min_size=10)
        >>> int(shards.sizes.sum()), int(shards.sizes.min())
        (1000, 10)
    """
    classes, seed = classes_of(labels), as_seed(seed)
    min_size = as_int(min_size, "min_size")
    num_clients = as_num_clients(num_clients, len(classes.order), min_size, "min_size")
    owners = _native.dirichlet_owners(
        classes.offsets,
        num_clients,
        as_positive(alpha, "alpha"),
        as_flag(self_balancing, "self_balancing"),
        derive_key(seed, "dirichlet"),
        thread_count(),
    )
    _top_up(owners, num_clients, min_size, seed)
    return deal_classes(classes, owners, num_clients, derive_key(seed, "dirichlet members"))


def client_dirichlet(
    labels: Labels,
    num_clients: int,
    *,
    alpha: float,
    sizes: Sequence[float] | Array | None = None,
    seed: int = 0,
) -> Partition:
    """Give each client a mix of classes drawn from Dir(alpha), and a set size.

    The clients draw one sample at a time, in random turns. When a class runs out, their mixes are
    renormalised over the rest.

    Args:
        labels: One label per sample.
        num_clients: How many clients.
        alpha: The concentration of each class. Near 0, a client has one class.
        sizes: A weight for each client's size. By default the sizes are equal, within one.
        seed: Picks the partition.

    Example:
        >>> client_dirichlet([0, 1, 2, 3] * 25, 4, alpha=0.1).sizes.tolist()
        [25, 25, 25, 25]
    """
    classes, seed = classes_of(labels), as_seed(seed)
    num_samples = len(classes.order)
    num_clients = as_num_clients(num_clients, num_samples)
    counts = client_sizes(
        num_samples, num_clients, sizes, derive_key(seed, "client_dirichlet sizes")
    )
    owners = _native.draw_from_mixes(
        classes.offsets,
        offsets_of(counts),
        shuffled(group_numbers(counts), derive_key(seed, "client_dirichlet turns")),
        as_positive(alpha, "alpha"),
        derive_key(seed, "client_dirichlet"),
    )
    return deal_classes(classes, owners, num_clients, derive_key(seed, "client_dirichlet members"))


def _top_up(owners: IntArray, num_clients: int, min_size: int, seed: int) -> None:
    """Rewrite the fewest ``owners`` so that each client has ``min_size``."""
    sizes = np.bincount(owners, minlength=num_clients)
    missing = np.maximum(min_size - sizes, 0)
    if not missing.any():
        return
    spare = np.maximum(sizes - min_size, 0).astype(np.float64)
    given = apportion(int(missing.sum()), spare, derive_key(seed, "min_size donors"))
    offsets = offsets_of(sizes)
    places = shuffled_within(group(owners).order, offsets, derive_key(seed, "min_size samples"))
    # Sorted places are sorted by class, so a client that is topped up stays as skewed as it can.
    freed = np.sort(places[concatenated_ranges(offsets[:-1], given)])
    takers = shuffled(np.flatnonzero(missing), derive_key(seed, "min_size takers"))
    owners[freed] = np.repeat(takers, missing[takers])
