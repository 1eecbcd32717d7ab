"""Where the adapters put batches, in one process on a real GPU."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.cuda


def test_batches_arrive_on_the_gpu_under_accelerate_and_the_trainer(torchrun, tmp_path):
    job = Path(__file__).parent / "jobs" / "on_a_gpu.py"
    torchrun(1, job, tmp_path, preload=None)  # Accelerate keeps its state for the whole process.
