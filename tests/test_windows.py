"""What differs on Windows, tested by giving Linux the same limits."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

import torchfedshard as tfs


def test_an_audit_says_that_windows_is_not_supported(monkeypatch):
    monkeypatch.delattr(os, "lockf")
    with pytest.raises(ValueError, match="AuditedDataset is not supported on Windows"):
        tfs.AuditedDataset(range(4))


@pytest.fixture
def mapped_files_stay(monkeypatch):
    """A process can neither rename nor remove a file that it has mapped."""

    def refusing(function):
        def call(path, *arguments, **options):
            if f"{path}\n" in Path("/proc/self/maps").read_text():
                raise PermissionError(13, "the file is in use", str(path))
            return function(path, *arguments, **options)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("mapped_files_stay")
@pytest.mark.filterwarnings("error:each worker reads every block")
def test_the_blocks_that_workers_share_do_not_pile_up(tmp_path, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"id": range(6_400)}), tmp_path / "rows.parquet", row_group_size=64)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr("torchfedshard._formats.files.spool._roots", {})
    dataset = tfs.FileDataset(tmp_path / "rows.parquet", cache_dir=tmp_path / "cache")

    ids, num_files = [], []
    for batch in tfs.ShardLoader(dataset, 64, num_workers=2, multiprocessing_context="fork"):
        ids += batch["id"].tolist()
        files = [name for _, _, names in os.walk(temporary) for name in names]
        num_files.append(sum(not name.endswith(".lock") for name in files))
    assert sorted(ids) == list(range(6_400))
    assert 8 <= max(num_files) <= 50  # There are 100 blocks.
