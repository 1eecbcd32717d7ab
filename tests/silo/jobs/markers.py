"""Searches all that a rank sends or stores for a marker that must stay."""

import io
import re
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image, ImageOps, PngImagePlugin
from silo_job import Wrapper, pass_on, raises_on
from silo_specimens import image_of
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder

import torchfedshard as tfs
from torchfedshard._distributed.communicator import SideCommunicator
from torchfedshard.silo._digests import digest_of

MARKER = b"SECRET"
WORD = MARKER.decode()


@contextmanager
def recording_traffic():
    """Give all bytes that this rank hands to torch. New buffers start out full of the marker."""
    traffic, empty, side = bytearray(), np.empty, SideCommunicator

    def recorded(collective, source_at=1):
        def call(*arguments, **options):
            traffic.extend(arguments[source_at].cpu().numpy().tobytes())
            return collective(*arguments, **options)

        return call

    def used_memory(*arguments, **options):
        array = empty(*arguments, **options)
        if array.dtype == np.uint8:
            array.reshape(-1).data[:] = (MARKER * (array.size // len(MARKER) + 1))[: array.size]
        return array

    with (
        mock.patch.object(dist, "all_to_all_single", recorded(dist.all_to_all_single)),
        mock.patch.object(dist, "all_gather", recorded(dist.all_gather)),
        mock.patch.object(side, "_start_all_to_all", recorded(side._start_all_to_all, 2)),
        mock.patch.object(side, "_all_gather", recorded(side._all_gather, 2)),
        mock.patch.object(np, "empty", used_memory),
    ):
        yield traffic


def on_marked_memory(dtype, size=4):
    return np.frombuffer(bytearray(MARKER * size * np.dtype(dtype).itemsize), dtype, size)


def values_beside_the_marker():
    """Return values of ones, each with the marker in memory that is no part of it."""
    table = np.ones(4, [("age", "i4"), ("name", "S6"), ("bp", "f8")])
    table["name"] = MARKER
    large = np.tile(table.view(np.uint8), 8000).view(table.dtype)
    aligned = np.dtype([("a", "i1"), ("b", "i8", (2,))], align=True)
    arrays = [on_marked_memory(aligned), on_marked_memory([("x", aligned, (2,)), ("y", aligned)])]
    for array in arrays:
        array[...] = 1
    inner = np.dtype({"names": ["v"], "formats": ["i2"], "offsets": [12], "itemsize": 32})
    titled = on_marked_memory([(("title", "x"), inner)])
    titled["x"]["v"] = 1
    raw = np.frombuffer(bytearray((b"\1" * 8 + MARKER * 4) * 4), np.uint8).reshape(4, 32)
    arrays += [titled, table[["age", "bp"]], table[["bp", "age"]], large[["age", "bp"]]]
    columns = [table["age"], raw[:, :8], torch.from_numpy(raw)[:, :8], torch.from_numpy(raw)[1, :4]]
    return arrays, columns, Image.frombuffer("L", (8, 4), raw.tobytes(), "raw", "L", 32, 1)


def assert_marker_stays(dataset, store, **options):
    with recording_traffic() as traffic:
        result = pass_on(dataset, store=store, chunk_bytes=2**16, **options)
    stored = [path.read_bytes() for path in store.rglob("*.*")]
    assert len(traffic) > 1000
    assert len(stored) > 6
    assert not any(MARKER[:4] in data or MARKER[2:] in data for data in (traffic, *stored))
    return result


def check_only_a_samples_own_bytes_travel(rank, world_size, folder):
    arrays, columns, image = values_beside_the_marker()
    samples = [*arrays, *(array[1] for array in arrays), *(array[::-2] for array in arrays)]
    result = assert_marker_stays([*samples, *columns, image], folder / "encoded")
    for got, wanted in zip(result, samples, strict=False):
        assert got.dtype.names == wanted.dtype.names
        assert all(np.array_equal(got[name], wanted[name]) for name in wanted.dtype.names)
    assert all((np.asarray(result[at]) == 1).all() for at in range(len(samples), len(result)))

    rows = assert_marker_stays(tfs.ArrayDataset(tuple(columns)), folder / "rows")
    assert (folder / "rows/exchanged/column-0.bin").exists()
    assert all((column == 1).all() for sample in rows for column in sample)
    with recording_traffic() as traffic:
        pass_on([MARKER])
    assert MARKER in traffic


def check_the_padding_of_long_doubles(rank, world_size, folder):
    if np.finfo(np.longdouble).nmant != 63:
        return
    for dtype in map(np.dtype, ("g", "G", ">g")):
        values = np.full((4, 3), 1.5, dtype)
        padding = slice(10, None) if dtype.isnative else slice(6)
        values.view(np.uint8).reshape(-1, 16)[:, padding] = list(MARKER)
        result = assert_marker_stays([values, values[0, 0]], folder / f"encoded{dtype.str}")
        assert (result[0] == 1.5).all()


def check_raw_rows_never_have_padding(rank, world_size, folder):
    arrays, _, _ = values_beside_the_marker()
    if np.finfo(np.longdouble).nmant == 63:
        arrays += [np.ones(4, np.longdouble), np.ones(4, np.clongdouble)]
    for array in arrays:
        with pytest.raises(TypeError, match="astype"):
            tfs.ArrayDataset(array)


def check_ids_and_class_names_never_travel(rank, world_size, folder):
    dataset = Wrapper(range(4))
    dataset.class_to_idx = {MARKER.decode(): 0}
    assert_marker_stays(dataset, folder, ids=[f"{MARKER.decode()}{at}" for at in range(4)])
    for options in ({"ids": [1, 2, 3, MARKER.decode()]}, {"approve": lambda _: {}[MARKER]}):
        with recording_traffic() as traffic, pytest.raises((TypeError, ValueError)):
            pass_on(dataset, **options)
        assert MARKER not in traffic


def assert_marker_stays_in_a_reshuffle(dataset, store):
    with (
        recording_traffic() as traffic,
        closing(tfs.ReshuffledDataset(dataset, 1, store=store)) as data,
    ):
        data.set_epoch(1)
        assert (data.origin[:, 0] != dist.get_rank()).any()
        stored = [path.read_bytes() for path in store.glob("*.tmp/*")]
    assert any(stored)
    assert not any(MARKER in each for each in (traffic, *stored))


def check_the_search_sees_a_reshuffle(rank, world_size, folder):
    with recording_traffic() as traffic, closing(tfs.ReshuffledDataset([MARKER] * 8, 1)) as data:
        data.set_epoch(1)
    assert MARKER in traffic


def check_exif_stays_but_for_the_orientation(rank, world_size, folder):
    exif = Image.Exif()
    exif[0x013B], exif[0x0112] = WORD, 6  # The artist, and a quarter turn.
    exif.get_ifd(0x8825)[0x0012] = WORD  # The GPS position's datum.
    (folder / "photos/cat").mkdir(parents=True)
    for number in range(8):
        options = {"exif": exif, "comment": MARKER, "xmp": MARKER, "icc_profile": b"profile"}
        image_of("RGB").save(folder / f"photos/cat/{number}.jpg", **options)
    photos = ImageFolder(folder / "photos")
    assert photos[0][0].info["exif"].count(MARKER) == 2
    image, _ = assert_marker_stays(photos, folder / "store")[0]
    assert (set(image.info), image.info["icc_profile"]) == ({"exif", "icc_profile"}, b"profile")
    assert dict(image.getexif()) == {0x0112: 6}
    upright = ImageOps.exif_transpose(image)
    assert upright.size == (3, 5)
    assert upright.tobytes() == ImageOps.exif_transpose(photos[0][0]).tobytes()
    assert_marker_stays_in_a_reshuffle(photos, folder / "reshuffled")


def check_other_image_metadata_stays(rank, world_size, folder):
    def opened(kind, mode="P", **options):
        image_of(mode).save(file := io.BytesIO(), kind, **options)
        return Image.open(file)

    text = PngImagePlugin.PngInfo()
    for key in ("Author", "gamma"):
        text.add_text(key, WORD)
    images = [opened("PNG", pnginfo=text, transparency=7), opened("GIF", comment=MARKER)]
    images += [opened("TIFF", description=WORD), opened("JPEG", "L", exif=b"Exif\0\0" + MARKER)]
    images.append(tv_tensors.Image(torch.ones(1, 2, 2)))
    images[-1].path = WORD
    result = assert_marker_stays(images, folder)
    assert result[0].info == {"transparency": 7}
    assert result[-1].equal(images[-1])


def with_a_secret_column(transform):
    columns = {"x": np.ones(8), "ssn": np.tile(np.frombuffer(MARKER, np.uint8), (8, 1))}
    return tfs.ArrayDataset(columns | {WORD: np.ones(8)}, batch_transform=transform)


def assert_columns_stay(dataset, folder):
    result = assert_marker_stays(dataset, folder / "store")
    assert repr(list(result)) == repr(list(dataset))
    assert_marker_stays_in_a_reshuffle(dataset, folder / "reshuffled")
    with recording_traffic() as traffic:
        assert len(tfs.exchange_samples(dataset, [0] * 8, pool_size=4).gather_pool()) == 4
    assert MARKER not in traffic


def check_a_dropped_column_stays(rank, world_size, folder):
    assert_columns_stay(with_a_secret_column(lambda batch: {"x": batch["x"]}), folder)


def check_a_masked_column_stays(rank, world_size, folder):
    assert_columns_stay(with_a_secret_column(lambda batch: (batch["x"], batch["ssn"] * 0)), folder)


def check_the_name_of_a_wholly_private_cluster_stays(rank, world_size, folder):
    clusters = np.array(["flu"] * 8 if rank == 0 else ["cold"] * 8 + [WORD] * 3)
    halves, own = np.full((2, 2), 0.5), clusters.tolist()
    everyone = ["flu"] * 8 + ["cold"] * 8 + [WORD] * 3
    shards = tfs.Partition.from_indices([range(8), range(8, 19)])
    planned = tfs.plan_exchange(shards, everyone, private=np.array(everyone) == WORD).apply()
    for number, options in enumerate(({}, {"keys": ["cold", "flu"]}, {"transition": halves})):
        store, private = folder / str(number), clusters == WORD
        with recording_traffic() as traffic:
            first = tfs.exchange_samples(own, clusters, private=private, store=store, **options)
            second = tfs.exchange_samples(first, first.clusters, **options)
        assert MARKER not in traffic
        assert any(MARKER in path.read_bytes() for path in store.rglob("*.*")) == (rank == 1)
        for result in (first, second, tfs.open_store(store, own)):
            assert list(result) == result.clusters.tolist()
            assert (list(result).count(WORD), {"cold", "flu"} <= set(result)) == (3 * rank, True)
        assert "transition" in options or list(first) == [everyone[at] for at in planned[rank]]


def check_nothing_that_travels_depends_on_a_private_name(rank, world_size, folder):
    """So no digest can confirm a guess of it."""

    def traffic_with(name):
        dataset = Wrapper([("scan", 0), ("scan", 0), (name, 1)])
        dataset.class_to_idx = {"flu": 0, name: 1}
        with recording_traffic() as traffic:
            options = {"private": [False, False, True], "ids": [name + end for end in "abc"]}
            tfs.exchange_samples(dataset, ["flu", "flu", name], transition=[[0.5, 0.5]], **options)
            tfs.ReshuffledDataset(dataset, 1, private=options["private"], store=folder).close()
        return re.sub(rb'("token": "|"torchfedshard-)\w{32}', b"random", traffic)

    assert traffic_with("HIV") == traffic_with("another name")
    assert digest_of("flu").encode() in traffic_with("HIV")


def check_a_store_names_only_its_own_clusters(rank, world_size, folder):
    tfs.exchange_samples([rank], [WORD if rank else "flu"], max_moves=0, store=folder)
    assert (WORD in (folder / "exchanged/manifest.json").read_text()) == (rank == 1)


def check_keys_that_differ_stay(rank, world_size, folder):
    with recording_traffic() as traffic, pytest.raises(ValueError, match="keys is"):
        tfs.exchange_samples([0], ["flu"], keys=["flu", WORD][: rank + 1])
    assert MARKER not in traffic


def check_the_text_of_an_error_stays(rank, world_size, folder):
    def read(index):
        if rank == 1:
            raise FileNotFoundError(2, "No such file", f"{WORD}.dcm")

    def reshuffle():
        with closing(tfs.ReshuffledDataset(Wrapper(range(8), read), 1)) as data:
            data.set_epoch(1)

    def offer(dataset):
        return tfs.exchange_samples(dataset, [0] * 4, pool_size=8).gather_pool()

    folder.mkdir(parents=True)
    (folder / WORD).touch()
    for kind, call in (
        (RuntimeError, lambda: pass_on(Wrapper(range(4), read))),
        (RuntimeError, lambda: offer(Wrapper(range(4), read))),
        (RuntimeError, reshuffle),
        (TypeError, lambda: pass_on([{WORD: object()} if rank else {}], store=None)),
        (ValueError, lambda: pass_on([0], store=folder / WORD if rank else None)),
        (OSError, lambda: pass_on([0], store=folder / WORD / "below" if rank else None)),
        (ValueError, lambda: tfs.exchange_samples([0], [WORD if rank else "flu"], keys=["flu"])),
    ):
        with recording_traffic() as traffic, raises_on(1, kind, WORD):
            call()
        assert MARKER not in traffic
