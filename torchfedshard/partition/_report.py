"""A partition in a few figures."""

from dataclasses import dataclass, replace

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard.partition._cells import Cells


@dataclass(frozen=True)
class Spread:
    """How a count varies over the clients.

    Attributes:
        min: The smallest count.
        median: The median of the counts.
        mean: The mean of the counts.
        max: The largest count.
    """

    min: int
    median: float
    mean: float
    max: int

    def __str__(self) -> str:
        if self.min == self.max:
            return f"{self.min:,}"
        median, mean = (f"{value:,.1f}".removesuffix(".0") for value in (self.median, self.mean))
        return f"{self.min:,} to {self.max:,} (median {median}, mean {mean})"


@dataclass(frozen=True, repr=False)
class Summary:
    """What ``Partition.summary`` returns. The last four fields are ``None`` without labels.

    Attributes:
        num_clients: How many clients there are.
        num_empty_clients: How many clients have no sample.
        num_samples: The sum of the clients' sizes.
        num_repeated: How many of the listed indices repeat an earlier one.
        sizes: How the size varies over the clients.
        fingerprint: As in ``Partition.fingerprint``.
        num_unassigned: How many samples of ``labels`` no client has.
        num_classes: How many distinct values ``labels`` has.
        classes_per_client: How the number of classes varies over the clients.
        skew: As from ``Partition.skew``.
    """

    num_clients: int
    num_empty_clients: int
    num_samples: int
    num_repeated: int
    sizes: Spread
    fingerprint: str
    num_unassigned: int | None = None
    num_classes: int | None = None
    classes_per_client: Spread | None = None
    skew: float | None = None

    def __repr__(self) -> str:
        lines = {
            "clients": _noted(self.num_clients, empty=self.num_empty_clients),
            "samples": _noted(
                self.num_samples, repeated=self.num_repeated, unassigned=self.num_unassigned
            ),
            "samples per client": str(self.sizes),
        }
        if self.skew is not None:
            lines["classes"] = f"{self.num_classes:,}"
            lines["classes per client"] = str(self.classes_per_client)
            lines["skew"] = f"{self.skew:.3f}"
        lines["fingerprint"] = self.fingerprint
        return "\n".join(f"{name:<20}{value}" for name, value in lines.items())


def summarize(indices: IntArray, sizes: IntArray, fingerprint: str) -> Summary:
    ascending = np.sort(indices)
    return Summary(
        num_clients=len(sizes),
        num_empty_clients=int(np.count_nonzero(sizes == 0)),
        num_samples=len(indices),
        num_repeated=int(np.count_nonzero(ascending[1:] == ascending[:-1])),
        sizes=_spread(sizes),
        fingerprint=fingerprint,
    )


def with_classes(summary: Summary, cells: Cells, dataset_size: int) -> Summary:
    return replace(
        summary,
        num_unassigned=dataset_size - (summary.num_samples - summary.num_repeated),
        num_classes=cells.shape[1],
        classes_per_client=_spread(np.bincount(cells.client, minlength=summary.num_clients)),
        skew=cells.skew(),
    )


def _spread(counts: IntArray) -> Spread:
    return Spread(
        int(counts.min()), float(np.median(counts)), float(counts.mean()), int(counts.max())
    )


def _noted(count: int, **notes: int | None) -> str:
    listed = ", ".join(f"{number:,} {what}" for what, number in notes.items() if number)
    return f"{count:,} ({listed})" if listed else f"{count:,}"
