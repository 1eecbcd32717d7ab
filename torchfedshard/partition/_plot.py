"""Pictures of who holds which classes."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from torchfedshard._core.arguments import as_choice, as_flag
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard._core.extras import import_extra
from torchfedshard.partition._cells import Cells

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

KINDS = ("bars", "heatmap")

_FEW_CLIENTS = 50  # Up to here, a reader can pick out one client.
_FEW_CLASSES = 20  # Up to here, each class has a colour or a tick of its own.
_MAX_COLUMNS, _MAX_ROWS = 1000, 400  # About what a figure resolves. Past it, neighbours merge.
_MAX_NAME_LENGTH = 24


@dataclass(frozen=True)
class Panel:
    """The table to draw for one partition: classes down, clients across."""

    keys: Array
    values: FloatArray
    num_clients: int
    is_sorted: bool
    unit: str


def plot_panel(panel: Panel, kind: str, ax: "Axes | None") -> "Axes":
    kind = as_choice(kind, "kind", KINDS)
    if ax is None:
        ax = new_figure(width=8, height=4).add_subplot()
    elif not isinstance(ax, _matplotlib("axes").Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {reprlib.repr(ax)}")
    draw({ax: panel}, kind)
    return ax


def new_figure(*, width: float, height: float) -> "Figure":
    pyplot = _matplotlib("pyplot")
    figure: Figure = pyplot.figure(figsize=(width, height), dpi=150, layout="constrained")
    return figure


def tabulate(
    keys: Array, cells: Cells, *, normalize: bool, sort: bool | None, multilabel: bool
) -> Panel:
    normalize, num_clients = as_flag(normalize, "normalize"), cells.shape[0]
    sort = num_clients > _FEW_CLIENTS if sort is None else as_flag(sort, "sort")
    if len(keys) == 0:
        raise ValueError("labels is empty, so there is nothing to plot")
    amounts = cells.count / (
        np.bincount(cells.client, cells.count)[cells.client] if normalize else 1
    )
    places = _sorted_places(cells, amounts) if sort else np.arange(num_clients)
    height, width = min(len(keys), _MAX_ROWS), min(num_clients, _MAX_COLUMNS)
    column_of = places * width // num_clients
    pixels = cells.code * height // len(keys) * width + column_of[cells.client]
    sums = np.bincount(pixels, amounts, minlength=height * width).reshape(height, width)
    counted = "labels" if multilabel else "samples"
    unit = f"fraction of {counted}" if normalize else counted
    if width < num_clients:
        unit += " (mean of neighbours)"
    return Panel(keys, sums / np.bincount(column_of), num_clients, sort, unit)


def draw(panels: Mapping["Axes", Panel], kind: str) -> None:
    """Draw each panel on its axes, with one key to the colours for all of them."""
    if kind == "bars":
        _draw_bars(panels)
    else:
        _draw_heat_maps(panels)
    ticker = _matplotlib("ticker")
    for ax, panel in panels.items():
        ax.set_xlim(-0.5, panel.num_clients - 0.5)
        ax.set_xlabel("clients, by main class" if panel.is_sorted else "client")
        ax.xaxis.set_major_locator(
            ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        )


def literal(text: str) -> str:
    """Return text that matplotlib shows as it is: two ``$`` would start a formula."""
    return text.replace("$", r"\$")


def _matplotlib(module: str) -> ModuleType:
    return import_extra(f"matplotlib.{module}", extra="plot", purpose="Plotting")


def _sorted_places(cells: Cells, amounts: FloatArray) -> IntArray:
    """Return each client's place, by its largest class and then by how much of that it has."""
    num_clients, num_classes = cells.shape
    by_amount = np.lexsort((-amounts, cells.client))
    holders, first = np.unique(cells.client[by_amount], return_index=True)
    main_class, main_amount = np.full(num_clients, num_classes), np.zeros(num_clients)
    main_class[holders] = cells.code[by_amount[first]]
    main_amount[holders] = amounts[by_amount[first]]
    tie_breaker = np.bincount(cells.client, cells.code * amounts, minlength=num_clients)
    return np.argsort(np.lexsort((tie_breaker, -main_amount, main_class)))


def _draw_bars(panels: Mapping["Axes", Panel]) -> None:
    last_ax, last = list(panels.items())[-1]
    colors = _class_colors(len(last.values))
    for ax, panel in panels.items():
        rows, columns = np.nonzero(panel.values)
        top = _stacked(panel)[rows, columns]
        bottom = top - panel.values[rows, columns]
        step = panel.num_clients / panel.values.shape[1]
        gap = 0.08 if panel.num_clients <= _FEW_CLIENTS else 0.0
        left, right = columns * step - 0.5 + gap, (columns + 1) * step - 0.5 - gap
        corners = np.stack([left, bottom, right, bottom, right, top, left, top], axis=1)
        # One collection, as ax.bar takes a millisecond a rectangle. Smoothing would leave seams.
        bars = _matplotlib("collections").PolyCollection(
            corners.reshape(-1, 4, 2), facecolors=colors[rows], linewidths=0, antialiaseds=False
        )
        bars.set_rasterized(len(rows) > 5000)
        ax.add_collection(bars, autolim=False)
        ax.set_ylim(0, top.max(initial=0) or 1)
        ax.set_ylabel(panel.unit)
        ax.spines[["top", "right"]].set_visible(False)
    if len(last.keys) <= _FEW_CLASSES:
        _add_legend(list(panels), last.keys, colors)
        return
    scale = _matplotlib("cm").ScalarMappable(
        _matplotlib("colors").Normalize(-0.5, len(last.keys) - 0.5),
        _matplotlib("colors").ListedColormap(colors),
    )
    colorbar = last_ax.figure.colorbar(scale, ax=list(panels), label="class", pad=0.02)
    colorbar.set_ticks(_class_ticks(last.keys), labels=_names(last.keys[_class_ticks(last.keys)]))


def _stacked(panel: Panel) -> FloatArray:
    """Return the top of each cell's bar. Sorted clients have their main class at the bottom."""
    values = panel.values
    if not panel.is_sorted:
        return values.cumsum(axis=0)
    is_main = np.arange(len(values))[:, None] == values.argmax(axis=0)
    tops: FloatArray = np.where(is_main, 0, (values * ~is_main).cumsum(axis=0)) + values.max(axis=0)
    return tops


def _class_colors(count: int) -> FloatArray:
    colormaps = _matplotlib("cm")
    if count > _FEW_CLASSES:
        return np.asarray(colormaps.turbo(np.linspace(0, 1, count)))
    # The dark half of tab20 first, which is matplotlib's usual ten colours.
    return np.asarray(colormaps.tab20([*range(0, 20, 2), *range(1, 20, 2)][:count]))


def _add_legend(axes: list["Axes"], keys: Array, colors: FloatArray) -> None:
    handles = [_matplotlib("patches").Patch(color=color) for color in colors]
    blanks = [" "] * len(keys)
    style: dict[str, Any] = {"title": "class", "frameon": False, "handlelength": 1}
    style["ncols"] = math.ceil(len(keys) / 10)
    if len(axes) == 1:
        legend = axes[0].legend(handles, blanks, loc="upper left", bbox_to_anchor=(1, 1), **style)
    else:
        legend = axes[0].figure.legend(handles, blanks, loc="outside right center", **style)
    # Named afterwards, because some releases leave out a name that starts with "_".
    for text, name in zip(legend.get_texts(), _names(keys), strict=True):
        text.set_text(name)


def _draw_heat_maps(panels: Mapping["Axes", Panel]) -> None:
    tables = [_mean_per_class(panel) for panel in panels.values()]
    largest = max(float(table.max()) for table in tables) or 1.0
    # On a linear scale, the few largest cells would leave all others white.
    norm = _matplotlib("colors").PowerNorm(0.5, vmin=0, vmax=largest)
    for (ax, panel), table in zip(panels.items(), tables, strict=True):
        extent = (-0.5, panel.num_clients - 0.5, len(panel.keys) - 0.5, -0.5)
        image = ax.imshow(
            table, "Blues", norm, aspect="auto", extent=extent, interpolation="nearest"
        )
        ticks = _class_ticks(panel.keys)
        ax.set_yticks(ticks, labels=_names(panel.keys[ticks]))
        ax.set_ylabel("class")
        if len(panels) == 1 and max(table.shape) <= 16:
            _write_cells(ax, table, largest)
    ax.figure.colorbar(image, ax=list(panels), label=panel.unit, pad=0.02)


def _mean_per_class(panel: Panel) -> FloatArray:
    """Even out rows that merge unequal numbers of classes, which would show as stripes."""
    num_classes = len(panel.keys)
    row_of = np.arange(num_classes) * len(panel.values) // num_classes
    return panel.values / np.bincount(row_of)[:, None]


def _write_cells(ax: "Axes", values: FloatArray, largest: float) -> None:
    for row, column in np.argwhere(values).tolist():
        value = values[row, column]
        text = f"{value:.0f}" if largest > 1 else f"{value:.2f}"
        color = "white" if value > 0.35 * largest else "black"
        ax.text(column, row, text, color=color, fontsize=7, ha="center", va="center")


def _class_ticks(keys: Array) -> list[int]:
    if len(keys) <= _FEW_CLASSES:
        return list(range(len(keys)))
    ticks = _matplotlib("ticker").MaxNLocator(10, integer=True).tick_values(0, len(keys) - 1)
    return [int(tick) for tick in ticks if 0 <= tick < len(keys)]


def _names(keys: Array) -> list[str]:
    names = []
    for key in keys.tolist():
        name = key.decode(errors="replace") if isinstance(key, bytes) else str(key)
        if len(name) > _MAX_NAME_LENGTH:  # Paths differ at the end, and phrases at the start.
            name = f"{name[: _MAX_NAME_LENGTH // 2]}\u2026{name[-_MAX_NAME_LENGTH // 2 + 1 :]}"
        names.append(literal("".join(c if c.isprintable() else " " for c in name)))
    return names
