"""The ``torchrun`` fixture passes a job's surroundings on, and notices a failure or a hang."""

from functools import partial

import pytest

SHELL = ("--no-python", "sh", "-c")  # Ranks that start at once.


@pytest.fixture
def torchrun(torchrun):
    return partial(torchrun, preload=None)


def test_each_job_gets_the_present_folder_and_variables(torchrun, tmp_path, monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    job = torchrun(2, *SHELL, "echo $RANK $COLOUR $SHAPE; echo note >&2", env={"SHAPE": "round"})
    assert sorted(job.stdout.splitlines()) == ["0 red round", "1 red round"]
    assert job.stderr.count("note\n") == 2
    monkeypatch.delenv("COLOUR")
    monkeypatch.chdir(tmp_path)
    assert torchrun(1, *SHELL, "echo $COLOUR $SHAPE $(pwd -P)").stdout == f"{tmp_path}\n"


def test_a_failed_job_fails_the_test(torchrun):
    assert torchrun(1, *SHELL, "exit 3", check=False).returncode != 0
    with pytest.raises(pytest.fail.Exception, match="the job failed"):
        torchrun(1, *SHELL, "exit 3")


def test_a_hung_job_fails_the_test(torchrun):
    with pytest.raises(pytest.fail.Exception, match="the job hung"):
        torchrun(1, *SHELL, "sleep 60", check=False, timeout=1)
