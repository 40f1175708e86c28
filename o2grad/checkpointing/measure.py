"""Measuring the memory and work of a forward pass, for the planner."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.checkpointing.plan import Plan
from o2grad.checkpointing.planner import Activation, Profile
from o2grad.checkpointing.recorder import Allocation, Recorder
from o2grad.checkpointing.replay import PackedTensor
from o2grad.state.containers import find
from o2grad.state.rng import RandomState
from o2grad.state.snapshot import NetContents, Snapshot

# The work that moving one byte counts as. Counted work, unlike time, always gives the same plan.
FLOPS_PER_BYTE = 8


class _MeasuredCall(NamedTuple):
    """One operator call, with the allocations of this pass that it `read` and `made`."""

    read: list[Allocation]
    made: list[Allocation]
    partly_read: set[Allocation]
    """The allocations of which it reads less than half, so that their gradients are small too."""
    cost: int
    """Its floating-point operations, and `FLOPS_PER_BYTE` for each byte that it touches."""
    scratch: int
    """The temporary bytes of its backward: repacked operands, or a gradient yet to be added."""
    takes_list: bool
    """Whether it takes a list of tensors, whose gradients are then views of its own."""


class Profiler(Recorder):
    """A recorder without a plan, which measures what is needed to make one."""

    def __init__(self) -> None:
        super().__init__(Plan())
        self.layers: list[str] = []
        """For each call, the name of the module that was entered last."""
        self._layer = ""
        self._calls: list[_MeasuredCall] = []
        self._saved_at: dict[Allocation, list[int]] = {}

    @contextmanager
    def naming_layers(self, module: nn.Module) -> Iterator[None]:
        """Fill `layers` during a block that runs `module`."""

        def enter(name: str, *_: Any) -> None:
            self._layer = name

        with ExitStack() as hooks:
            for name, part in module.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(partial(enter, name)))
            yield

    def pack(self, tensor: Tensor) -> PackedTensor:
        for memory in self._made_here(tensor):
            self._saved_at.setdefault(memory, []).append(max(self.position - 1, 0))
        return super().pack(tensor)

    def run(
        self, operator: internals.OperatorInfo, inputs: list[Tensor], args: Any, kwargs: Any
    ) -> Any:
        result = super().run(operator, inputs, args, kwargs)
        if self.position > len(self._calls):
            read = self._made_here(inputs)
            made = [memory for memory in self._made_here(result) if memory not in read]
            made += self._made_here(operator.written(args, kwargs))
            sizes = {t: t.numel() * t.element_size() for t in find(Tensor, (inputs, result))}
            flops = operator.flops(args, kwargs, result)
            cost = flops + FLOPS_PER_BYTE * sum(sizes.values())
            own = [size for tensor, size in sizes.items() if self._made_here(tensor)]
            scratch = sum(own) if flops else max(own, default=0)
            partly_read = {m for t in inputs for m in self._made_here(t) if 2 * sizes[t] < m.size}
            takes_list = any(isinstance(item, list) and find(Tensor, item) for item in args)
            self._calls.append(_MeasuredCall(read, made, partly_read, cost, scratch, takes_list))
            self.layers.append(self._layer)
        return result

    def profile(self, output: Any) -> Profile:
        """The measurements of the finished pass that gave this `output`.

        A call costs nothing to recompute unless a saved tensor depends on it. Memory that cannot be
        recomputed counts as saved, and as needed until the end.
        """
        calls, end = self._calls, len(self._calls) - 1
        needed = {memory: list(positions) for memory, positions in self._saved_at.items()}
        last_read: dict[Allocation, int] = {}
        costs = [0] * len(calls)
        for position, call in reversed(list(enumerate(calls))):
            useful = any(memory in needed and memory.replayable for memory in call.made)
            costs[position] = call.cost * useful
            for memory in call.read:
                last_read.setdefault(memory, position)
                if useful or memory in self._saved_at:
                    needed.setdefault(memory, []).append(position)
        activations = [
            Activation(memory.size, _birth(memory), max(positions), memory in self._saved_at)
            if memory.replayable
            else Activation(memory.size, min(min(positions) + 1, end), end, True)
            for memory, positions in needed.items()
        ]
        return Profile(activations, costs, self._gradient_bytes(last_read, self._made_here(output)))

    def _gradient_bytes(
        self, last_read: dict[Allocation, int], outputs: list[Allocation]
    ) -> list[int]:
        """For each call, the bytes of the gradients that are alive during its backward.

        A gradient is as large as its value, and lives between the same calls.
        """
        end = len(self._calls) - 1
        changes = np.zeros(end + 2, np.int64)

        def occupy(memory: Allocation, start: int, last: int) -> None:
            changes[start] += memory.size
            changes[last + 1] -= memory.size

        joined = {
            position: min((_birth(m) for m in call.read if last_read[m] == position), default=0)
            for position, call in enumerate(self._calls)
            if call.takes_list
        }
        for memory in {memory for call in self._calls for memory in (*call.read, *call.made)}:
            last = end if memory in outputs else last_read.get(memory, _birth(memory))
            start = joined.get(last, _birth(memory))
            occupy(memory, start, last - (memory in self._calls[last].partly_read))
        for memory in outputs:
            occupy(memory, 0, end)
        return (changes.cumsum()[:-1] + [call.scratch for call in self._calls]).tolist()

    def _made_here(self, value: Any) -> list[Allocation]:
        """The allocations of the tensors in `value` that this pass has made."""
        allocations = dict.fromkeys(map(self._memory_of, find(Tensor, value)))
        return [memory for memory in allocations if memory and memory.birth is not None]


def _birth(memory: Allocation) -> int:
    return memory.birth or 0


class ExampleProfiler(Profiler):
    """A profiler for the example of `recompute`, whose run must leave no trace.

    A snapshot of the whole module would double the memory of its parameters. So a tensor is copied
    only when an operator is about to overwrite it, which also covers those outside the module.
    """

    def __init__(self) -> None:
        super().__init__()
        self._undo = ExitStack()

    @contextmanager
    def undone(self, module: nn.Module) -> Iterator[None]:
        """Undo the effects of a block that runs `module` under this profiler."""
        with self._undo:
            self._undo.callback(NetContents(module).restore)
            yield

    def run(
        self, operator: internals.OperatorInfo, inputs: list[Tensor], args: Any, kwargs: Any
    ) -> Any:
        written = find(Tensor, operator.written(args, kwargs)) if operator.replayable else []
        older = [internals.alias(tensor) for tensor in written if not self._made_here(tensor)]
        if older or operator.random:
            before = Snapshot(RandomState.of_operator((args, kwargs)) if operator.random else None)
            before.add_tensors(older)
            self._undo.callback(before.restore)
        return super().run(operator, inputs, args, kwargs)
