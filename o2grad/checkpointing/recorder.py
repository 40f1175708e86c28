"""Watching a forward pass, operator by operator, so that saved tensors can become recipes.

Any cuts are correct. An operator that reads memory from before the last cut holds on to it, and
so a plan decides only how much is saved.
"""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from o2grad import internals
from o2grad.checkpointing.held import Held, Layout, Operand, is_plain, make_private
from o2grad.checkpointing.plan import Plan
from o2grad.checkpointing.replay import Call, Packed, Recipe, Saved, Store, Value
from o2grad.state.containers import alive, find, replace
from o2grad.state.rng import RandomState

T = TypeVar("T")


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
    readers: dict[Hashable, weakref.ref[Held]] = field(default_factory=dict)


class Recorder(internals.OperatorMode):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.store = Store()
        self.position = 0
        """The number of replayable calls so far."""
        self.cuts = [internals.sequence_number()]
        """The number of the first graph node after each cut or seam."""
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """All that the pass has met."""
        self.ordinary = True
        """Whether each tensor with a gradient is strided, and no other hooks save tensors."""
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, Block] = weakref.WeakKeyDictionary()
        self._layouts: dict[Any, Any] = {}
        self._planned, self._seams = iter(plan.segments), plan.seams
        self._held_bytes = 0
        self._updated: set[Block] = set()
        self._dropped: list[tuple[weakref.ref[UntypedStorage], Block]] = []
        self._begin_segment()

    def pack(self, tensor: Tensor) -> Packed:
        saved = Saved(tensor, self.store, self._members)
        if block := self._read(tensor):
            if block.value is not None:
                saved.drop(Recipe(block.value, self._shared(Layout.of(tensor))))
                if not block.saved:
                    self._dropped.append((weakref.ref(tensor.untyped_storage()), block))
                    self._dropped_bytes += block.size
            block.saved.append(weakref.ref(saved))
        return Packed(saved)

    def protect(self, tensors: Iterable[Tensor]) -> None:
        """Give the calls that read this memory copies of their own."""
        _make_private(map(self._block, tensors))

    def finish(self, buffers: Iterable[Tensor]) -> None:
        """Before this pass's backward, another may update the buffers and all that this one did."""
        _make_private([*map(self._block, buffers), *self._updated])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.store.replaying:
            return func(*args, **kwargs)
        operator = internals.describe(func)
        inputs = find(Tensor, (args, kwargs) if kwargs else args)
        if operator.only_views:
            if operator.writes:  # Such as unsqueeze_, which counts as a write.
                self.protect(inputs[:1])
            result = func(*args, **kwargs)
        else:
            result = self.run(operator, inputs, args, kwargs)
        for tensor in inputs + find(Tensor, result):
            if id(tensor) not in self.tensors:
                self.tensors[id(tensor)] = tensor
        return result

    def run(
        self, operator: internals.OperatorInfo, inputs: list[Tensor], args: Any, kwargs: Any
    ) -> Any:
        written = find(Tensor, operator.written(args, kwargs))
        # Gradients are off inside a custom Function, whose own kernels no mode can see.
        replayable = operator.replayable and torch.is_grad_enabled() and all(map(is_plain, written))
        if replayable:
            self._advance()
            blocks = {id(t): self._read(t, filling=any(t is w for w in written)) for t in inputs}
        else:
            blocks = {id(tensor): self._block(tensor) for tensor in inputs}
        targets = [blocks[id(tensor)] for tensor in written]
        self._updated.update(block for block in targets if block and block.birth is None)
        call = None
        if not replayable:
            for block, tensor in zip(targets, written, strict=True):
                _hold(block, tensor, for_good=True)
        elif self._recomputed and (operator.allocates or any(b and b.value for b in targets)):
            operands = replace(Tensor, lambda t: self._operand(t, blocks[id(t)]), (args, kwargs))
            states = RandomState.of_operator((args, kwargs)) if operator.random else None
            call = Call(operator, self.position, operands[0], operands[1] or None, states)
        self.protect(written)

        result = operator.function(*args, **kwargs)

        layouts = [
            self._add_block(tensor, operator.blank, (call, number) if call else None, replayable)
            for number, tensor in enumerate(find(Tensor, result))
        ]
        if call:
            call.layouts = self._shared(tuple(layouts))
            for number, block in enumerate(targets, len(layouts)):
                if block and block.value:
                    block.value = call, number
                    for saved in alive(block.saved):
                        saved.recipe.value = block.value
        return result

    def _add_block(
        self, result: Tensor, blank: bool, value: Value | None, replayable: bool
    ) -> Layout | None:
        """The layout of a result that has new memory."""
        if not is_plain(result):
            self.ordinary &= internals.has_own_memory(result)
        elif (storage := result.untyped_storage()) not in self._blocks:
            birth = max(self.position - 1, 0)
            self._blocks[storage] = Block(storage.nbytes(), birth, value, replayable, blank)
            return Layout.of(result)
        return None

    def _shared(self, layout: T) -> T:
        return self._layouts.setdefault(layout, layout)

    def _advance(self) -> None:
        # Past the plan's end, segments grow with what is held, so memory goes as a square root.
        full = self._dropped_bytes > self._held_bytes
        if full if self._stop is None else self.position >= self._stop:
            self._begin_segment()
        if self.position and (self.position == self._start or self.position in self._seams):
            # Autograd has already made the node of this call.
            self.cuts.append(max(internals.sequence_number() - 1, self.cuts[-1]))
        self.position += 1
        self.ordinary &= internals.pack_hook() == self.pack

    def _begin_segment(self) -> None:
        planned = next(self._planned, None)
        self._stop = None if planned is None else planned.stop
        self._recomputed = planned is None or planned.recomputed
        self._start = self.position
        self._members: list[weakref.ref[Saved]] = []
        for storage, block in self._dropped:
            for saved in alive(block.saved) if storage() is None else ():
                saved.settle()
        self._dropped, self._dropped_bytes = [], 0

    def _block(self, tensor: Tensor) -> Block | None:
        if not internals.has_own_memory(tensor):
            self.ordinary &= not tensor.requires_grad
            return None
        storage = tensor.untyped_storage()
        if (block := self._blocks.get(storage)) is None:
            block = self._blocks[storage] = Block(storage.nbytes())
        return block

    def _read(self, tensor: Tensor, filling: bool = False) -> Block | None:
        """The tensor's block, held from now on unless this segment can recompute it."""
        block = self._block(tensor)
        if block and block.replayable:
            if (block.blank and not filling) or _escaped(block, tensor):
                _hold(block, tensor, for_good=True)
            elif block.value and block.value[0].position <= self._start:
                _hold(block, tensor, for_good=False)
                self._held_bytes += block.size
            block.blank = False
        return block

    def _operand(self, tensor: Tensor, block: Block | None) -> Operand:
        layout = self._shared(Layout.of(tensor)) if block else None
        if block and block.value and layout:
            return Recipe(block.value, layout)
        key = layout, tensor.is_conj(), tensor.is_neg()
        held = block.readers[key]() if block and key in block.readers else None
        if held is None or not held.is_intact():
            self.store.held.add(held := Held(tensor))
            if block:
                block.readers[key] = weakref.ref(held)
        return held


def _make_private(blocks: Iterable[Block | None]) -> None:
    for block in blocks:
        if block and block.readers:
            make_private(alive(block.readers.values()))
            block.readers.clear()


def _hold(block: Block | None, tensor: Tensor, *, for_good: bool) -> None:
    if block:
        if block.value:
            for saved in alive(block.saved):
                saved.keep(tensor.untyped_storage())
        block.value, block.replayable = None, block.replayable and not for_good


def _escaped(block: Block, tensor: Tensor) -> bool:
    """Whether the memory may have changed without an operator: by NumPy, or a custom kernel."""
    storage, base = tensor.untyped_storage(), internals.view_base(tensor)
    if internals.is_python((tensor if base is None else base).grad_fn):
        return True
    # Sharing memory with NumPy fixes its size.
    return not (is_plain(tensor) and storage.resizable() and storage.nbytes() == block.size)
