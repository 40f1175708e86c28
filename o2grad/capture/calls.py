"""Following the calls of some modules in one forward pass.

That lets an error name the layer of a node, and gives those modules their repairs where `forward`
itself applies `torch.func` to them.
"""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from o2grad import internals
from o2grad.capture.inventory import is_users
from o2grad.graph import hooks, marks
from o2grad.internals import Node
from o2grad.repairs.unfused import Unfused


class ModuleCall(NamedTuple):
    """A call of the module `name`. It made the nodes numbered from `start` up to `stop`."""

    start: int
    stop: int
    name: str


class ModuleCalls:
    """A context that notes this thread's calls of the modules in `names`.

    PyTorch's own layers are followed only under `torch.func`, so they need no hook at their end.
    """

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self._names = names
        self._thread = threading.get_ident()
        self._end_hooks: dict[nn.Module, RemovableHandle] = {}
        self._calls: list[ModuleCall] = []
        self._open: list[tuple[nn.Module, int, Unfused | None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that is copied during the pass takes its hooks along. They then do nothing."""
        return ModuleCalls, ({},)

    def __enter__(self) -> None:
        for module in self._names:
            internals.pre_hooks(module)[id(self)] = self._enter

    def __exit__(self, *_: object) -> None:
        for module in self._names:
            internals.pre_hooks(module).pop(id(self), None)
        for hook in self._end_hooks.values():
            hook.remove()
        while self._open:  # A call has raised.
            self._close()

    def mark(self, nodes: Iterable[Node]) -> None:
        """Mark the `nodes` of the pass's results with the list of its calls."""
        for node in nodes if self._calls else ():
            node.metadata.setdefault(marks.CALLS, []).append(self._calls)

    def _follows(self, module: nn.Module) -> bool:
        if torch.compiler.is_compiling():
            return False
        return module in self._names and threading.get_ident() == self._thread

    def _enter(self, module: nn.Module, _: Any) -> None:
        if not self._follows(module):
            return
        if (mode := Unfused.if_transformed()) is None and not is_users(module):
            return
        if module not in self._end_hooks:
            self._end_hooks[module] = hooks.own(module.register_forward_hook(self._leave))
        if mode is not None:
            mode.__enter__()
        self._open.append((module, internals.sequence_number(), mode))

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._follows(module) and self._open and self._open[-1][0] is module:
            start = self._close()
            self._calls.append(ModuleCall(start, internals.sequence_number(), self._names[module]))

    def _close(self) -> int:
        """End the innermost open call, and return its `start`."""
        _, start, mode = self._open.pop()
        if mode is not None:
            mode.__exit__(None, None, None)
        return start


def calling_module(node: Node, graph: Iterable[Node]) -> str | None:
    """The name of the innermost followed module in whose call `node` was made."""
    time = internals.sequence_number(node)
    passes = (calls for other in graph for calls in other.metadata.get(marks.CALLS, ()))
    around = [call for calls in passes for call in calls if call.start <= time < call.stop]
    return min(around, key=lambda call: call.stop - call.start).name if around else None
