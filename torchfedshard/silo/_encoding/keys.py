"""The distinct clusters, in a form that JSON can carry, and their union over the ranks."""

from typing import Any

from torchfedshard._core.arrays import Array
from torchfedshard._core.labels import as_labels


def keys_to_json(keys: Array) -> list[Any]:
    """Return the name of the keys' type, and the keys as a list."""
    values = keys.tolist()
    if values and isinstance(values[0], bytes):
        return ["bytes", [value.decode("latin-1") for value in values]]
    kind = "str" if values and isinstance(values[0], str) else "int"
    return ["bool" if values and keys.dtype.kind == "b" else kind, values]


def keys_from_json(kind: str, values: list[Any]) -> Array:
    if kind == "bytes":
        values = [value.encode("latin-1") for value in values]
    return as_labels(values, "clusters")


def union_of_keys(keys_by_rank: list[list[Any]]) -> Array:
    """Return the sorted distinct clusters of all ranks."""
    kinds = {kind: rank for rank, (kind, values) in enumerate(keys_by_rank) if values}
    if len(kinds) > 1:
        found = " but ".join(f"{kind} on rank {rank}" for kind, rank in kinds.items())
        raise TypeError(f"clusters are {found}; convert them to one type")
    union = {value for _, values in keys_by_rank for value in values}
    return keys_from_json(next(iter(kinds), "int"), sorted(union))
