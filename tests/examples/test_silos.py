import re

import pytest

pytest.importorskip("sklearn")


def test_samples_arrive_and_the_model_learns_all_digits(torchrun, repository):
    *_, counts, last = torchrun(2, repository / "examples/silos.py").stdout.splitlines()
    arrived, _, pooled = map(int, re.findall(r"\d+", counts))
    # Of 1,347 samples, a tenth of one half and a twentieth of all, rounded down in each cluster.
    assert 57 <= arrived <= 67
    assert 47 <= pooled <= 67
    assert re.fullmatch(r"test accuracy 0\.\d{3}", last)
    assert float(last.split()[-1]) > 0.9
