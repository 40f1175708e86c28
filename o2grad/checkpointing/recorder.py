"""Watching a forward pass, operator by operator, so that saved tensors can become recipes.

Any cuts are correct. An operator that reads memory from before the last cut holds on to it, and
so a plan decides only how much is saved.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from o2grad import internals
from o2grad.checkpointing import randomness
from o2grad.checkpointing.held import Held, Layout, is_plain, make_private
from o2grad.checkpointing.nested import find, replace
from o2grad.checkpointing.planner import Segment
from o2grad.checkpointing.replay import Call, Operand, Packed, Recipe, Saved, Store, Value


@dataclass(eq=False, slots=True)
class Block:
    """One allocation, with all its views."""

    size: int
    birth: int | None = None
    """The position of the call that made it, if this pass did."""
    value: Value | None = None
    """How to recompute it as it is now; `None` once it has to be held."""
    replayable: bool = False
    """Whether other cuts would give it a value."""
    blank: bool = False
    """Whether no operator has yet filled it."""
    saved: list[weakref.ref[Saved]] = field(default_factory=list)
    readers: list[weakref.ref[Held]] = field(default_factory=list)


def alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [target for reference in references if (target := reference()) is not None]


class Recorder(internals.OperatorMode):
    def __init__(self, segments: Sequence[Segment]) -> None:
        super().__init__()
        self.store = Store()
        self.position = 0
        """The number of replayable calls so far."""
        self.cuts = [internals.next_node_number()]
        """The number of the first graph node of each segment."""
        self.tensors: list[weakref.ref[Tensor]] = []
        self.all_plain = True
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, Block] = weakref.WeakKeyDictionary()
        self._planned = iter(segments)
        self._held_bytes = 0
        self._begin_segment()

    def pack(self, tensor: Tensor) -> Packed:
        saved = Saved(tensor, self.store)
        self.store.held.add(saved)
        if block := self._read(tensor):
            if block.value is not None:
                saved.drop(block.value, self._members)
                self._dropped_bytes += 0 if block.saved else block.size
            block.saved.append(weakref.ref(saved))
        return Packed(saved)

    def protect(self, tensors: Iterable[Tensor]) -> None:
        """Give the calls that read this memory copies of their own."""
        for block in filter(None, map(self._block, tensors)):
            make_private(alive(block.readers))
            block.readers.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.store.replaying:
            return func(*args, **kwargs)
        operator = internals.describe(func)
        inputs = find(Tensor, (args, kwargs))
        if operator.only_views:
            result = func(*args, **kwargs)
        else:
            result = self.run(operator, inputs, args, kwargs)
        outputs = find(Tensor, result)
        self.all_plain = self.all_plain and all(map(is_plain, outputs))
        self.tensors += map(weakref.ref, inputs + outputs)
        return result

    def run(
        self, operator: internals.Operator, inputs: list[Tensor], args: Any, kwargs: Any
    ) -> Any:
        written = find(Tensor, operator.written(args, kwargs))
        # Gradients are off inside a custom Function, whose own kernels no mode can see.
        replayable = operator.replayable and torch.is_grad_enabled() and all(map(is_plain, written))
        if replayable:
            self._advance()
            for tensor in inputs:
                self._read(tensor, overwritten=any(tensor is other for other in written))
        else:
            for tensor in inputs:
                self._block(tensor)
        targets = [self._block(tensor) for tensor in written]
        call = None
        if not replayable:
            for block, tensor in zip(targets, written, strict=True):
                self._hold(block, tensor, for_good=True)
        elif self._recomputed and (operator.allocates or any(b and b.value for b in targets)):
            arguments = replace(Tensor, self._operand, (args, kwargs))
            states = randomness.states_for((args, kwargs)) if operator.random else {}
            call = Call(operator, self.position, arguments, find(Operand, arguments), states, {})
        self.protect(written)

        result = operator.function(*args, **kwargs)

        outputs = find(Tensor, result)
        for number, tensor in enumerate(outputs):
            if is_plain(tensor) and (storage := tensor.untyped_storage()) not in self._blocks:
                value = call and (call, number)
                birth = max(self.position - 1, 0)
                self._blocks[storage] = Block(
                    storage.nbytes(), birth, value, replayable, operator.blank
                )
                if call:
                    call.layouts[number] = Layout.of(tensor)
        for number, block in enumerate(targets, len(outputs)):
            if call and block and block.value:
                block.value, block.blank = (call, number), False
                for saved in alive(block.saved):
                    saved.recipe.value = block.value
        return result

    def _advance(self) -> None:
        # Past the plan's end, segments grow with what is held, so memory goes as a square root.
        stop = self._stop
        if self._dropped_bytes > self._held_bytes if stop is None else self.position >= stop:
            self.cuts.append(internals.next_node_number())
            self._begin_segment()
        self.position += 1

    def _begin_segment(self) -> None:
        planned = next(self._planned, None)
        self._stop = None if planned is None else planned.stop
        self._recomputed = planned is None or planned.recomputed
        self._start = self.position
        self._members: list[weakref.ref[Saved]] = []
        self._dropped_bytes = 0

    def _block(self, tensor: Tensor) -> Block | None:
        if not internals.has_own_memory(tensor):
            return None
        storage = tensor.untyped_storage()
        if (block := self._blocks.get(storage)) is None:
            block = self._blocks[storage] = Block(storage.nbytes())
        return block

    def _read(self, tensor: Tensor, overwritten: bool = False) -> Block | None:
        """The tensor's block, held from now on unless this segment can recompute it."""
        block = self._block(tensor)
        if block and block.replayable:
            if (block.blank and not overwritten) or _escaped(block, tensor):
                self._hold(block, tensor, for_good=True)
            elif block.value and block.value[0].position <= self._start:
                self._hold(block, tensor, for_good=False)
                self._held_bytes += block.size
            block.blank = False
        return block

    def _hold(self, block: Block | None, tensor: Tensor, *, for_good: bool) -> None:
        if block:
            block.value, block.replayable = None, block.replayable and not for_good
            for saved in alive(block.saved):
                saved.keep(tensor.untyped_storage())

    def _operand(self, tensor: Tensor) -> Operand:
        block = self._block(tensor)
        if block and block.value:
            return Operand(Recipe(block.value, Layout.of(tensor)))
        held = Held(tensor)
        self.store.held.add(held)
        if block:
            block.readers.append(weakref.ref(held))
        return Operand(held)


def _escaped(block: Block, tensor: Tensor) -> bool:
    """Whether the memory may have changed without an operator: by NumPy, or a custom kernel."""
    storage, base = tensor.untyped_storage(), internals.view_base(tensor)
    return not (
        is_plain(tensor) and storage.resizable() and storage.nbytes() == block.size
    ) or internals.is_python((tensor if base is None else base).grad_fn)
