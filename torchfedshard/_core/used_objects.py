"""Finds the objects that a wrapper's code uses, such as a dataset in a closure."""

import dis
import functools
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torchfedshard._core.wrappers import (
    CONTAINERS,
    FEW_PARTS,
    attributes_of,
    datasets_among,
    is_indexed,
)

_MOST_USED = 1000
"""The search for what code uses ends after this many objects, the nearest first."""
_READING = frozenset(["__getitem__", "__getitems__", "__getattr__", "__call__", "forward"])
_LIBRARIES = sys.stdlib_module_names | {
    "PIL",
    "datasets",
    "numpy",
    "pandas",
    "torch",
    "torchvision",
}
"""Their code is long, and leads to a user's objects only through what it was given."""
_PLAIN = frozenset([type(None), bool, int, float, str, bytes, BuiltinFunctionType])


def used_by(datasets: list[Any], stop: Callable[[Any], bool]) -> list[Any]:
    """Return ``datasets``, and the objects that reading them may use.

    It follows closures, global variables, and the attributes that the code names. So a wrapper is
    not taken to read all else that its trainer or its configuration holds.
    """
    found: dict[int, Any] = {}
    seen: set[tuple[int, frozenset[str]]] = set()
    pending = deque((each, _READING) for each in datasets)
    while pending and len(seen) < len(datasets) + _MOST_USED:
        holder, names = pending.popleft()
        if (id(holder), names) not in seen:
            seen.add((id(holder), names))
            found[id(holder)] = holder
            if not stop(holder):
                parts, names = _used_parts(holder, names)
                pending += [(part, names) for part in parts if type(part) not in _PLAIN]
    return list(found.values())


def _used_parts(holder: Any, names: frozenset[str]) -> tuple[list[Any], frozenset[str]]:
    """Take the attributes that code may ask of ``holder``; return its parts, and theirs."""
    kind = type(holder)
    if kind is FunctionType:
        return _variables_of(holder), _READING.union(_names_in(holder.__code__))
    if kind is MethodType:
        return [holder.__func__, holder.__self__], _used_parts(holder.__func__, names)[1]
    if kind is functools.partial:
        arguments = [*holder.args, *holder.keywords.values()]
        return [holder.func, *arguments], _used_parts(holder.func, names)[1]
    if kind in CONTAINERS:
        items = holder.values() if kind is dict else holder
        return list(items) if len(items) <= FEW_PARTS else [next(iter(items))], names
    if issubclass(kind, ModuleType | type):  # Their functions would lead through whole libraries.
        return list(datasets_among(_named_attributes(holder, names), depth=2)), _READING
    if callable(holder) and _is_library(kind.__module__):  # Such as a Compose, or a Lambda in it.
        return attributes_of(holder), _READING
    while True:  # One method names the next.
        parts = _named_attributes(holder, names)
        methods = [part for part in parts if type(part) is FunctionType and _is_users(part)]
        if (more := names.union(*(_names_in(method.__code__) for method in methods))) == names:
            break
        names = more
    if is_indexed(kind):
        parts += datasets_among(attributes_of(holder), depth=2)
    return parts, names


def _named_attributes(holder: Any, names: frozenset[str]) -> list[Any]:
    spaces: list[Any] = [vars(base) for base in type(holder).__mro__[:-1]]
    with suppress(AttributeError):
        spaces.append(object.__getattribute__(holder, "__dict__"))
    parts = [space[name] for space in spaces for name in sorted(filter(space.__contains__, names))]
    for at, part in enumerate(parts):
        with suppress(AttributeError, TypeError):  # A slot has no value, or is a class's.
            if type(part) is property:
                parts[at] = part.fget
            elif type(part) in (staticmethod, classmethod, MemberDescriptorType):
                parts[at] = part.__get__(holder)
    return parts


def _variables_of(function: FunctionType) -> list[Any]:
    names = _names_in(function.__code__) if _is_users(function) else {}
    values = [function.__globals__.get(name) for name, is_global in names.items() if is_global]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            values.append(cell.cell_contents)
    return [*values, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _is_users(function: FunctionType) -> bool:
    # Not __module__, which a decorator copies from the function that it wraps.
    return not _is_library(function.__globals__.get("__name__"))


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=_MOST_USED)
def _names_in(code: CodeType) -> dict[str, bool]:
    """Return each name that ``code`` uses, with whether it reads a global variable of that name."""
    names = dict.fromkeys(code.co_names, False)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= {name: it or names.get(name, False) for name, it in _names_in(inner).items()}
    steps = dis.get_instructions(code)
    return names | {step.argval: True for step in steps if step.opname == "LOAD_GLOBAL"}
