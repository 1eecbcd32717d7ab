"""The ``DataLoader`` that reads a batch in one call, where the dataset can."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from torchfedshard.datasets._readers import Rows, reader_of
from torchfedshard.loading._collate import Collate

_WORKER_OPTIONS = (
    "generator",
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class BatchLoader(DataLoader[Any]):
    """Gives the batches of a stock ``DataLoader`` with the same arguments."""

    _persistent: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._persistent is not None:
            return iter(self._persistent)
        if self.batch_sampler is None or (batches := self._batches()) is None:
            return super().__iter__()
        return iter(self._inner_loader(batches, self.batch_sampler))

    def _batches(self) -> "_Batches | None":
        """Return ``None`` where torch's own way of reading is right and as fast."""
        if not isinstance(self.collate_fn, Collate):
            return None
        return _Batches(self.dataset, self.collate_fn)

    def _inner_loader(self, batches: "_Batches | None", indices: Iterable[Any]) -> DataLoader[Any]:
        """Return a stock loader with this one's workers, over batches of ``indices``."""
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
        inner = (
            DataLoader(self.dataset, batch_sampler=indices, collate_fn=self.collate_fn, **options)
            if batches is None
            else DataLoader(batches, None, sampler=indices, collate_fn=_same, **options)
        )
        if self.persistent_workers:
            self._persistent = inner
        return inner


class _Batches(Dataset[Any]):
    """Item ``indices`` is the finished batch of those samples."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate
        self._reader = reader_of(dataset)

    def __getitem__(self, indices: Rows) -> Any:
        if not self._collate.collate_fn and (batch := self._reader.batch(indices)) is not None:
            return self._collate.finish(batch)
        return self._collate(self._reader.samples(indices))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn finds this object as `get_worker_info().dataset`.
        return getattr(self._dataset, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batches, (self._dataset, self._collate)


def _same(batch: Any) -> Any:
    return batch
