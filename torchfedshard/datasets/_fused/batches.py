"""Follows a batch's rows through the wrappers to the leaves, and transforms all images at once."""

from collections.abc import Sequence
from functools import partial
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
from torchfedshard.datasets._fused.cached_leaf import CachedLeaf
from torchfedshard.datasets._fused.file_leaves import FileColumnLeaf
from torchfedshard.datasets._fused.hugging_face_leaf import HuggingFaceLeaf
from torchfedshard.datasets._fused.leaves import ArrayLeaf, ColumnLeaf, ImageLeaf, Picked
from torchfedshard.datasets._fused.pipeline import NotFusedError
from torchfedshard.datasets._fused.torchvision_leaves import FolderLeaf, StoredLeaf, stored_class_of
from torchfedshard.datasets._hugging_face import is_hugging_face
from torchfedshard.datasets._reading.description import Description, Leaf, Part, batch_order
from torchfedshard.datasets._reading.readers import leaf_reader, reading_class
from torchfedshard.datasets._reading.torchvision_datasets import (
    StandIn,
    can_stand_in_for,
    is_image_folder,
)
from torchfedshard.datasets._reading.wrappers import Wrapper
from torchfedshard.datasets._transformed import Key, TransformedDataset, TransformedWrapper
from torchfedshard.images._chain import run_on_batches
from torchfedshard.images._draws import GLOBAL, seeded_draws

_ONE_STACK = np.empty(0, np.int64)


class FusedBatches:
    """Reads a dataset for one pass. Building it and reading may raise ``NotFusedError``.

    Reading raises ``NotNativeError`` for a batch with an image that the real steps must take.
    """

    def __init__(self, description: Description, form: Fields | None) -> None:
        self._description, self._form, self._threads = description, form, thread_count()
        self._leaves = [_image_leaf(leaf) for leaf in description.leaves]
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
        if self.runs_users_code and len(self._leaves) > 1:  # It would be called in another order.
            raise NotFusedError("a part of a ConcatDataset has a target_transform")
        self.only_copies = all(
            it.is_in_memory and it.pipeline.chain.only_moves for it in self._leaves
        )

    def columns(self, rows: Rows, offsets: list[int], seeds: list[int]) -> Batch:
        """Return the columns of consecutive batches, each drawn from its seed, as one batch."""
        draws = list(map(seeded_draws, seeds))
        if (leaf := self._bare_leaf) is not None:  # At small batches, the code below would show.
            leaf.pipeline.check_unchanged()
            picked = leaf.columns(as_rows(rows))
            stacks = [(leaf.pipeline.chain, picked.stacks[0])]
            images = run_on_batches(stacks, _ONE_STACK, picked.rows, offsets, draws, self._threads)
            return cast(Batch, with_item(picked.rest, 0, images))
        parts = self._locate(rows)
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
                if not wrapper.takes_columns(indices):
                    raise NotNativeError("the batch has a padded_sample")
                picked.rest = wrapper.apply_to_columns(picked.rest, indices)
        if len(picks) == 1:
            return picks[0].rest
        if (whole := joined([_replaced(it.rest, self._path, it.rows) for it in picks])) is None:
            raise NotFusedError("the parts of a ConcatDataset have different columns")
        columns: Batch = gatherer(whole)(batch_order(parts))
        return columns

    def _collated(self, parts: list[Part], picks: list[Picked[list[object]]]) -> Any:
        for part in parts:
            if not all(
                wrapper.takes_columns(indices) for wrapper, indices in self._paddings_of(part)
            ):
                raise NotNativeError("the batch has a padded_sample")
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


def with_fused_transforms(description: Description) -> Description:
    """Return a description whose torchvision leaves read each sample with a fused transform."""

    def fused(leaf: Leaf) -> Leaf:
        if not can_stand_in_for(leaf.dataset):
            return leaf
        changing = [wrapper for wrapper in leaf.wrappers if wrapper.changes_samples]
        next_transform = partial(_transform_of_images, changing[0]) if changing else None
        return leaf._replace(dataset=StandIn(leaf.dataset, next_transform))

    return description._replace(leaves=list(map(fused, description.leaves)))


def _transform_of_images(wrapper: Wrapper) -> object:
    """Return the transform of a wrapper that gets the first item of each sample, if it has one."""
    if isinstance(wrapper, TransformedWrapper) and wrapper.dataset.column in (None, 0):
        return wrapper.dataset._fused_transform()
    return None


def _image_leaf(leaf: Leaf) -> ImageLeaf:
    outer: list[TransformedDataset] = []
    is_padded = False
    for wrapper in leaf.wrappers:
        if wrapper.pads:
            is_padded = True
        elif isinstance(wrapper, TransformedWrapper) and not is_padded:
            outer.append(wrapper.dataset)
        elif wrapper.changes_samples:
            raise NotFusedError(f"a {type(wrapper.dataset).__name__} gets more than an image")
    dataset: Any = leaf.dataset
    if reading_class(dataset) is TransformedDataset:
        return CachedLeaf(dataset, dataset._current_cache(), outer)
    if is_image_folder(dataset):
        return FolderLeaf(dataset, outer)
    if name := stored_class_of(leaf.dataset):
        return StoredLeaf(leaf.dataset, name, outer)
    if outer and is_hugging_face(dataset):
        return HuggingFaceLeaf(dataset, outer)
    if outer and not (reader := leaf_reader(dataset)).draws():
        if reader.in_arrays:
            return ArrayLeaf(reader, outer)
        if (form := reader.form()) is not None:
            return FileColumnLeaf(reader, form, outer)
    raise NotFusedError(f"the samples of {type(leaf.dataset).__name__} are read one by one")


def _path_to_images(leaf: ImageLeaf, paddings: Sequence[Wrapper]) -> tuple[Key, ...]:
    """Return the keys that lead from a sample to its image. Padding puts a sample into a pair."""
    return (0,) * len(paddings) + (() if leaf.key is None else (leaf.key,))


def _replaced(batch: Any, path: tuple[Key, ...], column: object) -> Any:
    if not path:
        return column
    return with_item(batch, path[0], _replaced(batch[path[0]], path[1:], column))
