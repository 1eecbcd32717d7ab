"""Fixtures for real ``torchrun`` jobs, and for data that a checkout does not include."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Torchrun:
    """Starts ``torchrun`` jobs on loopback."""

    def __init__(self):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        self.env = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    def start(self, *arguments, env=None):
        """Return the running launcher; ``arguments`` are torchrun's own command line."""
        return subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)],
            env=os.environ | self.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, launcher, *, check=True, timeout=240):
        try:
            stdout, stderr = launcher.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # torchrun then ends its ranks.
            stdout, stderr = launcher.communicate()
            pytest.fail(f"the job hung:\n{stdout}\n{stderr}")
        if check and launcher.returncode != 0:
            pytest.fail(f"the job failed:\n{stdout}\n{stderr}")
        return subprocess.CompletedProcess(launcher.args, launcher.returncode, stdout, stderr)

    def __call__(self, num_ranks, script, *arguments, env=None, check=True, timeout=240):
        """Run ``script`` on ``num_ranks`` ranks, and return the completed process."""
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_ranks}"]
        launcher = self.start(*options, script, *arguments, env=env)
        return self.finish(launcher, check=check, timeout=timeout)


@pytest.fixture(scope="session")
def torchrun():
    return Torchrun()


@pytest.fixture(scope="session")
def repository():
    return ROOT


@pytest.fixture(scope="session")
def public_data():
    """Other people's datasets, which the repository must not include."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public datasets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def fashion_mnist_root(tmp_path_factory):
    """A ``root`` for ``torchvision.datasets.FashionMNIST``."""
    if not FASHION_MNIST.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist package")
    root = tmp_path_factory.mktemp("fashion-mnist")
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for archive in FASHION_MNIST.glob("*-ubyte.gz"):
        (raw / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    return root
