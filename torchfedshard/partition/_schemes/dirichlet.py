"""Label skew drawn from a Dirichlet distribution, by class or by client."""

from collections.abc import Sequence

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_flag, as_floats, as_int, as_positive, plain_scalar
from torchfedshard._core.arrays import (
    Array,
    FloatArray,
    IntArray,
    concatenated_ranges,
    group_numbers,
    offsets_of,
)
from torchfedshard._core.draws import apportion, even_split, shuffled, shuffled_within
from torchfedshard._core.grouping import group
from torchfedshard._core.labels import Labels
from torchfedshard._core.multi_hot import MultiHot, as_multi_hot
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._core.threads import thread_count
from torchfedshard.partition._partition import Partition
from torchfedshard.partition._schemes.dealing import (
    as_num_clients,
    as_total,
    classes_of,
    client_sizes,
    deal_classes,
)


def dirichlet(
    labels: Labels,
    num_clients: int,
    *,
    alpha: float | Sequence[float] | Array,
    min_size: int = 1,
    self_balancing: bool = False,
    seed: int = 0,
) -> Partition:
    """Divide each class among the clients by a draw from Dir(alpha). Client sizes vary.

    Args:
        labels: One label per sample.
        num_clients: How many clients.
        alpha: The concentration, from 1e-100 to 1e100. Near 0, each class goes to one client, and a
            large value divides each class evenly. If you pass one value per client, a client's
            expected size is in proportion to its value.
        min_size: A client with fewer samples gets more from the other clients, in proportion to
            what each can spare. As few samples move as possible, and they are of as few classes as
            possible.
        self_balancing: As in NIID-Bench, a client gets no further class once it has
            ``len(labels) / num_clients`` samples.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once.

    Raises:
        ValueError: There are fewer samples than ``num_clients * min_size``, or ``alpha`` is not
            positive.

    Examples:
        >>> shards = dirichlet([0, 1, 2, 3] * 250, 20, alpha=0.01, min_size=10)
        >>> int(shards.sizes.sum()), int(shards.sizes.min())
        (1000, 10)
    """
    classes, seed = classes_of(labels), as_seed(seed)
    min_size = as_int(min_size, "min_size")
    num_clients = as_num_clients(num_clients, len(classes.order), min_size, "min_size")
    balancing = as_flag(self_balancing, "self_balancing")
    owners = _share_classes(classes.offsets, num_clients, alpha, balancing, seed)
    _top_up(owners, num_clients, min_size, seed)
    return deal_classes(classes, owners, num_clients, derive_key(seed, "dirichlet members"))


def multilabel_dirichlet(
    labels: Labels,
    num_clients: int,
    *,
    alpha: float | Sequence[float] | Array,
    min_size: int = 1,
    seed: int = 0,
) -> Partition:
    """Like ``dirichlet``, for samples that can have several labels each.

    The samples of the rarest label are divided first. Each further label divides those of its
    samples that have no client yet. Samples without a label are dealt evenly. One-hot rows give the
    same partition as ``dirichlet``.

    Args:
        labels: A samples x labels table of 0 and 1, dense or as a SciPy sparse matrix.
        num_clients: How many clients.
        alpha: As in ``dirichlet``.
        min_size: As in ``dirichlet``.
        seed: Picks the partition.

    Returns:
        A partition in which each sample has one owner.

    Raises:
        ValueError: The table has other values, or too few samples for ``min_size``.

    Examples:
        >>> rows = [[1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 0]] * 50
        >>> shards = multilabel_dirichlet(rows, 5, alpha=0.5)
        >>> shards.counts(rows, multilabel=True).sum(axis=0).tolist()
        [50, 150, 50]
    """
    table, seed = as_multi_hot(labels), as_seed(seed)
    classes = classes_of(_rarest_labels(table))
    min_size = as_int(min_size, "min_size")
    num_clients = as_num_clients(num_clients, len(classes.order), min_size, "min_size")
    labelled = classes.offsets[:-1] if classes.keys[-1] == table.num_labels else classes.offsets
    num_unlabelled = len(classes.order) - int(labelled[-1])
    even = even_split(num_unlabelled, num_clients, derive_key(seed, "multilabel unlabelled"))
    owners = _share_classes(labelled, num_clients, alpha, False, seed)
    owners = np.concatenate([owners, group_numbers(even)])
    _top_up(owners, num_clients, min_size, seed)
    return deal_classes(classes, owners, num_clients, derive_key(seed, "dirichlet members"))


def client_dirichlet(
    labels: Labels,
    num_clients: int,
    *,
    alpha: float | Sequence[float] | Array,
    sizes: Sequence[float] | Array | None = None,
    total: int | None = None,
    seed: int = 0,
) -> Partition:
    """Give each client a mix of classes drawn from Dir(alpha), and a set size.

    The clients draw one sample at a time, in random turns. When a class runs out, each client's mix
    is renormalised over the remaining classes.

    Args:
        labels: One label per sample.
        num_clients: How many clients.
        alpha: The concentration of each class: one value, or one per sorted distinct label. Near 0,
            a client has one class. If the clients want more of a class than it has, the class runs
            out. A smaller ``total`` makes that less likely.
        sizes: A weight for each client's size. By default, the sizes differ by at most one.
        total: Use only this many samples. With ``total=sum(sizes)``, the sizes are exact counts.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once, or ``total`` of them.

    Raises:
        ValueError: There are too few samples for the clients or for ``total``, or ``alpha`` or
            ``sizes`` has the wrong length.

    Examples:
        >>> client_dirichlet([0, 1, 2, 3] * 25, 4, alpha=0.1).sizes.tolist()
        [25, 25, 25, 25]
    """
    classes, seed = classes_of(labels), as_seed(seed)
    total = as_total(total, len(classes.order))
    num_clients = as_num_clients(num_clients, total)
    counts = client_sizes(total, num_clients, sizes, derive_key(seed, "client_dirichlet sizes"))
    owners = _native.draw_from_mixes(
        classes.offsets,
        offsets_of(counts),
        shuffled(group_numbers(counts), derive_key(seed, "client_dirichlet turns")),
        _as_alphas(alpha, len(classes.keys), "sorted distinct label"),
        derive_key(seed, "client_dirichlet"),
    )
    return deal_classes(classes, owners, num_clients, derive_key(seed, "client_dirichlet members"))


def _as_alphas(alpha: object, count: int, unit: str) -> FloatArray:
    """Return ``count`` concentrations, or just one if they are all equal."""
    if isinstance(alpha, str) or not hasattr(plain_scalar(alpha), "__len__"):
        return np.array([as_positive(alpha, "alpha")])
    alphas = as_floats(alpha, "alpha", (count,), f"one value per {unit}")
    valid = (alphas >= 1e-100) & (alphas <= 1e100)
    if not valid.all():
        at = int(valid.argmin())
        raise ValueError(f"alpha[{at}] is {alphas[at]}; it must be from 1e-100 to 1e100")
    return alphas[:1] if (alphas == alphas[0]).all() else alphas


def _share_classes(
    offsets: IntArray, num_clients: int, alpha: object, self_balancing: bool, seed: int
) -> IntArray:
    """Return the clients of each class's samples, class by class."""
    alphas, key = _as_alphas(alpha, num_clients, "client"), derive_key(seed, "dirichlet")
    return _native.dirichlet_owners(
        offsets, num_clients, alphas, self_balancing, key, thread_count()
    )


def _rarest_labels(table: MultiHot) -> IntArray:
    """Return each sample's rarest label, the lowest of equals, or ``num_labels`` if it has none."""
    by_rarity = np.argsort(np.bincount(table.columns, minlength=table.num_labels), kind="stable")
    ranks = np.full(len(table), table.num_labels)
    np.minimum.at(ranks, group_numbers(table.sizes), np.argsort(by_rarity)[table.columns])
    return np.append(by_rarity, table.num_labels).take(ranks)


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
