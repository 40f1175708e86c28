"""Finding what a function of the user's can reach, and keeping the variables among that."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from o2grad.state.containers import is_ours

# A longer container holds data, and is not searched.
_LONGEST = 256


def reached_from(
    roots: Iterable[Any], depth: int, enters: Callable[[Any], bool] = lambda _: True
) -> list[Any]:
    """The `roots`, and all that lies at most `depth` references behind them.

    A reference is a function's variable, an object's attribute or method, or a container's item.
    Only those of the values for which `enters` is true are followed.
    """
    found = latest = {id(root): root for root in roots}
    for _ in range(depth):
        behind = (each for value in latest.values() if enters(value) for each in _references(value))
        latest = {id(value): value for value in behind if id(value) not in found}
        found = found | latest
    return list(found.values())


def is_function(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType | partial)


def is_installed(value: Any) -> bool:
    """Whether a function, a class or an object's class comes from an installed package."""
    owner = value if isinstance(value, FunctionType | type) else type(value)
    path = getattr(sys.modules.get(owner.__module__), "__file__", None) or ""
    return "site-packages" in path or "dist-packages" in path


class Variables:
    """Which objects some `holders` hold now: as a function's variables, as attributes or as items.

    `restore` puts those objects back. It undoes no write to a tensor.
    """

    def __init__(self, holders: Iterable[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        for holder in holders:
            if isinstance(holder, FunctionType):
                for cell, value in _cells(holder):
                    self._undo.append(partial(setattr, cell, "cell_contents", value))
                self._undo.append(partial(holder.__globals__.update, _globals(holder)))
            elif isinstance(holder, list | deque | set | dict):
                self._undo.append(partial(_refill, holder, _entries(holder)))
            elif _has_plain_state(holder):
                self._undo.append(partial(_refill, vars(holder), _entries(vars(holder))))

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        if str(value.__module__).startswith("o2grad."):
            return ()
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return *defaults, *(held for _, held in _cells(value)), *_globals(value).values()
    if isinstance(value, list | deque | set | dict | tuple):
        items = dict.values(value) if isinstance(value, dict) else value
        return list(items) if len(items) <= _LONGEST else ()
    if not _has_plain_state(value):
        return ()
    classes = [kind for kind in type(value).__mro__ if not is_installed(kind)]
    methods = [own for kind in classes for own in vars(kind).values() if is_function(own)]
    return *vars(value).values(), *methods, inspect.getattr_static(type(value), "__call__", None)


def _cells(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    """The cells of the function's closure, with their values."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell, cell.cell_contents


def _globals(function: FunctionType) -> dict[str, Any]:
    """The global variables that the function names, also in its inner functions."""
    codes, shared = [function.__code__], function.__globals__
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return {name: shared[name] for code in codes for name in code.co_names if name in shared}


def _has_plain_state(value: Any) -> bool:
    """Whether to look at an object's attributes. Python's queues and files serve other threads."""
    if isinstance(value, type | ModuleType | Tensor) or is_ours(value):
        return False
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    return isinstance(value, SimpleNamespace) or (has_attributes and not is_pythons)


def _entries(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    if [*map(id, _entries(container))] == [*map(id, before)]:
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before[: (half := len(before) // 2)], before[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(before)
