"""The exchanges behind tests/stored/silo-store-v3-files, which has the stores of rank 0 of 2.

Release 0.1.0 ran this as a job. The data files of rank 0 lie beside its stores.
"""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist

import torchfedshard as tfs

STORED = Path(__file__).parents[2] / "stored/silo-store-v3-files"


def row_of(id):
    row = {
        "tokens": [id, 1],
        "id": id,
        "mix": [id / 2 if id % 2 else id],
        "words": ["a"] * (id % 2),
    }
    return row | ({"w": id, "boxes": [{"at": [id, 2]}]} if id % 2 else {})


def write(path, ids):
    rows = list(map(row_of, ids))
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, row_group_size=2)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
            for id in ids:
                for extension in ("txt", "id") if id % 2 else ("id",):
                    member = tarfile.TarInfo(f"{id}.{extension}")
                    member.size = 2
                    archive.addfile(member, io.BytesIO(b"%02d" % id))
    return path


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    STORED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as other:
        for ending in ("parquet", "jsonl", "tar"):
            path = write(
                Path(other if rank else STORED, f"rows.{ending}"), range(10 * rank, 10 * rank + 4)
            )
            data = tfs.FileDataset(path, cache_dir=other)
            store = None if rank else STORED / ending
            tfs.exchange_samples(data, [rank] * 4, transition=[[0.5, 0.5], [1, 0]], store=store)
    dist.destroy_process_group()
