"""Loading and preprocessing under torchrun."""

import json
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def recorded(name):
    """Return the rows that MindSpore read, as float16."""
    rows = json.loads((HERE / f"../datasets/mindrecord/a_census/{name}.expected.json").read_text())[
        "rows"
    ]
    cells = ([number for cell in row.values() for number in cell["value"]] for row in rows)
    return torch.tensor(list(cells)).half().tolist()


def rows_of(batches):
    assert all(column.dtype == torch.float16 for batch in batches for column in batch.values())
    return [row for batch in batches for row in torch.cat(list(batch.values()), 1).tolist()]


def test_the_tabular_job_own_datasets_and_a_shared_cache(torchrun, tmp_path):
    torchrun(2, HERE / "jobs" / "two_ranks.py", tmp_path)
    reports = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]

    train, orders = recorded("train"), []
    for epoch in range(2):
        assert [len(report["train"][epoch]) for report in reports] == [3, 3]
        order = [train.index(row) for report in reports for row in rows_of(report["train"][epoch])]
        assert len(set(order)) == 18
        assert order[:9] != sorted(order[:9])
        orders.append(order)
        for rank, report in enumerate(reports):
            assert rows_of(report["eval"][epoch]) == recorded("eval")[rank::2]
    assert orders[0] != orders[1]

    for rank, report in enumerate(reports):
        first, second = report["own"]
        assert first != second
        assert sorted(first) == sorted(second) == list(range(rank, 50, 2))

    assert sorted(report["from_cache"] for report in reports) == [False, True]
    values = torch.cat([report["items"] for report in reports]).flatten().sort().values
    assert values.tolist() == pytest.approx([value / 255 for value in range(200)])
