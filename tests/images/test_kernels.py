"""The image kernels under abuse, without torch. CI also runs this file under the sanitizers."""

import contextlib
import itertools
import random

import numpy as np
import pytest

from torchfedshard import _native
from torchfedshard._native import Adjustment, Border, Chain, Filter, Padding, Step

NO_OWNERS = np.empty(0, np.int64)


class NeedsTorchError(Exception):
    pass


def draws(seed):
    def take_over(*_):
        raise NeedsTorchError

    return _native.SeededDraws(seed, True, take_over)


def chain_of(steps, dtype, channels=3):
    table = np.tile(np.arange(258).astype(dtype), (channels, 1)) if dtype else None
    return Chain(Step.sequence(steps), [7, 9], table, [(0, 1)] * channels, False, True)


@pytest.mark.usefixtures("simd_level")
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 7, 8, 15, 16, 28, 33])
def test_a_table_equals_indexing_in_any_layout(width, dtype):
    rng = np.random.default_rng(width)
    table = rng.integers(200, size=(3, 257)).astype(dtype)
    if dtype == np.uint8:
        table[:, :256] = np.arange(256)
    pad = Step.pad([(0, 1), (0, 0)], Border(Padding.constant, 0, False))
    chain = Chain(Step.sequence([pad, Step.flip(1)]), [0], table, [(0, 1)] * 3, False, True)
    planes = rng.integers(256, size=(4, 3, 5, width), dtype=np.uint8)
    padded = np.pad(planes.astype(int), [(0, 0)] * 3 + [(1, 0)], constant_values=256)
    expected = table[np.arange(3)[:, None, None], padded[..., ::-1]]
    layouts = [planes[::-1, :, :, ::-1].copy()[::-1, :, :, ::-1]]
    for order in itertools.permutations(range(4)):
        layouts.append(planes.transpose(order).copy().transpose(np.argsort(order)))
    for images in layouts:
        result = Chain.run_on_batches(
            [(chain, images)], NO_OWNERS, np.arange(4), [0, 4], [draws(0)], 1
        )
        assert np.array_equal(result, expected)


def test_results_do_not_depend_on_the_thread_count():
    rng = np.random.default_rng(0)
    images, rows = (
        rng.integers(256, size=(30, 3, 40, 50), dtype=np.uint8),
        rng.integers(30, size=900),
    )
    resize = Step.resize((33, 35), _native.Resampling(Filter.__members__["bicubic"], True))
    chain = chain_of([resize, Step.color_jitter([(0, 2), (0, 2), None, (-0.5, 0.5)])], np.float32)
    one, three = (
        Chain.run_on_batches([(chain, images)], NO_OWNERS, rows, [0, 900], [draws(0)], threads)
        for threads in (1, 3)
    )
    assert np.array_equal(one, three)


def any_step(rng):
    """Return a step whose settings are mostly valid, and sometimes absurd."""

    def whole(most):
        return (
            rng.choice([-1, 0, 2**31 - 1, -(2**31)])
            if rng.random() < 0.02
            else rng.randint(1, most)
        )

    def number(low, high):
        absurd = [float("nan"), float("inf"), -1e30, 1e30, 0]
        return rng.choice(absurd) if rng.random() < 0.03 else rng.uniform(low, high)

    def bounds(low, high):
        return sorted([number(low, high), number(low, high)])

    def member(kind):
        return rng.choice(list(kind.__members__.values()))

    size, fill = (whole(50), whole(50)), rng.choice([0, 1] * 20 + [2, 600])
    margins = [(whole(9), whole(40)), (whole(40), whole(9))]
    border = Border(member(Padding), fill, rng.random() < 0.2)
    resampling = _native.Resampling(member(Filter), rng.random() < 0.5)
    sampling = _native.Sampling(member(Filter), 5, rng.random() < 0.5)
    center = rng.choice([None, bounds(-9, 60)])
    makers = [
        lambda: Step.pad(margins, border),
        lambda: Step.center_crop(size, fill),
        lambda: Step.random_crop(size, margins, True, border, rng.random() < 0.5),
        lambda: Step.flip(rng.choice([0, 1] * 9 + [2])),
        lambda: Step.erase(bounds(0, 1), bounds(-1, 1), fill),
        lambda: Step.resize(size, resampling),
        lambda: Step.resize_shorter_side(whole(30), rng.choice([None, whole(60)]), resampling),
        lambda: Step.random_resized_crop(
            size, bounds(0, 2), bounds(0, 3), bounds(-1, 1), resampling
        ),
        lambda: Step.adjust(member(Adjustment), number(0, 3)),
        lambda: Step.color_jitter([*(bounds(0, 2) for _ in range(3)), bounds(-0.5, 0.5)]),
        lambda: Step.random_rotation(bounds(-400, 400), rng.random() < 0.5, center, sampling),
        lambda: Step.shear(bounds(-90, 90), sampling),
        lambda: Step.translate(bounds(-1, 1), rng.random() < 0.5, sampling),
        lambda: Step.random_affine(bounds(0, 9), bounds(0, 1), bounds(0, 2), [], center, sampling),
        lambda: Step.one_of([any_step(rng) for _ in range(rng.randrange(3))]),
    ]
    return rng.choice(makers)()


@pytest.mark.usefixtures("simd_level")
def test_any_steps_on_any_images_raise_or_return():
    rng, pixels, survived = random.Random(0), np.random.default_rng(0), 0
    for seed in range(2_500):
        shape = rng.choice([1, 3, 3, 3, 4]), rng.randint(0, 40), rng.randint(0, 70)
        order = rng.sample(range(3), 3)
        image = pixels.integers(256, size=np.take(shape, order), dtype=np.uint8)
        image = image.transpose(np.argsort(order))[:3, :: rng.choice([1, 1, -1, 2])]
        dtype = rng.choice([None, np.uint8, np.float32, np.float32, np.float64])
        with contextlib.suppress(ValueError, _native.NotNativeError, NeedsTorchError):
            steps = [any_step(rng) for _ in range(rng.randrange(5))]
            chain_of(steps, dtype, rng.choice([1, 3])).run(image, draws(seed))
            survived += 1
    assert 800 < survived < 2_400


@pytest.mark.parametrize(
    ("owners", "rows", "offsets"),
    [
        ([], [2], [0, 1]),
        ([1], [0], [0, 1]),
        ([0, 0], [0], [0, 1]),
        ([], [0], [0, 2]),
        ([], [], [0]),
    ],
)
def test_a_batch_stays_within_its_arrays(owners, rows, offsets):
    stacks = [(chain_of([], np.uint8), np.ones((2, 3, 4, 4), np.uint8))]
    with pytest.raises((ValueError, IndexError)):
        Chain.run_on_batches(stacks, np.int64(owners), np.int64(rows), offsets, [draws(0)], 1)
