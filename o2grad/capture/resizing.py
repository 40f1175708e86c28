"""Noticing a parameter that is resized through ``.data``, before its next forward pass.

A parameter's accumulator has the shape that it was made with, and is reused for as long as it
lives. In a plain net it goes with the graph. A wrapped one keeps it, so a backward would fail.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.graph.walk import edge_of
from o2grad.internals import Node

_alarms: weakref.WeakSet["ResizeAlarm"] = weakref.WeakSet()


class ResizeAlarm:
    """Calls the `method` when a resized parameter's old memory is freed, at no cost to a step."""

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)
        self._accumulators: list[Node] = []
        self._memories: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        _alarms.add(self)

    def set(self, accumulators: Iterable[Node]) -> None:
        """Follow the parameters of these `accumulators`, and no others."""
        self._accumulators, self._memories = list(accumulators), {}
        for index in range(len(self._accumulators)):
            self._follow(index)

    def ring(self) -> None:
        if method := self._method():
            method()

    def _follow(self, index: int) -> None:
        with suppress(RuntimeError):  # A sparse tensor has no such memory.
            memory = self._accumulators[index].variable.untyped_storage()
            self._memories[index] = weakref.ref(
                memory, partial(_on_freed, weakref.ref(self), index)
            )

    def _notice(self, index: int) -> None:
        accumulator = self._accumulators[index]
        # An empty parameter has only been offloaded, and comes back.
        if is_outgrown(accumulator) and accumulator.variable.numel():
            self.ring()
        else:
            self._follow(index)


def _on_freed(reference: weakref.ref[ResizeAlarm], index: int, memory: object) -> None:
    if (alarm := reference()) is not None and alarm._memories.get(index) is memory:
        alarm._notice(index)


@internals.run_while_compiling
def check_all() -> None:
    """Have every model look at its parameters. A new shape makes the compiler trace again."""
    for alarm in list(_alarms):
        alarm.ring()


def is_outgrown(accumulator: Node) -> bool:
    """Whether its parameter has another shape by now."""
    return internals.output_type(accumulator, 0).shape != accumulator.variable.shape


def retire(accumulator: Node) -> None:
    """Give its parameter a new one, even if a `Hessian` or a loss still holds this."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return  # Data parallelism has its hooks there, and may resize a parameter for a while.
    if type(parameter := accumulator.variable) is not torch.nn.Parameter:
        return
    with torch.inference_mode(False):
        if parameter.requires_grad and edge_of(parameter)[0] is not accumulator:
            return
        # PyTorch does that only on a change of the dtype or the device.
        data = parameter.data
        other = torch.float16 if data.dtype == torch.float32 else torch.float32
        parameter.data = data.new_empty(0, dtype=other)
        parameter.data = data


def explain(error: RuntimeError, accumulators: Iterable[Node]) -> None:
    """Raise a clearer error, if a backward has failed because of a resize that went unnoticed."""
    if "invalid gradient" in str(error) and any(map(is_outgrown, accumulators)):
        raise O2Error(
            "A parameter has been resized through .data, and this graph still has its old shape. "
            "Call model.clear_cache() after the resize, and compute the loss again."
        ) from error
