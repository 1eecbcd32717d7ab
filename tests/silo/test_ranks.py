"""Real jobs. The cases are the ``check_`` functions of the modules in jobs/."""

import re
import socket
from pathlib import Path

import numpy as np
import pytest

from torchfedshard.silo import open_store

for module in ("torchvision", "datasets"):
    pytest.importorskip(module)

JOBS = Path(__file__).parent / "jobs"
MODULES = {
    ("gloo", 1): "alone",
    (
        "gloo",
        2,
    ): "results reading privacy leaks blocks markers arrivals pool reshuffling reshuffling_faults",
    ("gloo", 3): "results privacy identity pool sizes reshuffling groups faults",
    ("gloo", 4): "results wrappers reshuffling",
    ("nccl", 1): "alone",
    ("nccl", 2): "results",
}
KILLS_RANK_1 = "faults.check_a_rank_killed_in_mid_transfer"


def cases():
    for (backend, ranks), modules in MODULES.items():
        marks = [pytest.mark.cuda(ranks)] if backend == "nccl" else []
        for module in modules.split():
            for name in re.findall(r"^def (check_\w+)", (JOBS / f"{module}.py").read_text(), re.M):
                check = f"{module}.{name}"
                yield pytest.param(
                    (backend, ranks), check, id=f"{check}-{backend}{ranks}", marks=marks
                )


@pytest.fixture(scope="module")
def outcome_of(request, torchrun, tmp_path_factory):
    """The selected checks share a launch. If one fails, the next test launches the rest."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if getattr(item, "function", None) is test_on_ranks
    ]
    outcomes = {}

    def outcome_of(job, check):
        if (job, check) not in outcomes:
            (backend, ranks), folder = job, tmp_path_factory.mktemp("ranks")
            checks = [case["check"] for case in selected if case["job"] == job]
            checks = checks[checks.index(check) :]
            arguments = JOBS / "silo_job.py", backend, folder, *checks
            log = torchrun(ranks, *arguments, check=False, preload=["datasets"]).stderr
            for each in checks:
                failed = [r for r in range(ranks) if not (folder / f"{each}.{r}.passed").exists()]
                errors = [path.read_text() for path in sorted(folder.glob(f"{each}.*.failed"))]
                outcomes[job, each] = failed, "\n".join(errors) or log, folder / each
                if failed:
                    break
        return outcomes[job, check]

    return outcome_of


@pytest.mark.parametrize(("job", "check"), list(cases()))
@pytest.mark.usefixtures("torchrun")
def test_on_ranks(outcome_of, job, check):
    failed, log, folder = outcome_of(job, check)
    if failed != ([1] if check == KILLS_RANK_1 else []):
        pytest.fail(f"ranks {failed} did not pass:\n{log}", pytrace=False)
    if check == KILLS_RANK_1:
        assert list(folder.glob("1/.torchfedshard-*/records-0.bin"))
        with pytest.raises(FileNotFoundError, match="no finished exchange"):
            open_store(folder / "1", range(30))
        own = [bytes([index]) * 2000 for index in range(30)]
        assert list(open_store(folder / "1/earlier", own)) == own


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
