import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
@pytest.mark.parametrize("target", ["partition", "idx", "labels"])
def test_a_mutated_file_is_read_or_refused_within_the_caps(target, tmp_path):
    script = Path(__file__).parent / "jobs" / "fuzz_files.py"
    job = subprocess.run(
        [sys.executable, script, target, tmp_path, "3000"], capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr
    outcomes = json.loads(job.stdout)
    assert outcomes["read"] > 30
    assert outcomes["refused"] > 1000
