import pytest

pytest.importorskip("sklearn")


def test_it_trains_and_resumes_in_mid_epoch(torchrun, repository, tmp_path):
    def run(epochs):
        script = repository / "examples/node_local.py"
        return torchrun(2, script, "--root", tmp_path, "--epochs", epochs).stdout.splitlines()

    first, second = run(4), run(12)
    assert first[0] == "epoch 0: 0% of rank 0's samples are from others"
    # The last checkpoint was at step 40 of 42, so the rest of that epoch is read first.
    assert second[0] == first[3] != "epoch 3: 0% of rank 0's samples are from others"
    assert float(second[-1].split()[-1]) > 0.93
    assert list(tmp_path.glob("rank-*/store/*")) == []
