"""The loader: picks each pass's epoch, and starts to read its batches."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from torchfedshard._core.arguments import as_flag, as_int
from torchfedshard._core.seeds import as_seed
from torchfedshard._distributed.ranks import Group
from torchfedshard.loading._arguments import loader_arguments
from torchfedshard.loading._batcher import Batcher
from torchfedshard.loading._collate import as_collate
from torchfedshard.loading._device import Device, OnDevice, as_device
from torchfedshard.loading._epochs import ForeignBatches, set_dataset_epoch
from torchfedshard.loading._iterator import BatchIterator, Numbered, SizedBatchIterator
from torchfedshard.loading._prefetch import prefetched
from torchfedshard.loading._seeds import batch_seeds, drawn_key, pass_key
from torchfedshard.loading._workers import Task, Workers
from torchfedshard.sampling._batches import ShardBatches
from torchfedshard.sampling._positions.cursor import Cursor, Cursors, Request
from torchfedshard.sampling._positions.passes import Pass
from torchfedshard.sampling._positions.position import Position
from torchfedshard.sampling._sampler import cursor_of
from torchfedshard.sampling._token_sampler import batches_of


class Loader(DataLoader[Any]):
    """All of ``ShardLoader`` but saving and loading."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        train: bool = True,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        columns: str | Iterable[str | int] | None = None,
        dtype: Any = None,
        drop_last: bool = False,
        seed: int | None = None,
        group: Group = None,
        device: Device = None,
        **loader_options: Any,
    ) -> None:
        options = loader_options | {"batch_sampler": batch_sampler}
        self._device = as_device(device)
        if self._device is not None and self._device.type == "cuda" and options.get("num_workers"):
            options.setdefault("pin_memory", True)  # Then torch pins on a thread of its own.
        self._train, seed = as_flag(train, "train"), None if seed is None else as_seed(seed)
        options |= {"batch_size": batch_size, "sampler": sampler, "drop_last": drop_last}
        arguments = loader_arguments(dataset, self._train, seed, columns, dtype, group, options)
        super().__init__(**arguments)

        self._key = drawn_key(self.generator) if seed is None else seed
        ours = batches_of(self.batch_sampler)
        self._batches = ForeignBatches(self.batch_sampler) if ours is None else ours
        self._cursor = Cursor(Cursors()) if ours is None else cursor_of(self._sampler).branch()
        self._persistent: Workers | None = None
        self._dataset_epoch: int | None = None
        self._runs_ahead = False

    @property
    def _sampler(self) -> Any:
        return getattr(self.batch_sampler, "sampler", self.batch_sampler)

    @property
    def step(self) -> int:
        """How many batches of this epoch lie behind, for ``enumerate(loader, loader.step)``."""
        if (running := self._cursor.running()) is not None:
            return max(0, self._batches.step_at(running.start) + running.steps)
        return max(0, self._batches.step_at(self._cursor.upcoming().position))

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next pass. From now on, only ``forever`` advances it by itself.

        It also reaches a dataset that has a ``set_epoch``, in persistent workers too.

        Args:
            epoch: From 0, and the same on all ranks.
        """
        epoch = as_int(epoch, "epoch")
        if isinstance(self._batches, ForeignBatches):
            self._batches.set_epoch(epoch)
        else:
            cursor_of(self._sampler).set_epoch(Request(epoch))
        self._cursor.set_epoch(Request(epoch, on_loader=True))
        self._cursor.cursors.note_move(self._cursor)
        self._set_dataset_epoch(self._cursor.epoch, collectives=False)

    def forever(self) -> Iterator[Any]:
        """Yield batches without end, from the loader's position. ``state_dict`` holds at any step.

        Raises:
            ValueError: An epoch has no batch on this rank.

        Examples:
            >>> loader = make_loader(range(4), 2, shuffle=False)
            >>> [next(loader.forever()).tolist() for _ in range(3)]
            [[0, 1], [2, 3], [0, 1]]
        """
        return BatchIterator(self, self._cursor, endless=True)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return SizedBatchIterator(self, self._cursor, endless=False)

    def __len__(self) -> int:
        if isinstance(self._batches, ForeignBatches):
            return super().__len__()
        return self._batches.steps(Position(self._cursor.epoch)).own

    def __repr__(self) -> str:
        batcher = Batcher(self.dataset, as_collate(self.collate_fn))
        has_workers = self._has_workers(batcher)
        if batcher.is_fused:
            path = "fused path in workers" if has_workers else "fused path"
        elif batcher.arrays() is None:
            path = f"ordinary path, as {batcher.why_not_fused}"
        elif has_workers or self._pins() or isinstance(self._batches, ForeignBatches):
            path = "ordinary path, as it has workers, pin_memory or a sampler that is not ours"
        else:
            path = "fast path"
        return f"<{type(self).__name__} over {type(self.dataset).__name__}: {path}>"

    def _begin(self, endless: bool) -> Pass:
        cursor, batches = self._cursor, self._batches
        if isinstance(batches, ForeignBatches) and (named := batches.epoch_of_user()) is not None:
            cursor.set_epoch(Request(named))
        start, passes = cursor.upcoming(endless)
        # An evaluation loader reads whatever a training loader has made the dataset hold.
        tells_dataset = self._train or (cursor.request is not None and cursor.request.on_loader)
        if isinstance(batches, ForeignBatches):
            if endless or batches.shows_epoch():
                batches.set_epoch(start.epoch)
            elif not cursor.is_steered:
                tells_dataset = False  # The user may be counting epochs, unseen by the loader.
        else:
            outer = None if endless else cursor.enclosing()
            if outer is not None and outer is cursor.latest and batches.sharding.data.is_reshuffled:
                # The loop around this pass needs the samples that the dataset holds now.
                start, passes = Position(outer.start.epoch), outer.passes.after(outer.start.epoch)
            batches.sharding.check(start.epoch)

        if tells_dataset:
            self._set_dataset_epoch(start.epoch, collectives=True)
            if isinstance(batches, ShardBatches):
                batches.sharding.data.reshuffle(start.epoch)
        cursor.begin(this := Pass(start, passes, batches, endless))
        # Without a pause between epochs, a short rank can be any number of them ahead.
        self._runs_ahead = endless and self._is_short(this)
        return this

    def _end(self, this: Pass) -> None:
        self._runs_ahead |= self._is_short(this)

    def _is_short(self, this: Pass) -> bool:
        own, longest = self._batches.steps(this.start)
        return own < longest

    def _set_dataset_epoch(self, epoch: int, *, collectives: bool) -> None:
        set_dataset_epoch(self.dataset, epoch, collectives=collectives)
        self._dataset_epoch = epoch

    def _read(self, this: Pass, skipped: int) -> Numbered:
        """Start to load the batches of a pass, after the first ``skipped``."""
        batches, collate = self._batches, as_collate(self.collate_fn)
        indices = batches.read(batches.after(this.start, skipped) if skipped else this.start)
        if isinstance(batches, ShardBatches) and batches.sharding.data.is_reshuffled:
            indices = batches.sharding.data.while_unchanged(indices)
        batcher = Batcher(self.dataset, collate)
        # A foreign sampler may choose by what the loop has seen, so it is not asked ahead.
        if isinstance(batches, ShardBatches) and (find := batcher.reader.block_finder()):
            indices = prefetched(indices, find, self.num_workers * (self.prefetch_factor or 0))
        key = pass_key(self._key, self._sampler, this.start.epoch, this.passes)
        numbers, seeds = count(skipped + 1), batch_seeds(key, batches.step_at(this.start) + skipped)

        has_workers = self._has_workers(batcher)
        if has_workers or self._pins():
            workers = (has_workers and self._persistent) or Workers(
                self, collate, self._dataset_epoch, only_pins=not has_workers
            )
            self._persistent = workers if has_workers and self.persistent_workers else None
            tasks = map(partial(Task, key, self._dataset_epoch), numbers, indices, seeds)
            numbered = workers.read(tasks, key)
        elif isinstance(batches, ShardBatches) and (arrays := batcher.arrays()) is not None:
            return zip(
                numbers, batcher.read_ahead(arrays, indices, seeds, self._device), strict=False
            )
        else:
            numbered = zip(numbers, map(batcher.read, indices, seeds), strict=False)
        if self._device is None:
            return numbered
        return OnDevice(numbered, self._device, ahead=has_workers)

    def _has_workers(self, batcher: Batcher) -> bool:
        """A fused batch is made sooner than it is handed over, unless the user's code must run."""
        return self.num_workers > 0 and not (batcher.is_native and self.worker_init_fn is None)

    def _pins(self) -> bool:
        return self.pin_memory and self._device is None

    def _can_go_on(self, error: BaseException | None) -> bool:
        if error is None:  # Another pass would have taken the persistent workers.
            return not self.persistent_workers
        if isinstance(self._batches, ForeignBatches):  # It may not give the same batches again.
            return True
        return isinstance(error, Exception) and (self.num_workers > 0 or self._pins())


def key_of(loader: Any) -> int | None:
    """Return the ``seed`` with which another loader draws as this one does."""
    return loader._key if isinstance(loader, Loader) else None


def make_loader(dataset: Any, batch_size: int, **options: Any) -> Loader:
    """Return a ``ShardLoader`` without ``state_dict``, which frameworks therefore do not save.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples in a batch, on this rank.
        **options: Those of ``ShardLoader``.

    Raises:
        ValueError: Training would have no batches on this rank, the sampler was built for another
            dataset, or two arguments conflict.

    Examples:
        >>> [batch.tolist() for batch in make_loader(range(5), 2, train=False)]
        [[0, 1], [2, 3], [4]]
    """
    return Loader(dataset, batch_size=batch_size, **options)
