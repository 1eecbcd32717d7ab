"""Two silos of two ranks, started as separate nodes, that are killed and restarted."""

import json
import re
import shutil
import socket

import numpy as np

import torchfedshard as tfs

BLOCKS = tfs.Partition.from_indices(np.split(np.arange(41), [13, 25, 33]))


def run_two_nodes(torchrun, jobs, folder, ending):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [
        "--nnodes=2",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    launchers = [
        torchrun.start(*options, f"--node-rank={node}", jobs / "reshuffling_run.py", folder, ending)
        for node in range(2)
    ]
    return [torchrun.finish(launcher, check=ending == "ends") for launcher in launchers]


def unbroken_batches(rank):
    listed = tfs.Reshuffle(BLOCKS, 0.5)
    sampler = tfs.DistributedShardSampler(
        BLOCKS.sizes[rank], 4, rank, local_sizes=BLOCKS.sizes, tail="repeat"
    )
    for epoch in range(5):
        sampler.set_epoch(epoch)
        order = listed(epoch)[rank][list(sampler)].tolist()
        yield from ([epoch, order[start : start + 4]] for start in range(0, len(order), 4))


def test_a_run_that_is_killed_twice_gives_the_batches_of_an_unbroken_one(torchrun, jobs, tmp_path):
    for ending in ("killed in a transfer", "killed in an epoch"):
        nodes = run_two_nodes(torchrun, jobs, tmp_path, ending)
        assert all(node.returncode != 0 and "SIGABRT" not in node.stderr for node in nodes)
        for rank in range(3):
            report = json.loads((tmp_path / f"error-{rank}.json").read_text())
            assert report["error"].count("lost contact") == 1
            assert re.match("ReshuffledDataset lost contact with [^,]*rank 3,", report["error"])
            assert report["seconds"] < 60
            (tmp_path / f"error-{rank}.json").unlink()
        # Only the killed rank leaves its arrivals. The first restart finds them intact.
        assert list((tmp_path / "store-0").iterdir()) == []
        (left,) = (tmp_path / "store-1").glob("*/column-0")
        assert left.stat().st_size > 0
    left.write_bytes(b"damaged")
    shutil.rmtree(tmp_path / "store-0")

    run_two_nodes(torchrun, jobs, tmp_path, "ends")
    for rank in range(4):
        lines = (tmp_path / f"batches-{rank}.jsonl").read_text().splitlines()
        assert list(map(json.loads, lines)) == list(unbroken_batches(rank))
    assert list(tmp_path.glob("store-*/*")) == []
