"""Several partitions in one picture."""

import math
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torchfedshard._core.arguments import as_choice
from torchfedshard._core.labels import Labels
from torchfedshard._core.multi_hot import as_labels_or_table
from torchfedshard.partition._partition import Partition, as_partition, cells_of
from torchfedshard.partition._plot import KINDS, draw, literal, new_figure, tabulate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_side_by_side(
    partitions: Mapping[str, Partition],
    labels: Labels,
    *,
    kind: str = "bars",
    normalize: bool = False,
    sort: bool | None = None,
    multilabel: bool = False,
) -> "Figure":
    """Draw partitions of one dataset in a new pyplot figure, with one legend.

    Args:
        partitions: The partitions, by the title of their panel.
        labels: One label per sample.
        kind: ``"bars"``, stacked, or ``"heatmap"``.
        normalize: Show fractions of each client's samples instead of counts.
        sort: Sort the clients by their largest class. By default, if there are over 50.
        multilabel: Whether ``labels`` is a samples x labels table of 0 and 1.

    Returns:
        matplotlib's ``Figure``.

    Raises:
        ValueError: The partition has an index that ``labels`` lacks.
        ImportError: matplotlib is not installed.

    Examples:
        >>> mixed = Partition.from_indices([[0, 2], [1, 3]])
        >>> apart = Partition.from_indices([[0, 1], [2, 3]])
        >>> figure = plot_side_by_side({"mixed": mixed, "apart": apart}, ["a", "a", "b", "b"])
        >>> figure.savefig("both.png")
    """
    if not isinstance(partitions, Mapping):
        raise TypeError(
            f"partitions must be a dict from title to Partition, not {reprlib.repr(partitions)}"
        )
    if not partitions:
        raise ValueError("partitions is empty, so there is nothing to plot")
    kind, known = as_choice(kind, "kind", KINDS), as_labels_or_table(labels, multilabel)
    checked = [as_partition(p, f"partitions[{title!r}]") for title, p in partitions.items()]
    panels = [
        tabulate(*cells_of(p, known), normalize=normalize, sort=sort, multilabel=multilabel)
        for p in checked
    ]
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(width=3.4 * columns + 1.4, height=2.2 * rows + 0.8)
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(len(panels))]
    draw(dict(zip(axes, panels, strict=True)), kind)
    for place, (ax, title) in enumerate(zip(axes, partitions, strict=True)):
        ax.set_title(literal(str(title)), fontsize="medium")
        if place % columns and panels[place].unit == panels[place - 1].unit:
            ax.set_ylabel("")
        if place % columns and kind == "heatmap":
            ax.set(ylabel="", yticklabels=[])
    return figure
