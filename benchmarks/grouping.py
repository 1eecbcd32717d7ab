"""ClusterIndex, beside the other ways to group positions by label."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.sparse
import torch

import torchfedshard as tfs
from benchmarks.harness import Row, agree, import_peer, measure


def run(scale: float) -> Iterator[Row]:
    for clusters in (10, 1_000, 100_000):
        labels = np.random.default_rng(0).integers(clusters, size=int(10**7 * scale))
        work = f"`ClusterIndex`, 10^7 labels, {clusters:,} clusters"
        peers = _peers(labels, clusters)
        plain = {"copy": labels.copy}
        if clusters == 10:
            plain["argsort"] = partial(np.argsort, labels, kind="stable")
        times = measure({"ours": partial(tfs.ClusterIndex, labels), **plain, **peers}, budget=2)
        ours, fastest = times["ours"], min(peers, key=lambda name: times[name].seconds)
        yield Row(work, f"the fastest peer, {fastest}", ours, times[fastest], faster_by=2.5)
        if clusters <= 1_000:
            yield Row(work, "one copy of the labels", ours, times["copy"], within=2)
        if clusters == 10:
            yield Row(work, "a stable `np.argsort`", ours, times["argsort"], faster_by=15)

    labels = np.random.default_rng(0).integers(10, size=int(50_000 * scale))
    calls = {"ours": partial(tfs.ClusterIndex, labels), "NumPy": partial(_radix_sort, labels)}
    ours, numpy = measure(calls, repeats=501).values()
    yield Row("`ClusterIndex`, 50,000 labels", "NumPy on 16-bit labels", ours, numpy, faster_by=1)


def _peers(labels: np.ndarray, clusters: int) -> dict[str, Callable[[], object]]:
    polars = import_peer("polars")
    # What does not depend on the labels is made outside the timing.
    ones = np.ones(len(labels), dtype=np.bool_)
    rows = np.arange(len(labels) + 1, dtype=np.int32)
    frame = polars.DataFrame({"label": labels}).with_row_index()

    def transpose() -> np.ndarray:
        shape = (len(labels), clusters)
        return scipy.sparse.csr_array((ones, labels.astype(np.int32), rows), shape).tocsc().indices

    def group_by() -> object:
        return frame.group_by("label").agg("index").sort("label")["index"]

    peers = {
        "SciPy": transpose,
        "`torch.sort`": lambda: torch.sort(torch.from_numpy(labels), stable=True).indices,
        "Polars": group_by,
    }
    if clusters <= 2**16:
        peers["NumPy"] = partial(_radix_sort, labels)

    index = tfs.ClusterIndex(labels)
    expected = np.concatenate([index[key] for key in index])
    for name, peer in peers.items():
        order = np.concatenate(peer().to_numpy()) if name == "Polars" else np.asarray(peer())
        agree(np.array_equal(order, expected), f"the grouped positions ({name})")
    return peers


def _radix_sort(labels: np.ndarray) -> np.ndarray:
    return np.argsort(labels.astype(np.uint16), kind="stable")
