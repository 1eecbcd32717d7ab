"""Feeds damaged samples and stores to their readers, under a cap on memory and processor time.

Usage: fuzz.py ROUNDS SCRATCH_FOLDER. Only a ``ValueError`` may come of it.
"""

import copy
import json
import random
import resource
import shutil
import sys
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from silo_specimens import assert_same, specimens
from silo_stored import STORED, source_of

from torchfedshard.silo import open_store
from torchfedshard.silo._encoding.codec import decode, encode

ODDITIES = [
    *(0, 1, -1, 2, 255, 2**16, 2**31 - 1, 2**40, 2**63 - 1, 2**64, 10**400, 1.5, float("nan")),
    *(None, True, "", "O", "V0", "U0", "T", "U99999999", "(9999,99999)f8", "torch.qint8", "../x"),
    *("array", "objects", "image", "scalar", "named_tuple", "os", "system", "1", "RGBA", "P"),
    *([], {}, [[]], [0, 2**31 - 1], [2**31, 2**31], [2**62, 4, 0], [1] * 99, [["a", "O"]]),
    ["objects", [2**40, 0]],
    ["array", "torch.float32", [2**40, 0]],
]

rng = random.Random(0)
outcomes = Counter()


def with_damaged_bytes(data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice((0, 1, 1, 1, 4, len(data)))] = rng.randbytes(
            rng.choice((0, 1, 1))
        )
    return bytes(data)


def with_odd_node(tree):
    if not isinstance(tree, list | dict) or not tree or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODDITIES))
    tree = copy.copy(tree)
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = with_odd_node(tree[key])
    return tree


def encoded(outline, payload=b""):
    return len(outline).to_bytes(4, "little") + outline + payload


def try_decoding(data):
    try:
        decode(np.frombuffer(data, np.uint8))
        outcomes["samples read"] += 1
    except ValueError:
        outcomes["samples refused"] += 1


def fuzz_samples(rounds):
    samples = [b"".join(map(bytes, encode(value)[1])) for value in specimens().values()]
    for depth in (100, 900, 100_000):
        try_decoding(encoded(b'["list",' * depth + b"0" + b"]" * depth))
    for _ in range(rounds):
        data = rng.choice(samples)
        try_decoding(with_damaged_bytes(data))
        end = 4 + int.from_bytes(data[:4], "little")
        outline = json.dumps(with_odd_node(json.loads(data[4:end]))).encode()
        try_decoding(encoded(outline, rng.choice((data[end:], b""))))


def reseal(folder, content):
    """Make the checksums fit, so that the checks behind them are reached."""
    checksum = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(
        json.dumps(manifest | {"crc32": checksum, "content": content})
    )


def everything_in(result):
    tables = result.clusters, result.origin, result.sizes, result.pool_latency
    tables += result.private, result.sent
    return [*tables, [result[position] for position in result.pool], *result]


def fuzz_store(name, kind, ids, rounds, store):
    source, folder = source_of(kind, 0), store / "exchanged"
    intact = STORED / f"silo-store-{name}"
    shutil.copytree(intact, store)
    wanted = everything_in(open_store(intact, source, ids=ids))
    originals = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    manifest = folder / "manifest.json"
    for _ in range(rounds):
        content = json.loads(originals[manifest])["content"]
        path, is_resealed = rng.choice(list(originals)), rng.random() < 0.7
        if not is_resealed:
            path.write_bytes(with_damaged_bytes(originals[path]))
        elif path == manifest or rng.random() < 0.5:
            reseal(folder, with_odd_node(content))
        else:
            path.write_bytes(data := with_damaged_bytes(originals[path]))
            content["files"][path.stem] = [len(data), zlib.crc32(data)]
            reseal(folder, content)
        try:
            found = everything_in(open_store(store, source, ids=ids))
            outcomes["stores read"] += 1
        except ValueError:
            outcomes["stores refused"] += 1
        else:
            if not is_resealed:
                assert_same(found, wanted)
        for changed in {path, manifest}:
            changed.write_bytes(originals[changed])


def main(rounds, scratch):
    warnings.simplefilter("ignore")
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60 + rounds // 1000,) * 2)
    fuzz_samples(rounds)
    for kind in ("records", "rows"):
        fuzz_store(f"v1-{kind}", kind, None, rounds // 30, scratch / kind)
    fuzz_store("v2", "rows", list("abcd"), rounds // 30, scratch / "v2")
    fuzz_store("v3", "rows", None, rounds // 30, scratch / "v3")
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
