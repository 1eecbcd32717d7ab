"""A real S3 server, and what goes wrong between a client and any server."""

import json
import pickle
import signal
import subprocess
import sys
import traceback

import pytest
from torch.utils.data import DataLoader

import torchfedshard as tfs


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("torchfedshard._formats.files.storage._PAUSES", (0, 0))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def ids_of(batches):
    return [int(id) for batch in batches for id in batch["id"]]


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "jsonl.zst", "tar"])
def test_s3_gives_what_the_disk_does(folder, write, minio, ending):
    for number in range(3):
        write(folder / f"train/{number}.{ending}", range(100 * number, 100 * number + 100))
    (folder / "train/_SUCCESS").touch()
    url, local = minio.upload(folder, ending), tfs.ShardLoader(tfs.FileDataset(folder), 32, seed=0)
    expected = ids_of(local)
    for files in (url, f"{url}/train/", f"{url}/*/*.{ending}", f"{url}/**"):
        data = tfs.FileDataset(files, storage_options=minio.options)
        assert ids_of(loader := tfs.ShardLoader(data, 32, seed=0)) == expected
        assert loader.state_dict() == local.state_dict()
    assert list(map(int, tfs.labels_of(data, "id"))) == list(range(300))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_start_after_the_parent_has_read(folder, write, minio, start):
    write(folder / "a.parquet", range(200))
    data = tfs.FileDataset(minio.upload(folder, start), storage_options=minio.options)
    assert data[0]["id"] == 0
    loader = DataLoader(data, 32, num_workers=1, multiprocessing_context=start, timeout=120)
    assert ids_of(loader) == list(range(200))
    assert data[199]["id"] == 199


def test_an_object_that_is_missing_or_written_again(folder, write, minio):
    write(folder / "a.tar", range(10, 20))
    url = minio.upload(folder, "again")
    with pytest.raises(FileNotFoundError, match=r"s3://bucket/again/b\.tar"):
        tfs.FileDataset(f"{url}/b.tar", storage_options=minio.options)
    before = tfs.FileDataset(url, storage_options=minio.options)
    write(folder / "a.tar", range(20, 30))
    minio.upload(folder, "again")
    with pytest.raises(ValueError, match=r"s3://bucket/again/a\.tar has changed"):
        before[0]
    assert tfs.FileDataset(url, storage_options=minio.options)[0]["__key__"] == "20"


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_server_is_killed_in_mid_epoch(folder, write, minio, num_workers):
    write(folder / "a.parquet", range(12_000), group=200, width=1)
    url = minio.upload(folder, f"killed-{num_workers}")

    def new_loader():
        data = tfs.FileDataset(url, storage_options=minio.options)
        return tfs.ShardLoader(data, 100, num_workers=num_workers)

    batches = iter(loader := new_loader())
    received = [next(batches)]
    minio.kill()
    try:
        with pytest.raises(OSError, match=f"cannot read {url}/a.parquet"):
            received.extend(batches)
    finally:
        minio.start()
    (resumed := new_loader()).load_state_dict(loader.state_dict())
    assert sorted(ids_of(received) + ids_of(resumed)) == list(range(12_000))


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "tar.gz"])
@pytest.mark.parametrize("fault", ["short", "dropped"])
def test_a_cut_answer_is_retried_and_then_an_error(folder, write, web, ending, fault):
    write(folder / f"a.{ending}", range(100))
    web.faults = [fault] * 2
    data = tfs.FileDataset(web.urls())
    web.faults = [fault] * 3
    with pytest.raises(OSError, match=f"cannot read {web.urls()[0]}"):
        data[0]
    web.faults = [fault] * 2
    assert [int(row["id"]) for row in data] == list(range(100))


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_while_listing(folder, write, web, status):
    write(folder / "a.parquet", range(3))
    web.refusals = [status] * 4  # Each attempt tries HEAD, and then GET.
    assert len(tfs.FileDataset(web.urls())) == 3
    web.status = status
    with pytest.raises(OSError, match=f"cannot read {web.urls()[0]}: .*{status}"):
        tfs.FileDataset(web.urls())
    web.status = 404
    with pytest.raises(FileNotFoundError):
        tfs.FileDataset(web.urls())


def test_a_server_without_ranges_is_named(folder, write, web):
    write(folder / "a.parquet", range(5_000))
    web.has_ranges = False
    with pytest.raises(OSError, match=r"a\.parquet: its server ignores requests for a range"):
        tfs.FileDataset(web.urls())


def test_a_server_that_stalls_is_given_up(folder, write, minio, monkeypatch):
    write(folder / "a.parquet", range(200))
    url = minio.upload(folder, "stalls")
    data = tfs.FileDataset(url, storage_options=minio.options)
    with monkeypatch.context() as patch, minio.stopped():
        patch.setattr("torchfedshard._formats.files.limits.MAX_REQUEST_SECONDS", 0.2)
        with pytest.raises(OSError, match=f"cannot read {url}/a.parquet: .* in 0.2 seconds"):
            list(tfs.ShardLoader(data, 10))
        with pytest.raises(OSError, match=f"cannot read {url}: .* not answered"):
            tfs.FileDataset(url, storage_options=minio.options)
    assert len(ids_of(tfs.ShardLoader(data, 10))) == 200


STALLED_JOB = """
import json, signal, sys, threading
import torchfedshard as tfs

signal.signal(signal.SIGINT, signal.default_int_handler)
data = tfs.FileDataset(sys.argv[1], storage_options=json.loads(sys.argv[2]))
loader = tfs.ShardLoader(data, 10)
print("built", flush=True)
input()
threading.Timer(0.5, print, ["waiting"], {"flush": True}).start()
list(loader)
"""


def test_ctrl_c_ends_a_job_whose_server_stalls(folder, write, minio):
    write(folder / "a.parquet", range(2_000))
    patient = minio.options | {"config_kwargs": {"read_timeout": 999, "proxies": {}}}
    command = [
        sys.executable,
        "-c",
        STALLED_JOB,
        minio.upload(folder, "ctrl-c"),
        json.dumps(patient),
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "built\n"
            with minio.stopped():
                print(file=job.stdin, flush=True)
                assert job.stdout.readline() == "waiting\n"
                job.send_signal(signal.SIGINT)
                # The requests under way would keep it for 90 seconds.
                assert "KeyboardInterrupt" in job.communicate(timeout=60)[1]
        finally:
            job.kill()


def test_a_delta_table_in_s3_is_refused(folder, write, minio):
    write(folder / "a.parquet", [0]), write(folder / "_delta_log/0.jsonl", [0])
    with pytest.raises(ValueError, match="Delta table at s3://bucket/delta"):
        tfs.FileDataset(minio.upload(folder, "delta") + "/*.parquet", storage_options=minio.options)


def shown(call):
    with pytest.raises(OSError) as caught:  # noqa: PT011
        call()
    return "".join(traceback.format_exception(caught.value, limit=0))


def all_that_is_kept(data, cache):
    loader = tfs.ShardLoader(data, 2)
    stored = [f"{path}{path.read_bytes()}" for path in cache.rglob("*.arrow")]
    assert stored
    return "".join([repr(data), repr(loader), json.dumps(loader.state_dict()), *stored])


def test_credentials_in_a_url_show_nowhere(folder, write, web, cache):
    write(folder / "a.jsonl", range(4))
    url = web.urls()[0].replace("//", "//someone:hunter2@") + "?signature=hunter3"
    data = tfs.FileDataset(url)
    texts = [all_that_is_kept(data, cache)]
    web.status = 403
    texts += [shown(lambda: data[0]), shown(lambda: tfs.FileDataset(url))]
    assert all("/a.jsonl" in text and "hunter" not in text for text in texts)
    web.status = None
    assert pickle.loads(pickle.dumps(data))[3]["id"] == 3  # Spawned workers need them.


def test_credentials_in_the_options_show_nowhere(folder, write, minio, cache):
    write(folder / "a.parquet", range(4))
    url = minio.upload(folder, "secret")
    texts = [all_that_is_kept(tfs.FileDataset(url, storage_options=minio.options), cache)]
    wrong = minio.options | {"secret": "the-test-guess"}
    texts += [shown(lambda: tfs.FileDataset(url, storage_options=wrong))]
    in_url = url.replace("//", "//the-test-user:the-test-password@")
    texts += [shown(lambda: tfs.FileDataset(in_url, storage_options=minio.options))]
    assert all("bucket/secret" in text and "the-test" not in text for text in texts)
