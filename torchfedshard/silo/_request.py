"""The arguments of one rank, checked alone and then against those of the other ranks."""

import hashlib
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_flag, as_int, as_number
from torchfedshard._core.arrays import Array, FloatArray
from torchfedshard._core.files import as_path
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import as_labels
from torchfedshard._core.seeds import as_seed
from torchfedshard._distributed.communicator import describe_disagreement
from torchfedshard.exchange._holdings import as_private_mask, as_uplink
from torchfedshard.exchange._planner.limits import as_links
from torchfedshard.silo._dataset import source_of
from torchfedshard.silo._encoding.keys import keys_to_json, union_of_keys

_PROTOCOL = 1
"""Goes up whenever what ranks send each other changes, since silos upgrade at different times."""


@dataclass
class Request:
    """The arguments of ``exchange_samples``. They have these types once :meth:`check` has run."""

    dataset: Any
    clusters: Array
    transition: Any
    max_moves: int | None
    max_latency: float | None
    uplink: FloatArray
    links: Array | None
    private: Array | None
    keys: Array | None
    copy: bool
    seed: int | None
    store: Path | None
    chunk_bytes: int
    progress: bool

    def check(self, num_ranks: int) -> None:
        source_of(self.dataset)
        self.clusters = as_labels(self.clusters, "clusters")
        if len(self.clusters) != len(self.dataset):
            raise ValueError(
                f"clusters has {len(self.clusters)} entries, but dataset has {len(self.dataset)} "
                "samples; pass the clusters of this rank's own samples"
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
        if self.private is not None:
            self.private = as_private_mask(self.private, len(self.clusters))
        if self.keys is not None:
            self.keys = as_labels(self.keys, "keys")
        self.copy, self.progress = as_flag(self.copy, "copy"), as_flag(self.progress, "progress")
        if self.seed is not None:
            self.seed = as_seed(self.seed)
        if self.store is not None:
            self.store = as_path(self.store, "store").absolute()
        self.chunk_bytes = as_int(self.chunk_bytes, "chunk_bytes", minimum=1024)

    def announcement(self) -> dict[str, Any]:
        """Return what the other ranks need to know, for :meth:`agree`."""
        common = {
            "the protocol of torchfedshard": _PROTOCOL,
            "transition": None if self.transition is None else "given",
            "max_moves": self.max_moves,
            "max_latency": self.max_latency,
            "uplink": _summary(self.uplink),
            "links": _summary(self.links),
            "keys": _summary(self.keys),
            "copy": self.copy,
            "seed": self.seed,
        }
        own_keys = encode(self.clusters).keys if self.keys is None else np.empty(0, np.int64)
        return {"common": common, "keys": keys_to_json(own_keys), "chunk": self.chunk_bytes}

    def agree(self, announcements: list[dict[str, Any]]) -> None:
        """Raise if the ranks disagree. Otherwise set the common ``keys`` and ``chunk_bytes``."""
        if difference := describe_disagreement([each["common"] for each in announcements]):
            raise ValueError(f"all ranks must pass the same options, but {difference}")
        if self.keys is None:
            self.keys = union_of_keys([each["keys"] for each in announcements])
        self.chunk_bytes = min(each["chunk"] for each in announcements)


def _summary(values: Array | None) -> str | None:
    if values is None:
        return None
    full, short = repr(values.tolist()), reprlib.repr(values.tolist())
    digest = hashlib.blake2b(full.encode(), digest_size=6).hexdigest()
    return full if full == short else f"{short} (digest {digest})"
