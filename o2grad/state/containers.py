"""Finding and replacing values in nested containers, such as a model's inputs and outputs.

The containers are tuples, lists, dictionaries, dataclasses, and the types that libraries register
with PyTorch's pytree.
"""

import copy
import dataclasses
import math
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from o2grad import internals

T = TypeVar("T")

_ATOMS = {int, float, bool, str, type(None), Tensor}
_SIZED = (tuple, list, dict, deque)
# A container may hold itself.
_DEPTH = 8


def is_data(value: Any) -> bool:
    """Whether an object is no function or module. Pass it to `find` to enter all such objects."""
    return not callable(value)


def is_ours(value: Any) -> bool:
    """Whether an object is of one of o2grad's own classes."""
    return type(value).__module__.startswith("o2grad.")


def find(
    kind: type[T] | tuple[type[T], ...],
    value: Any,
    *,
    objects: Callable[[Any], bool] | None = None,
    depth: int = _DEPTH,
    longest: float = math.inf,
) -> list[T]:
    """Each instance of `kind` in `value`, in order, at most `depth` containers down.

    It also looks at the attributes of the objects for which `objects` is true, once for each.
    It passes over the containers with more than `longest` items.

    >>> find(str, [1, {"key": ("a", 2)}, "b"])
    ['a', 'b']
    """
    if isinstance(value, kind):
        return [value]
    found: list[T] = []
    _collect(kind, (value,), depth, longest, objects, {}, found)
    return found


def _collect(
    kind: Any,
    values: Iterable[Any],
    depth: int,
    longest: float,
    objects: Callable[[Any], bool] | None,
    entered: dict[int, int],
    found: list[Any],
) -> None:
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif depth and type(value) not in _ATOMS:
            if isinstance(value, _SIZED) and len(value) > longest:
                continue
            items = _items(value)
            if items is None and objects and entered.get(id(value), 0) < depth and objects(value):
                entered[id(value)], items = depth, _attributes(value)
            if items:
                _collect(kind, items, depth - 1, longest, objects, entered, found)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among a model's arguments or results, which may be in a mapping of any class."""
    return find(Tensor, value, objects=_is_mapping)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)


def replace(
    kind: type[T] | tuple[type[T], ...],
    function: Callable[[T], Any],
    value: Any,
    depth: int = _DEPTH,
    *,
    objects: Callable[[Any], bool] | None = None,
    where: Callable[[T], bool] | None = None,
) -> Any:
    """`value` with `function` applied to each instance of `kind`, in the order of `find`.

    The containers that change are copied, and the others are shared. One that cannot be rebuilt
    stays as it is. An object for which `objects` is true counts as a container of its attributes.
    An instance for which `where` is false counts as any other value.

    >>> replace(str, str.upper, [1, {"key": ("a", 2)}])
    [1, {'key': ('A', 2)}]
    """
    if isinstance(value, kind) and (where is None or where(value)):
        return function(value)
    if not depth or type(value) in _ATOMS:
        return value
    if (items := _items(value)) is None and objects and objects(value):
        own = getattr(value, "__dict__", None)
        changed = replace(kind, function, own, depth - 1, objects=objects, where=where)
        if changed is not own:
            vars(value := copy.copy(value)).update(changed)
    if not items:
        return value
    replaced = [
        replace(kind, function, item, depth - 1, objects=objects, where=where) for item in items
    ]
    if all(new is old for new, old in zip(replaced, items, strict=True)):
        return value
    try:
        return _with_items(value, replaced)
    except (TypeError, NotImplementedError):  # A subclass that is read-only, or built another way.
        return value


def alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    """The objects that these weak references still lead to."""
    return [target for reference in references if (target := reference()) is not None]


def _items(value: Any) -> Sequence[Any] | None:
    """What a container holds; `None` for anything else."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return list(value.values())
    if UserDict in type(value).__mro__:
        return list(value.data.values())
    if hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return internals.pytree_items(value)


def _with_items(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(items)
    if isinstance(container, list | dict | UserDict):
        result = copy.copy(container)
        keys = range(len(items)) if isinstance(container, list) else container
        for key, item in zip(keys, items, strict=True):
            result[key] = item
        return result
    if hasattr(type(container), "__dataclass_fields__"):
        result = copy.copy(container)
        for field, item in zip(dataclasses.fields(container), items, strict=True):
            object.__setattr__(result, field.name, item)  # It may be frozen.
        return result
    return internals.pytree_with_items(container, items)


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    slots = (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
    return [*getattr(value, "__dict__", {}).values(), *slots]
