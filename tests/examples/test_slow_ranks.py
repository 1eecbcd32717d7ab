import re

import pytest

pytest.importorskip("sklearn")


def test_the_slow_rank_hands_samples_to_the_fast_one(torchrun, repository):
    job = torchrun(2, repository / "examples/slow_ranks.py", "--rounds=1", "--delay=0.002")
    before, after = (
        list(map(int, re.findall(r"(\d+) samples in", line)))
        for line in job.stdout.splitlines()
        if line.startswith(("before", "after"))
    )
    assert sum(before) == sum(after)
    assert after[1] < before[1]
    planned = re.search(r"round +(\S+) s before, (\S+) s after", job.stdout)
    assert float(planned[2]) < float(planned[1])
