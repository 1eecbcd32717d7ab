"""When a test may skip, and fixtures for ``torchrun`` jobs and for data outside the checkout."""

import gzip
import importlib.util
import multiprocessing
import os
import pickle
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
PUBLIC_DATA = ROOT.parent / "shared" / "data"


def is_expected_skip(file, reason):
    """The only skips that ``--strict-skips`` allows."""
    if file.endswith("_flower.py"):
        # Flower does not fit in the test environment. CI installs it last, and runs these again.
        return importlib.util.find_spec("flwr_datasets") is None
    if "../shared/data" in reason:
        return not PUBLIC_DATA.is_dir()
    if "needs MinIO" in reason:
        return shutil.which("minio") is None
    return bool(re.search(r"needs (a|\d+) GPU|this processor lacks avx", reason))


class StrictSkips:
    """Turns an unexpected skip of a test, a module or a folder into a failure."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        return self.checked((yield), item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector):
        return self.checked((yield), collector)

    def checked(self, report, node):
        if report.skipped and not hasattr(report, "wasxfail"):
            _, _, reason = report.longrepr
            if not is_expected_skip(node.path.name, reason):
                report.outcome = "failed"
                report.longrepr = f"is_expected_skip does not allow this in {node.nodeid}. {reason}"
        return report


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda(count=1): the test needs this many GPUs")
    config.option.loadscopereorder = False  # pytest-xdist would undo the order below.
    if config.getoption("--strict-skips"):
        config.pluginmanager.register(StrictSkips())
    # Or each launcher and rank would import them anew, as would each worker from Python 3.14 on.
    slow_imports = ["torch.distributed.run", "torch._dynamo", "torchvision", "sklearn.datasets"]
    multiprocessing.set_forkserver_preload(slow_imports)


def pytest_collection_modifyitems(items):
    """Start the files with jobs first, so that no worker is left alone with one at the end."""
    with_jobs = {item.path for item in items if "torchrun" in getattr(item, "fixturenames", ())}
    items.sort(key=lambda item: item.path not in with_jobs)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("cuda"):
        skip_without_gpus(*mark.args, **mark.kwargs)


def skip_without_gpus(count=1):
    import torch  # Not at the top: the sanitizers and the wheel's tests run without it.

    if torch.cuda.device_count() < count:
        pytest.skip("needs a GPU" if count == 1 else f"needs {count} GPUs")


# As text, because another process cannot import this file to find a function.
RUN_LAUNCHER = """
import gc, importlib, os, sys, torch.distributed.run
os.environ.clear()
os.environ.update(env)
for descriptor, path in enumerate(logs, 1):
    os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
sys.path[:0] = folders
torch.set_num_threads(1)
# Otherwise a rank's threads race to replace the thread pool that it inherits.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
for module in preload:
    importlib.import_module(module)
gc.freeze()
torch.distributed.run.main(arguments)
"""


class Torchrun:
    """Starts ``torchrun`` jobs on loopback."""

    def __init__(self):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        self.env = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    def start(self, *arguments, env=None, preload=None):
        """Return the running launcher; ``arguments`` are torchrun's own command line.

        Imports would take most of a job's time, so the launcher is forked from a server that has
        torch. Given ``preload``, it imports those modules too and forks its ranks. Otherwise they
        are new interpreters, as a test of how they start or exit needs.
        """
        forked = [] if preload is None else ["--run-path", "--start-method=fork"]
        arguments = [*forked, *map(str, arguments)]
        logs = [NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        names = {
            "arguments": arguments,
            "env": os.environ | self.env | (env or {}),
            "logs": [log.name for log in logs],
            "preload": preload or (),
            "folders": [str(Path(word).parent) for word in arguments if word.endswith(".py")][:1],
        }
        context = multiprocessing.get_context("forkserver")
        launcher = context.Process(target=exec, args=(RUN_LAUNCHER, names))
        launcher.start()
        return launcher, arguments, logs

    def finish(self, job, *, check=True, timeout=240):
        launcher, arguments, (out, err) = job
        with out, err:
            try:
                launcher.join(timeout)
            finally:
                if hung := launcher.is_alive():
                    launcher.terminate()  # torchrun then ends its ranks.
                    launcher.join()
            stdout, stderr = out.read(), err.read()
        if hung or (check and launcher.exitcode != 0):
            pytest.fail(f"the job {'hung' if hung else 'failed'}:\n{stdout}\n{stderr}")
        return subprocess.CompletedProcess(arguments, launcher.exitcode, stdout, stderr)

    def __call__(self, num_ranks, *command, env=None, preload=(), **options):
        """Run a script with its arguments on one node, and return the completed process."""
        node = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_ranks}"]
        return self.finish(self.start(*node, *command, env=env, preload=preload), **options)


@pytest.fixture(scope="session")
def torchrun():
    return Torchrun()


@pytest.fixture(scope="session")
def repository():
    return ROOT


@pytest.fixture(scope="session")
def public_data():
    """Other people's datasets, which the repository must not include."""
    if not PUBLIC_DATA.is_dir():
        pytest.skip("needs the public datasets in ../shared/data")
    return PUBLIC_DATA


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


@pytest.fixture(scope="session")
def vision_root(tmp_path_factory):
    """A ``root`` with 30 samples each of MNIST, QMNIST, CIFAR-10, SVHN, and of ``folder``."""
    import scipy.io
    from PIL import Image

    root, rng = tmp_path_factory.mktemp("vision"), np.random.default_rng(0)
    pixels, labels = rng.integers(0, 256, (30, 3, 32, 32), np.uint8), rng.permutation(30) % 10

    def write(name, content):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)

    def idx(array, dtype):
        code = {"u1": 8, ">i4": 12}[dtype]
        header = struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape)
        return header + array.astype(dtype).tobytes()

    images, table = idx(pixels[:, 0], "u1"), labels[:, None] + np.arange(8)
    for split in ("train", "t10k"):
        write(f"MNIST/raw/{split}-images-idx3-ubyte", images)
        write(f"MNIST/raw/{split}-labels-idx1-ubyte", idx(labels, "u1"))
    write("QMNIST/raw/qmnist-train-images-idx3-ubyte", images)
    write("QMNIST/raw/qmnist-train-labels-idx2-int", idx(table, ">i4"))
    batch = {"data": pixels.reshape(30, -1), "labels": labels.tolist()}
    write("cifar-10-batches-py/test_batch", pickle.dumps(batch))
    write("cifar-10-batches-py/batches.meta", pickle.dumps({"label_names": list("abcdefghij")}))
    scipy.io.savemat(root / "train_32x32.mat", {"X": pixels.T, "y": labels[:, None] + 1})
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        write(f"folder/{label}/{number}.png", b"")
        Image.fromarray(image.transpose(1, 2, 0)).save(root / f"folder/{label}/{number}.png")
    return root


@pytest.fixture
def vision(vision_root, monkeypatch):
    """Builds one of those datasets by its name, or a subclass of MNIST."""
    from torchvision import datasets

    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda _: True)

    def build(name, **options):
        if isinstance(name, type):  # MNIST finds its folder by the name of its class.
            return type("MNIST", (name,), {})(vision_root, **options)
        if name == "ImageFolder":
            return datasets.ImageFolder(vision_root / "folder", **options)
        split = {"train": False} if name == "CIFAR10" else {}
        return getattr(datasets, name)(vision_root, **split, **options)

    return build
