"""Says which of a dataset's image steps are native, and what the user can do about the rest."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torchfedshard.datasets._fused.leaves import image_key
from torchfedshard.datasets._fused.pipeline import NotFusedError
from torchfedshard.datasets._fused.torchvision_leaves import stored_class_of, stored_form
from torchfedshard.datasets._reading.description import Description, Leaf
from torchfedshard.datasets._reading.readers import leaf_reader
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.datasets._reading.torchvision_datasets import is_image_folder, is_torchvisions
from torchfedshard.datasets._transformed import TransformedDataset, TransformedWrapper
from torchfedshard.images._compile import UNKNOWN
from torchfedshard.images._files import decoder_note
from torchfedshard.images._forms import ImageForm
from torchfedshard.images._fuse import Fused, is_worth_fusing
from torchfedshard.images._runner import StepRunner, Verdict


class StepReport(NamedTuple):
    """Each list is empty for a dataset without images."""

    native: list[str]
    """The names of the native steps."""
    problems: list[str]
    """Why each other step is not native."""
    remedies: list[str]
    decoder: str
    """Which decoder reads the image files, if there are any."""


def report_on(description: Description) -> StepReport:
    verdicts: list[Verdict] = []
    remedies: list[str] = []
    # Many leaves may be subsets of one dataset.
    for leaf in {tuple(map(id, _holders(leaf))): leaf for leaf in description.leaves}.values():
        verdicts += _verdicts_on(leaf)
        if not is_torchvisions(leaf.dataset):
            remedies += _remedies_for(leaf.dataset)
    problems = [
        f"the transform has the unknown step {name}"
        if reason == UNKNOWN
        else f"{name} is not native, since {reason}"
        for name, reason in verdicts
        if reason
    ]
    native = [name for name, reason in verdicts if not reason]
    reads_files = native and any(map(_holds_files, description.leaves))
    decoder = decoder_note() if reads_files else ""
    return StepReport(_once(native), _once(problems), _once(remedies), decoder)


def _holds_files(leaf: Leaf) -> bool:
    return is_image_folder(leaf.dataset) or leaf_reader(leaf.dataset).form() is not None


def _holders(leaf: Leaf) -> list[object]:
    return [leaf.dataset, *_outer(leaf)]


def _outer(leaf: Leaf) -> list[TransformedDataset]:
    return [it.dataset for it in leaf.wrappers if isinstance(it, TransformedWrapper)]


def _verdicts_on(leaf: Leaf) -> list[Verdict]:
    verdicts = []
    transforms = [dataset.transform for dataset in _outer(leaf)]
    if not is_torchvisions(leaf.dataset):
        for fused in _transforms_within(leaf.dataset):
            verdicts += fused.runner().verdicts() if isinstance(fused, Fused) else []
    elif callable(own := vars(leaf.dataset).get("transform")):
        transforms.insert(0, own)
    if any(map(is_worth_fusing, transforms)):
        verdicts += StepRunner(transforms).verdicts(_form_of(leaf))
    return verdicts


def _form_of(leaf: Leaf) -> ImageForm | None:
    """Return the form of the leaf's images, if it is known without running the user's code."""
    if name := stored_class_of(leaf.dataset):
        return stored_form(name)
    if is_image_folder(leaf.dataset):
        return ImageForm.pil("RGB")
    reader = leaf_reader(leaf.dataset)
    if not reader.in_arrays or reader.draws() or not len(leaf.dataset):
        return None
    sample: Any = reader.samples([0])[0]
    try:
        key = image_key(_outer(leaf), sample)
    except NotFusedError:
        return None
    return ImageForm.of(sample if key is None else sample[key])


def _remedies_for(dataset: object) -> Iterator[str]:
    held = list(datasets_within(dataset))[1:]
    if any(map(stored_class_of, held)):
        yield f"use Subset instead of {type(dataset).__name__}, if that only picks rows"
    if any(not isinstance(transform, Fused) for transform in _transforms_within(dataset)):
        yield "wrap the transform in tfs.fuse"


def _transforms_within(dataset: object) -> list[object]:
    """Return the image transforms among the attributes of a user's class and of what it holds."""
    found = []
    for holder in datasets_within(dataset):
        if isinstance(holder, TransformedDataset):
            found.append(holder._fused_transform())
        else:
            found += getattr(holder, "__dict__", {}).values()
    return list(filter(is_worth_fusing, found))


def _once(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
