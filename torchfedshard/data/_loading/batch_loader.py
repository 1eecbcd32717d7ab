"""The ``DataLoader`` that reads a batch in one call, where the dataset can."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset

from torchfedshard.data._batches import BatchReader, as_rows, batch_reader, read_samples, reads_as
from torchfedshard.data._loading.collate import Collate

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

    _inner: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._inner is not None:
            return iter(self._inner)
        collate = self.collate_fn
        if not isinstance(collate, Collate) or self.batch_sampler is None:
            return super().__iter__()
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
        batches = _Batches(self.dataset, collate)
        if batches.read is None:
            return super().__iter__()
        inner = DataLoader(batches, None, sampler=self.batch_sampler, collate_fn=_same, **options)
        if self.persistent_workers:
            self._inner = inner
        return iter(inner)


class _Batches(Dataset[Any]):
    """Item ``indices`` is the finished batch of those samples."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate
        self.read: BatchReader | None = None if collate.collate_fn else batch_reader(dataset)

    def __getitem__(self, indices: list[int]) -> Any:
        if self.read is not None and (batch := self.read(indices)) is not None:
            return self._collate.finish(batch)
        return self._collate(read_samples(self._dataset, indices))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn finds this object as `get_worker_info().dataset`.
        return getattr(self._dataset, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batches, (self._dataset, self._collate)


@batch_reader.register(Subset)
def _subset_reader(subset: Subset[Any]) -> BatchReader | None:
    if not reads_as(subset, Subset) or (read := batch_reader(subset.dataset)) is None:
        return None
    indices = as_rows(subset.indices)
    return lambda rows: read(indices[as_rows(rows)])


def _same(batch: Any) -> Any:
    return batch
