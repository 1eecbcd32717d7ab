"""Feeds mutated files to a reader, under caps on memory and CPU time.

Usage: fuzz_files.py partition|idx|labels FOLDER ROUNDS. Anything but a result or a ValueError
that names the file ends the process, and leaves the file that caused it in FOLDER.
"""

import gzip
import io
import json
import random
import resource
import sys
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

from torchfedshard import Partition, read_labels
from torchfedshard._formats.idx import read_idx

SPARE_BYTES, CPU_SECONDS = 256 * 2**20, 60
PIECES = [b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x7f\xff\xff\xff", b"\0\0\0\0", b"9" * 12, b"-1"]
PIECES += [bytes([byte]) for byte in b"\"',;\t\n\r ()[]{}#\x01\x08"]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, piece = rng.randrange(len(data) + 1), rng.choice([*PIECES, rng.randbytes(1)])
        action = rng.randrange(8)
        if action == 0:
            del data[at : at + rng.choice([1, 4, len(data)])]
        else:
            data[at : at + (len(piece) if action > 2 else 0)] = piece
    return bytes(data)


def fuzz_partition(path, rng):
    original = Partition.from_indices([[5, 1, 3], [], [0, 2, 4, 6]])
    original.save(path)
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    while True:
        if rng.random() < 0.5:
            path.write_bytes(mutated(whole, rng))
        else:  # With a valid CRC, so that the mutation reaches the array's own header.
            victim = rng.choice(list(members))
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, mutated(data, rng) if name == victim else data)
        yield lambda: check(Partition.load(path) == original)


def fuzz_idx(path, rng):
    seeds = [
        b"\0\0\x08\x01\0\0\0\x03abc",
        b"\0\0\x0c\x02\0\0\0\x02\0\0\0\x01" + bytes(8),
        b"\0\0\x0e\x03" + b"\0\0\0\x01" * 3 + bytes(8),
    ]
    while True:
        seed = rng.choice(seeds)
        changed = mutated(seed, rng)
        packed = mutated(gzip.compress(seed, mtime=0), rng)
        path.write_bytes(rng.choice([changed, gzip.compress(changed), packed]))
        yield lambda: check(read_idx(path).nbytes < 200)


def fuzz_labels(path, rng):
    npy = io.BytesIO()
    np.save(npy, np.arange(6).reshape(3, 2))
    leaf = {"users": ["a"], "num_samples": [2], "user_data": {"a": {"x": [0, 0], "y": [1.0, 2]}}}
    table = 'Title\n\nid,label\n1,"a, b"\n2,c\n3,c\n'
    seeds = [npy.getvalue(), json.dumps(leaf).encode(), table.encode(), table.encode("utf-16")]
    seeds += [b"a/1.jpg 0\na/2 b.jpg 1\n", b"x\ty\n1\t2.5\n3\t4\n", b"1\n2\n1\n"]
    while True:
        path.write_bytes(mutated(rng.choice(seeds), rng))
        column, header = rng.choice([None, 0, 1, "label"]), rng.choice([None, None, True, False])
        yield lambda c=column, h=header: check(read_labels(path, c, header=h).ndim == 1)


def check(condition):
    assert condition, "the reader accepted the file, with a wrong result"


def main(target, folder, rounds):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    warnings.simplefilter("ignore")
    path = Path(folder) / "mutated"
    fuzzer = {"partition": fuzz_partition, "idx": fuzz_idx, "labels": fuzz_labels}[target]
    cases, outcomes = fuzzer(path, random.Random(0)), Counter()
    for _ in range(int(rounds)):
        read = next(cases)
        try:
            read()
            outcomes["read"] += 1
        except ValueError as error:
            if str(path) not in str(error):  # Then it is no refusal of ours.
                raise
            outcomes["refused"] += 1
        path.unlink()  # Some file systems flush a file that is overwritten.
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
