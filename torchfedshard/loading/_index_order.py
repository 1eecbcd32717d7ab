"""Checks the arguments that say which indices a loader reads, and builds its default sampler."""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from torchfedshard._core.arguments import as_flag, as_int
from torchfedshard._core.seeds import as_seed
from torchfedshard._core.types import MapDataset
from torchfedshard._distributed.ranks import Group, discover_ranks, ranks_of_reader
from torchfedshard.datasets._reading.description import describe
from torchfedshard.loading._loader_seed import LoaderSeed
from torchfedshard.sampling._sampler import (
    DistributedShardSampler,
    has_group,
    is_ours,
    sharding_of,
    without_repeats,
)
from torchfedshard.sampling._token_sampler import batches_without_repeats, sampler_within


@dataclass
class IndexOrder:
    """A loader's arguments about its indices, as the user gave them."""

    dataset: MapDataset[object]
    batch_size: int | None
    shuffle: bool | None
    sampler: Iterable[int] | None
    batch_sampler: Iterable[Sequence[int]] | None
    drop_last: bool
    train: bool
    num_replicas: int | None
    group: Group

    def __post_init__(self) -> None:
        self.drop_last = as_flag(self.drop_last, "drop_last")
        if self.num_replicas is not None:
            self.num_replicas = as_int(self.num_replicas, "num_replicas", minimum=1)
        if self.batch_sampler is not None:
            # DataLoader's own defaults are accepted, since frameworks rebuild a loader with them.
            has_batch_size = self.batch_size not in (None, 1)
            if has_batch_size or self.sampler is not None or self.shuffle or self.drop_last:
                raise ValueError(
                    "batch_sampler sets the batches, so it cannot be combined with batch_size, "
                    "sampler, shuffle or drop_last; leave those out"
                )
            self._check_sampler(getattr(self.batch_sampler, "sampler", ()))
            return
        if self.batch_size is not None:
            self.batch_size = as_int(self.batch_size, "batch_size", minimum=1)
        if self.sampler is not None and self.shuffle:
            raise ValueError("shuffle=True cannot be combined with sampler, which sets the order")
        if self.sampler is not None:
            self._check_sampler(self.sampler)

    def seed_for(self, seed: int | None, generator: torch.Generator | None) -> LoaderSeed:
        """Return the loader's seed: the given one, else that of a client's turn, else a draw."""
        if seed is not None:
            return LoaderSeed.chosen(as_seed(seed))
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        if sampler is None:
            alone = self.group is None and discover_ranks(self.num_replicas).world_size == 1
            return LoaderSeed.drawn(generator, reads_alone=alone)
        ours = sampler if isinstance(sampler, DistributedShardSampler) else sampler_within(sampler)
        if ours is None:  # Such a loader has no state.
            return LoaderSeed.drawn(generator, reads_alone=False)
        if (turn := sharding_of(ours).turn) is not None:
            return LoaderSeed.chosen(turn.schedule_seed)
        alone = self.group is None and not has_group(ours) and ours.num_replicas == 1
        return LoaderSeed.drawn(generator, reads_alone=alone)

    def loader_arguments(self, seed: LoaderSeed) -> dict[str, object]:
        """Return ``DataLoader``'s arguments for these indices."""
        if self.batch_sampler is not None:
            batches = self.batch_sampler
            return {"batch_sampler": batches if self.train else batches_without_repeats(batches)}
        sampler = self._default_sampler(seed) if self.sampler is None else self.sampler
        if self.train and is_ours(sampler):
            self._check_has_batches(sampler)
        elif is_ours(sampler):
            sampler = without_repeats(sampler)
        elif not self.train:
            sampler = batches_without_repeats(sampler)  # With batch_size=None it may be one.
        return {"batch_size": self.batch_size, "sampler": sampler, "drop_last": self.drop_last}

    def _default_sampler(self, seed: LoaderSeed) -> DistributedShardSampler:
        shuffle = self.train if self.shuffle is None else as_flag(self.shuffle, "shuffle")
        # Several ranks must agree on the order, so they cannot use the seeds that they have drawn.
        is_drawn = shuffle and seed.is_saved and not seed.is_chosen
        sampler = DistributedShardSampler(
            self.dataset,
            self.num_replicas,
            shuffle=shuffle,
            seed=seed.value if seed.is_chosen or is_drawn else 0,
            tail=None if self.train else "uneven",
            group=self.group,
        )
        sharding = sharding_of(sampler)
        sharding.follows_dataset = True
        sharding.adopts_seed = not seed.is_chosen
        sharding.is_order_drawn = is_drawn
        return sampler

    def _check_sampler(self, sampler: object) -> None:
        if not isinstance(sampler, Iterable):
            raise TypeError(f"sampler must yield indices, not be {reprlib.repr(sampler)}")
        found = getattr(sampler, "num_replicas", 1)
        if self.num_replicas not in (None, found):
            raise ValueError(
                f"num_replicas is {self.num_replicas}, but sampler splits the samples among "
                f"{found}; leave num_replicas out, and pass it to the sampler"
            )
        if isinstance(sampler, DistributedShardSampler):
            self._check_group(sampler)
            self._check_dataset(sampler)
        elif self.group is not None:
            raise ValueError("group applies only to a DistributedShardSampler; leave it out")

    def _check_group(self, sampler: DistributedShardSampler) -> None:
        if self.group is None:
            return
        rank, world_size, _ = ranks_of_reader(None, None, self.group)
        if (sampler.rank, sampler.num_replicas) != (rank, world_size):
            raise ValueError(
                "sampler does not split the samples among group; give the sampler group="
            )

    def _check_dataset(self, sampler: DistributedShardSampler) -> None:
        sharding, length = sharding_of(sampler), len(self.dataset)
        pads = sampler.tail == "pad" or sharding.options.num_padded > 0
        # A turn's sampler was built from the highest index of its partition, not from the dataset.
        may_be_longer = (
            isinstance(sampler.dataset, int) and sampler.clients is not None and not pads
        )
        size = sharding.data.size
        if size > length or (size < length and not may_be_longer):
            raise ValueError(
                f"sampler was built for {size} samples, but dataset has {length}; "
                "build the sampler from this dataset"
            )
        if pads and not describe(self.dataset).is_padded:
            raise ValueError(
                "sampler yields placeholders (tail='pad' or num_padded), which dataset cannot "
                "load; pass PaddedDataset(dataset)"
            )

    def _check_has_batches(self, sampler: DistributedShardSampler) -> None:
        """Raise if ranks that train in step would have no batch. One client may well have none."""
        if sampler.num_replicas == 1 or sampler.tail == "uneven" or not self.drop_last:
            return
        if self.batch_size is not None and len(sampler) < self.batch_size:
            raise ValueError(
                f"each rank has {len(sampler)} samples, fewer than batch_size={self.batch_size}, "
                "so training would have no batches; lower batch_size, or leave drop_last out"
            )
