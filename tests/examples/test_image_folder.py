import pytest

pytest.importorskip("sklearn")
pytest.importorskip("torchvision")


def test_it_trains_from_the_cache(torchrun, repository, tmp_path):
    job = torchrun(2, repository / "examples/image_folder.py", "--root", tmp_path / "digits")
    first, second, last = job.stdout.splitlines()
    assert first.endswith("its cache is still empty>")
    assert second.endswith(": fused path>")
    assert float(last.split()[-1]) > 0.85
