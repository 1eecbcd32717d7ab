import csv
import re
import runpy

import pytest

pytest.importorskip("sklearn")


def rows_of(ledger):
    with ledger.open(newline="", encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert header == ["name", "receiver"]
    return rows


def test_samples_arrive_and_the_model_learns_all_digits(torchrun, repository, tmp_path):
    job = torchrun(2, repository / "examples/silos.py", "--ledgers", tmp_path)
    *_, counts, last = job.stdout.splitlines()
    arrived, _, pooled = map(int, re.findall(r"\d+", counts))
    # Of 1,347 samples, a tenth of one half and a twentieth of all.
    assert arrived in (67, 68)
    assert pooled == 67
    assert re.fullmatch(r"test accuracy 0\.\d{3}", last)
    assert float(last.split()[-1]) > 0.9

    first, second = (rows_of(tmp_path / f"sent-{rank}.csv") for rank in range(2))
    assert [{to for _, to in rows} for rows in (first, second)] == [{"1"}, {"0"}]
    assert len(first) + len(second) - pooled in (134, 135)
    names = {name for name, _ in first + second if re.fullmatch(r"'\d{4}", name)}
    assert len(names) == len(first) + len(second)


def test_names_in_a_ledger_stay_text(repository, tmp_path):
    names = ["=1+1", "007", 'é,"\n', "stays"]
    write_ledger = runpy.run_path(str(repository / "examples/silos.py"))["write_ledger"]
    write_ledger(tmp_path / "sent.csv", names, [[2, 1], [0, 1], [1, 2]])
    assert rows_of(tmp_path / "sent.csv") == [["'" + names[2], "1"], ["'=1+1", "1"], ["'007", "2"]]
