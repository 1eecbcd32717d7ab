"""MindSpore's side of the MindRecord suite, run by its own Python: FOLDER ROWS BATCH_SIZE.

For each kind of row it writes a file, times shuffled epochs, and hashes the rows in stored order.
"""

import hashlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from mindspore.dataset import MindDataset
from mindspore.mindrecord import FileWriter

EPOCHS = 3


def write(path: str, values: np.ndarray) -> None:
    writer = FileWriter(path)
    column = {"type": values.dtype.name, "shape": [-1]}
    writer.add_schema({"data": column, "label": {"type": "int32"}})
    for start in range(0, len(values), 10_000):
        rows = values[start : start + 10_000]
        writer.write_raw_data([{"data": row, "label": n % 10} for n, row in enumerate(rows)])
    writer.commit()


def digest(path: str, batch_size: int) -> str:
    batches = MindDataset(path, ["data", "label"], shuffle=False).batch(batch_size)
    result = hashlib.sha256()
    for data, label in batches.create_tuple_iterator(num_epochs=1, output_numpy=True):
        result.update(data.tobytes() + label.tobytes())
    return result.hexdigest()


def epoch_seconds(path: str, batch_size: int, threads: int) -> float:
    """Return the median of the epochs after the first, which also opens the file."""
    dataset = MindDataset(path, ["data", "label"], num_parallel_workers=threads, shuffle=True)
    batches = dataset.batch(batch_size).create_tuple_iterator(
        num_epochs=EPOCHS + 1, output_numpy=True, do_copy=False
    )
    times = []
    for _ in range(EPOCHS + 1):
        start = time.perf_counter()
        for _batch in batches:
            pass
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main(folder: Path, num_rows: int, batch_size: int) -> None:
    rng, report = np.random.default_rng(0), {}
    # Token ids of a large vocabulary, of which the small are common: 1, 2 and 4 bytes are mixed.
    tokens = (100_000 ** rng.random((num_rows, 512), np.float32)).astype(np.int64)
    for kind, values in (("floats", rng.random((num_rows, 499), np.float32)), ("integers", tokens)):
        path = str(folder / f"{kind}.mindrecord")
        write(path, values)
        threads = {1, min(8, os.cpu_count() or 1)}
        seconds = min(epoch_seconds(path, batch_size, count) for count in threads)
        report[kind] = {"seconds": seconds, "digest": digest(path, batch_size)}
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
