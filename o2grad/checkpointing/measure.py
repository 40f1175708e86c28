"""Measuring a forward pass for the planner, and running an example without a trace."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.checkpointing.held import Held, make_private
from o2grad.checkpointing.plan import Plan
from o2grad.checkpointing.planner import Activation, Trace
from o2grad.checkpointing.recorder import Block, Recorder
from o2grad.checkpointing.replay import Packed
from o2grad.state.containers import find
from o2grad.state.rng import RandomState

# Counted work, unlike time, gives the same plan on every run.
FLOPS_PER_BYTE = 8


class _Step(NamedTuple):
    read: list[Block]
    made: list[Block]
    glimpsed: set[Block]
    """The blocks of which it reads a small part, whose gradient is then small as well."""
    cost: int
    scratch: int
    """A kernel that multiplies may repack its operands, and a gradient is added to another."""
    joins: bool
    """Whether it takes a list of tensors, whose gradients are then views of its own."""


class Tracer(Recorder):
    """A recorder without a plan, which notes what a plan needs."""

    def __init__(self) -> None:
        super().__init__(Plan())
        self.layers: list[str] = []
        """For each call, the name of the module that was entered last."""
        self._layer = ""
        self._steps: list[_Step] = []
        self._saved_at: dict[Block, list[int]] = {}

    @contextmanager
    def naming(self, module: nn.Module) -> Iterator[None]:
        def enter(name: str, *_: Any) -> None:
            self._layer = name

        with ExitStack() as hooks:
            for name, part in module.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(partial(enter, name)))
            yield

    def pack(self, tensor: Tensor) -> Packed:
        for block in self._own_blocks(tensor):
            self._saved_at.setdefault(block, []).append(max(self.position - 1, 0))
        return super().pack(tensor)

    def run(
        self, operator: internals.OperatorInfo, inputs: list[Tensor], args: Any, kwargs: Any
    ) -> Any:
        result = super().run(operator, inputs, args, kwargs)
        if self.position > len(self._steps):
            read = self._own_blocks(inputs)
            made = [block for block in self._own_blocks(result) if block not in read]
            made += self._own_blocks(operator.written(args, kwargs))
            sizes = {t: t.numel() * t.element_size() for t in find(Tensor, (inputs, result))}
            flops = operator.flops(args, kwargs, result)
            cost = flops + FLOPS_PER_BYTE * sum(sizes.values())
            own = [size for tensor, size in sizes.items() if self._own_blocks(tensor)]
            scratch = sum(own) if flops else max(own, default=0)
            glimpsed = {b for t in inputs for b in self._own_blocks(t) if 2 * sizes[t] < b.size}
            joins = any(isinstance(item, list) and find(Tensor, item) for item in args)
            self._steps.append(_Step(read, made, glimpsed, cost, scratch, joins))
            self.layers.append(self._layer)
        return result

    def trace(self, output: Any) -> Trace:
        steps, end = self._steps, len(self._steps) - 1
        needed = {block: list(positions) for block, positions in self._saved_at.items()}
        last_read: dict[Block, int] = {}
        costs = [0] * len(steps)
        for position, step in reversed(list(enumerate(steps))):
            useful = any(block in needed and block.replayable for block in step.made)
            costs[position] = step.cost * useful
            for block in step.read:
                last_read.setdefault(block, position)
                if useful or block in self._saved_at:
                    needed.setdefault(block, []).append(position)
        activations = [
            Activation(block.size, _birth(block), max(positions), block in self._saved_at)
            if block.replayable
            else Activation(block.size, min(min(positions) + 1, end), end, True)
            for block, positions in needed.items()
        ]
        return Trace(activations, costs, self._working(last_read, self._own_blocks(output)))

    def _working(self, last_read: dict[Block, int], outputs: list[Block]) -> list[int]:
        """A gradient is as large as its value, and lives between the same calls."""
        end = len(self._steps) - 1
        changes = np.zeros(end + 2, np.int64)

        def occupy(block: Block, start: int, last: int) -> None:
            changes[start] += block.size
            changes[last + 1] -= block.size

        joined = {
            position: min((_birth(b) for b in step.read if last_read[b] == position), default=0)
            for position, step in enumerate(self._steps)
            if step.joins
        }
        for block in {block for step in self._steps for block in (*step.read, *step.made)}:
            last = end if block in outputs else last_read.get(block, _birth(block))
            start = joined.get(last, _birth(block))
            occupy(block, start, last - (block in self._steps[last].glimpsed))
        for block in outputs:
            occupy(block, 0, end)
        return (changes.cumsum()[:-1] + [step.scratch for step in self._steps]).tolist()

    def _own_blocks(self, value: Any) -> list[Block]:
        blocks = dict.fromkeys(map(self._block, find(Tensor, value)))
        return [block for block in blocks if block and block.birth is not None]


def _birth(block: Block) -> int:
    return block.birth or 0


class Rehearsal(Tracer):
    """A tracer for an example, which can undo what the module does to itself and to generators."""

    def __init__(self) -> None:
        super().__init__()
        self._undo = ExitStack()

    @contextmanager
    def undone(self, module: nn.Module) -> Iterator[None]:
        with self._undo as undo:
            undo.callback(RandomState.of([]).restore)
            for part in module.modules():
                for state in (vars(part), *vars(part).values()):
                    if type(state) in (dict, OrderedDict, defaultdict):
                        undo.callback(state.update, dict(state))
                        undo.callback(state.clear)
                    elif type(state) is list:
                        undo.callback(state.__setitem__, slice(None), list(state))
            yield

    def run(
        self, operator: internals.OperatorInfo, inputs: list[Tensor], args: Any, kwargs: Any
    ) -> Any:
        if operator.random:
            self._undo.callback(RandomState.of_operator((args, kwargs)).restore)
        for tensor in find(Tensor, operator.written(args, kwargs)):
            if operator.replayable and not self._own_blocks(tensor):
                now, before = Held(tensor), Held(tensor)
                make_private([before])
                self._undo.callback(_put_back, now, before)
        return super().run(operator, inputs, args, kwargs)


def _put_back(now: Held, before: Held) -> None:
    with torch.no_grad():
        now.tensor.copy_(before.tensor)
    internals.set_version(now.tensor, now.version)
