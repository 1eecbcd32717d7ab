"""The arguments of one rank, checked alone and then against those of the other ranks."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_flag, as_int, as_number
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard._core.files import as_path
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import as_labels
from torchfedshard._core.seeds import as_seed
from torchfedshard._distributed.communicator import Communicator, describe_disagreement
from torchfedshard.exchange._features import as_features
from torchfedshard.exchange._holdings import as_uplink
from torchfedshard.exchange._planner.limits import as_links
from torchfedshard.exchange._transition import as_rounding
from torchfedshard.silo._dataset import ExchangedDataset, source_of
from torchfedshard.silo._digests import digest_of, digest_of_own_ids, digests_of_classes
from torchfedshard.silo._encoding.keys import keys_to_json, union_of_keys
from torchfedshard.silo._lineage import Lineage, lineage_of

_PROTOCOL = 3
"""Goes up whenever what ranks send each other changes, since silos upgrade at different times."""


@dataclass
class Request:
    """The arguments of ``exchange_samples``. They have these types once ``check`` has run."""

    dataset: Any
    clusters: Array
    transition: Any
    rounding: str | None
    max_moves: int | None
    max_latency: float | None
    uplink: FloatArray
    links: Array | None
    pool_size: int
    features: Array | None
    private: Any
    approve: Callable[[IntArray], object] | None
    ids: Any
    keys: Array | None
    copy: bool
    seed: int | None
    store: Path | None
    chunk_bytes: int
    progress: bool

    lineage: Lineage = field(init=False)
    ids_digest: str | None = field(init=False)
    global_ranks: list[int] = field(init=False)
    """Those of the group's members, once ``agree`` has run."""
    warnings: list[str] = field(init=False, default_factory=list)

    def check(self, communicator: Communicator) -> None:
        source, num_ranks = source_of(self.dataset), communicator.size
        self.clusters = as_labels(self.clusters, "clusters")
        if len(self.clusters) != len(self.dataset):
            raise ValueError(
                f"clusters has {len(self.clusters)} entries, but dataset has {len(self.dataset)} "
                "samples; pass the clusters of this rank's own samples"
            )
        self._check_plan_options(num_ranks)
        if self.features is not None:
            self.features = _as_own_features(self.features, len(self.clusters))
        self.lineage = lineage_of(self.dataset, self.private, communicator.global_rank)
        if num_ranks > 1:
            check_owner(self.lineage.results, communicator.global_rank)
        if self.lineage.warning:
            self.warnings.append(self.lineage.warning)
        if self.approve is not None and not callable(self.approve):
            raise TypeError(f"approve must be a function, not {reprlib.repr(self.approve)}")
        self.ids_digest = _kept_ids_digest(self.dataset, digest_of_own_ids(self.ids, len(source)))
        if self.keys is not None:
            self.keys = as_labels(self.keys, "keys")
        self.copy, self.progress = as_flag(self.copy, "copy"), as_flag(self.progress, "progress")
        if self.seed is not None:
            self.seed = as_seed(self.seed)
        if self.store is not None:
            self.store = as_path(self.store, "store").absolute()
        self.chunk_bytes = as_int(self.chunk_bytes, "chunk_bytes", minimum=1024)

    def _check_plan_options(self, num_ranks: int) -> None:
        self.rounding = as_rounding(self.rounding)
        self.pool_size = as_int(self.pool_size, "pool_size")
        if self.transition is None and self.rounding is not None:
            raise ValueError(
                f"rounding={self.rounding!r} rounds the fractions of a transition, but the planner "
                "moves whole samples; pass transition, or leave rounding out"
            )
        if self.transition is not None and self.pool_size:
            raise ValueError(
                f"pool_size={self.pool_size} is for the planner, but with transition a rank's own "
                "column sizes its pool; pass one or the other"
            )
        for name in ("max_moves", "max_latency", "links"):
            if self.transition is not None and getattr(self, name) is not None:
                raise ValueError(
                    f"{name} limits the planner, but transition already says what moves; pass "
                    "one or the other"
                )
        if self.max_moves is not None:
            self.max_moves = as_int(self.max_moves, "max_moves")
        if self.max_latency is not None:
            self.max_latency = as_number(self.max_latency, "max_latency", minimum=0)
        self.uplink = as_uplink(self.uplink, num_ranks)
        if self.links is not None:
            self.links = as_links(self.links, num_ranks)

    def announcement(self, global_rank: int) -> dict[str, Any]:
        """Return what the other ranks need to know, for ``agree``."""
        common = {
            "the protocol of torchfedshard": _PROTOCOL,
            "transition": None if self.transition is None else "given",
            "rounding": self.rounding,
            "pool_size": self.pool_size,
            "max_moves": self.max_moves,
            "max_latency": self.max_latency,
            "uplink": _summary(self.uplink),
            "links": _summary(self.links),
            "keys": _summary(self.keys),
            "copy": self.copy,
            "seed": self.seed,
        }
        own_keys = encode(self.clusters).keys if self.keys is None else np.empty(0, np.int64)
        return {
            "common": common,
            "keys": keys_to_json(own_keys),
            "chunk": self.chunk_bytes,
            "global_rank": global_rank,
            "classes": digests_of_classes(source_of(self.dataset)),
        }

    def agree(self, announcements: list[dict[str, Any]]) -> None:
        """Raise if the ranks disagree. Otherwise take over what they have in common."""
        if difference := describe_disagreement([each["common"] for each in announcements]):
            raise ValueError(f"all ranks must pass the same options, but {difference}")
        if self.keys is None:
            self.keys = union_of_keys([each["keys"] for each in announcements])
        self.chunk_bytes = min(each["chunk"] for each in announcements)
        self.global_ranks = [each["global_rank"] for each in announcements]
        self.warnings += class_warnings([each["classes"] for each in announcements])


def _as_own_features(features: Any, num_samples: int) -> Array:
    try:
        return as_features(features, num_samples)
    except Exception as error:  # Its text may quote a feature, and would reach all ranks.
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            "features must be an array or tensor with one row of numbers for each of this rank's "
            f"{num_samples} samples"
        ) from error


def check_owner(results: list[ExchangedDataset], global_rank: int) -> None:
    """Refuse another rank's store, whose mask would protect the wrong samples."""
    for result in results:
        if (owner := result._description.get("global_rank", global_rank)) != global_rank:
            raise ValueError(
                f"dataset comes from the store of global rank {owner}, but this is global rank "
                f"{global_rank}; open this silo's own store, and start each silo as the same rank"
            )


def _kept_ids_digest(dataset: Any, given: str | None) -> str | None:
    """A result of a result has the same own dataset, and so the same ids."""
    earlier = dataset._description.get("ids") if isinstance(dataset, ExchangedDataset) else None
    if given and earlier and given != earlier:
        raise ValueError(
            "ids differs from the ids of the exchange that dataset came from; pass those of this "
            "rank's own dataset before any exchange, or leave ids out"
        )
    return given or earlier


def class_warnings(digests_by_rank: list[list[str]]) -> list[str]:
    ranks = [rank for rank, digests in enumerate(digests_by_rank) if digests]
    for rank in ranks[1:]:
        if digests_by_rank[rank] != digests_by_rank[ranks[0]]:
            return [
                f"the datasets of ranks {ranks[0]} and {rank} number their classes differently, "
                "and arrivals keep their sender's numbers; give every silo the same class_to_idx "
                "(or ClassLabel names), as the manual's page on silos shows"
            ]
    return []


def _summary(values: Array | None) -> str | None:
    if values is None:
        return None
    full, short = repr(values.tolist()), reprlib.repr(values.tolist())
    return full if full == short else f"{short} (digest {digest_of(full)[:12]})"
