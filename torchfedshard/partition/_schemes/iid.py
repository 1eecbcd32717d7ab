"""Random splits, and random client sizes."""

from collections.abc import Sequence

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, as_number, as_positive
from torchfedshard._core.arrays import Array, FloatArray
from torchfedshard._core.draws import shuffled
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard.partition._partition import Partition
from torchfedshard.partition._schemes.dealing import (
    as_num_clients,
    as_total,
    client_sizes,
    from_owners,
)


def iid(
    labels_or_count: Labels | int,
    num_clients: int,
    *,
    sizes: Sequence[float] | Array | None = None,
    total: int | None = None,
    seed: int = 0,
) -> Partition:
    """Deal the samples at random.

    Args:
        labels_or_count: The labels, or just how many samples there are.
        num_clients: How many clients.
        sizes: A weight for each client's size. By default, the sizes differ by at most one.
        total: Use only this many samples. With ``total=sum(sizes)``, the sizes are exact counts.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once, or ``total`` of them.

    Raises:
        ValueError: There are too few samples for the clients or for ``total``, or ``sizes`` is not
            one weight per client.

    Examples:
        >>> iid(100, 3, sizes=[1, 1, 2]).sizes.tolist()
        [25, 25, 50]
        >>> iid(100, 2, sizes=[10, 30], total=40).sizes.tolist()
        [10, 30]
    """
    if hasattr(labels_or_count, "__len__") and getattr(labels_or_count, "ndim", 1) != 0:
        num_samples = len(as_labels(labels_or_count))
    else:
        num_samples = as_int(labels_or_count, "labels_or_count")
    total = as_total(total, num_samples)
    num_clients, seed = as_num_clients(num_clients, total), as_seed(seed)
    counts = client_sizes(total, num_clients, sizes, derive_key(seed, "iid sizes"))
    owners = np.repeat(np.arange(-1, num_clients), np.append(num_samples - total, counts))
    return from_owners(shuffled(owners, derive_key(seed, "iid")), num_clients)


def dirichlet_sizes(num_clients: int, *, alpha: float, seed: int = 0) -> FloatArray:
    """Draw weights for ``sizes=`` from Dir(alpha). They sum to 1.

    Args:
        num_clients: How many clients.
        alpha: The concentration. The smaller it is, the more the weights differ.
        seed: Picks the weights.

    Returns:
        One weight per client.

    Raises:
        ValueError: ``num_clients`` or ``alpha`` is not positive.

    Examples:
        >>> len(iid(1000, 5, sizes=dirichlet_sizes(5, alpha=2.0)))
        5
    """
    weights = _native.dirichlet_weights(
        as_int(num_clients, "num_clients", minimum=1),
        as_positive(alpha, "alpha"),
        derive_key(as_seed(seed), "dirichlet_sizes"),
    )
    return _shares(weights)


def lognormal_sizes(num_clients: int, *, sigma: float, seed: int = 0) -> FloatArray:
    """Draw weights for ``sizes=`` from a log-normal distribution. They sum to 1.

    Args:
        num_clients: How many clients.
        sigma: The standard deviation of the weights' logarithms. 0 gives equal weights.
        seed: Picks the weights.

    Returns:
        One weight per client.

    Raises:
        ValueError: ``num_clients`` is not positive, or ``sigma`` is negative.

    Examples:
        >>> lognormal_sizes(4, sigma=0).tolist()
        [0.25, 0.25, 0.25, 0.25]
    """
    count = as_int(num_clients, "num_clients", minimum=1)
    normals = _native.normals(count, derive_key(as_seed(seed), "lognormal_sizes"))
    return _shares(np.exp((normals - normals.max()) * as_number(sigma, "sigma", minimum=0)))


def _shares(weights: FloatArray) -> FloatArray:
    # A running sum has one order of additions; np.sum's may change between versions.
    return weights / float(np.cumsum(weights)[-1])
