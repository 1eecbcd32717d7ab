"""Reads a result back from its store, and checks that the store and the dataset fit."""

from pathlib import Path

from torchfedshard._core.arguments import as_int, as_number
from torchfedshard._core.arrays import MAX_INDEX
from torchfedshard._core.files import PathLike, as_path
from torchfedshard._core.labels import Labels
from torchfedshard._core.types import MapDataset
from torchfedshard.silo._dataset import ExchangedDataset, source_of
from torchfedshard.silo._fingerprint import digest_of_own_ids, has_fingerprint
from torchfedshard.silo._row_samples import columns_of
from torchfedshard.silo._storage.manifest import damaged
from torchfedshard.silo._storage.reading import StoredFiles


def open_store(
    store: PathLike, dataset: MapDataset[object], *, ids: Labels | None = None
) -> ExchangedDataset:
    """Return the result of an earlier ``exchange_samples(dataset, ..., store=store)``.

    The call needs no other rank. It reads the whole store once, to verify its checksums.

    Without ``ids``, ``dataset`` is compared with the one that the store was made from: all rows of
    an ``ArrayDataset`` or ``TensorDataset``, all file names of a ``DatasetFolder``, and otherwise
    up to 64 samples. For a store before version 3, only the dataset's length is compared.

    Args:
        store: This rank's folder.
        dataset: This rank's own dataset, as it was before any exchange. The store holds only what
            arrived, and which of these samples stayed.
        ids: The ``ids`` that ``exchange_samples`` was given, if any.

    Returns:
        The result as it was, with its ``private`` mask and its ``sent`` ledger.

    Raises:
        FileNotFoundError: If the folder holds no finished exchange.
        ValueError: If the store is damaged, or was made from another dataset or other ids.

    Examples:
        >>> from torchfedshard import exchange_samples
        >>> result = exchange_samples(["ant", "bee"], [6, 6], max_moves=0, store="arrivals")
        >>> list(open_store("arrivals", ["ant", "bee"]))
        ['ant', 'bee']
    """
    folder = as_path(store, "store").absolute()
    source = source_of(dataset)
    files = StoredFiles(folder)
    files.verify()
    description = files.description
    if description.get("source_length") != len(source):
        raise ValueError(
            f"dataset has {len(source)} samples, but the store {folder} was made from one with "
            f"{description.get('source_length')}; pass this rank's dataset from before any exchange"
        )
    if description.get("layout") not in (None, columns_of(source)):
        raise ValueError(
            f"the store {folder} holds rows of the columns {description['layout']}; pass the "
            f"ArrayDataset that it was made from, not {source!r:.200}"
        )
    _check_ids(folder, description.get("ids"), digest_of_own_ids(ids, len(source)))
    try:
        result = _checked(ExchangedDataset._of(source, files, description))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise damaged(folder, f"its parts do not fit together ({error!r})") from error
    if description.get("fingerprint") and not has_fingerprint(source, description["fingerprint"]):
        raise ValueError(
            f"dataset is not the one that the store {folder} was made from: the store belongs to "
            "another silo, or samples were changed, reordered or transformed; pass the same "
            "dataset, and wrap the result in TransformedDataset, or exchange again"
        )
    return result


def _check_ids(folder: Path, stored: str | None, given: str | None) -> None:
    if given == stored:
        return
    if stored is None:
        raise ValueError(f"the store {folder} was made without ids to compare; leave ids out")
    if given is None:
        raise ValueError(f"the store {folder} was made with ids; pass the same ones as ids=")
    raise ValueError(
        f"ids differs from the ids that the store {folder} was made with, so the store belongs to "
        "another silo, or samples were added, removed or reordered; restore them, or exchange again"
    )


def _checked(result: ExchangedDataset) -> ExchangedDataset:
    description = result._description
    for count in description["parts"] + description["sizes"]:
        as_int(count, "a size")
    as_number(description["pool_latency"], "pool_latency", minimum=0)
    if not len(result) == len(result.origin) == len(result.clusters):
        raise ValueError("its tables differ in length")
    limits = {
        "kept": description["source_length"],
        "pool": len(result),
        "clusters": len(description["keys"][1]),
    }
    if "exchange" in description or "private" in result._files or result.sent is not None:
        limits |= {"private": len(result), "sent": MAX_INDEX}
        as_int(description["global_rank"], "global_rank")
        if description["sizes"][as_int(description["rank"], "rank")] != len(result):
            raise ValueError("its length is not that of its rank")
        if not isinstance(description["exchange"], str) or len(result._table("sent")) % 2:
            raise ValueError("its exchange or its ledger has the wrong form")
    if fingerprint := description.get("fingerprint"):
        as_int(fingerprint["crc32"], "a checksum")
        for position in [] if fingerprint["reads"] is None else fingerprint["reads"]:
            as_int(position, "a position", maximum=description["source_length"] - 1)
    for name, limit in limits.items():
        if ((result._table(name) < 0) | (result._table(name) >= limit)).any():
            raise ValueError(f"{name}.bin has an entry out of range")
    return result
