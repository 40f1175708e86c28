"""Finding and replacing values in nested tuples, lists, dictionaries and dataclasses."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_SCALARS = {int, float, bool, type(None)}
# A container may hold itself.
_DEPTH = 8


def find(kind: type[T], value: Any, depth: int = _DEPTH) -> list[T]:
    if isinstance(value, kind):
        return [value]
    found = []
    for _, item in _items(value):
        if isinstance(item, kind):
            found.append(item)
        elif depth and type(item) not in _SCALARS:
            found += find(kind, item, depth - 1)
    return found


def replace(kind: type[T], function: Callable[[T], Any], value: Any, depth: int = _DEPTH) -> Any:
    """`value` with `function` applied to each `kind`. Containers that change are copied."""
    if isinstance(value, kind):
        return function(value)
    changes = [
        (key, new)
        for key, item in _items(value)
        if depth
        and type(item) not in _SCALARS
        and (new := replace(kind, function, item, depth - 1)) is not item
    ]
    if not changes:
        return value
    result = list(value) if isinstance(value, tuple) else copy.copy(value)
    for key, new in changes:
        if isinstance(result, list | dict):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return getattr(value, "_make", type(value))(result) if isinstance(value, tuple) else result


def _items(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return ()


def alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [target for reference in references if (target := reference()) is not None]
