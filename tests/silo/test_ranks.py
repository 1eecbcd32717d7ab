"""Real jobs. The cases are the ``check_`` functions of the modules in jobs/."""

import re
import socket

import numpy as np
import pytest
import torch

from torchfedshard.silo import open_store

for module in ("torchvision", "datasets", "tqdm"):
    pytest.importorskip(module)


@pytest.fixture
def failures(torchrun, jobs, tmp_path):
    """Runs the modules, and returns the job's output and the (check, rank) that did not pass."""

    def run(num_ranks, *modules, backend="gloo"):
        job = torchrun(num_ranks, jobs / "silo_job.py", backend, tmp_path, *modules, check=False)
        source = "".join((jobs / f"{module}.py").read_text() for module in modules)
        return job.stderr, [
            (check, rank)
            for check in re.findall(r"^def (check_\w+)", source, re.MULTILINE)
            for rank in range(num_ranks)
            if not (tmp_path / f"{check}.{rank}.passed").exists()
        ]

    return run


def test_results_and_reading_on_two_ranks(failures):
    output, failed = failures(2, "results", "reading")
    assert not failed, output


def test_results_and_faults_on_three_ranks(failures, tmp_path):
    output, failed = failures(3, "results", "faults")
    assert failed == [("check_a_rank_killed_in_mid_transfer", 1)], output

    killed = tmp_path / "check_a_rank_killed_in_mid_transfer/1"
    assert list(killed.glob("incomplete-*/records-0.bin"))
    with pytest.raises(FileNotFoundError, match="no finished exchange"):
        open_store(killed, range(30))
    assert open_store(killed / "earlier", range(30))[29] == bytes([29]) * 2000


def test_results_on_four_ranks(failures):
    output, failed = failures(4, "results")
    assert not failed, output


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_group_of_one_rank(failures, backend):
    if backend == "nccl" and not torch.cuda.is_available():
        pytest.skip("NCCL needs a GPU")
    output, failed = failures(1, "alone", backend=backend)
    assert not failed, output


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each of two ranks")
def test_results_over_nccl(failures):
    output, failed = failures(2, "results", backend="nccl")
    assert not failed, output


def test_two_nodes_each_with_its_own_folder(torchrun, jobs, tmp_path):
    sources = [
        [(np.full(index + 1, node, np.int16), f"{animal}{index}.npy") for index in range(8)]
        for node, animal in enumerate(("cat", "dog"))
    ]
    for node, source in enumerate(sources):
        (tmp_path / f"{node}/data").mkdir(parents=True)
        for values, name in source:
            np.save(tmp_path / f"{node}/data" / name, values)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launchers = [
        torchrun.start(*options, f"--node-rank={node}", jobs / "node.py", tmp_path / str(node))
        for node in range(2)
    ]
    for job in [torchrun.finish(launcher, check=False) for launcher in launchers]:
        assert job.returncode == 0, job.stderr

    for node in range(2):
        result = open_store(tmp_path / f"{node}/arrivals", sources[node])
        wanted = sources[node][3:] + sources[1 - node][:3]
        assert [(x.tolist(), name) for x, name in result] == [(x.tolist(), n) for x, n in wanted]
        assert result.clusters.tolist() == [name[:3] for _, name in wanted]
