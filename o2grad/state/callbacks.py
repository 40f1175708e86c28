"""Undoing what a call of the user's code does to its own state, such as a hook's log or counter."""

import inspect
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from o2grad.state.containers import find, is_ours
from o2grad.state.rng import RandomState
from o2grad.state.snapshot import Snapshot

# How many containers or objects deep a function's state is kept.
_DEPTH = 3
# A longer container is kept, but not searched.
_LONGEST = 256


class CallbackState(TorchFunctionMode):
    """Keeps what some `callbacks` can reach, and has `undo` put it back when that closes.

    That is their variables and their own objects, with the attributes, containers and generators
    in those. Tensors may be large, so one is copied only when it is written to within this mode.
    """

    def __init__(self, callbacks: Iterable[Any], undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._seen: dict[int, tuple[Any, int]] = {}
        for callback in callbacks:
            self._keep(callback, _DEPTH + 1)
        undo.callback(RandomState.of([], [value for value, _ in self._seen.values()]).restore)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        for tensor in find(Tensor, (args[:1] if is_in_place else (), kwargs.get("out"))):
            (before := Snapshot()).add_tensors([tensor.detach()])
            self._undo.callback(before.restore)
        return func(*args, **kwargs)

    def _keep(self, value: Any, depth: int) -> None:
        if depth <= self._seen.get(id(value), (None, 0))[1]:
            return
        self._seen[id(value)] = value, depth
        inside: Iterable[Any] = ()
        if isinstance(value, FunctionType):
            inside = self._keep_variables(value)
        elif inspect.ismethod(value):
            inside = value.__self__, value.__func__
        elif isinstance(value, partial):
            inside = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, list | deque | set | dict | tuple):
            if not isinstance(value, tuple):
                self._undo.callback(_refill, value, _entries(value))
            if len(value) <= _LONGEST:
                inside = value.values() if isinstance(value, dict) else value
        elif _has_plain_state(value):
            self._keep(vars(value), depth)
            self._keep(inspect.getattr_static(type(value), "__call__", None), depth - 1)
        for each in list(inside):
            self._keep(each, depth - 1)

    def _keep_variables(self, function: FunctionType) -> list[Any]:
        """Keep the variables that the function shares with other code, and return their values."""
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                values.append(cell.cell_contents)
                self._undo.callback(setattr, cell, "cell_contents", values[-1])
        shared = function.__globals__
        for name in shared.keys() & function.__code__.co_names:
            values.append(shared[name])
            self._undo.callback(shared.__setitem__, name, values[-1])
        return values


def _has_plain_state(value: Any) -> bool:
    """Whether to keep an object's attributes. Python's own queues and files serve other threads."""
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
