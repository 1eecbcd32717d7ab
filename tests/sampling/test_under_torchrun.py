import json
from itertools import chain
from pathlib import Path

import pytest

SENT_BY_0, SENT_BY_1 = set(range(0, 30, 2)), {61, 63, 65}
EXPECTED = [set(range(60)) - SENT_BY_0 | SENT_BY_1, set(range(60, 90)) - SENT_BY_1 | SENT_BY_0]


@pytest.fixture(scope="module")
def reports(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    torchrun(2, Path(__file__).parent / "jobs/read_shards.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_each_rank_reads_what_it_kept_and_received_in_equal_steps(reports, context):
    for report, expected in zip(reports, EXPECTED, strict=True):
        first, second = report[context]
        assert first != second
        for batches in (first, second):
            indices = list(chain(*batches))
            assert len(batches) == 6
            assert set(indices) == expected
            assert len(indices) == (48 if context == "fork" else len(expected))


def test_guards_raise_on_every_rank(reports):
    for report in reports:
        assert len(report["errors"]) == 7
        for cause, message in report["errors"].items():
            assert cause in str(message)
        assert report["alone"] == list(range(10))
