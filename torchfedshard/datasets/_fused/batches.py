"""Follows a batch's rows through the wrappers to the leaves, and transforms all images at once."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, cast

import numpy as np
import torch

from torchfedshard._core.arrays import IntArray, group_numbers
from torchfedshard._core.threads import thread_count
from torchfedshard._native import Draws, NotNativeError
from torchfedshard.datasets._arrays.forms import Fields, collated_as
from torchfedshard.datasets._arrays.gather import gatherer
from torchfedshard.datasets._arrays.indices import Rows, as_rows
from torchfedshard.datasets._arrays.joining import joined
from torchfedshard.datasets._arrays.tree import Batch, with_item
from torchfedshard.datasets._fused.choice import image_leaf
from torchfedshard.datasets._fused.leaves import ColumnLeaf, ImageLeaf, Picked
from torchfedshard.datasets._fused.pipeline import NotFusedError
from torchfedshard.datasets._fused.torchvision_leaves import StoredLeaf
from torchfedshard.datasets._reading.description import Description, Part, batch_order
from torchfedshard.datasets._reading.wrappers import Wrapper
from torchfedshard.datasets._transformed import Key
from torchfedshard.images._chain import run_on_batches
from torchfedshard.images._draws import GLOBAL, seeded_draws

_ONE_STACK = np.empty(0, np.int64)


class FusedBatches:
    """Reads a dataset for one pass. Building it and reading may raise ``NotFusedError``.

    Reading raises ``NotNativeError`` for a batch with an image that the real steps must take.
    """

    def __init__(self, description: Description, form: Fields | None) -> None:
        self._description, self._form, self._threads = description, form, thread_count()
        self._leaves = [image_leaf(leaf) for leaf in description.leaves]
        self._paddings = [[it for it in leaf.wrappers if it.pads] for leaf in description.leaves]
        paths = list(map(_path_to_images, self._leaves, self._paddings))
        types = {leaf.pipeline.chain.result[1:] for leaf in self._leaves}
        shapes = {leaf.result_shape for leaf in self._leaves} - {None}
        if max(len(set(paths)), len(types), len(shapes)) > 1:
            raise NotFusedError("the parts of a ConcatDataset give different shapes or types")
        self._path, first = paths[0], self._leaves[0]
        is_bare = not description.wrappers
        self._bare_leaf = first if is_bare and isinstance(first, StoredLeaf) else None
        self._counts_reads = any(wrapper.counts_reads for wrapper in description.wrappers)
        self._column_leaves = [leaf for leaf in self._leaves if isinstance(leaf, ColumnLeaf)]
        self.runs_users_code = any(leaf.runs_users_code for leaf in self._leaves)
        # The labels would be transformed leaf by leaf, and not in the order of the batch.
        if self.runs_users_code and len(self._leaves) > 1:
            raise NotFusedError("a part of a ConcatDataset has a target_transform")
        self.only_copies = all(
            it.is_in_memory and it.pipeline.chain.only_moves for it in self._leaves
        )

    def columns(self, rows: Rows, offsets: list[int], seeds: list[int]) -> Batch:
        """Return the columns of consecutive batches, each drawn from its seed, as one batch."""
        draws = list(map(seeded_draws, seeds))
        # A dataset without wrappers skips the general code, which would slow small batches.
        if (leaf := self._bare_leaf) is not None:
            leaf.pipeline.check_unchanged()
            picked = leaf.columns(as_rows(rows))
            stacks = [(leaf.pipeline.chain, picked.stacks[0])]
            images = run_on_batches(stacks, _ONE_STACK, picked.rows, offsets, draws, self._threads)
            return cast(Batch, with_item(picked.rest, 0, images))
        parts = self._locate(rows)
        paddings = (padding for part in parts for padding in self._paddings_of(part))
        if not all(wrapper.takes_columns(indices) for wrapper, indices in paddings):
            raise NotNativeError("the batch has a padded_sample")
        picks: list[Picked[Any]]
        if len(self._column_leaves) == len(self._leaves):
            picks = [self._column_leaves[part.leaf].columns(part.rows) for part in parts]
            columns = self._joined(parts, picks)
        else:
            picks = [self._leaves[part.leaf].samples(part.rows) for part in parts]
            columns = self._collated(parts, picks)
        images = self._images(parts, picks, offsets, draws)
        batch: Batch = _replaced(columns, self._path, images)
        return batch

    def samples(self, rows: Rows) -> list[object]:
        """Return the samples of one batch. They draw from the global generators, so that the draws
        of a ``collate_fn`` follow theirs."""
        parts = self._locate(rows)
        picks = [self._leaves[part.leaf].samples(part.rows) for part in parts]
        images = self._images(parts, picks, [0, len(rows)], [GLOBAL.draws]).unbind()
        for part, picked in zip(parts, picks, strict=True):
            leaf = self._leaves[part.leaf]
            path, as_result = _path_to_images(leaf, []), leaf.pipeline.chain.as_result
            own = [as_result(images[place]) for place in part.places.tolist()]
            picked.rest = list(map(_replaced, picked.rest, repeat(path), own))
        return self._in_order(parts, picks)

    def _joined(self, parts: list[Part], picks: list[Picked[Batch]]) -> Batch:
        """Put the leaves' columns through the paddings, and into the order of the batch."""
        for part, picked in zip(parts, picks, strict=True):
            for wrapper, indices in self._paddings_of(part):
                picked.rest = wrapper.apply_to_columns(picked.rest, indices)
        if len(picks) == 1:
            return picks[0].rest
        if (whole := joined([_replaced(it.rest, self._path, it.rows) for it in picks])) is None:
            raise NotFusedError("the parts of a ConcatDataset have different columns")
        columns: Batch = gatherer(whole)(batch_order(parts))
        return columns

    def _collated(self, parts: list[Part], picks: list[Picked[list[object]]]) -> Any:
        """Collate the leaves' samples, which have no images yet."""
        try:
            return collated_as(self._form, self._in_order(parts, picks), "")
        except (TypeError, ValueError):  # The loader may leave out the column that is at fault.
            raise NotNativeError("the other columns cannot be collated") from None

    def _in_order(self, parts: list[Part], picks: list[Picked[list[object]]]) -> list[object]:
        """Put the leaves' samples through the paddings, and into the order of the batch."""
        samples = []
        for part, picked in zip(parts, picks, strict=True):
            own = picked.rest
            for wrapper, indices in self._paddings_of(part):
                own = list(map(wrapper.apply, own, indices.tolist()))
            samples += own
        return samples if len(parts) == 1 else [samples[at] for at in batch_order(parts).tolist()]

    def _locate(self, rows: Rows) -> list[Part]:
        parts = self._description.locate(as_rows(rows))
        for part in parts:
            self._leaves[part.leaf].pipeline.check_unchanged()
        return parts

    def _paddings_of(self, part: Part) -> list[tuple[Wrapper, IntArray]]:
        if not self._paddings[part.leaf]:
            return []
        levels = zip(self._description.leaves[part.leaf].wrappers, part.indices, strict=True)
        return [(wrapper, indices) for wrapper, indices in levels if wrapper.pads]

    def _images(
        self, parts: list[Part], picks: list[Picked[Any]], offsets: list[int], draws: list[Draws]
    ) -> torch.Tensor:
        """Return the transformed images in the order of the batch, and count them as read."""
        stacks = [
            (self._leaves[part.leaf].pipeline.chain, stack)
            for part, picked in zip(parts, picks, strict=True)
            for stack in picked.stacks
        ]
        owners, rows = _ONE_STACK, picks[0].rows
        if len(stacks) > 1:
            counts = [len(it.rows) // len(it.stacks) for it in picks for _ in it.stacks]
            order = batch_order(parts)
            owners = group_numbers(np.array(counts))[order]
            rows = np.concatenate([it.rows for it in picks])[order]
        images = run_on_batches(stacks, owners, rows, offsets, draws, self._threads)
        if self._counts_reads:
            self._description.count_reads(parts)
        return images


def _path_to_images(leaf: ImageLeaf, paddings: Sequence[Wrapper]) -> tuple[Key, ...]:
    """Return the keys that lead from a sample to its image. Padding puts a sample into a pair."""
    return (0,) * len(paddings) + (() if leaf.key is None else (leaf.key,))


def _replaced(batch: Any, path: tuple[Key, ...], column: object) -> Any:
    if not path:
        return column
    return with_item(batch, path[0], _replaced(batch[path[0]], path[1:], column))
