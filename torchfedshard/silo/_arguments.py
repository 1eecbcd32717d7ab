"""Checks one rank's arguments, and then compares them with the other ranks' arguments."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_flag, as_int, as_positive
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.files import as_path
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.seeds import as_seed
from torchfedshard._core.types import MapDataset, Mask, Numbers
from torchfedshard._distributed.communicator import Communicator, describe_disagreement
from torchfedshard.exchange._features import as_features
from torchfedshard.exchange._planner.options import PlanOptions
from torchfedshard.exchange._transition import as_rounding
from torchfedshard.silo._classes import Classes
from torchfedshard.silo._dataset import ExchangedDataset, source_of
from torchfedshard.silo._digests import digest_of
from torchfedshard.silo._encoding.keys import keys_to_json, union_of_keys
from torchfedshard.silo._fingerprint import digest_of_own_ids
from torchfedshard.silo._lineage import Lineage, check_owner, lineage_of

_PROTOCOL = 4
"""The version of the ranks' messages. Ranks compare it, as silos upgrade at different times."""


@dataclass
class ExchangeArguments:
    """The arguments of ``exchange_samples``. They have these types once ``check`` has run."""

    dataset: MapDataset[object]
    given_clusters: Labels
    transition: Numbers | None
    rounding: str
    limits: dict[str, Any]
    """The planner's keywords. They go into ``options``, with ``uplink`` and ``min_size``."""
    uplink: Numbers | None
    min_size: int
    pool_size: int
    features: Array | None
    private: Mask | None
    approve: Callable[[IntArray], object] | None
    ids: Labels | None
    keys: Array | None
    """Once ``agree`` has run, the clusters that all ranks know."""
    copy: bool
    seed: int | None
    store: Path | None
    chunk_bytes: int
    progress: bool

    clusters: Array = field(init=False)
    options: PlanOptions = field(init=False)
    """The planner's options. ``compute`` repeats this rank's value, as the others' are unknown."""
    lineage: Lineage = field(init=False)
    ids_digest: str | None = field(init=False)
    global_ranks: list[int] = field(init=False)
    """The global rank of each member of the group, once ``agree`` has run."""
    classes: Classes = field(init=False)

    def check(self, communicator: Communicator) -> None:
        source, num_ranks = source_of(self.dataset), communicator.size
        self.clusters = as_labels(self.given_clusters, "clusters")
        if len(self.clusters) != len(self.dataset):
            raise ValueError(
                f"clusters has {len(self.clusters)} entries, but dataset has {len(self.dataset)} "
                "samples; pass the clusters of this rank's own samples"
            )
        self.copy, self.progress = as_flag(self.copy, "copy"), as_flag(self.progress, "progress")
        self._check_plan_options(num_ranks)
        if self.features is not None:
            self.features = as_features(self.features, len(self.clusters))
        self.lineage = lineage_of(self.dataset, self.private, communicator.global_rank)
        if num_ranks > 1:
            check_owner(self.lineage.results, communicator.global_rank)
        self.classes = Classes(self.dataset)
        if self.approve is not None and not callable(self.approve):
            raise TypeError(f"approve must be a function, not {reprlib.repr(self.approve)}")
        self.ids_digest = _kept_ids_digest(self.dataset, digest_of_own_ids(self.ids, len(source)))
        if self.keys is not None:
            self.keys = as_labels(self.keys, "keys")
        if self.seed is not None:
            self.seed = as_seed(self.seed)
        if self.store is not None:
            self.store = as_path(self.store, "store").absolute()
        self.chunk_bytes = as_int(self.chunk_bytes, "chunk_bytes", minimum=1024)

    def _check_plan_options(self, num_ranks: int) -> None:
        self.rounding = as_rounding(self.rounding)
        self.pool_size = as_int(self.pool_size, "pool_size")
        if self.transition is None and self.rounding != "even":
            raise ValueError(
                f"rounding={self.rounding!r} rounds the fractions of a transition, but the planner "
                "moves whole samples; pass transition, or leave rounding out"
            )
        if self.transition is not None and self.pool_size:
            raise ValueError(
                f"pool_size={self.pool_size} is for the planner, but with transition each rank's "
                "own column sets the size of its pool; pass one or the other"
            )
        for name, value in self.limits.items():
            if self.transition is not None and value is not None:
                raise ValueError(
                    f"{name} limits the planner, but transition already says what moves; pass "
                    "one or the other"
                )
        if (own := self.limits["compute"]) is not None:
            self.limits["compute"] = np.full(num_ranks, as_positive(own, "compute"))
        self.options = PlanOptions.of(
            num_ranks, uplink=self.uplink, min_size=self.min_size, **self.limits
        )
        if self.copy and (own is not None or isinstance(self.options.sizes, np.ndarray)):
            raise ValueError(
                "with copy=True senders keep what they send, so they would not get the sizes that "
                "compute or sizes asks for; leave copy out"
            )

    def announcement(self, global_rank: int) -> dict[str, object]:
        """Return what the other ranks need to know, for ``agree``."""
        common = {
            "the protocol of torchfedshard": _PROTOCOL,
            "transition": None if self.transition is None else "given",
            "rounding": self.rounding,
            "pool_size": self.pool_size,
            **_shared(self.options),
            "keys": None
            if self.keys is None
            else f"digest {digest_of(keys_to_json(self.keys))[:8]}",
            "copy": self.copy,
            "seed": self.seed,
        }
        private = self.lineage.private
        # The other ranks learn a cluster's name only if it has a sample that is not private.
        own_keys = encode(self.clusters[~private]).keys if self.keys is None else self.keys[:0]
        return {
            "common": common,
            "keys": keys_to_json(own_keys),
            "chunk": self.chunk_bytes,
            "global_rank": global_rank,
            "classes": self.classes.announcement(private),
        }

    def agree(self, announcements: list[dict[str, Any]]) -> None:
        """Raise if the ranks disagree. Otherwise set the keys, chunk size and ranks for all."""
        if difference := describe_disagreement([each["common"] for each in announcements]):
            raise ValueError(f"all ranks must pass the same options, but {difference}")
        if self.keys is None:
            self.keys = union_of_keys([each["keys"] for each in announcements])
        self.chunk_bytes = min(each["chunk"] for each in announcements)
        self.global_ranks = [each["global_rank"] for each in announcements]
        self.classes.check([each["classes"] for each in announcements])


def _kept_ids_digest(dataset: MapDataset[object], given: str | None) -> str | None:
    """Return the digest of the ids. If ``dataset`` is an earlier result, its ids carry over."""
    earlier = dataset._description.get("ids") if isinstance(dataset, ExchangedDataset) else None
    if given and earlier and given != earlier:
        raise ValueError(
            "ids differs from the ids of the exchange that dataset came from; pass the ids of this "
            "rank's own dataset before any exchange, or leave ids out"
        )
    return given or earlier


def _shared(options: PlanOptions) -> dict[str, object]:
    """Return the options that all ranks must agree on. Only the planner learns the speeds."""
    links, (uplink, downlink, max_latency) = options.links, options.latency
    linked = links.groups if links.table is None else links.table
    return {
        "max_moves": options.max_moves,
        "max_latency": max_latency if np.isfinite(max_latency) else None,
        "uplink": _summary(uplink),
        "downlink": _summary(downlink),
        "links": None if links.allow_all else _summary(linked),
        "compute": None if options.compute is None else "given",
        "max_round_time": options.max_round_time,
        "sizes": None if options.sizes is None else _summary(np.asarray(options.sizes)),
        "min_size": options.min_size,
    }


def _summary(values: Array) -> str:
    full, short = repr(values.tolist()), reprlib.repr(values.tolist())
    return full if full == short else f"{short} (digest {digest_of(full)[:12]})"
