"""All that defines a sampler's epochs. Where it stands in them is kept by its tracker."""

from collections.abc import Iterator, Sized
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.lazy import lazy_property
from torchfedshard._distributed.ranks import Ranks, confirm_ranks
from torchfedshard.datasets._local import (
    LocalData,
    as_local_sizes,
    implied_local_sizes,
    local_data_within,
)
from torchfedshard.partition._partition import Partition
from torchfedshard.sampling._epoch import Block, EpochPlan
from torchfedshard.sampling._guards import warn_of_costly_tail, warn_of_wrapped_sampler
from torchfedshard.sampling._options import checked_options, refuse_conflicts
from torchfedshard.sampling._orders import ORDERS
from torchfedshard.sampling._point import Leg, ResumePoint
from torchfedshard.sampling._rest import RestPlan
from torchfedshard.sampling._second_split import refuse_second_split
from torchfedshard.sampling._source import (
    Sources,
    local_sources,
    partition_at,
    partition_sources,
    shared_source,
)
from torchfedshard.sampling._state import Settings, check_unit, digest
from torchfedshard.sampling._tail import Lengths

_T = TypeVar("_T")


class Sharding:
    """Checks the sampler's ``keywords``, and gives this rank's indices from any point."""

    def __init__(self, dataset: Any, ranks: Ranks, keywords: dict[str, Any]) -> None:
        self.dataset, self.ranks, self.size = dataset, ranks, _length_of(dataset)
        self._partition = keywords["partition"]
        found = local_data_within(dataset)
        is_implied = self._partition is None and keywords["local_sizes"] is None
        if found and is_implied and ranks.world_size > 1:
            keywords["local_sizes"] = implied_local_sizes(found, self.size)
        self._silos = [data for _, data in found]
        self.options = checked_options(keywords, ranks.world_size)
        order_type = next(each for each in ORDERS if each.is_asked_for(keywords))
        refuse_conflicts(
            keywords, self.options, {order_type.keyword: order_type.conflicts}, self.is_reshuffled
        )
        self._local_sizes = self._checked_local_sizes(keywords["local_sizes"])
        self.order = order_type(keywords, self.options, self.size)
        self._latest = 0, self._make_plan(0)
        self._rest: tuple[tuple[int, tuple[Leg, ...]], RestPlan] | None = None
        warn_of_wrapped_sampler(dataset)
        if keywords["tail"] is None:
            warn_of_costly_tail(self.plan(0))

    @property
    def is_local(self) -> bool:
        """Whether each rank has a dataset of its own."""
        return self._local_sizes is not None

    @property
    def is_reshuffled(self) -> bool:
        """Whether an index means another sample in each epoch."""
        return any(silo.set_epoch is not None for silo in self._silos)

    def plan(self, epoch: int) -> EpochPlan:
        if callable(self._partition) and epoch != self._latest[0]:
            self._latest = epoch, self._make_plan(epoch)
        return self._latest[1]

    def sources_on(self, epoch: int, world_size: int) -> Sources:
        """Return the sources of a job with the same settings and any number of ranks."""
        return self._sources(self.plan(epoch).sources.partition, world_size)

    def check_job(self) -> None:
        """Raise if the job is no longer the one that the sampler was built for."""
        confirm_ranks(self.ranks, "sampler")
        self._check_length()
        if (owner := self._other_owner()) is not None:
            raise ValueError(
                f"rank {self.ranks.rank} has the silo dataset of rank {owner}; open each rank's "
                "own store"
            )

    def prepare(self, epoch: int) -> None:
        """Get ready to read ``epoch``. It is a collective where the dataset's ``set_epoch`` is."""
        self.check_job()
        refuse_second_split(self.ranks)
        self.plan(epoch)
        for silo in self._silos:
            if silo.set_epoch is not None:
                silo.set_epoch(epoch)

    def blocks(self, start: ResumePoint) -> Iterator[Block]:
        """Yield the rest of an epoch."""
        if not start.finished:
            for block in self._plan_from(start).blocks(start.epoch, start.position, self.size):
                self._check_length()
                yield block

    def while_in_epoch(self, parts: Iterator[_T], epoch: int) -> Iterator[_T]:
        """Yield ``parts``, and raise once a reshuffled dataset holds another epoch's samples."""
        epochs = [silo.epoch for silo in self._silos if silo.epoch is not None]
        for part in parts:
            for held in epochs:
                if held() != epoch:
                    raise RuntimeError(
                        f"this iterator reads epoch {epoch}, but its dataset has moved to epoch "
                        f"{held()}; finish one epoch's iterator before another epoch is set"
                    )
            yield part

    def lengths(self, start: ResumePoint) -> Lengths:
        """Return the lengths of the rest of an epoch."""
        return self._plan_from(start).lengths(start.position)

    def point_after(self, start: ResumePoint, consumed: int) -> ResumePoint:
        """Return the point at which every rank has taken ``consumed`` more indices."""
        if start.finished or consumed >= self.lengths(start).longest:
            return ResumePoint(start.epoch, finished=True)
        position = start.position + consumed * self.ranks.world_size
        return ResumePoint(start.epoch, position, legs=start.legs)

    def lies_beyond(self, point: ResumePoint) -> bool:
        """On other ranks, ``tail="drop"`` can leave nothing of a rest that is not empty."""
        draws = self.plan(point.epoch).draws
        if len(draws) == 1 and not point.legs:
            return point.position >= int(draws[0])
        return self.lengths(point).longest == 0 < point.position

    def settings(self, epoch: int) -> Settings:
        partition = self.plan(epoch).sources.partition
        return self._fixed_settings | {
            "partition": None if partition is None else partition.fingerprint
        }

    @lazy_property
    def _fixed_settings(self) -> Settings:
        # With local_sizes, the dataset and its labels differ from rank to rank.
        sizes = self._local_sizes
        exchanges = " ".join(silo.exchange for silo in self._silos_of_job() if silo.exchange)
        return {
            **asdict(self.options),
            "dataset_size": self.size if sizes is None else None,
            "local_sizes": None if sizes is None else digest(sizes),
            "balance": None if sizes is None else False,
            "max_repeats": None,
            **self.order.settings(),
            **({"exchange": exchanges} if exchanges else {}),
        }

    def _silos_of_job(self) -> list[LocalData]:
        """Those of a smaller or larger group number their ranks in another way."""
        return [silo for silo in self._silos if len(silo.sizes) == self.ranks.world_size]

    def _other_owner(self) -> int | None:
        owners = (silo.rank for silo in self._silos_of_job())
        return next((rank for rank in owners if rank not in (None, self.ranks.rank)), None)

    def _checked_local_sizes(self, local_sizes: Any) -> IntArray | None:
        if local_sizes is None:
            return None
        sizes, rank = as_local_sizes(local_sizes, self.ranks), self.ranks.rank
        # Another rank's dataset is left to `check_job`, through which all ranks can hear of it.
        if sizes[rank] != self.size and self._other_owner() is None:
            raise ValueError(
                f"local_sizes[{rank}] is {sizes[rank]}, but this rank's dataset has {self.size} "
                "samples; pass the length of each rank's own dataset"
            )
        return sizes

    def _check_length(self) -> None:
        if (size := _length_of(self.dataset)) != self.size:
            raise ValueError(
                f"the dataset had {self.size} samples when the sampler was built and now has "
                f"{size}; build a new sampler"
            )

    def _plan_from(self, start: ResumePoint) -> EpochPlan | RestPlan:
        check_unit(start, in_batches=False)
        epoch, legs = key = start.epoch, start.legs
        if not legs:
            return self.plan(epoch)
        if self._rest is None or self._rest[0] != key:
            self._rest = key, RestPlan(self.plan(epoch), partial(self.sources_on, epoch), *key)
        return self._rest[1]

    def _make_plan(self, epoch: int) -> EpochPlan:
        partition = None if self._partition is None else partition_at(self._partition, epoch)
        return EpochPlan(self._sources(partition, self.ranks.world_size), self.order, self.ranks)

    def _sources(self, partition: Partition | None, world_size: int) -> Sources:
        if self._local_sizes is not None:
            return local_sources(self._local_sizes)
        if partition is None:
            return shared_source(self.size, self.options.num_padded, world_size)
        return partition_sources(partition, self.size, world_size)


def _length_of(dataset: Any) -> int:
    if isinstance(dataset, Sized) and getattr(dataset, "ndim", 1) != 0:
        return len(dataset)
    if not hasattr(dataset, "__index__"):
        raise TypeError(
            f"dataset must have a length or be a number of samples, not {type(dataset).__name__}"
        )
    return as_int(dataset, "dataset")
