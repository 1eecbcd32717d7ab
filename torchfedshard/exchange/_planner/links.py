"""Who may send to whom."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from torchfedshard._core.arguments import as_floats
from torchfedshard._core.arrays import Array, IntArray, first_true, sums_by, to_numpy
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import as_labels


@dataclass(frozen=True, eq=False)
class Links:
    """Clients fall into *groups*, between which there is no link."""

    groups: IntArray
    """Each client's group. They are numbered in the order of their first members."""
    table: Array | None
    """Senders x receivers, or ``None`` if each client is linked to its whole group."""

    @classmethod
    def of(cls, links: object, num_clients: int) -> "Links":
        """Check the user's table, or label for each client."""
        if links is None:
            return cls(np.zeros(num_clients, dtype=np.int64), None)
        if isinstance(links, Iterable) and np.ndim(to_numpy(next(iter(links), 0))) == 0:
            return _links(_as_codes(links, num_clients), None)
        table = _as_table(links, num_clients)
        return _links(_components(table), table)

    def among(self, clients: IntArray) -> "Links":
        table = None if self.table is None else self.table[np.ix_(clients, clients)]
        return _links(self.groups[clients], table)

    @property
    def allow_all(self) -> bool:
        return self.table is None and not self.groups.any()

    def reached_from(self, sender: int) -> Array:
        """Return a mask of the clients that ``sender`` is linked to, and of itself."""
        row = self.groups == self.groups[sender] if self.table is None else self.table[sender]
        reached: Array = row | (np.arange(len(row)) == sender)
        return reached

    def sums(self, values: IntArray) -> IntArray:
        """Sum the clients' values by group."""
        return sums_by(self.groups, values, int(self.groups.max()) + 1)

    def counts(self) -> IntArray:
        """Return how many links each group has."""
        if self.table is not None:
            return self.sums(self.table.sum(axis=1))
        members = np.bincount(self.groups)
        return members * (members - 1)

    def routes(self) -> IntArray:
        """Return the links as sorted rows of (sender, receiver)."""
        rows = np.argwhere(
            self.groups[:, None] == self.groups if self.table is None else self.table
        )
        routes: IntArray = rows[rows[:, 0] != rows[:, 1]]
        return routes


def _links(codes: Array, table: Array | None) -> Links:
    _, first_members, numbers = np.unique(codes, return_index=True, return_inverse=True)
    complete = Links(np.argsort(np.argsort(first_members))[numbers], None)
    if table is None or np.count_nonzero(table) == complete.counts().sum():
        return complete
    return Links(complete.groups, table)


def _components(table: Array) -> IntArray:
    """SciPy would first list every link, which takes many times the memory of the table."""
    codes = np.arange(len(table))
    for client, row in enumerate(table):
        linked = codes[row]
        if (linked != codes[client]).any():
            codes[np.isin(codes, linked)] = codes[client]
    return codes


def _as_codes(links: object, num_clients: int) -> Array:
    labels = as_labels(links, "links")
    # Read as labels, a mask of who may take part would link all those who may not.
    if len(labels) != num_clients or labels.dtype.kind == "b":
        raise ValueError(
            f"links must have shape {(num_clients, num_clients)} (senders x receivers), or be one "
            f"number or name for each client, not {len(labels)} values of {labels.dtype}"
        )
    return encode(labels).codes


def _as_table(links: object, num_clients: int) -> Array:
    table, shape = to_numpy(links), (num_clients, num_clients)
    # A table of booleans would take eight times its memory as floats.
    if not (isinstance(table, np.ndarray) and table.shape == shape and table.dtype.kind in "biuf"):
        table = as_floats(links, "links", shape, "senders x receivers")
    table = np.asarray(table)
    for sender, row in enumerate(table):
        if (receiver := first_true((row != 0) & (row != 1))) is not None:
            raise ValueError(
                f"links[{sender}][{receiver}] is {row[receiver]}; it must be True or False. "
                "For the speed of a link, use uplink"
            )
    allowed: Array = table.astype(np.bool_)
    np.fill_diagonal(allowed, False)
    return allowed
