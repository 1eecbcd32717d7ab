"""Shuffled epochs at batch 64 over files as they lie, with the operating system's cache warm.

Times are CPU time, over all threads, except in the rows that say "wall time".
"""

import json
import multiprocessing
import os
import sys
import tarfile
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from io import BytesIO, StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import torchfedshard as tfs
from benchmarks.harness import (
    Amount,
    Measurement,
    Row,
    UnavailableError,
    agree,
    import_peer,
    measure,
    peak_bytes,
)

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
pa, pq, arrow_json = map(import_peer, ("pyarrow", "pyarrow.parquet", "pyarrow.json"))
fsspec = import_peer("fsspec")

BATCH_SIZE, TOKENS, GROUP_ROWS, FILE_ROWS = 64, 256, 2_000, 10_000
LATENCY = 0.03


def run(scale: float) -> Iterator[Row]:
    if sys.platform != "linux":
        raise UnavailableError("only Linux tells peak memory")
    num_files = max(8, round(20 * scale))  # Fewer would stay decoded from one epoch to the next.
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        tokens = _write_parquet(root / "tokens", num_files, _tokens)
        yield from _parquet(tokens)
        yield _ragged(_write_parquet(root / "ragged", num_files, _ragged_tokens))
        yield _strings(_write_parquet(root / "strings", num_files, _texts))
        yield from _json_lines(root / "lines", max(1, num_files // 2))
        yield _tar(root / "tar", max(1, num_files // 4))
        yield _bytes_fetched(_write_parquet(root / "wide", num_files, _wide))
        yield from _growth(root, scale)
        yield _resume(tokens)
        yield _memory(tokens)
        yield _slow_storage(tokens)


def _tokens(rng: np.random.Generator) -> dict[str, Any]:
    return {"tokens": list(rng.integers(50_000, size=(FILE_ROWS, TOKENS), dtype=np.int32))}


def _ragged_tokens(rng: np.random.Generator) -> dict[str, Any]:
    lengths = rng.integers(1, 2 * TOKENS, FILE_ROWS)
    return {"tokens": [rng.integers(50_000, size=length, dtype=np.int32) for length in lengths]}


def _texts(rng: np.random.Generator) -> dict[str, Any]:
    return {"text": [rng.bytes(size).hex() for size in rng.integers(1, 1_000, FILE_ROWS)]}


def _wide(rng: np.random.Generator) -> dict[str, Any]:
    return _tokens(rng) | _texts(rng)


def _write_parquet(folder: Path, num_files: int, columns: Callable[..., dict[str, Any]]) -> Path:
    folder.mkdir()
    for number in range(num_files):
        table = pa.table(columns(np.random.default_rng(number)))
        pq.write_table(table, folder / f"{number:03}.parquet", row_group_size=GROUP_ROWS)
    return folder


def _open(files: Path, url: str | None = None, **options: Any) -> tfs.FileDataset:
    return tfs.FileDataset(url or files, cache_dir=files.parent / "cache", **options)


def _loader(data: tfs.FileDataset, **options: Any) -> tfs.ShardLoader:
    return tfs.ShardLoader(data, BATCH_SIZE, **options)


def _times(
    epochs: dict[str, Callable[[], Iterable[Any]]],
    summary: Callable[[Any], int],
    clock: Callable[[], float] = time.process_time,
) -> dict[str, Measurement]:
    totals = {name: sum(map(summary, epoch())) for name, epoch in epochs.items()}
    agree(len(set(totals.values())) == 1, f"what an epoch holds: {totals}")
    work = {name: lambda epoch=epoch: deque(epoch(), 0) for name, epoch in epochs.items()}
    return measure(work, repeats=5, budget=2.0, clock=clock)


def _arrow_batches(folder: Path) -> Iterator[Any]:
    for path in sorted(folder.iterdir()):
        yield from pq.ParquetFile(path).iter_batches(BATCH_SIZE, use_threads=False)


def _stacked(batch: Any) -> dict[str, torch.Tensor]:
    tokens = batch["tokens"].flatten().to_numpy().reshape(-1, TOKENS)
    return {"tokens": torch.from_numpy(tokens.copy())}


def _token_sum(batch: dict[str, torch.Tensor]) -> int:
    return int(batch["tokens"].sum())


def _converted(folder: Path, load: str) -> Any:
    convert = getattr(import_peer("datasets").Dataset, load)
    paths = [str(path) for path in sorted(folder.iterdir())]
    return convert(paths, cache_dir=str(folder.parent / "converted"))


def _as_arrow(data: Any) -> Iterator[dict[str, torch.Tensor]]:
    """The quickest way that we know through a Hugging Face dataset."""
    tables = data.with_format("arrow").shuffle(keep_in_memory=True).iter(BATCH_SIZE)
    return map(_stacked_chunks, tables)


def _as_torch(data: Any) -> Iterator[dict[str, torch.Tensor]]:
    return data.with_format("torch").shuffle(keep_in_memory=True).iter(BATCH_SIZE)


def _stacked_chunks(table: Any) -> dict[str, torch.Tensor]:
    return _stacked({"tokens": table["tokens"].combine_chunks()})


def _litdata(folder: Path) -> Callable[[], Iterable[Any]]:
    """Its converted copy, with the loader that it has for blocks of tokens."""
    litdata, streaming = import_peer("litdata"), import_peer("litdata.streaming")
    copy = str(folder.parent / "litdata")
    os.mkdir(copy)
    cache = streaming.Cache(
        copy, chunk_size=GROUP_ROWS * TOKENS, item_loader=litdata.TokensLoader()
    )
    rows = (row for batch in _arrow_batches(folder) for row in _stacked(batch)["tokens"])
    with redirect_stdout(StringIO()):
        for number, row in enumerate(rows):
            cache[number] = row
        cache.done()
        cache.merge()
    data = litdata.StreamingDataset(copy, item_loader=litdata.TokensLoader(TOKENS), shuffle=True)
    return lambda: ({"tokens": batch} for batch in DataLoader(data, BATCH_SIZE))


def _parquet(folder: Path) -> Iterator[Row]:
    loader, copy = _loader(_open(folder)), _converted(folder, "from_parquet")
    epochs = {
        "ours": lambda: loader,
        "pyarrow": lambda: map(_stacked, _arrow_batches(folder)),
        "Hugging Face `datasets` in its torch format": lambda: _as_torch(copy),
        "Hugging Face `datasets` in its Arrow format": lambda: _as_arrow(copy),
        "litdata": _litdata(folder),
    }
    times = _times(epochs, _token_sum)
    work, ours = f"Parquet, 200,000 rows of {TOKENS} tokens", times.pop("ours")
    yield Row(work, "pyarrow's `iter_batches`, unshuffled", ours, times.pop("pyarrow"), within=1.25)
    for name, peer in times.items():
        yield Row(work, f"{name}, converted", ours, peer, faster_by=2.5)
    wall = _times(
        {name: epochs[name] for name in ("ours", "pyarrow")}, _token_sum, time.perf_counter
    )
    yield Row(f"{work}, wall time", "pyarrow's `iter_batches`, unshuffled", *wall.values())


def _ragged(folder: Path) -> Row:
    def pyarrow() -> Iterator[list[torch.Tensor]]:
        for batch in _arrow_batches(folder):
            rows = batch["tokens"].to_numpy(zero_copy_only=False)
            yield [torch.from_numpy(row.copy()) for row in rows]

    loader = _loader(_open(folder), collate_fn=lambda rows: [row["tokens"] for row in rows])
    times = _times({"ours": lambda: loader, "peer": pyarrow}, lambda rows: sum(map(len, rows)))
    work = f"Parquet, 200,000 rows of 1 to {2 * TOKENS - 1} tokens"
    return Row(work, "pyarrow's `iter_batches`, unshuffled", *times.values(), within=1.5)


def _strings(folder: Path) -> Row:
    loader = _loader(_open(folder))
    epochs = {
        "ours": lambda: loader,
        "peer": lambda: (b.to_pydict() for b in _arrow_batches(folder)),
    }
    times = _times(epochs, lambda batch: sum(map(len, batch["text"])))
    work = "Parquet, 200,000 strings of 1 KB on average"
    return Row(work, "pyarrow's `iter_batches`, unshuffled", *times.values(), within=2)


def _json_lines(folder: Path, num_files: int) -> Iterator[Row]:
    folder.mkdir()
    for number in range(num_files):
        rows = _tokens(np.random.default_rng(number))["tokens"][: FILE_ROWS // 2]
        lines = (json.dumps({"tokens": row.tolist()}) + "\n" for row in rows)
        (folder / f"{number:03}.jsonl").write_text("".join(lines))

    def pyarrow() -> Iterator[dict[str, torch.Tensor]]:
        for path in sorted(folder.iterdir()):
            table = arrow_json.read_json(path, arrow_json.ReadOptions(use_threads=False))
            yield from map(_stacked, table.to_batches(BATCH_SIZE))

    loader = _loader(_open(folder))
    epochs = {
        "ours": lambda: loader,
        "pyarrow": pyarrow,
        "copy": partial(_as_arrow, _converted(folder, "from_json")),
    }
    ours, pyarrow_time, copy = _times(epochs, _token_sum).values()
    work = f"JSON Lines, 50,000 rows of {TOKENS} tokens"
    yield Row(work, "`pyarrow.json`, unshuffled", ours, pyarrow_time, within=1.2)
    yield Row(work, "Hugging Face `datasets` in its Arrow format, converted", ours, copy)


def _tar(folder: Path, num_files: int) -> Row:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(num_files):
        with tarfile.open(folder / f"{number:03}.tar", "w") as archive:
            for row in range(4_000):
                for extension, content in (("cls", b"%d" % (row % 10)), ("jpg", rng.bytes(3_000))):
                    member = tarfile.TarInfo(f"{number}-{row}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, BytesIO(content))
    paths = [str(path) for path in sorted(folder.iterdir())]
    peer = import_peer("webdataset").WebDataset(paths, shardshuffle=100).shuffle(1_000)
    loader, batches = _loader(_open(folder)), peer.batched(BATCH_SIZE)
    times = _times(
        {"ours": lambda: loader, "peer": lambda: batches},
        lambda batch: sum(image[0] for image in batch["jpg"]),
    )
    return Row(
        "tar, 20,000 samples of 3 KB, indexed", "`webdataset`", *times.values(), faster_by=10
    )


class SlowFileSystem(fsspec.AbstractFileSystem):
    """Local files, as if each request took ``latency``. Their sizes go to the file ``log``."""

    protocol = "slow"

    def __init__(self, latency: float = 0.0, log: str = os.devnull, **options: Any) -> None:
        super().__init__(**options)
        self._latency, self._log, self._local = latency, log, fsspec.filesystem("file")

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        time.sleep(self._latency)
        return self._local.ls(path, detail)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        time.sleep(self._latency)
        return self._local.info(path)

    def cat_file(self, path: str, start: int, end: int, **_: Any) -> bytes:
        time.sleep(self._latency)
        with open(self._log, "a") as log:
            print(end - start, file=log)
        return self._local.cat_file(path, start, end)


fsspec.register_implementation("slow", SlowFileSystem, clobber=True)


def _bytes_fetched(folder: Path) -> Row:
    log = folder.parent / "requests.txt"
    data = _open(folder, f"slow://{folder}", columns="tokens", storage_options={"log": str(log)})
    log.write_text("")
    deque(_loader(data, num_workers=4, multiprocessing_context="fork"), 0)
    fetched = sum(map(int, log.read_text().split()))
    footers = map(pq.read_metadata, folder.iterdir())
    groups = [each.row_group(number) for each in footers for number in range(each.num_row_groups)]
    wanted = sum(group.column(0).total_compressed_size for group in groups)
    work = "Bytes fetched in an epoch by 4 workers, of one Parquet column in two"
    return Row(work, "that column's size", Amount(fetched), Amount(wanted), within=1.2)


def _growth(root: Path, scale: float) -> Iterator[Row]:
    """Build the dataset and read one epoch, with ten times as much of one thing."""

    def job(name: str, files: int, groups: int, columns: int, rows: int) -> Callable[[], object]:
        (folder := root / name).mkdir()
        table = pa.table({f"column{at}": np.arange(groups * rows) for at in range(columns)})
        for number in range(files):
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=rows)
        return lambda: deque(_loader(_open(folder)), 0)

    many, some = max(10, round(100 * scale)), max(2, round(10 * scale))
    shapes = {
        "files": ((20, some, 2, 64), (200, some, 2, 64)),
        "row groups": ((some // 2, 100, 2, 64), (some // 2, 1_000, 2, 64)),
        "columns": ((1, 10, 2 * many, 256), (1, 10, 20 * many, 256)),
    }
    for what, (small, large) in shapes.items():
        jobs = {"large": job(f"many {what}", *large), "small": job(f"few {what}", *small)}
        times = measure(jobs, repeats=5, budget=2.0, clock=time.process_time)
        work = f"Opening Parquet files and an epoch, with ten times the {what}"
        yield Row(work, "itself", *times.values(), within=12)


def _resume(folder: Path) -> Row:
    loader = _loader(_open(folder))
    states, batches = {"new": loader.state_dict()}, iter(loader)
    for _ in range(len(loader) * 9 // 10):
        next(batches)
    states["late"] = loader.state_dict()
    deque(batches, 0)

    def first_batch(state: dict[str, Any]) -> None:
        fresh = _loader(_open(folder))
        fresh.load_state_dict(state)
        next(iter(fresh))

    work = {name: lambda state=state: first_batch(state) for name, state in states.items()}
    new, late = measure(work, pause=0.2).values()
    return Row(
        "The first batch after a resume at 90%, wall time", "a new epoch's", late, new, within=1.5
    )


def _peak_of_epoch(paths: list[Path]) -> int | None:
    return peak_bytes(lambda: deque(_loader(tfs.FileDataset(paths)), 0))


def _memory(folder: Path) -> Row:
    """Each epoch has a new process, whose allocator has kept nothing."""
    paths, peaks = sorted(folder.iterdir()), []
    for times in (10, 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks.append(Amount(process.submit(_peak_of_epoch, paths * times).result()))
    return Row("Peak memory of an epoch over 200 Parquet files", "over 20", *peaks, within=1.2)


def _slow_storage(folder: Path) -> Row:
    local = _loader(_open(folder))
    slow = _loader(_open(folder, f"slow://{folder}", storage_options={"latency": LATENCY}))
    step = measure({"": lambda: deque(local, 0)}, repeats=3)[""].seconds / len(local)

    def epoch(loader: tfs.ShardLoader) -> None:
        for _ in loader:
            time.sleep(step)  # As when it waits for a GPU.

    times = measure({"slow": lambda: epoch(slow), "local": lambda: epoch(local)}, repeats=3)
    work = "An epoch whose steps take as long as its reading, with 30 ms a request, wall time"
    return Row(work, "the same from local files", *times.values(), within=1.2)
