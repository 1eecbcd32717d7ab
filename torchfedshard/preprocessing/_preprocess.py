"""From a labelled dataset to one dataset for each client, through the cache."""

import hashlib
import reprlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_flag, as_number
from torchfedshard._core.arrays import Array, read_only
from torchfedshard._core.files import PathLike, as_path, default_cache_dir
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.partition._partition import Partition, as_partition, extent_of
from torchfedshard.preprocessing._cache import (
    VERSION,
    build_entry,
    find_entry,
)
from torchfedshard.preprocessing._conversion import ChunkedArray, Conversion, item_chunks
from torchfedshard.preprocessing._preprocessed import (
    CLASSES_FILE,
    ITEMS_FILE,
    LABELS_FILE,
    Preprocessed,
    StoredClients,
    client_name,
    open_split,
)
from torchfedshard.preprocessing._splits import LabelledData, Split, read_split

_FEW_CLASSES_BYTES = 4096


def preprocess(
    train: LabelledData,
    test: LabelledData,
    *,
    partitioner: Callable[[Array], Partition],
    valid: LabelledData | None = None,
    keep_labels: Labels | None = None,
    flatten: bool = False,
    value_range: tuple[float, float] | None = (0, 255),
    one_hot: bool = False,
    cache_dir: PathLike | None = None,
    use_cache: bool = True,
    progress: Callable[[int, int], object] | None = None,
) -> Preprocessed:
    """Filter by label, partition, map the values to [0, 1], flatten and one-hot, and save it all.

    A later call with the same data, options and partition memory-maps the saved files instead of
    converting the data again.

    Args:
        train: ``(items, labels)``, or a dataset of such pairs or of dicts, such as a torchvision or
            Hugging Face dataset. A dataset is read through its transforms. If a dict has several
            columns besides the label, the item is the one named ``image``, ``img``,
            ``pixel_values``, ``data``, ``features`` or ``x``. Items of shape ``(H, W)`` get a
            channel axis. Items of shape ``(H, W, C)`` with C <= 4 < H become ``(C, H, W)``.
        test: The test set, in any form that ``train`` may have. It is converted in the same way,
            but not partitioned.
        partitioner: A function from the kept training labels to a ``Partition``.
        valid: An optional validation set, which is treated like ``test``.
        keep_labels: Keep only the samples with these labels. They are not renumbered.
        flatten: Make each item a vector. Otherwise images are ``(N, C, H, W)``.
        value_range: The two values that are mapped to 0 and 1, by default 0 and 255. The result is
            float32. ``None`` leaves the values as they are. The default does not scale data twice:
            it keeps floats that are within [0, 1], and fractions that a transform has made.
        one_hot: Turn the labels into float32 rows, with a column for each kept training label in
            sorted order.
        cache_dir: Where the results are saved; by default ``torchfedshard`` in ``$XDG_CACHE_HOME``,
            or else in ``~/.cache``.
        use_cache: If false, work in memory, and neither read nor write a file.
        progress: A function that is called with the number of samples done and their total. It is
            not called if the cache has the result.

    Returns:
        An object with ``clients``, ``test``, ``valid``, ``partition``, ``classes``, ``from_cache``
        and ``folder``.

    Raises:
        ValueError: The splits differ in shape or in the type of their labels, a value is outside
            ``value_range``, ``keep_labels`` has a label that no sample has, or a transform is
            random.
        OSError: The cache cannot be written.

    Examples:
        >>> from torchfedshard.partition import sorted_shards
        >>> split = np.zeros((40, 8, 8), np.uint8), np.arange(40) % 4
        >>> data = preprocess(
        ...     split, split, partitioner=lambda y: sorted_shards(y, 2), cache_dir="cache"
        ... )
        >>> len(data.clients[0]), data.test[0][0].shape, data.from_cache
        (20, torch.Size([1, 8, 8]), False)
    """
    flatten, one_hot = as_flag(flatten, "flatten"), as_flag(one_hot, "one_hot")
    value_range, use_cache = _as_range(value_range), as_flag(use_cache, "use_cache")
    cache = None if cache_dir is None else as_path(cache_dir, "cache_dir")
    if not callable(partitioner):
        raise TypeError(
            "partitioner must be a function from labels to a Partition, such as `lambda labels: "
            f"tfs.partition.sorted_shards(labels, 100)`, not {reprlib.repr(partitioner)}"
        )
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of (done, total), not {progress!r}")

    sources = {"train": train, "test": test} | ({} if valid is None else {"valid": valid})
    unfiltered = {}
    for name, source in sources.items():
        unfiltered[name] = read_split(source, name)
        _check_alike(unfiltered[name], unfiltered["train"])
    splits = unfiltered if keep_labels is None else _filtered(unfiltered, keep_labels)
    classes = read_only(np.unique(splits["train"].labels))
    conversion = Conversion(flatten, value_range, one_hot, classes)
    for split in splits.values():
        conversion.check(split)
    partition = _partition_of(splits["train"], partitioner)

    parts = {client_name(c): splits["train"].select(rows) for c, rows in enumerate(partition)}
    parts |= {name: split for name, split in splits.items() if name != "train"}
    if not use_cache:
        built = {
            name: ArrayDataset((conversion.items(part).joined(), conversion.labels(part).joined()))
            for name, part in zip(parts, _with_progress(parts.values(), progress), strict=True)
        }
        test, valid = built.pop("test"), built.pop("valid", None)
        return Preprocessed(tuple(built.values()), test, valid, partition, classes, False, None)

    settings = {
        "data": {name: _digest(split, conversion) for name, split in unfiltered.items()},
        "keep_labels": None if keep_labels is None else list(map(repr, classes.tolist())),
        "partition": partition.fingerprint,
        "flatten": flatten,
        "value_range": None if value_range is None else list(value_range),
        "one_hot": one_hot,
    }
    cache = (cache or default_cache_dir()).absolute()
    folder, found = _entry_for(cache, settings, parts, conversion, progress)
    clients, test = StoredClients(folder, len(partition)), open_split(folder / "test")
    valid = None if valid is None else open_split(folder / "valid")
    return Preprocessed(clients, test, valid, partition, classes, found, folder)


def _entry_for(
    cache: Path,
    settings: dict[str, Any],
    parts: dict[str, Split],
    conversion: Conversion,
    progress: Callable[[int, int], object] | None,
) -> tuple[Path, bool]:
    """Return the entry's folder, and whether it was found rather than built."""
    # A copy in each folder explains one-hot columns. Many classes could outweigh other labels.
    has_copies = conversion.one_hot or conversion.classes.nbytes <= _FEW_CLASSES_BYTES
    all_files = ITEMS_FILE, LABELS_FILE, CLASSES_FILE
    files = all_files if has_copies else all_files[:2]
    names = [CLASSES_FILE, *(f"{part}/{file}" for part in parts for file in files)]
    version_1_names = [f"{part}/{file}" for part in parts for file in all_files]
    for version, listed in ((VERSION, names), (1, version_1_names)):
        if folder := find_entry(cache, version, settings, listed):
            return folder, True

    def contents() -> Iterator[ChunkedArray]:
        classes = ChunkedArray.of(conversion.classes)
        yield classes
        for part in _with_progress(parts.values(), progress):
            yield from (conversion.items(part), conversion.labels(part), classes)[: len(files)]

    return build_entry(cache, settings, names, contents())


def _as_range(value_range: object) -> tuple[float, float] | None:
    if value_range is None:
        return None
    if not isinstance(value_range, Iterable) or len(bounds := list(value_range)) != 2:
        raise TypeError(f"value_range must be (low, high) or None, not {reprlib.repr(value_range)}")
    low, high = (as_number(bound, "value_range") for bound in bounds)
    if low >= high:
        raise ValueError(f"value_range must be (low, high) with low < high, not {value_range}")
    return low, high


def _check_alike(split: Split, train: Split) -> None:
    if len(train.labels) == 0:
        raise ValueError("train has no samples")
    if split.items.shape[1:] != train.items.shape[1:]:
        raise ValueError(
            f"{split.name} has items of shape {split.items.shape[1:]}, but train has "
            f"{train.items.shape[1:]}; give all splits one shape"
        )
    kinds = {labels.dtype.kind.replace("u", "i") for labels in (split.labels, train.labels)}
    if len(split.labels) and len(kinds) > 1:
        raise TypeError(
            f"{split.name} has labels such as {split.labels[0].item()!r}, but train has "
            f"{train.labels[0].item()!r}; give all splits one type of label"
        )


def _filtered(splits: dict[str, Split], keep_labels: Labels) -> dict[str, Split]:
    listed = list(keep_labels) if isinstance(keep_labels, set | frozenset) else keep_labels
    wanted = as_labels(listed, "keep_labels").tolist()
    present = np.unique(splits["train"].labels).tolist()
    if not wanted:
        raise ValueError("keep_labels is empty; name at least one label, or pass None for all")
    if absent := sorted(set(wanted) - set(present)):
        raise ValueError(
            f"keep_labels has {absent[0]!r}, but the training labels are {reprlib.repr(present)}"
        )
    kept = np.array(wanted, splits["train"].labels.dtype)
    return {name: split.select(np.isin(split.labels, kept)) for name, split in splits.items()}


def _partition_of(train: Split, partitioner: Callable[[Array], Partition]) -> Partition:
    partition = as_partition(partitioner(train.labels.copy()), "partitioner(labels)")
    if extent_of(partition) > len(train.labels):
        raise ValueError(
            f"partitioner returned the index {extent_of(partition) - 1} for {len(train.labels)} "
            "labels; it must partition the labels that it is given, which are those that "
            "keep_labels has kept"
        )
    return partition


def _with_progress(
    parts: Iterable[Split], progress: Callable[[int, int], object] | None
) -> Iterator[Split]:
    parts = list(parts)
    done, total = 0, sum(len(part.labels) for part in parts)
    for part in parts:
        if progress is not None:
            progress(done, total)
        yield part
        done += len(part.labels)
    if progress is not None:
        progress(total, total)


def _digest(split: Split, conversion: Conversion) -> str:
    layout = split.items.dtype.str, split.items.shape[1:], split.labels.dtype.str, len(split.labels)
    digest = hashlib.sha256(repr(layout).encode() + split.labels.tobytes())
    for chunk in item_chunks(split):
        digest.update(chunk.tobytes())
    if conversion.range_of(split) != conversion.value_range:
        digest.update(b"already scaled")
    return digest.hexdigest()
