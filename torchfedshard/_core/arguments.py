"""Checks on arguments. Each error names the argument, its value and what is allowed."""

import math
import operator
import os
import reprlib
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from torchfedshard._core.arrays import MAX_INDEX, FloatArray, to_numpy


def plain_scalar(value: Any) -> Any:
    """Unwrap NumPy scalars and 0-d arrays or tensors."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def as_int(value: object, name: str, *, minimum: int = 0, maximum: int = MAX_INDEX) -> int:
    value = plain_scalar(value)
    if isinstance(value, bool) or hasattr(value, "ndim") or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}")
    return number


def as_client(client: object, num_clients: int) -> int:
    """Return the number of a client, which may be given from the end as in a list."""
    number = as_int(client, "client", minimum=-MAX_INDEX)
    if not -num_clients <= number < num_clients:
        raise IndexError(f"client {number} is not among the {num_clients} clients")
    return number % num_clients


def int_from_environment(variable: str, minimum: int) -> int | None:
    """Return ``None`` if the variable is unset or blank."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) < minimum:
        raise ValueError(f"{variable} must be an integer of at least {minimum}, not {text!r}")
    return int(text)


def as_number(
    value: object, name: str, *, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    value = plain_scalar(value)
    if isinstance(value, bool) or hasattr(value, "ndim") or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {value}")
    return number


def as_positive(value: object, name: str) -> float:
    number = as_number(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be greater than 0, not {value}")
    return number


def as_flag(value: object, name: str) -> bool:
    value = plain_scalar(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def as_choice(value: object, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {reprlib.repr(value)}")
    return str(value)


def as_floats(values: object, name: str, shape: tuple[int, ...], meaning: str) -> FloatArray:
    """Return a float64 copy of ``values``, whose ``shape`` errors explain as ``meaning``."""
    if isinstance(values, list | tuple):
        values = [to_numpy(row) for row in values]
    try:
        array = np.array(to_numpy(values), dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be numbers of shape {shape} ({meaning}), not {reprlib.repr(values)}"
        ) from error
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), not {array.shape}")
    return array


def as_weights(values: object, name: str, shape: tuple[int, ...], meaning: str) -> FloatArray:
    """Like ``as_floats``, for entries that must be finite and not negative."""
    array = as_floats(values, name, shape, meaning)
    invalid = ~(np.isfinite(array) & (array >= 0))
    if invalid.any():
        where = np.unravel_index(invalid.argmax(), shape)
        subscript = "".join(f"[{i}]" for i in where)
        raise ValueError(f"{name}{subscript} is {array[where]}; it must be finite and not negative")
    return array


def check_map_style(dataset: object, *, also_iterable: bool = False) -> None:
    """Raise unless ``dataset`` has a length and can be indexed.

    A loader would iterate an ``IterableDataset`` even then, so only a wrapper may accept one.
    """
    iterable = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
    stands_for_getitem = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not stands_for_getitem or (isinstance(dataset, iterable) and not also_iterable):
        raise TypeError(f"dataset must be a map-style dataset, not {type(dataset).__name__}")


def check_version(version: object, newest: int, what: str) -> int:
    """Return the format version of stored data, or raise if this release cannot read it."""
    number = as_int(version, f"the format version of {what}", minimum=1)
    if number > newest:
        raise ValueError(
            f"{what} has format version {number}, newer than this release's {newest}; upgrade "
            "torchfedshard"
        )
    return number
