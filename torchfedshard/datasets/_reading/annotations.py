"""Refuses transforms that would move an image, but not its mask or its boxes."""

import sys
from collections.abc import Sequence

import torch


def refuse_left_behind(sample: Sequence[object]) -> None:
    """Raise if only the first item will be transformed, though the sample has a mask or boxes."""
    if (tv_tensors := sys.modules.get("torchvision.tv_tensors")) is None:
        return
    for position, item in enumerate(sample[1:], 1):
        if isinstance(item, tv_tensors.TVTensor) and not isinstance(item, tv_tensors.Image):
            raise ValueError(
                f"item {position} of a sample is a {type(item).__name__}, but transform gets only "
                f"item 0; pass column=(0, {position}) to transform them together, or column=0 if "
                "the transform moves no pixels"
            )


def refuse_ignored(
    transform: object, keys: Sequence[object], inputs: Sequence[object], outputs: Sequence[object]
) -> None:
    """Raise if a v2 transform has skipped a plain tensor that should move with the image.

    torchvision transforms only the first plain tensor, and none if it also gets a marked image.
    """
    v2 = sys.modules.get("torchvision.transforms.v2")
    if v2 is None or not isinstance(transform, v2.Transform):
        return
    from PIL import Image
    from torchvision import tv_tensors

    images = Image.Image | tv_tensors.Image | tv_tensors.Video
    has_image = any(isinstance(item, images) for item in inputs)
    for key, before, after in zip(keys, inputs, outputs, strict=True):
        if type(before) is not torch.Tensor:
            continue
        if has_image and after is before and before.ndim >= 2:
            raise ValueError(
                f"column {key!r} is a plain tensor, which torchvision's transforms leave as it is "
                "beside an image; mark it first, as with TransformedDataset(dataset, "
                f"torchvision.tv_tensors.Mask, column={key!r})"
            )
        has_image = True
