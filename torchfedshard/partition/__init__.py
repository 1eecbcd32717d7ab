"""Ways to split a dataset among clients.

No scheme uses a sample twice, and only ``matching`` and ``total=`` leave any unused. The same
arguments give the same partition.
"""

from torchfedshard.partition._partition import Partition
from torchfedshard.partition._schemes.by_class import from_counts, pathological
from torchfedshard.partition._schemes.by_column import by_id, by_value
from torchfedshard.partition._schemes.dirichlet import (
    client_dirichlet,
    dirichlet,
    multilabel_dirichlet,
)
from torchfedshard.partition._schemes.iid import dirichlet_sizes, iid, lognormal_sizes
from torchfedshard.partition._schemes.matching import matching
from torchfedshard.partition._schemes.shards import sorted_shards, unbalanced_shards
from torchfedshard.partition._side_by_side import plot_side_by_side

__all__ = [
    "Partition",
    "by_id",
    "by_value",
    "client_dirichlet",
    "dirichlet",
    "dirichlet_sizes",
    "from_counts",
    "iid",
    "lognormal_sizes",
    "matching",
    "multilabel_dirichlet",
    "pathological",
    "plot_side_by_side",
    "sorted_shards",
    "unbalanced_shards",
]
