"""A shuffled epoch at batch 64 over files that MindSpore wrote, against its ``MindDataset``.

MindSpore gets the faster of one reading thread and several. We read in the main process.
"""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import torchfedshard as tfs
from benchmarks.datasets import under_both_loaders
from benchmarks.harness import Measurement, Row, UnavailableError, agree, measure

BATCH_SIZE = 64
KINDS = {"floats": "499 floats", "integers": "512 packed integers"}


def run(scale: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        report = _run_mindspore(Path(folder), max(BATCH_SIZE, round(100_000 * scale)))
        for kind, row in KINDS.items():
            dataset = tfs.MindRecordDataset(Path(folder) / f"{kind}.mindrecord", ["data", "label"])
            agree(_digest(dataset) == report[kind]["digest"], f"the rows of {kind}")
            work = f"A MindRecord epoch, 10^5 rows of {row} and a label"
            peer = Measurement(report[kind]["seconds"])
            yield Row(work, "MindSpore's `MindDataset`", _measure(dataset), peer, faster_by=5)
        floats = tfs.MindRecordDataset(Path(folder) / "floats.mindrecord", ["data", "label"])
        tensors = [torch.from_numpy(floats.column(name)) for name in floats.columns]
        yield from under_both_loaders({"a `MindRecordDataset`": floats}, *tensors)


def _run_mindspore(folder: Path, num_rows: int) -> dict[str, Any]:
    python = shutil.which(os.environ.get("MINDSPORE_PYTHON", ""))
    if python is None:
        raise UnavailableError(
            "set MINDSPORE_PYTHON to the python of an environment with `pip install mindspore`"
        )
    script = Path(__file__).with_name("mindspore_peer.py")
    command = [python, "-I", str(script), str(folder), str(num_rows), str(BATCH_SIZE)]
    result = subprocess.run(command, capture_output=True, text=True)
    if "No module named" in result.stderr:
        raise UnavailableError(f"run `{python} -m pip install mindspore`")
    if result.returncode != 0:
        raise RuntimeError(f"MindSpore failed:\n{result.stderr}")
    return json.loads((folder / "report.json").read_text())


def _digest(dataset: tfs.MindRecordDataset) -> str:
    digest = hashlib.sha256()
    for batch in tfs.make_loader(dataset, BATCH_SIZE, train=False):
        digest.update(batch["data"].numpy().tobytes() + batch["label"].numpy().tobytes())
    return digest.hexdigest()


def _measure(dataset: tfs.MindRecordDataset) -> Measurement:
    loader = tfs.make_loader(dataset, BATCH_SIZE)

    def epoch() -> None:
        loader.sampler.set_epoch(loader.sampler.epoch + 1)
        for _ in loader:
            pass

    return measure({"ours": epoch})["ours"]
