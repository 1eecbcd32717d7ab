"""Four ranks as a 2 x 2 mesh: trains with FSDP2 and tensor parallelism, and tries the guards."""

import json
import os
import pickle
import re
import sys
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler


def error_of(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return None


def train(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dataset = tfs.AuditedDataset(tfs.ArrayDataset((torch.randn(48, 4), torch.arange(48))))
    loader, batches = tfs.ShardLoader(dataset, 4, group=mesh["dp"]), []
    loader.sampler.check_ranks()
    loader.sampler.check_ranks(dist.group.WORLD, ids=range(48))
    for inputs, indices in loader:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        batches.append(indices.tolist())
    copied = pickle.loads(pickle.dumps(Sampler(48, group=mesh["dp"].get_group())))
    schedule = tfs.ClientSchedule(tfs.partition.iid(48, 6), 4, group=mesh["dp"])
    noise = tfs.TransformedDataset(torch.zeros(8), lambda x: x + torch.rand(()))
    return {
        "batches": batches,
        "draws": torch.cat(list(tfs.ShardLoader(noise, 2, group=mesh["dp"]))).tolist(),
        "audit": asdict(dataset.report(group=mesh["dp"])),
        "pickled": list(copied),
        "turns": [turn.client for turn in schedule.round(0)],
    }


def guards(mesh, rank, from_environment):
    names = ["a", "b", "c", "d"]
    own_files = Sampler(4, 2, rank // 2, local_sizes=[4, 4])
    own_files.check_ranks(ids=names[:: 1 if rank < 2 else -1])
    first_three = dist.new_group([0, 1, 2])
    errors = {
        "nobody reads the samples of rank 1": Sampler(8, 2, 0).check_ranks,
        "nobody reads the samples of rank 4": Sampler(8, 5).check_ranks,
        "ids on rank 3 are not": lambda: Sampler(4).check_ranks(
            ids=names[:: -1 if rank == 3 else 1]
        ),
        "ids on rank 1 are not": lambda: own_files.check_ranks(ids=names[:: (-1) ** rank]),
        "ids is 'given' on rank 0": lambda: Sampler(4).check_ranks(ids=None if rank else names),
        "on rank 2: ": lambda: Sampler(4).check_ranks(ids=names[rank == 2 :]),
        "assumed one process": from_environment[1].check_ranks,
        "assumed 2 ranks": lambda: next(iter(from_environment[2])),
        "such as mesh['dp']": lambda: Sampler(8, group=mesh),
        "num_replicas is 4, but in group it is 2": lambda: Sampler(8, 4, group=mesh["dp"]),
        "give the sampler group=": lambda: tfs.ShardLoader(
            range(8), 1, sampler=Sampler(8), group=mesh["dp"]
        ),
    }
    outsider = error_of(lambda: Sampler(8, group=first_three))
    return {
        "errors": {cause: error_of(call) for cause, call in errors.items()},
        "outsider": outsider,
    }


def checkpoint_on_four_and_resume_on_three(folder, rank):
    dataset, three = tfs.AuditedDataset(range(480)), dist.new_group([0, 1, 2])
    loader = tfs.ShardLoader(range(480), 10, num_workers=2)
    for batch in islice(loader, 3):
        [dataset[index] for index in batch.tolist()]  # Only what the loop received counts as read.
    dcp.save({"loader": loader}, checkpoint_id=folder)
    if rank < 3:
        resumed = tfs.ShardLoader(dataset, 10, group=three)
        dcp.load({"loader": resumed}, checkpoint_id=folder, process_group=three)
        list(resumed)
    return asdict(dataset.report())


def checkpoint_uneven_ranks(folder, rank):
    def build():
        shards = tfs.partition.iid(480, 4, sizes=[1, 3, 3, 5])
        sampler = Sampler(480, partition=shards, tail="uneven")
        return tfs.ShardLoader(range(480), 10, sampler=sampler)

    loader, resumed = build(), build()
    read = list(islice(loader, 6))
    dcp.save({"shared": loader, f"loader-{rank}": loader}, checkpoint_id=folder)
    dcp.load({f"loader-{rank}": resumed}, checkpoint_id=folder)
    from_shared, state = build(), {"shared": loader.state_dict()}
    dcp.load(state, checkpoint_id=folder)
    error = error_of(lambda: from_shared.load_state_dict(state["shared"]))

    def epoch_with(rest):
        return torch.cat([*read, *(rest if rest.sampler.epoch == 0 else [])]).tolist()

    return {"own": epoch_with(resumed), "shared": error or epoch_with(from_shared)}


def the_manuals_recipes(folder):
    page = (Path(__file__).parents[3] / "docs/loader.md").read_text()
    saving, sharing = re.findall(r"mesh\.py -->\n```python\n(.*?)```", page, re.DOTALL)
    loader, resumed = (tfs.ShardLoader(range(128), 8, train=False) for _ in range(2))
    next(iter(loader))
    names = {"tfs": tfs, "torch": torch, "dataset": range(128), "folder": folder}
    exec(saving, names | {"model": nn.Linear(1, 1), "loader": loader})
    dcp.load({f"loader-{dist.get_rank()}": resumed}, checkpoint_id=folder)
    exec(sharing, names)
    return {"steps left": len(list(resumed)), "read": torch.cat(list(names["loader"])).tolist()}


def main(folder):
    launcher, from_environment = dict(os.environ), {}
    for world_size in (1, 2):
        os.environ.update(RANK="0", WORLD_SIZE=str(world_size))
        from_environment[world_size] = Sampler(8)
    os.environ.update(launcher)
    dist.init_process_group()  # With no backend named.
    mesh, rank = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), dist.get_rank()
    report = train(mesh) | guards(mesh, rank, from_environment)
    report["resized"] = checkpoint_on_four_and_resume_on_three(folder / "even", rank)
    report["uneven"] = checkpoint_uneven_ranks(folder / "uneven", rank)
    report["manual"] = the_manuals_recipes(folder / "manual")
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
