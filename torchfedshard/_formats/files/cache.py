"""The blocks that one process has at hand."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa

from torchfedshard._core.threads import thread_count
from torchfedshard._core.warn import warn
from torchfedshard._formats.files.background import Pool
from torchfedshard._formats.files.file_set import Block, FileSet
from torchfedshard._formats.files.spool import Spool

_RECENT_ROWS = 1024
"""A block that was used within this many rows belongs to the window that is being read."""
_MIN_BLOCKS, _MAX_BYTES = 16, 2 << 30
"""The cache outgrows that many blocks only up to that many bytes."""
_REMOTE_THREADS, _LOCAL_THREADS = 8, 2
"""Requests mostly wait. Decoding takes several times a block's memory on each thread."""
_PATIENCE = 256
"""Evictions after which it is judged whether the order suits the blocks."""


class BlockCache:
    """Finds its own size: a new block replaces the oldest, unless that is still in use.

    It so comes to hold two windows, however wide the sampler makes them.

    Args:
        source: Loads the blocks.
        spool: Shares them.
        rank: In a worker, the id of its loader's process.
        open_block: Opens a block that has been loaded.
    """

    def __init__(
        self,
        source: FileSet[Any],
        spool: Spool,
        rank: int | None,
        open_block: Callable[[int, pa.RecordBatch], Block],
    ) -> None:
        self._source, self._spool, self._rank, self._open = source, spool, rank, open_block
        self._num_loaded = self._bytes_loaded = 0
        self._held: OrderedDict[int, tuple[Block, int]] = OrderedDict()
        """Each block with when it was last used, the oldest first."""
        self._coming: WeakValueDictionary[int, Future[Block]] = WeakValueDictionary()
        decoders = max(1, min(_LOCAL_THREADS, thread_count() - 1))  # The loop keeps one processor.
        self._pool = Pool(_REMOTE_THREADS if source.is_remote else decoders)
        self._last_numbers: list[int] = []
        self._last_blocks: list[Block] = []
        self._lock = threading.Lock()
        self._rows_read = self._evictions = 0

    @property
    def max_blocks(self) -> int:
        """How many blocks fit. A footer understates text, so the blocks that were loaded count."""
        if self._num_loaded == 0:
            return _MIN_BLOCKS
        block_bytes = max(1, self._source.block_bytes, self._bytes_loaded // self._num_loaded)
        return max(_MIN_BLOCKS, _MAX_BYTES // block_bytes)

    def get(self, numbers: list[int], num_rows: int) -> list[Block]:
        """Return blocks from which ``num_rows`` in all are about to be read."""
        with self._lock:
            if numbers == self._last_numbers:  # Most batches of a window need the same blocks.
                self._rows_read += num_rows
                return self._last_blocks
            for number, block in zip(self._last_numbers, self._last_blocks, strict=True):
                if number in self._held:
                    self._held[number] = block, self._rows_read
            blocks, now = [], self._rows_read + num_rows
            for number in numbers:
                held = self._held.pop(number, None)
                blocks.append(self._admit(number) if held is None else held[0])
                self._held[number] = blocks[-1], now
            self._rows_read, self._last_numbers, self._last_blocks = now, numbers, blocks
        return blocks

    def get_one(self, number: int) -> Block:
        """Return the block of one row. A stock loader calls this for each sample."""
        with self._lock:
            held = self._held.pop(number, None)
            block = self._admit(number) if held is None else held[0]
            self._rows_read += 1
            self._held[number] = block, self._rows_read
        return block

    def prefetch(self, number: int, for_workers: bool) -> Future[Block]:
        """Start to load a block. It stays at hand for as long as the caller keeps the result."""
        if not for_workers and (held := self._held.get(number)):
            future: Future[Block] = Future()
            future.set_result(held[0])
        else:
            rank = os.getpid() if for_workers else None
            future = self._pool.submit(partial(self._load, number, rank))
        self._coming[number] = future
        return future

    def _admit(self, number: int) -> Block:
        if self._held:
            _, last_used = next(iter(self._held.values()))
            if self._rows_read - last_used > _RECENT_ROWS or len(self._held) >= self.max_blocks:
                self._evict()
        future = self._coming.get(number)
        # A load that has failed earlier gets another try, since the storage may be back by now.
        if future is None or future.cancelled() or (future.done() and future.exception()):
            return self._load(number, self._rank)
        return future.result()

    def _evict(self) -> None:
        self._held.popitem(last=False)
        self._evictions += 1
        if self._evictions == _PATIENCE and not self._source.by_offset:
            rows_loaded = _PATIENCE * self._source.sizes.mean()
            if rows_loaded > 100 * self._rows_read:
                warn(
                    "this order uses under 1% of the rows of each block that it decodes. To "
                    "evaluate a Subset, such as one from random_split, sort its indices. To train, "
                    "let ShardLoader or DistributedShardSampler choose the order, with a "
                    f"block_window that fits in {_MAX_BYTES >> 30} GiB, or write smaller blocks"
                )

    def _load(self, number: int, rank: int | None) -> Block:
        source = self._source
        if rank is None or source.by_offset:
            batch = source.load(number)
        else:
            keep = len(self._held) + len(self._coming) + _MIN_BLOCKS // 2
            batch = self._spool.share(rank, number, source.load, keep)
        if not source.by_offset:  # Such a block lies in its mapped index, and takes no memory.
            self._bytes_loaded += batch.get_total_buffer_size()
        self._num_loaded += 1
        return self._open(number, batch)
