"""Mutates MindRecord files under a cap on memory and time: FOLDER CASES [SEED].

Each must be read, or refused with a ValueError that names a file.
"""

import json
import random
import resource
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from torchfedshard._formats.mindrecord.reader import MindRecordReader

FIXTURES = Path(__file__).parents[1] / "mindrecord"
NUMBERS = [0, 1, -1, 7, 255, 2**15, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
VALUES = [*NUMBERS, 10**30, 1.5, None, True, "", "bytes", "\ud800", "../x", [], {}, [[]], [-1, -1]]


def places_in(value):
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from places_in(value[key])


def with_text(data, text):
    return (len(text).to_bytes(8, "little") + text).ljust(16384, b"\0") + data[16384:]


def change_header(rng, data, header):
    for _ in range(rng.choice([1, 1, 2])):
        places = list(places_in(header))
        (owner, key), (donor, donor_key) = rng.choice(places), rng.choice(places)
        action = rng.randrange(5)
        if action == 0:
            del owner[key]
        elif action == 1 and isinstance(owner[key], int):
            owner[key] += rng.choice([-8, -1, 1, 8])
        elif action == 1 and isinstance(owner[key], list):
            owner[key] = json.loads(json.dumps(owner[key] * rng.choice([2, 9])))
        else:
            value = donor[donor_key] if action == 2 else rng.choice(VALUES)
            owner[key] = json.loads(json.dumps(value))
    return with_text(data, json.dumps(header, separators=(",", ":")).encode())


def change_bytes(rng, data, header):
    used = [
        (header["header_size"] + page["page_id"] * header["page_size"], page["page_size"])
        for page in header["page"]
    ]
    start, size = rng.choice([(0, 8 + int.from_bytes(data[:8], "little")), *used, *used])
    at = start + rng.randrange(rng.choice([min(size, 32), size]))
    number = (rng.choice(NUMBERS) % 2**64).to_bytes(8, rng.choice(["little", "big"]))
    patch = rng.choice([rng.randbytes(1), rng.randbytes(4), number, b"\xdd\x7f\xff\xff\xff"])
    return data[:at] + patch + data[at + len(patch) :]


def mutated(rng, data):
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    draw = rng.random()
    if draw < 0.04:
        return data[: rng.randrange(rng.choice([20, 2000, len(data)]))]
    if draw < 0.05:
        return with_text(data, b'{"a":' + rng.choice([b"[", b"9", b'{"a":']) * 100_000)
    return (change_header if draw < 0.55 else change_bytes)(rng, data, header)


def cap_resources():
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    if sys.platform == "linux":
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, in_use + 2**27))


def main(folder, cases, seed="0"):
    sources = [
        path for path in sorted(FIXTURES.glob("[bc]*/*.mindrecord*")) if "no_" not in path.name
    ]
    originals = {Path(shutil.copy(source, folder)): source.read_bytes() for source in sources}
    rng, outcomes = random.Random(int(seed)), Counter()
    cap_resources()
    for _ in range(int(cases)):
        path = rng.choice(list(originals))
        path.write_bytes(mutated(rng, originals[path]))
        try:
            reader = MindRecordReader(path)
            columns = reader.find_columns(reader.schema, "columns")
            reader.scan(columns)
            batch = reader.read(np.arange(reader.num_rows), columns)
            assert {len(values) for values in batch.values()} == {reader.num_rows}
            assert len(reader.read_column(rng.choice(columns).name)) == reader.num_rows
            outcomes["read"] += 1
        except ValueError as error:
            if folder not in str(error):
                raise
            outcomes["refused"] += 1
        path.write_bytes(originals[path])
    assert "torch" not in sys.modules
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
