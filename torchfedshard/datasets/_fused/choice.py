"""Chooses how a leaf's images are transformed: a batch in one call, or else sample by sample."""

from functools import partial
from typing import Any

from torchfedshard.datasets._fused.cached_leaf import CachedLeaf
from torchfedshard.datasets._fused.file_leaves import FileColumnLeaf
from torchfedshard.datasets._fused.hugging_face_leaf import HuggingFaceLeaf
from torchfedshard.datasets._fused.leaves import ArrayLeaf, ImageLeaf
from torchfedshard.datasets._fused.pipeline import NotFusedError
from torchfedshard.datasets._fused.torchvision_leaves import FolderLeaf, StoredLeaf, stored_class_of
from torchfedshard.datasets._hugging_face import is_hugging_face
from torchfedshard.datasets._reading.description import Description, Leaf
from torchfedshard.datasets._reading.readers import leaf_reader, reading_class
from torchfedshard.datasets._reading.torchvision_datasets import (
    StandIn,
    can_stand_in_for,
    is_image_folder,
)
from torchfedshard.datasets._reading.wrappers import Wrapper
from torchfedshard.datasets._transformed import TransformedDataset, TransformedWrapper
from torchfedshard.images._fuse import is_worth_fusing


def with_fused_transforms(description: Description) -> Description:
    """Return a description whose torchvision leaves read each sample with a fused transform."""

    def fused(leaf: Leaf) -> Leaf:
        if not can_stand_in_for(leaf.dataset):
            return leaf
        changing = [wrapper for wrapper in leaf.wrappers if wrapper.changes_samples]
        if not changing and not is_worth_fusing(getattr(leaf.dataset, "transform", None)):
            return leaf
        next_transform = partial(_transform_of_images, changing[0]) if changing else None
        return leaf._replace(dataset=StandIn(leaf.dataset, next_transform))

    return description._replace(leaves=list(map(fused, description.leaves)))


def _transform_of_images(wrapper: Wrapper) -> object:
    """Return the transform of a wrapper that gets the first item of each sample, if it has one."""
    if isinstance(wrapper, TransformedWrapper) and wrapper.dataset.column in (None, 0):
        return wrapper.dataset._fused_transform()
    return None


def image_leaf(leaf: Leaf) -> ImageLeaf:
    """Return the leaf for the fused path, or raise ``NotFusedError``."""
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
    if name := stored_class_of(dataset):
        return StoredLeaf(dataset, name, outer)
    if outer and is_hugging_face(dataset):
        return HuggingFaceLeaf(dataset, outer)
    if outer and not (reader := leaf_reader(dataset)).draws():
        if reader.in_arrays:
            return ArrayLeaf(reader, outer)
        if (form := reader.form()) is not None:
            return FileColumnLeaf(reader, form, outer)
    raise NotFusedError(f"the samples of {type(leaf.dataset).__name__} are read one by one")
