"""Checks the arguments of ``ReshuffledDataset`` on each rank, and against those of the others."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from torchfedshard._core.arguments import as_int, as_number, check_map_style
from torchfedshard._core.arrays import Array
from torchfedshard._core.seeds import as_seed
from torchfedshard._core.types import MapDataset, Mask
from torchfedshard._distributed.communicator import Communicator, describe_disagreement
from torchfedshard.datasets._reading.rank_local import local_data_within
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.exchange._reshuffle import Reshuffle
from torchfedshard.silo._classes import Classes
from torchfedshard.silo._digests import digest_of
from torchfedshard.silo._lineage import check_owner, lineage_of
from torchfedshard.silo._privacy_guard import guarded
from torchfedshard.silo._repeatable import refuse_random
from torchfedshard.silo._reshuffling.owners import Owners
from torchfedshard.silo._row_samples import layout_of

_PROTOCOL = 2
"""The version of the ranks' messages. Ranks compare it, as silos upgrade at different times."""


class Setup(NamedTuple):
    """What all ranks agree on."""

    owners: Owners
    reshuffle: Reshuffle
    private: Array
    """A mask over the samples of all ranks."""
    has_rows: bool
    """Whether all ranks have arrays of one layout."""
    digest: str
    """Identifies this setup, and so the samples of every epoch. A sampler's state records it."""


def agree_on_setup(
    communicator: Communicator,
    dataset: MapDataset[object],
    fraction: float,
    silo: int | None,
    private: Mask | None,
    seed: int,
) -> Setup:
    """Check the arguments on all ranks, and return what they have in common. A collective."""
    with communicator.together():
        check_map_style(dataset)
        lineage = lineage_of(dataset, private, communicator.global_rank)
        if silo is None and communicator.size > 1:
            check_owner(lineage.results, communicator.global_rank)
        classes, layout = Classes(dataset), layout_of(dataset)
        common = {
            "the protocol of torchfedshard": _PROTOCOL,
            "fraction": as_number(fraction, "fraction", minimum=0, maximum=1),
            "seed": as_seed(seed),
            "silo": None if silo is None else "given",
        }
        own = {
            "common": common,
            "silo": communicator.rank if silo is None else as_int(silo, "silo"),
            "length": len(dataset),
            "private": np.packbits(lineage.private).tobytes().hex()
            if lineage.private.any()
            else "",
            "exchanges": [data.exchange for _, data in local_data_within(dataset)],
            "layout": layout and digest_of(layout),
            "classes": classes.announcement(lineage.private),
        }
    ranks = communicator.gather(own)
    with communicator.together():
        if difference := describe_disagreement([each["common"] for each in ranks]):
            raise ValueError(f"all ranks must pass the same options, but {difference}")
        _check_silos(ranks)
        classes.check([each["classes"] for each in ranks])
        if fraction and len({each["silo"] for each in ranks}) > 1 and reader_of(dataset).draws():
            # A sample that fails or cannot travel stops only the epoch that needs it.
            with guarded(lineage.is_declared), suppress(RuntimeError, TypeError):
                refuse_random(dataset.__getitem__, np.flatnonzero(~lineage.private))
        owners = Owners([each["silo"] for each in ranks], [each["length"] for each in ranks])
        blocks = zip(ranks, owners.firsts.tolist(), owners.sizes.tolist(), strict=True)
        mask = np.concatenate(
            [_mask_of(each)[first : first + size] for each, first, size in blocks]
        )
        reshuffle = Reshuffle(
            owners.partition(), fraction, private=mask if mask.any() else None, seed=seed
        )
    named = [common["fraction"], common["seed"], [each["exchanges"] for each in ranks]]
    digest = digest_of(named, owners.sizes, np.flatnonzero(mask))
    has_rows = all(each["layout"] and each["layout"] == ranks[0]["layout"] for each in ranks)
    return Setup(owners, reshuffle, mask, has_rows, digest)


def _check_silos(ranks: list[dict[str, Any]]) -> None:
    first_of_silo: dict[int, int] = {}
    for rank, each in enumerate(ranks):
        first = first_of_silo.setdefault(each["silo"], rank)
        for name, what in (
            ("length", "datasets of different lengths"),
            ("private", "different masks as private"),
        ):
            if each[name] != ranks[first][name]:
                raise ValueError(
                    f"ranks {first} and {rank} are both silo {each['silo']}, but have {what}; "
                    "give the ranks of a silo the same dataset and mask"
                )


def _mask_of(announcement: dict[str, Any]) -> Array:
    bits = np.frombuffer(bytes.fromhex(announcement["private"]), np.uint8)
    if len(bits) == 0:
        return np.zeros(announcement["length"], np.bool_)
    return np.unpackbits(bits).view(np.bool_)
