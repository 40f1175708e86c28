"""Which of the user's modules made which nodes, so that an error can name the layer."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from o2grad import internals
from o2grad.capture import marks
from o2grad.internals import Node


class Call(NamedTuple):
    """It made the nodes with numbers from `start` up to `stop`."""

    start: int
    stop: int
    name: str


def users_modules(net: nn.Module, name: str = "") -> Iterator[tuple[nn.Module, str]]:
    """The modules whose code is not PyTorch's or ours, with their names. None is compiled."""
    if internals.is_compiled(net):
        return
    if not type(net).__module__.startswith(("torch.", "o2grad.")):
        yield net, name
    for part, child in net.named_children():
        yield from users_modules(child, f"{name}.{part}" if name else part)


class Calls:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._starts: dict[nn.Module, int] = {}

    @contextmanager
    def following(self, modules: Mapping[nn.Module, str]) -> Iterator[None]:
        with ExitStack() as hooks:
            for module, name in modules.items():
                if name:
                    hooks.callback(module.register_forward_pre_hook(self._enter).remove)
                    hooks.callback(module.register_forward_hook(partial(self._leave, name)).remove)
            yield

    def leave_on(self, nodes: Iterable[Node]) -> None:
        for node in nodes if self._calls else ():
            marks.notes(node).setdefault(marks.CALLS, []).append(self._calls)

    def _enter(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling():
            self._starts[module] = internals.sequence_number()

    def _leave(self, name: str, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and module in self._starts:
            self._calls.append(Call(self._starts[module], internals.sequence_number(), name))


def maker(node: Node, graph: Iterable[Node]) -> str | None:
    """The name of the innermost such module in whose call `node` was made."""
    time = internals.sequence_number(node)
    calls = (
        call for other in graph for calls in other.metadata.get(marks.CALLS, ()) for call in calls
    )
    around = [call for call in calls if call.start <= time < call.stop]
    return min(around, key=lambda call: call.stop - call.start).name if around else None
