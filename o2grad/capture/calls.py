"""Following the calls of modules in one forward pass, so that an error can name the layer."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from o2grad import internals
from o2grad.graph import marks
from o2grad.internals import Node

Wrap = Callable[[], AbstractContextManager[Any] | None]


class Call(NamedTuple):
    """It made the nodes with numbers from `start` up to `stop`."""

    start: int
    stop: int
    name: str


def eager_modules(net: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_modules`, without the compiled ones and what they contain."""
    named = list(net.named_modules())
    hidden = {m for _, outer in named if internals.is_compiled(outer) for m in outer.modules()}
    return [pair for pair in named if pair[1] not in hidden] if hidden else named


class Calls:
    """Notes the calls of some modules, and runs each in the context that `wrap` gives, if any."""

    def __init__(self, names: dict[nn.Module, str], wrap: Wrap) -> None:
        self._names, self._wrap = names, wrap
        self._thread = threading.get_ident()
        self._calls: list[Call] = []
        self._open: list[tuple[int, AbstractContextManager[Any] | None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that is copied during the pass takes its hooks along. They then do nothing."""
        return Calls, ({}, ExitStack)

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.callback(self._close)
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def leave_on(self, nodes: Iterable[Node]) -> None:
        for node in nodes if self._calls else ():
            node.metadata.setdefault(marks.CALLS, []).append(self._calls)

    def _follows(self, module: nn.Module) -> bool:
        if torch.compiler.is_compiling():
            return False
        return module in self._names and threading.get_ident() == self._thread

    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._follows(module):
            if (context := self._wrap()) is not None:
                context.__enter__()
            self._open.append((internals.sequence_number(), context))

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._follows(module) and self._open:
            self._calls.append(Call(self._pop(), internals.sequence_number(), self._names[module]))

    def _pop(self) -> int:
        start, context = self._open.pop()
        if context is not None:
            context.__exit__(None, None, None)
        return start

    def _close(self) -> None:
        while self._open:  # A call has raised.
            self._pop()


def maker(node: Node, graph: Iterable[Node]) -> str | None:
    """The name of the innermost followed module in whose call `node` was made."""
    time = internals.sequence_number(node)
    passes = (calls for other in graph for calls in other.metadata.get(marks.CALLS, ()))
    around = [call for calls in passes for call in calls if call.start <= time < call.stop]
    return min(around, key=lambda call: call.stop - call.start).name if around else None
