"""Works out the type of each column from the values that a scan of JSON files has met."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from torchfedshard._formats.files.columns import (
    LARGEST_EXACT_INTEGER,
    ColumnType,
    Numbers,
    Objects,
    Struct,
    inexact_error,
)
from torchfedshard._formats.files.limits import MAX_FIELDS

_KINDS = {
    type(None): "null",
    bool: "bool",
    int: "int",
    float: "float",
    str: "text",
    list: "list",
    dict: "dict",
}
_DTYPES = [({"bool"}, np.bool_), ({"int"}, np.int64), ({"int", "float"}, np.float64)]


@dataclass
class Seen:
    """What has been seen at one place in the rows, such as a key or the items of its lists.

    ``notes`` may hold "huge" for an integer beyond int64, "inexact" for one that float64 cannot
    hold, "jagged" for a list of lists that differ in length, and "wide" for too many keys.
    """

    kinds: set[str] = field(default_factory=set)
    notes: dict[str, str] = field(default_factory=dict)
    """Each with the name of a file for which it holds."""
    count: int = 0
    num_dicts: int = 0
    fields: dict[str, "Seen"] = field(default_factory=dict)
    items: "Seen | None" = None

    def add(self, values: list[Any], *, is_row: bool = False, in_list: bool = False) -> None:
        classes = set(map(type, values))
        self.kinds.update(_KINDS[each] for each in classes)
        self.count += len(values)

        def only(wanted: type) -> list[Any]:
            return values if len(classes) == 1 else [it for it in values if type(it) is wanted]

        if int in classes:
            self._note_large(only(int))
        if list in classes:
            self.items = self.items or Seen()
            self.items.add(list(chain.from_iterable(lists := only(list))), in_list=True)
            if not in_list and "list" in self.items.kinds and any(map(_is_jagged, lists)):
                self.notes["jagged"] = ""
        if dict in classes and not in_list:  # Objects in a list stay as they are.
            self.num_dicts += len(dicts := only(dict))
            by_key = defaultdict(list)
            for each in dicts:
                for key, value in each.items():
                    by_key[key].append(value)
            for key, column in by_key.items():
                self.fields.setdefault(key, Seen()).add(column)
            self._limit_fields(is_row)

    def merge(self, other: "Seen", *, is_row: bool = False) -> None:
        self.kinds |= other.kinds
        self.notes = other.notes | self.notes
        self.count += other.count
        self.num_dicts += other.num_dicts
        if other.items is not None:
            self.items = self.items or Seen()
            self.items.merge(other.items)
        for key, seen in other.fields.items():
            self.fields.setdefault(key, Seen()).merge(seen)
        self._limit_fields(is_row)

    def fill(self, key: str, value: object, file_name: str) -> None:
        """Count ``value`` for each object that lacks ``key``."""
        seen = self.fields.setdefault(key, Seen())
        if seen.count < self.num_dicts:
            seen.add([value])
            seen.count = self.num_dicts
            seen.notes = dict.fromkeys(seen.notes, file_name)

    def to_json(self) -> dict[str, Any]:
        return {
            "kinds": sorted(self.kinds),
            "notes": sorted(self.notes),
            "count": self.count,
            "num_dicts": self.num_dicts,
            "fields": {key: seen.to_json() for key, seen in self.fields.items()},
            "items": self.items and self.items.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], file_name: str) -> "Seen":
        return cls(
            kinds=set(stored["kinds"]),
            notes=dict.fromkeys(stored["notes"], file_name),
            count=stored["count"],
            num_dicts=stored["num_dicts"],
            fields={key: cls.from_json(it, file_name) for key, it in stored["fields"].items()},
            items=stored["items"] and cls.from_json(stored["items"], file_name),
        )

    def struct_type(self, keys: list[str], path: tuple[str, ...], optional: bool = False) -> Struct:
        types = {}
        for key in keys:
            seen = self.fields[key]
            is_missing = "null" in seen.kinds or seen.count < self.num_dicts
            types[key] = seen._column_type((*path, key), is_missing)
        return Struct(types, optional)

    def _column_type(self, path: tuple[str, ...], optional: bool) -> ColumnType:
        kinds = self.kinds - {"null"}
        if kinds == {"dict"} and "wide" not in self.notes:
            return self.struct_type(list(self.fields), path, optional)
        if (numbers := self._numbers_type(path, optional)) is not None:
            return numbers
        return Objects(frozenset(each for each, kind in _KINDS.items() if kind in kinds - {"text"}))

    def _numbers_type(self, path: tuple[str, ...], optional: bool) -> Numbers | None:
        inner, ndim = self, 0
        while inner.kinds - {"null"} == {"list"} and inner.items is not None:
            if ndim > 0 and "null" in inner.kinds:
                return None
            inner, ndim = inner.items, ndim + 1
        kinds = inner.kinds - {"null"}
        dtype = next((dtype for allowed, dtype in _DTYPES if kinds and kinds <= allowed), None)
        if dtype is None or "jagged" in self.notes:
            return None
        if dtype is np.float64:
            if "inexact" in inner.notes:
                raise inexact_error(path, inner.notes["inexact"])
            return Numbers(np.dtype(dtype), ndim, optional and ndim > 0)
        if "huge" in inner.notes or (ndim > 0 and "null" in inner.kinds):
            return None
        return Numbers(np.dtype(dtype), ndim, optional)

    def _note_large(self, integers: list[int]) -> None:
        low, high = min(integers), max(integers)
        if low < -(2**63) or high >= 2**63:
            self.notes["huge"] = ""
        if max(-low, high) > LARGEST_EXACT_INTEGER and not all(map(_fits_a_float, integers)):
            self.notes["inexact"] = ""

    def _limit_fields(self, is_row: bool) -> None:
        if not is_row and (len(self.fields) > MAX_FIELDS or "wide" in self.notes):
            self.notes["wide"], self.fields = "", {}


def _fits_a_float(integer: int) -> bool:
    return integer.bit_length() < 1024 and float(integer) == integer


def _is_jagged(items: list[Any]) -> bool:
    """Return whether the lists at some depth within ``items`` differ in length."""
    while lists := [item for item in items if type(item) is list]:
        if len(set(map(len, lists))) > 1:
            return True
        items = list(chain.from_iterable(lists))
    return False
