"""How the cache writes a sample: a header, a pickle of all but its image, and the image."""

import io
import pickle
import struct
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.datasets._arrays.tree import with_item
from torchfedshard.images._deferred import KeptImage
from torchfedshard.images._forms import ImageForm

_NO_IMAGE, _PIL, _ARRAY, _TENSOR = range(4)


class SiloReads(IntEnum):
    """Which rows of a silo's dataset were read to make a sample."""

    NONE = 0
    PUBLIC = 1
    PRIVATE = 2


class EntryHeader(NamedTuple):
    """The start of an entry. For a batch, each field is an array."""

    silo_reads: Any
    kind: Any
    """Whether the image is a PIL image, an array or a tensor, or lies within the pickle."""
    channel_axis: Any
    """The number of channels, or 0 if the image has no axis for them."""
    height: Any
    width: Any
    rest_bytes: Any
    """The length of the pickle with the rest of the sample."""
    info_bytes: Any
    """The length of the pickle with a PIL image's ``info``."""

    def form(self) -> ImageForm:
        if self.kind == _PIL:
            return ImageForm.pil("RGB" if self.channel_axis else "L")
        channel_axis = (int(self.channel_axis),) if self.channel_axis else ()
        if self.kind == _ARRAY:
            return ImageForm(np.ndarray, np.dtype(np.uint8), channel_axis)
        return ImageForm(torch.Tensor, torch.uint8, channel_axis)


_HEADER = struct.Struct(f"={len(EntryHeader._fields)}q")


def encoded(sample: Any, key: object, silo_reads: SiloReads) -> bytes:
    """Return a sample's entry. Its image is at ``key``, or is the sample if ``key`` is ``None``."""
    image = sample if key is None else sample[key]
    if (kind := _kind_of(image)) == _NO_IMAGE:
        rest = _pickled((key, sample))
        return _HEADER.pack(silo_reads, kind, 0, 0, 0, len(rest), 0) + rest
    form = ImageForm.of(image)
    # Pillow separates its channels much sooner than NumPy would.
    planes = np.stack(image.split()) if kind == _PIL else form.planes(image)
    channel_axis = form.channels if form.channel_axis or form.dtype == "RGB" else 0
    rest = _pickled((key, 0 if key is None else with_item(sample, key, 0)))
    info = _pickled(image.info) if kind == _PIL and image.info else b""
    header = _HEADER.pack(silo_reads, kind, channel_axis, *planes.shape[1:], len(rest), len(info))
    return b"".join([header, rest, info, planes.tobytes()])


def header_at(memory: Array, offset: int) -> EntryHeader:
    return EntryHeader(*_HEADER.unpack_from(memory.data, offset))


def decoded(memory: Array, offset: int, header: EntryHeader) -> object:
    """Return a copy of the sample. An image of bytes is in it as a ``KeptImage``."""
    info_at = offset + _HEADER.size + header.rest_bytes
    key, sample = pickle.loads(memory.data[offset + _HEADER.size : info_at])
    if header.kind == _NO_IMAGE:
        return sample
    planes_at = info_at + header.info_bytes
    info = pickle.loads(memory.data[info_at:planes_at]) if header.info_bytes else {}
    shape = header.channel_axis or 1, header.height, header.width
    image = KeptImage(header.form(), np.ndarray(shape, np.uint8, memory, planes_at), info)
    return image if key is None else with_item(sample, key, image)


def has_image(header: EntryHeader) -> bool:
    return bool(header.kind != _NO_IMAGE)


class KeptBatch(NamedTuple):
    """Entries whose images have one form."""

    keys_and_rests: list[tuple[Any, object]]
    """For each sample, where its image belongs, and the sample with 0 there."""
    images: tuple[Array, IntArray]
    """The cache's bytes, and the offset, channels, height and width of each image in them."""
    silo_reads: int


def decoded_batch(memory: Array, offsets: IntArray, model: EntryHeader) -> KeptBatch | None:
    """Return these entries, or ``None`` if the form of an image is not that of ``model``."""
    words = memory.view(np.int64)[offsets[:, None] // 8 + np.arange(len(EntryHeader._fields))]
    headers = EntryHeader(*words.T)
    if ((headers.kind != model.kind) | (headers.channel_axis != model.channel_axis)).any():
        return None
    starts = offsets + _HEADER.size
    ends, data = starts + headers.rest_bytes, memory.data
    rests = [pickle.loads(data[a:b]) for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
    channels = np.maximum(headers.channel_axis, 1)
    images = np.stack([ends + headers.info_bytes, channels, headers.height, headers.width], axis=1)
    return KeptBatch(rests, (memory, images), int(headers.silo_reads.max()))


def _kind_of(image: Any) -> int:
    """Return how to keep an image. It becomes planes only if it can be made again from those with
    the same class and strides."""
    form = ImageForm.of(image)
    if not (form.is_native and form.has_bytes):
        return _NO_IMAGE
    if form.is_pil:
        return _PIL if image.width and image.height else _NO_IMAGE
    if form.kind is np.ndarray and image.flags.c_contiguous and image.size:
        return _ARRAY
    if form.kind is torch.Tensor and image.is_contiguous() and image.numel():
        return _TENSOR
    return _NO_IMAGE


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Write a tensor's own elements. torch would write all of the storage that it views."""
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return NotImplemented
        if type(value) is not torch.Tensor or not value.is_cpu or value.requires_grad:
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
        # Its axes keep their order in memory, which can decide the last bits of later steps.
        order = sorted(range(value.ndim), key=value.stride, reverse=True)
        dense = value.permute(order).resolve_conj().contiguous()
        content = bytearray(dense.reshape(-1).view(torch.uint8).numpy())
        return _tensor, (content, value.dtype, dense.shape[:], np.argsort(order).tolist())


def _tensor(content: bytearray, dtype: torch.dtype, shape: Any, order: list[int]) -> torch.Tensor:
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.view(shape).permute(order)


def _pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()
