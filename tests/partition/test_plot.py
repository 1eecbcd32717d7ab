import io
import sys

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard import Partition

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")

LABELS = ["b", "b", "a", "a", "a", "b", "c"]
SHARDS = Partition.from_indices([[0, 1, 2], [], [3, 4, 5, 6]])
KINDS = ["bars", "heatmap"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def bars_of(ax):
    """Return the client, class name, bottom and top of each bar, going by the legend's colours."""
    legend = ax.get_legend() or ax.figure.legends[0]
    names = {
        tuple(patch.get_facecolor()): text.get_text()
        for patch, text in zip(legend.get_patches(), legend.get_texts(), strict=True)
    }
    (bars,) = ax.collections
    boxes = [path.get_extents() for path in bars.get_paths()]
    return sorted(
        (round((box.x0 + box.x1) / 2), names[tuple(color)], box.y0, box.y1)
        for box, color in zip(boxes, bars.get_facecolors(), strict=True)
    )


def as_svg(figure):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue()


def test_bars_stack_each_clients_counts():
    expected = [(0, "a", 0, 1), (0, "b", 1, 3), (2, "a", 0, 2), (2, "b", 2, 3), (2, "c", 3, 4)]
    ax = SHARDS.plot(LABELS)
    assert bars_of(ax) == expected
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, 2.5), (0, 4))


def test_sorted_clients_have_their_main_class_at_the_bottom():
    expected = [(0, "a", 0, 2), (0, "b", 2, 3), (0, "c", 3, 4), (1, "a", 2, 3), (1, "b", 0, 2)]
    assert bars_of(SHARDS.plot(LABELS, sort=True)) == expected


def test_the_heat_map_is_the_table_of_counts():
    _, given = pyplot.subplots()
    assert SHARDS.plot(LABELS, kind="heatmap", ax=given) is given
    assert given.images[0].get_array().tolist() == SHARDS.counts(LABELS).T.tolist()
    assert [tick.get_text() for tick in given.get_yticklabels()] == ["a", "b", "c"]
    written = {text.get_position(): text.get_text() for text in given.texts}
    assert written == {(0, 0): "1", (2, 0): "2", (0, 1): "2", (2, 1): "1", (2, 2): "1"}


def test_shares_sum_to_one_for_each_client_with_samples():
    table = SHARDS.plot(LABELS, kind="heatmap", normalize=True).images[0].get_array()
    assert table.sum(axis=0).tolist() == pytest.approx([1, 0, 1])


def test_a_thousand_clients_are_all_drawn_and_sorted_unless_told_not_to():
    labels = np.arange(20_000) % 10
    shards = tfs.partition.dirichlet(labels, 1000, alpha=0.1)
    ax = shards.plot(labels, kind="heatmap")
    table = ax.images[0].get_array()
    assert sorted(table.T.tolist()) == sorted(shards.counts(labels).tolist())
    assert (np.diff(table.argmax(axis=0)) >= 0).all()
    assert "main class" in ax.get_xlabel()
    unsorted = shards.plot(labels, kind="heatmap", sort=False).images[0].get_array()
    assert unsorted.T.tolist() == shards.counts(labels).tolist()


def test_more_clients_and_classes_than_pixels_are_merged():
    ids = np.arange(100_000)
    shards = tfs.partition.by_id(ids)
    assert shards.plot(ids, kind="heatmap").images[0].get_array().shape == (400, 1000)
    ax = shards.plot(ids)
    assert ax.get_ylim() == pytest.approx((0, 1))
    assert "mean of neighbours" in as_svg(ax.figure)
    one_of_each = Partition.from_indices([range(500)]).plot(range(500), kind="heatmap")
    assert one_of_each.images[0].get_array().tolist() == [[1]] * 400


@pytest.mark.parametrize("kind", KINDS)
def test_odd_labels_and_titles_are_shown_as_they_are(kind):
    labels = ["$5 to $\\x{", "_other", "a\nb", "x" * 300]
    figure = tfs.partition.plot_side_by_side(
        {"$^$": Partition.from_indices([[0, 1], [2, 3]])}, labels, kind=kind
    )
    svg = as_svg(figure)
    for text in ["$5 to $\\x{", "_other", "a b", "x" * 12 + "…" + "x" * 11, "$^$"]:
        assert f">{text}<" in svg


@pytest.mark.parametrize("kind", KINDS)
def test_a_partition_without_samples_draws_empty_axes(kind):
    assert ">client<" in as_svg(Partition.from_indices([[]]).plot([1], kind=kind).figure)


def test_side_by_side_shares_one_legend_and_one_colour_scale():
    both = {"all": SHARDS, "only c": Partition.from_indices([[6]])}
    figure = tfs.partition.plot_side_by_side(both, LABELS)
    assert [ax.get_title() for ax in figure.axes] == ["all", "only c"]
    assert bars_of(figure.axes[1]) == [(0, "c", 0, 1)]
    assert len(figure.legends) == 1
    maps = tfs.partition.plot_side_by_side(both, LABELS, kind="heatmap").axes[:2]
    assert [ax.images[0].get_clim() for ax in maps] == [(0, 2), (0, 2)]
    ax = tfs.partition.plot_side_by_side(both, LABELS, normalize=True, sort=True).axes[0]
    assert bars_of(ax) == bars_of(SHARDS.plot(LABELS, normalize=True, sort=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SHARDS.plot(LABELS, kind="pie"), "kind must be one of"),
        (lambda: SHARDS.plot(LABELS, ax=[1]), "ax must be one matplotlib Axes"),
        (lambda: SHARDS.plot(LABELS[:3]), "labels has 3 entries"),
        (lambda: tfs.partition.plot_side_by_side([SHARDS], LABELS), "dict from title"),
        (lambda: tfs.partition.plot_side_by_side({}, LABELS), "partitions is empty"),
        (lambda: tfs.partition.plot_side_by_side({"a": [[0]]}, LABELS), "must be a Partition"),
    ],
)
def test_bad_arguments_leave_no_figure_open(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"torchfedshard\[plot\]"):
        SHARDS.plot(LABELS)
