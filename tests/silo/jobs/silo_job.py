"""Runs the named checks on all ranks.

Usage: silo_job.py BACKEND FOLDER MODULE.CHECK...
"""

import importlib
import os
import signal
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from silo_specimens import assert_same

import torchfedshard as tfs


class Wrapper(torch.utils.data.Dataset):
    """A user's own wrapper, such as one that augments. It reports each read to ``on_read``."""

    def __init__(self, inner, on_read=int):
        self.inner, self.on_read = inner, on_read

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        self.on_read(index)
        return self.inner[index]


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def raises_on(culprit, kind, match):
    """Expect an error on all ranks, whose text only ``culprit`` has."""
    text = f".*{match}" if dist.get_rank() == culprit else ".*; see that rank's log"
    return pytest.raises(kind, match=f"on rank {culprit}: {text}")


def own_part(dataset, members):
    """Return a dataset that has only these samples."""
    if isinstance(dataset, tfs.ArrayDataset):
        data, rows = dataset.data, members.tolist()
        part = (
            {name: column[rows] for name, column in data.items()}
            if isinstance(data, dict)
            else tuple(column[rows] for column in data)
        )
        return tfs.ArrayDataset(part, batch_transform=dataset.batch_transform)
    if hasattr(dataset, "select"):
        return dataset.select(members)
    return torch.utils.data.Subset(dataset, members.tolist())


def random_transition(num_clusters, seed=0):
    world_size = dist.get_world_size()
    shares = np.random.default_rng(seed).dirichlet(
        [1] * (world_size + 1), (world_size, num_clusters)
    )
    return shares[:, :, :-1]


def assert_as_on_shared_storage(result, dataset, labels, first, exchange, seed=None, copy=False):
    """``first`` is the partition before any exchange, and ``exchange`` is the last one."""
    rank = dist.get_rank()
    after = exchange.apply(seed=seed, copy=copy)
    members = after[rank].tolist()
    assert [first[owner][position] for owner, position in result.origin] == members
    assert result.clusters.tolist() == np.asarray(labels)[members].tolist()
    assert result.sizes.tolist() == after.sizes.tolist()
    assert result.pool_latency == exchange.pool_latency
    pools = from_all_ranks([members[position] for position in result.pool])
    assert [index for pool in pools for index in pool] == exchange.pool(seed=seed).tolist()

    wanted = [dataset[index] for index in members]
    assert_same(list(result), wanted)
    assert_same(
        next(
            iter(
                tfs.ShardLoader(
                    result, batch_sampler=[list(range(len(result)))[::-1]], collate_fn=list
                )
            )
        ),
        wanted[::-1],
    )


def exchange_and_compare(dataset, labels, shards, transition=None, *, local=None, **options):
    """Exchange by ``transition``, by default a random one, and return the checked result."""
    rank, labels = dist.get_rank(), np.asarray(labels)
    if transition is None:
        transition = random_transition(len(options.get("keys", np.unique(labels))))
    local = own_part(dataset, shards[rank]) if local is None else local
    result = tfs.exchange_samples(
        local, labels[shards[rank]], transition=transition[rank], **options
    )
    common = {name: options[name] for name in options.keys() & {"uplink", "keys"}}
    exchange = tfs.Exchange.from_transition(shards, labels, transition, **common)
    seed, copy = options.get("seed"), options.get("copy", False)
    assert_as_on_shared_storage(result, dataset, labels, shards, exchange, seed, copy)
    return result


def pass_on(dataset, **options):
    """Send all samples to the next rank."""
    ranks = dist.get_world_size()
    transition = np.eye(ranks)[[(dist.get_rank() + 1) % ranks]]
    return tfs.exchange_samples(dataset, [0] * len(dataset), transition=transition, **options)


def main(backend, folder, *checks):
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    rank = dist.get_rank()
    for check in checks:
        module, name = check.split(".")
        function = getattr(importlib.import_module(module), name)
        try:
            function(rank, dist.get_world_size(), Path(folder, check, str(rank)))
        except BaseException:  # torchrun shows only one rank's, which may be a mere consequence.
            Path(folder, f"{check}.{rank}.failed").write_text(traceback.format_exc())
            raise
        Path(folder, f"{check}.{rank}.passed").touch()
    dist.destroy_process_group()
    if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
        os._exit(0)  # Or torchrun would wait 30 s to end this survivor.


if __name__ == "__main__":
    main(*sys.argv[1:])
