"""Real torchvision datasets over small files in their own formats."""

import pickle
import struct

import numpy as np
import pytest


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
