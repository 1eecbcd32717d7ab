"""The loader that resumes itself."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from torchfedshard._core.arguments import as_int
from torchfedshard._distributed.ranks import Group
from torchfedshard.datasets._readers import Arrays, reader_of
from torchfedshard.loading._arguments import loader_arguments
from torchfedshard.loading._batch_loader import BatchLoader
from torchfedshard.loading._collate import Collate
from torchfedshard.loading._device import Device, OnDevice, as_device
from torchfedshard.loading._read_ahead import read_ahead
from torchfedshard.sampling._cursor import Cursor, cursor_for
from torchfedshard.sampling._tracker import LoaderPass


class ShardLoader(BatchLoader):
    """A ``DataLoader`` over this rank's share of ``dataset`` that can save and load its position.

    It gives the batches of ``make_loader``. Call ``set_epoch`` before each training epoch.
    Building it never communicates with other ranks. Without workers, it gathers several batches of
    an ``ArrayDataset`` at once, so change the arrays only between epochs.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples in a batch, on this rank.
        train: Shuffle, and give all ranks equally many steps. If false, the ranks together yield
            every sample once, in order, and their steps may differ.
        sampler: Takes the place of the sampler that ``train`` picks.
        batch_sampler: Takes the place of ``sampler`` and ``batch_size``.
        columns: The keys of a dict sample, or the positions in a tuple sample, to keep.
        dtype: The type for all floating columns, or a dict from column to type.
        drop_last: Leave out a last batch that is short; by default, in training only.
        group: The process group or one-dimensional ``DeviceMesh`` whose ranks share the dataset.
        device: Where batches arrive. Copies to a GPU overlap the training step.
        **loader_options: For ``DataLoader``: ``num_workers``, ``pin_memory``, ``collate_fn`` and
            so on. ``shuffle`` overrides what ``train`` implies.

    Raises:
        ValueError: Training would have no batches on this rank, the sampler was built for another
            dataset, or two arguments conflict.

    Examples:
        >>> loader = ShardLoader(range(6), 2, shuffle=False)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = ShardLoader(range(6), 2, shuffle=False)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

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
        drop_last: bool | None = None,
        group: Group = None,
        device: Device = None,
        **loader_options: Any,
    ) -> None:
        options = loader_options | {"batch_sampler": batch_sampler}
        self._device = as_device(device)
        if self._device is not None and self._device.type == "cuda" and options.get("num_workers"):
            options.setdefault("pin_memory", True)  # Then torch pins on a thread of its own.
        super().__init__(
            **loader_arguments(
                dataset, batch_size, train, sampler, columns, dtype, drop_last, group, options
            )
        )
        self._cursor = cursor_for(self.batch_sampler)
        self._indices = _Indices()
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. Iterating never advances it.

        Args:
            epoch: From 0, and the same on all ranks.
        """
        self._epoch = as_int(epoch, "epoch")
        if self._cursor is not None:
            self._cursor.set_epoch(self._epoch)
            return
        for sampler in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)
                return

    def forever(self) -> Iterator[Any]:
        """Yield batches without end, epoch after epoch. ``state_dict`` holds at any step.

        Raises:
            ValueError: An epoch has no batch on this rank.

        Examples:
            >>> batches = ShardLoader(range(4), 2, shuffle=False).forever()
            >>> [next(batches).tolist() for _ in range(3)]
            [[0, 1], [2, 3], [0, 1]]
        """
        while True:
            if self._cursor is not None:
                self._cursor.skip_ended_epoch()
            if isinstance(self.batch_sampler, Sized) and len(self.batch_sampler) == 0:
                raise ValueError("this rank has no batches, so forever() would never yield one")
            if self._cursor is not None:
                yield from _Pass(self, self._cursor, endless=True)
            else:
                yield from self
                self.set_epoch(self._epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        """Return the point after the last batch that the loop received, as a dict of plain values.

        It is equal on ranks that have taken equally many steps, whatever their workers have read
        ahead. Under ``tail="uneven"``, each rank saves its own.

        Raises:
            ValueError: The sampler is not ours, or ``in_order`` is false.
        """
        return self._resumable().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved point, with any number of workers and, where it is exact, of ranks.

        ``loader.sampler.epoch`` is then the epoch to go on with. A sampler's own state loads too.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            ValueError: The state is from other settings, or cannot be split among these ranks.
        """
        self._resumable().load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._cursor is None:
            return self._on_device(super().__iter__())
        return _Pass(self, self._cursor, endless=False)

    def _resumable(self) -> Cursor:
        if self._cursor is None:
            raise ValueError(
                "ShardLoader can save and load its position only in a DistributedShardSampler's "
                "order; pass one as sampler, or use make_loader, which has no state"
            )
        if not self.in_order:
            raise ValueError(
                "with in_order=False the batches received are not the first of the epoch, so no "
                "position describes them; leave in_order out"
            )
        return self._cursor

    def _read(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Start to load these batches of indices."""
        batches = self._batches()
        self._indices.upcoming = indices if batches is not None else (i.tolist() for i in indices)
        if self._persistent is not None:
            return self._on_device(iter(self._persistent))
        return self._on_device(iter(self._inner_loader(batches, self._indices)))

    def _on_device(self, batches: Iterator[Any]) -> Iterator[Any]:
        # Without workers, reading ahead would move the dataset's random draws before the step's.
        ahead = self.num_workers > 0
        return batches if self._device is None else OnDevice(batches, self._device, ahead=ahead)

    def _arrays(self) -> Arrays | None:
        """Return the dataset's arrays if the fast path gives what the ordinary one would."""
        is_plain = isinstance(self.collate_fn, Collate) and self.collate_fn.collate_fn is None
        wants_pinned = self.pin_memory and self._device is None
        if not is_plain or wants_pinned or self.num_workers:
            return None
        return reader_of(self.dataset).arrays()

    def _read_arrays(self, arrays: Arrays, indices: Iterator[Any]) -> Iterator[Any]:
        collate = self.collate_fn
        assert isinstance(collate, Collate)
        keeps_all = collate.columns is None and collate.dtype is None
        finish = arrays.collate if keeps_all else collate.finish
        return read_ahead(arrays, indices, finish, self._device)

    def _draw_seed(self) -> None:
        """Move torch's generator on, as the start of a stock iterator does."""
        iter(self._inner_loader(None, ()))


class _Indices:
    """Hands a stock loader the batches of its next pass. Persistent workers keep one sampler."""

    upcoming: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.upcoming

    def __reduce__(self) -> tuple[Any, ...]:
        return _Indices, ()


class _Pass(Iterator[Any]):
    """Counts the batches that the loop receives.

    It begins at the first ``next``, since frameworks set the epoch and load a state after ``iter``.
    """

    def __init__(self, loader: ShardLoader, cursor: Cursor, *, endless: bool) -> None:
        self._loader, self._cursor, self._tracker = loader, cursor, cursor.tracker
        self._endless = endless
        self._pass: LoaderPass | None = None
        self._batches: Iterator[Any] = iter(())
        self._arrays: Arrays | None = None
        self._taken = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        this_pass = self._pass
        if this_pass is not None and this_pass.ended:
            raise StopIteration
        if this_pass is None or this_pass is not self._tracker.loader_pass:
            this_pass = self._take_over()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = iter(())
            self._cursor.end(this_pass)
            raise
        except BaseException as error:
            # As in any DataLoader, a loop that goes on has skipped the batch that failed.
            self._taken += isinstance(error, Exception)
            if self._arrays is not None:  # But not those that were gathered with it.
                rest = self._cursor.batches(this_pass, self._taken)
                self._batches = self._loader._read_arrays(self._arrays, rest)
            raise
        this_pass.steps = self._taken = self._taken + 1
        return batch

    def _take_over(self) -> LoaderPass:
        """Become the pass that the state follows: at first, after a load, or after another pass."""
        if self._pass is None or self._pass.num_loads != self._tracker.num_loads:
            self._pass, self._taken = self._cursor.begin(endless=self._endless), 0
        elif not self._loader.persistent_workers:  # Which the other pass would have taken.
            self._tracker.loader_pass = self._pass
            return self._pass
        self._tracker.loader_pass = self._pass
        indices, self._arrays = (
            self._cursor.batches(self._pass, self._taken),
            self._loader._arrays(),
        )
        if self._arrays is None:
            self._batches = self._loader._read(indices)
        else:
            self._loader._draw_seed()
            self._batches = self._loader._read_arrays(self._arrays, indices)
        return self._pass
