"""Writers of each format, and two servers on loopback: MinIO, and one that tells on its clients."""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The default ``cache_dir``."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/torchfedshard"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(scope="session")
def write_tar():
    def write(path, members):
        with tarfile.open(path, "w") as archive:
            for name, content in members:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return path

    return write


@pytest.fixture(scope="session")
def write(write_tar):
    """Writes rows with these ids and some noise, in the format that the name says."""

    def write_rows(path, ids, *, group=50, width=8):
        ids = list(ids)
        noise = np.random.default_rng(ids[:1]).integers(2**62, size=(len(ids), width))
        path.parent.mkdir(parents=True, exist_ok=True)
        if ".parquet" in path.name:
            pq.write_table(pa.table({"id": ids, "noise": list(noise)}), path, row_group_size=group)
        elif ".jsonl" in path.name:
            rows = ({"id": id, "noise": row.tolist()} for id, row in zip(ids, noise, strict=True))
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            rows = zip(ids, noise, strict=True)
            pairs = ([(f"{id}.id", b"%d" % id), (f"{id}.noise", row.tobytes())] for id, row in rows)
            write_tar(path, [member for pair in pairs for member in pair])
        if path.suffix in (".gz", ".bz2", ".zst", ".lz4"):
            content = path.read_bytes()
            with pa.output_stream(path) as stream:
                stream.write(content)
        return path

    return write_rows


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(send=False)

    def do_GET(self):
        self.answer(send=True)

    def answer(self, send):
        server = self.server
        path = server.folder / self.path.partition("?")[0].lstrip("/")
        status = server.refusals.pop() if server.refusals else server.status
        if status or not path.is_file():
            return self.send_error(status or 404)
        if not server.has_ranges:
            del self.headers["Range"]
        span = re.findall(r"\d+", self.headers.get("Range", f"0-{path.stat().st_size - 1}"))
        start, stop = int(span[0]), int(span[1]) + 1
        fault = server.faults.pop() if send and server.faults else None
        body = path.read_bytes()[start : stop - bool(fault)] if send else b""
        if send:
            server.requests.append((path.name, start, stop))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", stop - start - (fault == "short"))
        self.send_header("ETag", path.stat().st_mtime_ns)
        self.end_headers()
        self.wfile.write(body)
        return None

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    """Serves a folder.

    ``faults`` holds "short" or "dropped" for each answer that is to be cut, and ``refusals`` holds
    a status for each request that is to fail.
    """

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests, self.faults, self.status = folder, [], [], None
        self.refusals, self.has_ranges = [], True

    def urls(self):
        names = sorted(path.name for path in self.folder.iterdir())
        return [f"http://127.0.0.1:{self.server_port}/{name}" for name in names]


@pytest.fixture
def web(folder):
    with WebServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


class Minio:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder = folder
        self.options = {
            "key": "the-test-user",
            "secret": "the-test-password",
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }

    def start(self):
        environment = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": self.options["key"],
            "MINIO_ROOT_PASSWORD": self.options["secret"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        command = [shutil.which("minio"), "server", "--quiet", f"--address=127.0.0.1:{self.port}"]
        self.process = subprocess.Popen([*command, self.folder / "objects"], env=environment)
        deadline = time.monotonic() + 60
        while not self.is_ready():
            assert self.process.poll() is None, "MinIO has ended"
            assert time.monotonic() < deadline, "MinIO does not answer"
            time.sleep(0.05)

    def is_ready(self):
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def upload(self, folder, prefix):
        client = fsspec.filesystem("s3", **self.options)
        client.makedirs("bucket", exist_ok=True)
        for path in filter(os.path.isfile, folder.rglob("*")):
            client.pipe_file(f"bucket/{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://bucket/{prefix}"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    if shutil.which("minio") is None:
        pytest.skip("needs MinIO on the PATH: conda-forge's minio-server")
    server = Minio(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(variable, os.devnull)
        patch.delenv("AWS_PROFILE", raising=False)
        try:
            server.start()
            yield server
        finally:
            server.kill()
