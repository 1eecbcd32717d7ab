"""Real jobs. The cases are the ``check_`` functions of the modules in jobs/."""

import re
import socket

import numpy as np
import pytest
import torch

from torchfedshard.silo import open_store

for module in ("torchvision", "datasets"):
    pytest.importorskip(module)


@pytest.fixture
def run_checks(torchrun, jobs, tmp_path):
    """Runs the modules' checks. All must pass, but the (check, rank) pairs that are ``killed``."""

    def run(num_ranks, *modules, backend="gloo", killed=()):
        arguments = jobs / "silo_job.py", backend, tmp_path, *modules
        job = torchrun(num_ranks, *arguments, check=not killed, preload=["datasets"])
        source = "".join((jobs / f"{module}.py").read_text() for module in modules)
        checks = re.findall(r"^def (check_\w+)", source, re.MULTILINE)
        assert checks
        failed = [
            (check, rank)
            for check in checks
            for rank in range(num_ranks)
            if not (tmp_path / f"{check}.{rank}.passed").exists()
        ]
        assert failed == list(killed), job.stderr

    return run


def test_results_and_reading_on_two_ranks(run_checks):
    run_checks(2, "results", "reading", "privacy", "pool", "reshuffling", "reshuffling_faults")


def test_results_and_faults_on_three_ranks(run_checks, tmp_path):
    modules = "results", "privacy", "identity", "pool", "reshuffling", "faults"
    run_checks(3, *modules, killed=[("check_a_rank_killed_in_mid_transfer", 1)])

    killed = tmp_path / "check_a_rank_killed_in_mid_transfer/1"
    assert list(killed.glob("incomplete-*/records-0.bin"))
    with pytest.raises(FileNotFoundError, match="no finished exchange"):
        open_store(killed, range(30))
    assert open_store(killed / "earlier", range(30))[29] == bytes([29]) * 2000


def test_results_on_four_ranks(run_checks):
    run_checks(4, "results", "reshuffling")


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_group_of_one_rank(run_checks, backend):
    if backend == "nccl" and not torch.cuda.is_available():
        pytest.skip("NCCL needs a GPU")
    run_checks(1, "alone", backend=backend)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each of two ranks")
def test_results_over_nccl(run_checks):
    run_checks(2, "results", backend="nccl")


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
