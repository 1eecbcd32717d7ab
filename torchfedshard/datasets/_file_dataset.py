"""A map-style dataset over Parquet, JSON Lines and tar files as they lie."""

import copy
import multiprocessing
import os
import reprlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from torchfedshard import _native
from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray, offsets_of, read_only
from torchfedshard._core.extras import import_extra
from torchfedshard._core.files import PathLike, as_path, default_cache_dir
from torchfedshard._core.grouping import group
from torchfedshard.datasets._arrays.collation import RAGGED_REMEDY
from torchfedshard.datasets._arrays.forms import Fields, collated_as, fields_of, with_plain_lists
from torchfedshard.datasets._arrays.indices import Rows, as_rows, outside_error, rows_within
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks
from torchfedshard.datasets._reading.readers import Reader, reads

if TYPE_CHECKING:
    from torchfedshard._formats.files.cache import BlockCache
    from torchfedshard._formats.files.file_set import Block, FileSet, Window


class FileDataset(Dataset[dict[str, Any]]):
    """A map-style dataset over Parquet, JSON or WebDataset tar files, local or remote.

    A sample is a dict with every column. A list of numbers is a tensor, and a null or a missing
    key is ``None``. A tar member is its bytes, under its extension in lower case, beside
    ``__key__``. Our samplers shuffle the files by block, and a rank loads each block once, however
    many workers it has. ``collate`` describes the batches.

    In a folder or glob, names that begin with ``.``, ``_``, ``README`` or ``LICENSE`` are skipped,
    and a folder named ``key=value`` adds a column. In a tar file, members that are hidden or have
    no extension are skipped. If a file is rewritten, the dataset notices from its size and its
    modification time or ETag.

    Args:
        files: A path, folder, glob or fsspec URL, or a list of them. Braces are expanded, as in
            ``shard-{000..009}.tar``. A list keeps its order, and the files of a folder or glob are
            sorted by name. A file's extension determines its format and compression.
        columns: The columns to read; by default every column that any row has.
        storage_options: For fsspec's file system, such as ``key`` and ``endpoint_url`` for S3.
        cache_dir: Where the index of each file is kept; by default ``~/.cache/torchfedshard``.

    Raises:
        ValueError: No file matches, or a folder or glob holds several splits or a Delta, Iceberg
            or Hudi table. The files mix formats, have types that do not fit together, lack one of
            ``columns``, are damaged, exceed a limit, or change while they are read.
        OSError: A file is missing or cannot be fetched, or ``cache_dir`` cannot be written.
        ImportError: The ``files`` extra, or the package for a URL's protocol, is not installed.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("rows.jsonl").write_text('{"tokens": [5, 7], "label": 1}')
        >>> FileDataset("rows.jsonl", cache_dir="cache")[0]
        {'tokens': tensor([5, 7]), 'label': 1}
    """

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        *,
        columns: str | Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        for module in ("pyarrow", "fsspec", "jiter", "braceexpand"):
            import_extra(module, extra="files", purpose="FileDataset")
        from torchfedshard._formats.files.formats import open_files

        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
        cache = default_cache_dir() if cache_dir is None else as_path(cache_dir, "cache_dir")
        options = dict(storage_options or {})
        names = _as_names(columns)
        self._use(open_files(files, names, options, cache.absolute(), torch.from_numpy))

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        reads(cls)(_BlockReader)

    @property
    def blocks(self) -> IntArray:
        """The number of samples in each block, in order."""
        return read_only(self._source.sizes.copy())

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys that samples have."""
        return tuple(self._source.row_type.fields)

    def collate(self, samples: Sequence[Any]) -> Any:
        """Return the batch that our loaders make. Give it to a stock loader as ``collate_fn``.

        A column has the same form in every batch, whichever rows the batch has. Numbers, and lists
        of numbers, become one tensor, with NaN for a missing float. A struct or a JSON object
        becomes a dict of columns. Anything else, such as text or integers with nulls, becomes a
        list with an item for each sample.

        Args:
            samples: Samples of this dataset. A transform may have changed or added columns, and
                torch's ``default_collate`` gets those.

        Raises:
            ValueError: The samples' lists of numbers differ in length.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("rows.json").write_text('[{"x": 1}, {"x": 2, "w": 5}]')
            >>> data = FileDataset("rows.json", cache_dir="cache")
            >>> data.collate([data[0], data[1]])
            {'x': tensor([1, 2]), 'w': [None, 5]}
        """
        return with_plain_lists(collated_as(self._form, samples, RAGGED_REMEDY))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        starts = self._start_list
        if type(index) is not int or not 0 <= index < starts[-1]:
            index = int(rows_within([as_int(index, "index", minimum=-MAX_INDEX)], starts[-1])[0])
        number = bisect_right(starts, index) - 1
        return self._cache().get_one(number).samples([index - starts[number]])[0]

    def __repr__(self) -> str:
        files, num_blocks = self._source.files, len(self._source.sizes)
        others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        return (
            f"FileDataset({len(self):,} rows in {num_blocks:,} blocks of {files[0].name}{others}; "
            f"columns {reprlib.repr(list(self.columns))})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_caches": {}}

    def _use(self, source: "FileSet[Any]") -> None:
        from torchfedshard._formats.files.spool import Spool

        self._source, self._spool, self._starts = source, Spool(), offsets_of(source.sizes)
        self._start_list: list[int] = self._starts.tolist()
        self._form = fields_of(source.row_type)
        self._caches: dict[int, BlockCache] = {}

    def _cache(self) -> "BlockCache":
        """Return this process's cache. An inherited cache may wait for threads that are gone."""
        if (pid := os.getpid()) not in self._caches:
            from torchfedshard._formats.files.cache import BlockCache

            loader = multiprocessing.parent_process() if get_worker_info() else None
            rank = None if loader is None else loader.pid
            self._caches = {pid: BlockCache(self._source, self._spool, rank, self._source.open)}
        return self._caches[pid]

    def _locate(self, rows: Rows) -> "_Places":
        try:
            return _Places(*_native.locate_rows(self._starts, as_rows(rows)))
        except IndexError:
            raise outside_error(as_rows(rows), int(self._starts[-1])) from None


class _Places(NamedTuple):
    """Sample ``i`` is row ``rows[i]`` of block ``blocks[owners[i]]``."""

    blocks: list[int]
    owners: IntArray
    rows: IntArray

    def by_block(self) -> tuple[list[IntArray], IntArray]:
        """Return each block's rows, and where each sample stands once those are joined."""
        _, offsets, order = group(self.owners, 1)
        rows, places = self.rows[order], np.empty_like(order)
        places[order] = np.arange(len(order))
        return [rows[start:stop] for start, stop in pairwise(offsets.tolist())], places


def _as_names(columns: str | Iterable[str] | None) -> list[str] | None:
    if columns is None:
        return None
    is_several = isinstance(columns, Iterable) and not isinstance(columns, str)
    names: list[Any] = list(columns) if is_several else [columns]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be names, not {reprlib.repr(columns)}")
    if not names:
        raise ValueError("columns is empty; name at least one, or pass None for all")
    return list(dict.fromkeys(names))


def narrowed(dataset: FileDataset, names: Iterable[str]) -> FileDataset:
    """Return a dataset over the same files that reads only these columns."""
    duplicate = copy.copy(dataset)
    duplicate._use(dataset._source.narrowed(list(names)))
    return duplicate


@contextmanager
def with_samples_of_0_1(datasets: Iterable[FileDataset]) -> Iterator[None]:
    """Make ``__getitem__`` of these datasets give what it did in release 0.1.0, for a while."""
    from torchfedshard._formats.files.cache import BlockCache
    from torchfedshard._formats.files.stored_samples import open_as_in_0_1

    caches = [(dataset, dataset._caches) for dataset in datasets]
    try:
        for dataset, _ in caches:
            opener = partial(open_as_in_0_1, dataset._source)
            dataset._caches = {
                os.getpid(): BlockCache(dataset._source, dataset._spool, None, opener)
            }
        yield
    finally:
        for dataset, own in caches:
            dataset._caches = own


def column_values(dataset: FileDataset, name: str, rows: IntArray) -> Array | list[Any]:
    """Return these rows of a column of the files, whether or not the samples have it."""
    located = dataset._locate(rows)
    by_block, places = located.by_block()
    parts = dataset._source.read_column(name, list(zip(located.blocks, by_block, strict=True)))
    shapes = {part.shape[1:] if isinstance(part, np.ndarray) else None for part in parts}
    if len(shapes) > 1 or None in shapes:
        return _in_order(parts, places)
    joined: Array = np.concatenate(parts)[places]
    return joined


class _BlockReader(Reader):
    """Reads a subclass with its own ``__getitem__`` sample by sample, but keeps its blocks."""

    dataset: FileDataset

    def form(self) -> Fields | None:
        return self.dataset._form

    def blocks(self) -> Blocks | None:
        sizes, identity = self.dataset.blocks, self.dataset._source.identity
        return Blocks(sizes, None, identity) if sizes.sum() == len(self.dataset) else None

    def block_finder(self) -> FindBlocks | None:
        if self.dataset._source.by_offset:
            return None
        cache, locate = self.dataset._cache(), self.dataset._locate
        return lambda rows: [(cache, number) for number in locate(rows).blocks]


@reads(FileDataset)
class _FileReader(_BlockReader):
    def __init__(self, dataset: FileDataset) -> None:
        super().__init__(dataset)
        self._is_columnar = dataset._source.is_columnar
        self._window: Window | None = None
        """The blocks of the last batch. The next batch mostly needs the same ones."""

    def samples(self, rows: Rows) -> list[Any]:
        located = self.dataset._locate(rows)
        blocks = self.dataset._cache().get(located.blocks, len(rows))
        if self._is_columnar and blocks:
            return self._window_of(blocks).samples(located.owners, located.rows)
        by_block, places = located.by_block()
        parts = (block.samples(own.tolist()) for block, own in zip(blocks, by_block, strict=True))
        return _in_order(parts, places)

    def batch(self, rows: Rows) -> Batch | None:
        if not self._is_columnar or len(rows) == 0:
            return None
        numbers, owners, within = self.dataset._locate(rows)
        gather = self._window_of(self.dataset._cache().get(numbers, len(rows))).batch
        return None if gather is None else gather(owners, within)

    def _window_of(self, blocks: list["Block"]) -> "Window":
        if self._window is None or self._window.blocks is not blocks:
            from torchfedshard._formats.files.file_set import Window

            self._window = Window(blocks)
        return self._window

    def draws(self) -> bool:
        return False


def _in_order(parts: Iterable[Iterable[Any]], places: IntArray) -> list[Any]:
    values = list(chain.from_iterable(parts))
    return [values[place] for place in places.tolist()]
