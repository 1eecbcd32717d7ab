"""The kernels under every SIMD level and thread count, and under abuse. Needs no torch.

CI also runs this file under the sanitizers.
"""

import contextlib
import gc
import os
import sys
import threading
import time
import weakref
from collections import Counter

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard import _native

MASK32, MASK64 = 2**32 - 1, 2**64 - 1


def ints(*values):
    return np.array(values, dtype=np.int64)


def random_words(key):
    while True:
        x = key = (key + 0x9E3779B97F4A7C15) & MASK64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK64
        x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK64
        yield x ^ x >> 31


def reference_permutation(size, key, positions):
    """The native order in plain Python."""
    words = random_words(key)
    if size <= 4096:
        table = list(range(size))
        for i in range(size):
            j = i + (next(words) * (size - i) >> 64)
            table[i], table[j] = table[j], table[i]
        return [table[position] for position in positions]

    low_bits = ((size - 1).bit_length() + 1) // 2
    high_count = ((size - 1) >> low_bits) + 1
    keys = [next(words) >> 32 for _ in range(8)]

    def top_bits(x, count):
        x = x * 0x7FEB352D & MASK32
        return ((x ^ x >> 15) * 0x846CA68B & MASK32) >> 32 - count

    def encrypt(value):
        high, low = divmod(value, 2**low_bits)
        for high_key, low_key in zip(keys[::2], keys[1::2], strict=True):
            high = (high + top_bits(low ^ high_key, (high_count - 1).bit_length())) % high_count
            low = (low + top_bits(high ^ low_key, low_bits)) % 2**low_bits
        value = high << low_bits | low
        return value if value < size else encrypt(value)

    return [encrypt(position) for position in positions]


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def simd_level(request):
    level = ["baseline", "avx2", "avx512"].index(request.param)
    if level > _native.best_simd_level():
        pytest.skip(f"this processor lacks {request.param}")
    _native.set_simd_level(level)
    yield
    _native.set_simd_level(_native.best_simd_level())


@pytest.mark.usefixtures("simd_level")
@pytest.mark.parametrize(
    "size", [1, 2, 4096, 4097, 10**7, 2**32, 2**33, 10**12, 2**62 + 3, 2**63 - 1]
)
def test_permutation_equals_its_reference(size):
    first, step = size - 1, size // 601 + 1
    positions = _native.positions(first, step, size, 601)
    assert positions.tolist() == [(first + i * step) % size for i in range(601)]
    expected = reference_permutation(size, 2**64 - 5, positions.tolist())
    assert _native.Permutation(size, 2**64 - 5).apply(positions).tolist() == expected


@pytest.mark.usefixtures("simd_level")
def test_balanced_draw_is_the_same_at_every_simd_level():
    members, slots = ints(0, 1, 3, 20, 5_020), ints(0, 900, 1_801, 2_700, 3_600)
    draw = _native.BalancedDraw(members, slots, ints(0, 5, 16, 4_999), 7)
    drawn = draw.apply(np.arange(3_600))
    assert np.array_equal(
        np.searchsorted(members, drawn, "right"), np.repeat([1, 2, 3, 4], np.diff(slots))
    )
    _native.set_simd_level(0)
    assert np.array_equal(drawn, draw.apply(np.arange(3_600)))


class CpuMeter:
    """Adds up the CPU time of kernels: on the calling thread, and on all threads."""

    def __init__(self):
        self.calling_thread, self.all_threads = Counter(), Counter()

    def wrap(self, name):
        kernel = getattr(_native, name)

        def metered(*arguments, **keywords):
            process_start, thread_start = time.process_time(), time.thread_time()
            result = kernel(*arguments, **keywords)
            time.sleep(0.001)  # A thread's time is booked as it exits, just after it is joined.
            self.calling_thread[name] += time.thread_time() - thread_start
            self.all_threads[name] += time.process_time() - process_start
            return result

        return metered

    def share_of_other_threads(self, name):
        return 1 - self.calling_thread[name] / self.all_threads[name]


def test_threaded_results_do_not_depend_on_the_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    labels = rng.integers(300, size=420_000)
    transition = rng.dirichlet(np.ones(7), size=(7, 300))
    rows = np.tile(labels, 8)

    def results(threads):
        monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", str(threads))
        shards = tfs.partition.sorted_shards(labels, 7)
        exchange = tfs.Exchange.from_transition(shards, labels * 10**12, transition)
        return (
            tfs.partition.dirichlet(labels, 100, alpha=0.1),
            tfs.partition.by_id(labels.astype(str)),
            shards.split(0.3, labels=labels),
            exchange.apply(seed=1),
            exchange.pool(seed=1).tolist(),
            shards.skew(labels),
            _native.take_batches((transition[0],), rows, ints(0, len(rows)), threads)[0][0].sum(),
        )

    on_one_thread, meter = results(1), CpuMeter()
    threaded = [name for name in VALID_CALLS if "threads:" in str(getattr(_native, name).__doc__)]
    for name in threaded:
        monkeypatch.setattr(_native, name, meter.wrap(name))
    assert results(3) == on_one_thread
    assert sorted(meter.all_threads) == sorted(threaded) != []
    if sys.platform == "linux":  # Elsewhere the clocks may be too coarse.
        shares = {name: meter.share_of_other_threads(name) for name in threaded}
        assert min(shares.values()) > 0.1, shares


@pytest.mark.parametrize("width", [0, 1, 3, 4, 8, 64, 1_535, 1_536, 3_000, 3_136, 70_400])
@pytest.mark.parametrize("threads", [1, 3])
def test_take_batches_equals_indexing(width, threads):
    rng = np.random.default_rng(width)
    table = rng.integers(256, size=(50, width), dtype=np.uint8)
    rows = rng.integers(-50, 50, size=(3_000_000 if threads > 1 else 900_000) // max(width, 64))
    offsets = ints(0, 0, 5, len(rows) - 1, len(rows))
    (batches,) = _native.take_batches((table,), rows, offsets, threads)
    for batch, chosen in zip(batches, np.split(rows, offsets[1:-1]), strict=True):
        assert np.array_equal(batch, table[chosen])
        assert not isinstance(batch.base, np.ndarray)
    rows[-2] = 50
    with pytest.raises(IndexError):
        _native.take_batches((table,), rows, offsets, threads)


@pytest.mark.parametrize("written", [3, 9, 5_000, -(2**62)])
def test_labels_that_another_thread_overwrites(written):
    labels = np.arange(400_000) % 10
    stop = threading.Event()

    def overwrite():
        while not stop.is_set():
            labels[::3] = written
            labels[::3] = 0

    writer = threading.Thread(target=overwrite)
    writer.start()
    try:
        for _ in range(15):
            try:
                index = tfs.ClusterIndex(labels, num_threads=2)
            except ValueError as error:
                assert "changed while" in str(error)  # noqa: PT017
            else:
                positions = np.concatenate([index[key] for key in index])
                assert np.array_equal(np.sort(positions), np.arange(len(labels)))
    finally:
        stop.set()
        writer.join()


def test_impossible_allocations_raise():
    for count in (2**50, 2**62, 2**64 - 1):
        with pytest.raises(MemoryError):
            _native.normals(count, 0)
    with pytest.raises(MemoryError):
        tfs.partition.iid(2**55, 2)


def test_block_iterator_counts_skips_empty_blocks_and_is_collected():
    counter = ints(0)
    given = [(ints(), None), (ints(4, 2**62), None), (ints(), ints()), (ints(1), ints(9, 5))]
    iterator = _native.BlockIterator(iter(given), counter)
    assert (next(iterator), counter[0]) == (4, 1)
    assert (list(iterator), list(iterator), counter[0]) == ([2**62, 5], [], 3)

    def blocks(cycle):
        yield ints(len(cycle)), None

    cycle = []
    source = blocks(cycle)
    cycle.append(_native.BlockIterator(source, counter))
    alive = weakref.ref(source)
    del cycle, source
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "block",
    [
        None,
        ints(1),
        ([1], None),
        (np.ones(2), None),
        (ints(1, 2, 3)[::2], None),
        (ints(-1), ints(1)),
    ],
)
def test_block_iterator_refuses_other_blocks(block):
    with pytest.raises((TypeError, IndexError)):
        next(_native.BlockIterator(iter([block]), ints(0)))


# Under AddressSanitizer a failed `new` aborts, where it would otherwise throw.
HUGE_COUNT = 99_999 if "libasan" in os.environ.get("LD_PRELOAD", "") else 2**62
CODES = np.array([0, 1, 1, 0], dtype=np.uint8)
RECORDS = np.array([4, *[0] * 7, 1, 2, 3, 4, 1, *[0] * 7, 5], dtype=np.uint8)
FIELDS = np.array([*[0] * 7, 2, 1, 2, *[0] * 7, 1, 3], dtype=np.uint8)
PACKED = np.array([0, 0, 0, 3, 0b00_01_10_00, 1, 2, 0, 3, 0, 0, 0], dtype=np.uint8)
VALID_CALLS = {
    "positions": (1, 2, 5, 4),
    "mindspore_order": (5, 1),
    "group_dense": (ints(3, 1, 3), 2),
    "encode_dense": (ints(3, 1, 3), 2),
    "number_rows": (np.ones((3, 9), dtype=np.uint8), 2),
    "gather": (ints(7, 8), ints(1, 0, 1), 2),
    "tally": (CODES, ints(0, 1, 4), 2, 2),
    "route": (
        *(ints(5, 6, 7, 8), CODES, ints(0, 3, 4), 2),
        *(ints(1, 1, 3), ints(0, 1, 1), ints(0, 2), False, 1, 4, 2),
    ),
    "uniforms": (3, 1),
    "normals": (3, 1),
    "dirichlet_weights": (3, 0.5, 1),
    "apportion": (5, np.ones(3), 1),
    "dirichlet_owners": (ints(0, 2, 5), 3, np.array([0.5, 1, 2]), True, 1, 2),
    "shuffle_groups": (ints(1, 2, 3), ints(0, 1, 3), 1, 2),
    "draw_from_mixes": (ints(0, 1, 3), ints(0, 2, 3), ints(0, 1, 0), np.array([0.5, 2]), 1),
    "swap_classes": (ints(0, 1, 1, 2), 2, 3, 1),
    "permute_places": (ints(5, 6, 7), ints(2, 0), ints(1, 0)),
    "copy_rows_of_two": (*[RECORDS.reshape(3, 7)] * 2, ints(5, 0), np.zeros(14, dtype=np.uint8)),
    "draw_subsets": (ints(0, 2, 5), ints(0, 1, 3), 1),
    "pack_by_size": (ints(3, 1, 2), 2),
    "take_rows": (np.ones((3, 40)), ints(2, -3)),
    "take_row": (np.ones((3, 40)), -3),
    "count_rows": (ints(0, 0, 0), ints(2, -3, 2)),
    "take_batches": (np.ones((3, 40)), ints(2, -3, 1), ints(0, 1, 3), 2),
    "take_from_tables": (np.ones((3, 40)), ints(0, 0), ints(2, -3)),
    "take_texts": (ints(0, 2, 9), RECORDS, ints(1, -1, 0), ints(0, 0), ints(2, -2), False),
    "take_lists": (ints(0, 2, 8), RECORDS, None, ints(0, 0), ints(1, -2), np.dtype("i2")),
    "locate_rows": (ints(0, 2, 2, 5), ints(4, -5, 2)),
    "find_row_groups": (np.frombuffer(b"\x15\x02\x39\x2c\x18\x01a\x00\x19\x11\x01\x00", np.uint8),),
    "take_ints": ([5, 2**70, None, 7], ints(0, -1)),
    "copy_rows": (RECORDS.reshape(3, 7), ints(2, 0), np.zeros(14, dtype=np.uint8)),
    "find_records": (RECORDS, 0, len(RECORDS), 2),
    "find_fields": (FIELDS, ints(0, len(FIELDS)).reshape(1, 2), 2),
    "read_plain": (RECORDS, ints(8, 12).reshape(1, 2), 4),
    "read_packed": (PACKED, ints(0, len(PACKED)).reshape(1, 2), 8),
    "Permutation": (5_000, 1),
    "BalancedDraw": (ints(0, 1, 3), ints(0, 2, 5), ints(0, 1), 1),
    "WeightedDraw": (np.arange(11.0), 9, 1),
    "count_padded": (ints(3, 2, 1), ints(0, 1, 3, 9), 7),
    "pack_padded": (ints(3, 2, 1), ints(0, 1, 3, 9), 7, 4),
    "pack_evenly": (ints(3, 2, 1), ints(0, 1, 3, 9), 7, 2),
    "pack_tightly": (ints(3, 2, 1), ints(0, 1, 3, 9), 7),
}


def test_every_kernel_has_a_valid_call():
    public = {name for name in dir(_native) if not name.startswith("_")}
    # A damaged file descriptor would name one of the test runner's own files.
    on_files = {"MemoryMap", "write_pieces"}
    others = {"BlockIterator", "best_simd_level", "set_simd_level"}
    # tests/images/test_kernels.py has those for images.
    others |= {"Adjustment", "Border", "Chain", "Draws", "Filter", "ItemWatch", "NotNativeError"}
    others |= {"Padding", "Resampling", "Sampling", "SeededDraws", "Step", "TorchDraws"}
    others |= {"Jpeg", "SharedTable"}
    assert public - on_files - others == set(VALID_CALLS)


def test_pieces_are_written_only_within_their_data(tmp_path):
    data = np.frombuffer(b"abcde", np.uint8)
    with (tmp_path / "file").open("wb") as file:
        _native.write_pieces(file.fileno(), data, ints(0, 2, 2, 5), ints(3, 9, 0))
        for pieces, offsets in (
            (ints(0, 6), ints(0)),
            (ints(0, 9, 5), ints(0, 0)),
            (ints(0, 5), ints()),
        ):
            with pytest.raises(ValueError, match="offset"):
                _native.write_pieces(file.fileno(), data, pieces, offsets)
        with pytest.raises(OSError, match="Invalid argument"):
            _native.write_pieces(file.fileno(), data, ints(0, 5), ints(-1))
    assert (tmp_path / "file").read_bytes() == b"cdeab"


def damaged(argument, rng):
    if not isinstance(argument, np.ndarray):
        return [0, 1, 2, 7, -1, HUGE_COUNT, float("nan"), None][rng.integers(8)]
    choice = rng.integers(8)
    if choice < 4:
        array = argument.copy()
        values = ints(-1, 0, 1, 2, 3, 9, 2**62).astype(array.dtype)
        array.flat[rng.integers(array.size)] = rng.choice(values)
        return array
    return [argument[:-1], argument[:0], argument[::-1], argument.astype(np.float32)][choice - 4]


@pytest.mark.parametrize("name", VALID_CALLS)
def test_damaged_arguments_raise_or_return(name):
    def call(arguments):
        copies = [
            a.copy() if isinstance(a, np.ndarray) and a.base is None else a for a in arguments
        ]
        if name in ("take_row", "take_rows"):
            return getattr(_native, name)((copies[0],), copies[1], np.sum)
        if name in ("take_texts", "take_lists"):
            copies[:3] = [(tuple(copies[:3]),)]
        if name in ("take_batches", "take_from_tables"):
            copies[0] = (copies[0],)
        result = getattr(_native, name)(*copies)
        return result.apply(ints(0, 4)) if hasattr(result, "apply") else result

    call(VALID_CALLS[name])
    rng, survived = np.random.default_rng(0), 0
    for _ in range(300):
        arguments = list(VALID_CALLS[name])
        for at in set(rng.integers(len(arguments), size=2).tolist()):
            arguments[at] = damaged(arguments[at], rng)
        with contextlib.suppress(ValueError, TypeError, IndexError, MemoryError):
            call(arguments)
            survived += 1
    assert survived < 300
