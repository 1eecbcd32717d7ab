"""Compares a fused transform with the real one."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook
from torchvision import transforms as v1
from torchvision.transforms import v2

import torchfedshard as tfs
from torchfedshard import _native


@pytest.fixture(params=[v1, v2], ids=["v1", "v2"])
def v(request):
    return request.param


@pytest.fixture(params=range(3), ids=["baseline", "avx2", "avx512"])
def simd_level(request):
    """Each level that the processor lacks is replaced by its best."""
    _native.set_simd_level(min(request.param, _native.best_simd_level()))
    yield
    _native.set_simd_level(_native.best_simd_level())


@pytest.fixture
def noise():
    def make(height, width, mode="RGB", low=0, high=256):
        shape = (height, width, 3) if mode == "RGB" else (height, width)
        rng = np.random.default_rng(shape)
        return Image.fromarray(rng.integers(low, high, shape, dtype=np.uint8)).convert(mode)

    return make


def outcome(transform, image, seed):
    """Return the result or the type of the error, and the next draw of each generator."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        result = transform(copy.deepcopy(image) if isinstance(image, torch.Tensor) else image)
    except Exception as error:
        result = type(error)
    return result, (torch.rand(2).tolist(), random.random(), np.random.rand())  # noqa: NPY002


def assert_equal(ours, real):
    if isinstance(real, Image.Image):
        assert isinstance(ours, Image.Image)
        assert (ours.mode, ours.size) == (real.mode, real.size)
        assert np.array_equal(ours, real)
        return
    assert type(ours) is type(real)
    if isinstance(real, torch.Tensor):
        assert ours.dtype == real.dtype
        assert torch.equal(ours, real)
    else:
        assert np.array_equal(ours, real) if isinstance(real, np.ndarray) else ours == real


@contextlib.contextmanager
def real_steps_run():
    """Collect the steps of torchvision that are called."""
    steps = []
    with register_module_forward_pre_hook(lambda step, _: steps.append(step)):
        yield steps


@pytest.fixture
def compare():
    """Compare results and generators under some seeds. With ``native``, no real step may run."""

    def compare(transform, *images, seeds=3, native=True, fused=None):
        fused, results = fused or tfs.fuse(transform), []
        for number, image in enumerate(images):
            outcome(fused, image, 0)  # The first call compares with the real steps.
            for seed in range(number * seeds, (number + 1) * seeds):
                with real_steps_run() as steps:
                    ours, our_draws = outcome(fused, image, seed)
                real, real_draws = outcome(transform, image, seed)
                assert_equal(ours, real)
                assert our_draws == real_draws
                if native:
                    assert (steps, isinstance(ours, type)) == ([], False), repr(fused)
                results.append(ours)
        assert not native or "not native" not in repr(fused)
        return results

    return compare
