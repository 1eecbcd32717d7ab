"""The one description of a dataset: its leaves, its wrappers, and where each index leads.

For example, ``ConcatDataset([Subset(a, [7, 3]), TransformedDataset(b, f)])`` has the leaves ``a``
and ``b``. Index 1 leads to row 3 of ``a``, and index 2 to row 0 of ``b``, which goes through ``f``.
A class of the user's is always a leaf, even if it wraps another dataset.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._reading.blocks import Blocks
from torchfedshard.datasets._reading.wrappers import Wrapper, wrapper_of


class Leaf(NamedTuple):
    """A dataset that holds samples. If it occurs twice in the tree, it is listed twice."""

    dataset: MapDataset[object]
    wrappers: tuple[Wrapper, ...]
    """What its samples pass through, innermost first."""


class Part(NamedTuple):
    """Those samples of a batch that come from one leaf."""

    leaf: int
    """The leaf's position in ``Description.leaves``."""
    rows: IntArray
    """What the leaf is asked for. As in any index, a negative row counts from the end."""
    places: IntArray
    """Where these samples stand in the batch."""
    indices: tuple[IntArray, ...]
    """What each of the leaf's wrappers is asked for, innermost first."""


class _Branch(NamedTuple):
    wrapper: Wrapper
    children: "list[_Branch | int]"
    """For each inner dataset, its own branch, or its position among the leaves."""


class Description(NamedTuple):
    """The leaves and wrappers of a dataset.

    It is valid for one pass, since the user may change a ``Subset`` or a transform before the next.
    """

    leaves: list[Leaf]
    wrappers: list[Wrapper]
    """All wrappers, with each outer wrapper before those inside it."""
    root: _Branch | int

    def locate(self, indices: IntArray) -> list[Part]:
        """Return which of these samples each leaf holds, without reading any sample."""
        return list(_parts_below(self.root, indices, np.arange(len(indices)), ()))

    def count_reads(self, parts: list[Part]) -> None:
        """Tell each ``AuditedDataset`` around these samples that they were read."""
        by_audit: defaultdict[Wrapper, list[IntArray]] = defaultdict(list)
        for part in parts:
            for wrapper, indices in zip(self.leaves[part.leaf].wrappers, part.indices, strict=True):
                if wrapper.counts_reads:
                    by_audit[wrapper].append(indices)
        for wrapper, counted in by_audit.items():
            wrapper.count(np.concatenate(counted))

    def blocks(self, of_leaves: list[Blocks | None]) -> Blocks | None:
        """Return the blocks of the whole dataset, given those of each leaf."""
        return _blocks_below(self.root, of_leaves)

    @property
    def is_padded(self) -> bool:
        """Whether the dataset loads placeholders, and so returns ``(sample, is_real)``."""
        deciding = (each for each in self.wrappers if each.pads or not each.keeps_indices)
        return (first := next(deciding, None)) is not None and first.pads


def describe(
    dataset: MapDataset[object], is_leaf: Callable[[Wrapper], bool] = lambda _: False
) -> Description:
    """Unwrap ``dataset``, but not the wrappers for which ``is_leaf`` holds. No sample is read."""
    leaves: list[Leaf] = []
    wrappers: list[Wrapper] = []
    return Description(leaves, wrappers, _unwrap(dataset, (), leaves, wrappers, is_leaf))


def _unwrap(
    dataset: MapDataset[object],
    outer: tuple[Wrapper, ...],
    leaves: list[Leaf],
    wrappers: list[Wrapper],
    is_leaf: Callable[[Wrapper], bool],
) -> _Branch | int:
    """Return the node of ``dataset``, and add what it holds to ``leaves`` and ``wrappers``."""
    if (wrapper := wrapper_of(dataset)) is None or is_leaf(wrapper):
        leaves.append(Leaf(dataset, outer))
        return len(leaves) - 1
    wrappers.append(wrapper)
    outer = wrapper, *outer
    children = [_unwrap(each, outer, leaves, wrappers, is_leaf) for each in wrapper.inner()]
    return _Branch(wrapper, children)


def _parts_below(
    node: _Branch | int, indices: IntArray, places: IntArray, outer: tuple[IntArray, ...]
) -> Iterator[Part]:
    if isinstance(node, int):
        yield Part(node, indices, places, outer)
        return
    asked = (indices, *outer)
    for child, inner, picked in node.wrapper.route(indices):
        if picked is None:
            yield from _parts_below(node.children[child], inner, places, asked)
        else:
            own = tuple([each[picked] for each in asked])
            yield from _parts_below(node.children[child], inner, places[picked], own)


def _blocks_below(node: _Branch | int, of_leaves: list[Blocks | None]) -> Blocks | None:
    if isinstance(node, int):
        return of_leaves[node]
    inner = [_blocks_below(child, of_leaves) for child in node.children]
    return None if all(each is None for each in inner) else node.wrapper.blocks(inner)


def batch_order(parts: list[Part]) -> IntArray:
    """Return the rows that put the parts' samples, laid end to end, into the batch's order."""
    places = np.concatenate([part.places for part in parts])
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    return order


def locate_all(description: Description, size: int) -> list[Part]:
    """Locate all ``size`` samples of a dataset. The rows are checked, and none is negative."""
    parts = []
    for part in description.locate(np.arange(size, dtype=np.int64)) if size else []:
        rows, num_rows = part.rows, len(description.leaves[part.leaf].dataset)
        if len(outside := rows[(rows < -num_rows) | (rows >= num_rows)]):
            raise ValueError(
                f"a Subset has the index {outside[0]}, but its dataset has {num_rows} samples"
            )
        parts.append(part._replace(rows=np.where(rows < 0, rows + num_rows, rows)))
    return parts
