"""One torchrun job of four ranks: groups, check_ranks and distributed checkpoints."""

import json
from itertools import chain
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def reports(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    torchrun(4, Path(__file__).parent / "jobs/mesh.py", folder, env={"CUDA_VISIBLE_DEVICES": ""})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


def counts(audit):
    return audit["once"], audit["never"], audit["repeated"]


def test_the_ranks_of_a_replica_get_the_same_batches_and_the_replicas_cover_the_data(reports):
    for name in ("batches", "turns", "draws"):
        assert reports[0][name] == reports[1][name] != reports[2][name] == reports[3][name]
    assert sorted(chain(*reports[0]["batches"], *reports[2]["batches"])) == list(range(48))
    assert len({*reports[0]["turns"], *reports[2]["turns"]}) == 4
    for report in reports:
        assert counts(report["audit"]) == (48, 0, 0)
        assert report["pickled"] == list(chain(*report["batches"]))


def test_guards_raise_on_every_rank(reports):
    for report in reports:
        assert len(report["errors"]) == 11
        for cause, message in report["errors"].items():
            assert cause in str(message)
    assert [report["outsider"] for report in reports[:3]] == [None] * 3
    assert "rank 3 is not in group" in reports[3]["outsider"]


def test_a_distributed_checkpoint_resumes_on_fewer_ranks(reports):
    assert [counts(report["resized"]) for report in reports] == [(480, 0, 0)] * 4


def test_uneven_ranks_resume_from_their_own_states_and_never_from_a_mix(reports):
    own, shared = ([report["uneven"][key] for report in reports] for key in ("own", "shared"))
    assert sorted(chain(*own)) == list(range(480))
    # Which rank's value the checkpoint keeps under a shared key is torch's choice.
    assert shared == own or all("let each rank save" in str(each) for each in shared[1:])


def test_the_manuals_recipes(reports):
    assert [report["manual"]["steps left"] for report in reports] == [3] * 4
    read = [report["manual"]["read"] for report in reports]
    assert (read[0], read[2]) == (read[1], read[3])
    assert sorted(read[0] + read[2]) == list(range(128))
