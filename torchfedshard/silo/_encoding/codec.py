"""Encodes a sample as bytes and decodes it again, without pickle.

An encoded sample is the length of an outline (uint32, little-endian), the outline in JSON, and then
the bytes of its arrays, images and byte strings in the order in which the outline names them. In
the outline ``None``, bools, ints, floats and ASCII strings stand for themselves, and all else is a
list that starts with a tag. Stores hold encoded samples, so a tag never changes its meaning.
"""

import collections
import datetime
import decimal
import functools
import importlib
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchfedshard._core.arrays import Array
from torchfedshard.silo._encoding import images
from torchfedshard.silo._encoding.padding import in_field_order
from torchfedshard.silo._encoding.raw import ArraySpec, Piece, TensorOrArray, as_shape, pieces_of

_MAX_DEPTH = 64
_SCALARS = frozenset({type(None), bool, int, float})
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": collections.OrderedDict}
_BINARY: dict[str, type] = {"bytes": bytes, "bytearray": bytearray}
_FROM_TEXT: dict[str, type] = {"complex": complex, "decimal": decimal.Decimal}
_FROM_ISO: dict[str, Any] = {
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
}
_TAGS = {
    kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _BINARY | _FROM_TEXT | _FROM_ISO).items()
}
_TV_TENSORS = frozenset({"BoundingBoxes", "Image", "KeyPoints", "Mask", "Video"})
_TV_OPTIONS = ("format", "canvas_size", "clamping_mode")


class UnsupportedError(TypeError):
    """A sample holds something that has no encoding. ``path`` says where, as in ``[0]['a']``."""

    path = ""


def encode(sample: object) -> tuple[int, Iterator[Piece]]:
    """Return the encoded sample's size, and its bytes in pieces. Large arrays are not copied."""
    encoder = _Encoder()
    outline = json.dumps(encoder.outline(sample, 0), separators=(",", ":")).encode()
    head = len(outline).to_bytes(4, "little") + outline
    return len(head) + encoder.size, itertools.chain([head], *encoder.payloads)


def decode(encoded: Array) -> object:
    """Return the sample, which shares no memory with ``encoded``, or raise ``ValueError``."""
    decoder = _Decoder(encoded)
    try:
        length = int.from_bytes(decoder.take(4).tobytes(), "little")
        sample = decoder.value(json.loads(decoder.take(length).tobytes()))
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # NumPy, torch and PIL each refuse nonsense in their own way.
        raise ValueError(f"an encoded sample is damaged: {error!r}") from error
    if decoder.position != len(encoded):
        raise ValueError("an encoded sample is damaged: it has extra bytes at its end")
    return sample


class _Encoder:
    def __init__(self) -> None:
        self.payloads: list[Iterable[Piece]] = []
        self.size = 0

    def outline(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind in _SCALARS or (kind is str and value.isascii()):
            return value
        if depth > _MAX_DEPTH:
            raise UnsupportedError(f"nested more than {_MAX_DEPTH} deep")
        tag = _TAGS.get(kind)
        if tag in _SEQUENCES:
            return [tag, *self._items(value, depth)]
        if tag in _MAPPINGS:
            return [tag, *(self._entry(key, item, depth) for key, item in value.items())]
        if tag in _BINARY:
            return [tag, self._add([value], len(value))]
        if tag in _FROM_TEXT or tag in _FROM_ISO:
            return [tag, str(value)]
        if kind is str:
            text = value.encode("utf-8", "surrogatepass")
            return ["text", self._add([text], len(text))]
        if kind is datetime.timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if kind is np.ndarray and value.dtype.kind == "O":
            return ["objects", value.shape, *self._items(value.ravel(), depth)]
        if kind in (torch.Tensor, torch.nn.Parameter, np.ndarray, np.memmap):
            return ["array", *self._array(value)]
        if isinstance(value, np.generic):
            return ["scalar", *self._array(np.asarray(value))]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            names = [kind.__module__, kind.__qualname__, kind._fields]
            return ["named_tuple", *names, *self._items(value, depth)]
        if kind.__module__.startswith("torchvision.tv_tensors") and kind.__name__ in _TV_TENSORS:
            # The only attribute that is not plain is an enum, which is also accepted by name.
            options = {
                name: getattr(each, "name", each)
                for name, each in vars(value).items()
                if name in _TV_OPTIONS
            }
            parts = value.as_subclass(torch.Tensor), options
            return ["tv_tensor", kind.__name__, *self._items(parts, depth)]
        if (pil := sys.modules.get("PIL.Image")) and isinstance(value, pil.Image):
            return ["image", *self._image(value, depth)]
        raise UnsupportedError(f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))

    def _items(self, items: Any, depth: int) -> Iterable[object]:
        if _SCALARS.issuperset(map(type, items)):
            return list(items)
        return [self._child(at, item, depth) for at, item in enumerate(items)]

    def _entry(self, key: object, item: object, depth: int) -> list[object]:
        return [self.outline(key, depth + 1), self._child(key, item, depth)]

    def _child(self, key: object, item: object, depth: int) -> object:
        try:
            return self.outline(item, depth + 1)
        except UnsupportedError as error:
            error.path = f"[{key!r}]{error.path}"
            raise

    def _add(self, pieces: Iterable[Piece], size: int) -> int:
        self.payloads.append(pieces)
        self.size += size
        return size

    def _array(self, array: object) -> list[object]:
        array = in_field_order(array)
        try:
            spec = ArraySpec.of(array)
        except TypeError as error:
            raise UnsupportedError(str(error)) from None
        self._add(pieces_of(array), spec.nbytes)
        return spec.to_json()

    def _image(self, image: Any, depth: int) -> list[object]:
        image.load()  # Reading a file's pixels can change its mode, palette and info.
        self._add(images.pixels_of(image), images.pixel_bytes(image.mode, *image.size))
        extras = images.palette_of(image), images.display_info(image)
        return [image.mode, image.size, *self._items(extras, depth)]


class _Decoder:
    """Decodes a sample.

    It checks that a value's bytes are there before it allocates the value, so a damaged size cannot
    exhaust the memory.
    """

    def __init__(self, encoded: Array) -> None:
        self._encoded = encoded
        self.position = 0

    def take(self, size: int) -> Array:
        if not 0 <= size <= len(self._encoded) - self.position:
            raise ValueError("it ends too soon")
        self.position += size
        return self._encoded[self.position - size : self.position]

    def value(self, outline: Any) -> Any:
        if type(outline) in _SCALARS or type(outline) is str:
            return outline
        match outline:
            case ["array", dtype, shape]:
                return self._array(dtype, shape)
            case [tag, *items] if tag in _SEQUENCES:
                return _SEQUENCES[tag](self._values(items))
            case [tag, *entries] if tag in _MAPPINGS:
                return _MAPPINGS[tag]((self.value(key), self.value(item)) for key, item in entries)
            case [tag, size] if tag in _BINARY:
                return _BINARY[tag](self.take(size).data)
            case [tag, str(text)] if tag in _FROM_TEXT:
                return _FROM_TEXT[tag](text)
            case [tag, str(text)] if tag in _FROM_ISO:
                return _FROM_ISO[tag].fromisoformat(text)
            case ["text", size]:
                return str(self.take(size).data, "utf-8", "surrogatepass")
            case ["timedelta", days, seconds, microseconds]:
                return datetime.timedelta(days, seconds, microseconds)
            case ["scalar", dtype, []]:
                return self._array(dtype, [])[()]
            case ["objects", shape, *items] if math.prod(as_shape(shape)) == len(items):
                return np.fromiter(self._values(items), object, len(items)).reshape(shape)
            case ["named_tuple", module, name, fields, *items] if len(fields) == len(items):
                return tuple.__new__(_named_tuple(module, name, tuple(fields)), self._values(items))
            case ["tv_tensor", name, ["array", dtype, shape], options] if name in _TV_TENSORS:
                kind = getattr(importlib.import_module("torchvision.tv_tensors"), name)
                return kind(self._array(dtype, shape), **self.value(options))
            case ["image", str(mode), size, palette, ["dict", *_] as info]:
                width, height = as_shape(size)
                pixels = self.take(images.pixel_bytes(mode, width, height))
                palette, info = self._values([palette, info])
                return images.image_from(mode, (width, height), pixels, palette, info)
        raise ValueError("its outline has an entry of no known kind")

    def _values(self, items: list[object]) -> list[Any]:
        return items if _SCALARS.issuperset(map(type, items)) else list(map(self.value, items))

    def _array(self, dtype: object, shape: list[int]) -> TensorOrArray:
        spec = ArraySpec.from_json(dtype, shape)
        return spec.holding(self.take(spec.nbytes).copy())


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """Return the sender's class if it is imported here, else a new class with its fields.

    No module is imported, since the name comes from another rank.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == fields:
        return found
    return _like_named_tuple(name.rpartition(".")[2], fields)


@functools.lru_cache(maxsize=128)
def _like_named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
