"""The loader: picks each pass's epoch, and starts to read its batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset, default_convert

from torchfedshard._core.arguments import as_flag, as_int, check_map_style
from torchfedshard._core.types import MapDataset
from torchfedshard._distributed.ranks import Group
from torchfedshard.datasets._arrays.indices import as_list
from torchfedshard.loading._arguments import (
    Columns,
    DTypes,
    reading_arguments,
    refuse_sampler_options,
)
from torchfedshard.loading._batcher import Batcher
from torchfedshard.loading._collate import as_collate
from torchfedshard.loading._device import Device, OnDevice, as_device
from torchfedshard.loading._epochs import ForeignBatches, set_dataset_epoch
from torchfedshard.loading._index_order import IndexOrder
from torchfedshard.loading._iterator import BatchIterator, Numbered, SizedBatchIterator
from torchfedshard.loading._prefetch import prefetched
from torchfedshard.loading._read_path import ReadPath, choose_path, path_text
from torchfedshard.loading._seeds import batch_seeds, pass_key
from torchfedshard.loading._unbatched import ByKey, of_one_sample
from torchfedshard.loading._workers import Task, Workers
from torchfedshard.sampling._batches import ShardBatches
from torchfedshard.sampling._positions import rules
from torchfedshard.sampling._positions.calls import EpochCall
from torchfedshard.sampling._positions.passes import Pass
from torchfedshard.sampling._positions.position import Position
from torchfedshard.sampling._positions.tracker import Tracker
from torchfedshard.sampling._sampler import (
    DistributedShardSampler,
    is_ours,
    sharding_of,
    tracker_of,
)
from torchfedshard.sampling._token_sampler import batches_of

_L = TypeVar("_L", bound="Loader")


class Loader(DataLoader[Any]):
    """All of ``ShardLoader`` but saving and loading."""

    def __init__(
        self,
        dataset: MapDataset[object] | Dataset[object],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], object] | None = None,
        pin_memory: bool | None = None,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        train: bool = True,
        columns: Columns = None,
        dtype: DTypes = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        group: Group = None,
        device: Device = None,
        **loader_options: object,
    ) -> None:
        check_map_style(dataset)
        dataset = cast(MapDataset[object], dataset)
        refuse_sampler_options(loader_options)
        self._device, self._train = as_device(device), as_flag(train, "train")
        if pin_memory is None:  # With workers, torch pins on a thread of its own.
            pin_memory = bool(num_workers and self._device and self._device.type == "cuda")
        if batch_size is None and batch_sampler is None and collate_fn is None:
            collate_fn = default_convert
        order = IndexOrder(
            dataset=dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            drop_last=drop_last,
            train=self._train,
            num_replicas=num_replicas,
            group=group,
        )
        options = loader_options | {
            "num_workers": num_workers,
            "collate_fn": collate_fn,
            "pin_memory": pin_memory,
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
        }
        self._seed = order.seed_for(seed, generator)
        options |= order.loader_arguments(self._seed)
        super().__init__(**reading_arguments(dataset, columns, dtype, options))

        keys = self.sampler if self.batch_sampler is None else self.batch_sampler
        self._sampler = getattr(keys, "sampler", keys)
        """The sampler whose indices are batched, which may be the user's."""
        self._foreign = None if self._our_batches() else ForeignBatches(keys)
        self._tracker = Tracker(shuffles=False)
        if self._foreign is None:
            self._tracker = tracker_of(cast(DistributedShardSampler, self._sampler))
        self._cursor = self._tracker.new_cursor(trains=self._train)
        self._persistent: Workers | None = None
        self._dataset_epoch: int | None = None
        self._runs_ahead = False
        """Whether this rank has fewer steps than another, and so may be in a later epoch."""

    @property
    def _batches(self) -> ShardBatches | ForeignBatches:
        """The batches as they are now. A script may change ``batch_sampler.batch_size``."""
        return self._foreign or cast(ShardBatches, self._our_batches())

    def _our_batches(self) -> ShardBatches | None:
        if self.batch_sampler is not None:
            return batches_of(self.batch_sampler)
        if is_ours(self.sampler):
            return ShardBatches(sharding_of(self.sampler))
        return batches_of(self.sampler)

    @property
    def step(self) -> int:
        """How many batches of this epoch have been read, for ``enumerate(loader, loader.step)``."""
        if (running := self._cursor.running()) is not None:
            return max(0, running.batches.step_at(running.start) + running.steps)
        return max(0, self._batches.step_at(self._cursor.upcoming().start.position))

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next pass.

        After this call, a new pass no longer moves on to the next epoch, except under ``forever``.
        If the dataset has a ``set_epoch`` method, it gets the epoch too, also in persistent
        workers.

        Args:
            epoch: From 0, and the same on all ranks.
        """
        epoch = as_int(epoch, "epoch")
        if isinstance(self._batches, ForeignBatches):
            self._batches.set_epoch(epoch)
        self._tracker.set_loader_epoch(self._cursor, epoch)
        self._set_dataset_epoch(self._cursor.epoch, collectives=False)

    def forever(self) -> Iterator[Any]:
        """Yield batches without end, from the loader's position. You may save at any step.

        Raises:
            ValueError: An epoch has no batch on this rank.

        Examples:
            >>> loader = make_loader(range(4), 2, shuffle=False)
            >>> [next(loader.forever()).tolist() for _ in range(3)]
            [[0, 1], [2, 3], [0, 1]]
        """
        return BatchIterator(self, endless=True)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return SizedBatchIterator(self, endless=False)

    def __len__(self) -> int:
        if isinstance(self._batches, ForeignBatches):
            return super().__len__()
        return self._batches.steps(Position(self._cursor.epoch)).own

    def __repr__(self) -> str:
        batcher = self._batcher()
        return f"<{type(self).__name__} over {path_text(batcher, self._path(batcher))}>"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_persistent": None}  # A copy starts workers of its own.

    def _begin(self, endless: bool) -> Pass:
        """Begin the next pass, and tell its epoch to the dataset and to a sampler of the user's."""
        cursor, batches = self._cursor, self._batches
        if isinstance(batches, ForeignBatches) and (named := batches.epoch_of_user()) is not None:
            cursor.set_epoch(EpochCall(named))
        upcoming, call = cursor.upcoming(endless=endless), cursor.unused_call()
        # An evaluation loader reads whatever a training loader has made the dataset hold.
        tells_dataset = self._train or (call is not None and call.on_loader)
        if isinstance(batches, ForeignBatches):
            if endless or batches.shows_epoch():
                batches.set_epoch(upcoming.start.position.epoch)
            elif not cursor.epoch_was_set:
                tells_dataset = False  # The user may be counting epochs, unseen by the loader.
        else:
            outer = None if endless else cursor.open_loop()
            if outer is not None and outer is cursor.latest and batches.sharding.data.is_reshuffled:
                # The loop around this pass needs the samples that the dataset holds now.
                upcoming = rules.repeating(upcoming, outer.before.start)
            batches.sharding.check(upcoming.start.position.epoch)

        this = Pass(upcoming, batches, "endless" if endless else "loop")
        if tells_dataset:
            self._set_dataset_epoch(this.start.epoch, collectives=True)
            if isinstance(batches, ShardBatches):
                batches.sharding.data.reshuffle(this.start.epoch)
        self._tracker.begin(cursor, this)
        # Without a pause between epochs, a short rank can be any number of them ahead.
        self._runs_ahead = endless and self._is_short(this)
        return this

    def _end(self, this: Pass) -> None:
        self._runs_ahead |= self._is_short(this)

    def _is_short(self, this: Pass) -> bool:
        own, longest = this.batches.steps(this.start)
        return own < longest

    def _set_dataset_epoch(self, epoch: int, *, collectives: bool) -> None:
        set_dataset_epoch(self.dataset, epoch, collectives=collectives)
        self._dataset_epoch = epoch

    def _pass_key(self, this: Pass) -> int:
        """Return the key of the pass's draws. In evaluation, all passes over an epoch share it."""
        passes = this.passes if self._train else rules.PassCount(this.start.epoch)
        return pass_key(self._seed.value, self._sampler, this.start.epoch, passes)

    def _indices(self, this: Pass, skipped: int) -> Iterator[Any]:
        """Yield the indices of each batch of a pass, after the first ``skipped``."""
        batches = this.batches
        indices = batches.read(batches.after(this.start, skipped) if skipped else this.start)
        if isinstance(batches, ShardBatches) and batches.sharding.data.is_reshuffled:
            indices = batches.sharding.data.while_unchanged(indices)
        if self.batch_sampler is None and not is_ours(self.sampler):
            # With batch_size=None, even a whole batch from a batch sampler is one key.
            keys = map(as_list, indices) if isinstance(batches, ShardBatches) else indices
            return ([key] for key in keys)
        return indices

    def _read(self, this: Pass, skipped: int) -> Numbered:
        """Start to load the batches of a pass, after the first ``skipped``."""
        batches, indices, batcher = this.batches, self._indices(this, skipped), self._batcher()
        # A foreign sampler may choose by what the loop has seen, so it is not asked ahead.
        if isinstance(batches, ShardBatches) and (find := batcher.reader.block_finder()):
            indices = prefetched(indices, find, self.num_workers * (self.prefetch_factor or 0))
        key = self._pass_key(this)
        numbers, seeds = count(skipped + 1), batch_seeds(key, batches.step_at(this.start) + skipped)

        _, has_workers, arrays = self._path(batcher)
        if has_workers or self._pins():
            workers = self._persistent
            if workers is None or not has_workers or not workers.are_alive():
                workers = Workers(
                    self, batcher, self._dataset_epoch, self._device, only_pins=not has_workers
                )
            self._persistent = workers if has_workers and self.persistent_workers else None
            tasks = map(partial(Task, key, self._dataset_epoch), numbers, indices, seeds)
            numbered = workers.read(tasks, key)
        elif arrays is not None:
            return zip(
                numbers, batcher.read_ahead(arrays, indices, seeds, self._device), strict=False
            )
        else:
            numbered = zip(numbers, map(batcher.read, indices, seeds), strict=False)
        if self._device is None:
            return numbered
        return OnDevice(numbered, self._device, ahead=has_workers)

    def _batcher(self) -> Batcher:
        batches, split_among = self._batches, 1
        if isinstance(batches, ShardBatches) and batches.sharding.data.is_split_unasked:
            split_among = batches.sharding.ranks.world_size
        dataset, collate = cast(MapDataset[object], self.dataset), as_collate(self.collate_fn)
        if self.batch_sampler is None:
            dataset, collate = ByKey(dataset), of_one_sample(collate)
        return Batcher(dataset, collate, split_among)

    def _path(self, batcher: Batcher) -> ReadPath:
        return choose_path(
            batcher,
            has_workers=self.num_workers > 0,
            has_init_fn=self.worker_init_fn is not None,
            pins=self._pins(),
            is_our_sampler=isinstance(self._batches, ShardBatches),
        )

    def _pins(self) -> bool:
        return self.pin_memory and self._device is None

    def _survives_error(self, error: BaseException) -> bool:
        """Return whether the batches that ``_read`` has started go on after ``error``."""
        if isinstance(self._batches, ForeignBatches):  # It may not give the same batches again.
            return True
        return isinstance(error, Exception) and (self.num_workers > 0 or self._pins())

    def _survives_other_pass(self) -> bool:
        """Return whether those batches go on after another pass has begun.

        They do not with persistent workers, because the other pass takes those workers over.
        """
        return not self.persistent_workers


class DrawnSeeds(NamedTuple):
    """The seeds of a loader that the user has not chosen, and that a checkpoint must carry."""

    draws: int | None
    order: int | None


def drawn_seeds_of(loader: Loader) -> DrawnSeeds:
    seed, batches = loader._seed, loader._batches
    order = None
    if isinstance(batches, ShardBatches) and batches.sharding.adopts_seed:
        order = batches.sharding.options.seed
    return DrawnSeeds(None if seed.is_chosen else seed.saved, order)


def has_own_draw(loader: Loader) -> bool:
    """Return whether the loader's state holds a seed that this process alone has drawn."""
    is_alone = isinstance(loader._batches, ShardBatches) and loader._batches.world_size == 1
    return is_alone and loader._seed.is_saved and not loader._seed.is_chosen


def adopt_seeds(loader: Loader, seeds: DrawnSeeds) -> None:
    """Give ``loader`` the seeds of another, except where the user has chosen its own."""
    if not loader._seed.is_chosen:
        loader._seed = loader._seed.after_load(seeds.draws)
    if seeds.order is not None and isinstance(loader._batches, ShardBatches):
        loader._batches.sharding.adopt_seed(seeds.order)


def rebuilt_as(kind: type[_L], original: object, **arguments: Any) -> _L:
    """Build a loader with the seed and the device of ``original``, if that is one of ours."""
    if not isinstance(original, Loader):
        return kind(**arguments)
    loader = kind(seed=original._seed.value, device=original._device, **arguments)
    loader._seed = original._seed
    return loader


def make_loader(
    dataset: MapDataset[object] | Dataset[object],
    batch_size: int | None = 1,
    shuffle: bool | None = None,
    **options: Any,
) -> Loader:
    """Return a ``ShardLoader`` without ``state_dict``, which frameworks therefore do not save.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples in a batch, on this rank.
        shuffle: Whether to shuffle. By default, a training loader does.
        **options: Those of ``ShardLoader``.

    Raises:
        ValueError: Ranks that train in step would have no batches, the sampler was built for
            another dataset, or two arguments conflict.

    Examples:
        >>> [batch.tolist() for batch in make_loader(range(5), 2, train=False)]
        [[0, 1], [2, 3], [4]]
    """
    return Loader(dataset, batch_size=batch_size, shuffle=shuffle, **options)
