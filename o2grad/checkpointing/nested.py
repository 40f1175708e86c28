"""Finding and replacing values in nested tuples, lists, dictionaries and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def find(kind: type[T], value: Any) -> list[T]:
    if isinstance(value, kind):
        return [value]
    return [found for _, item in _items(value) for found in find(kind, item)]


def replace(kind: type[T], function: Callable[[T], Any], value: Any) -> Any:
    """`value` with `function` applied to each `kind`. Containers that change are copied."""
    if isinstance(value, kind):
        return function(value)
    changes = [
        (key, new)
        for key, item in _items(value)
        if (new := replace(kind, function, item)) is not item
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


_CONTAINERS = (tuple, list)


def _items(value: Any) -> Any:
    if isinstance(value, _CONTAINERS):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return ()
