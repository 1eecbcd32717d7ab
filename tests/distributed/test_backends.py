"""Where collectives put their tensors, and what happens under NCCL. The job has the assertions."""

from pathlib import Path

import pytest

JOB = Path(__file__).parent / "jobs" / "backends.py"


def test_the_device_comes_from_the_group_and_a_shared_gpu_is_refused(torchrun):
    torchrun(2, JOB, "stand_ins")


@pytest.mark.cuda(2)
@pytest.mark.parametrize("check", ["without_set_device", "with_a_device_id", "chosen_by_torch"])
def test_nccl(torchrun, check):
    torchrun(2, JOB, f"nccl_{check}", timeout=90)


@pytest.mark.cuda(2)
def test_the_watchdog_of_nccl_ends_a_job_whose_rank_stalls(torchrun):
    # By default, the watchdog waits another minute for its debug dump before it ends the process.
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    job = torchrun(2, JOB, "nccl_with_a_rank_that_stalls", env=env, check=False, timeout=120)
    assert job.stdout.count("the first exchange has ended") == 2, job.stderr
    assert job.returncode != 0
    assert "Watchdog caught collective operation timeout" in job.stderr
