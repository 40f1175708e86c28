"""Recording a forward pass, operator by operator, so that saved tensors can become recipes.

Any cuts give correct results. An operator that reads memory from before the last cut holds on to
it, and so a plan decides only how much memory is saved.
"""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from o2grad import internals
from o2grad.checkpointing.held import CallOperand, HeldTensor, StorageView, is_plain, make_private
from o2grad.checkpointing.plan import Plan
from o2grad.checkpointing.replay import (
    CallResult,
    OperatorCall,
    PackedTensor,
    Recipe,
    ReplayStore,
    SavedTensor,
)
from o2grad.state.containers import alive, find, replace
from o2grad.state.rng import RandomState

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage, which all its views share."""

    size: int
    birth: int | None = None
    """The position of the call that made it, if this pass did."""
    value: CallResult | None = None
    """The call that gave it its present contents; `None` once it has to be held."""
    replayable: bool = False
    """Whether it could be recomputed under some plan."""
    blank: bool = False
    """Whether no operator has yet filled it."""
    saved: list[weakref.ref[SavedTensor]] = field(default_factory=list)
    """Its views that autograd has saved."""
    readers: dict[Hashable, weakref.ref[HeldTensor]] = field(default_factory=dict)
    """Its views that recorded calls hold as arguments."""


class Recorder(internals.OperatorMode):
    """A dispatch mode that records one forward pass's operator calls, cut as a plan says."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.store = ReplayStore()
        self.position = 0
        """The number of replayable calls so far."""
        self.cuts = [internals.sequence_number()]
        """The sequence number of the first graph node after each cut or split."""
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """Each tensor that an operator of the pass took or gave, by its `id`."""
        self.chainable = True
        """Whether each tensor with a gradient is strided, and no other hooks save tensors."""
        self._allocations: weakref.WeakKeyDictionary[UntypedStorage, Allocation] = (
            weakref.WeakKeyDictionary()
        )
        self._interned: dict[Any, Any] = {}
        self._planned, self._splits = iter(plan.segments), plan.splits
        self._held_bytes = 0
        self._updated: set[Allocation] = set()
        """The allocations from before the pass that the pass has overwritten."""
        self._dropped: list[tuple[weakref.ref[UntypedStorage], Allocation]] = []
        """The allocations whose saved tensors have become recipes in this segment."""
        self._begin_segment()

    def pack(self, tensor: Tensor) -> PackedTensor:
        """Autograd's hook for saving a tensor. It drops the memory if it can be recomputed."""
        saved = SavedTensor(tensor, self.store, self._members)
        if memory := self._read(tensor):
            if memory.value is not None:
                saved.drop(Recipe(memory.value, self._intern(StorageView.of(tensor))))
                if not memory.saved:
                    self._dropped.append((weakref.ref(tensor.untyped_storage()), memory))
                    self._dropped_bytes += memory.size
            memory.saved.append(weakref.ref(saved))
        return PackedTensor(saved)

    def protect(self, tensors: Iterable[Tensor]) -> None:
        """Give the recorded calls that read these tensors copies, before those are overwritten."""
        _make_private(map(self._memory_of, tensors))

    def finish(self, buffers: Iterable[Tensor]) -> None:
        """End the pass, and protect the `buffers` and whatever else it updated in place.

        Another forward pass may update them again before this one's backward.
        """
        _make_private([*map(self._memory_of, buffers), *self._updated])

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
        """Run an operator that makes or writes memory, and record the call for a replay."""
        written = find(Tensor, operator.written(args, kwargs))
        # Gradients are off inside a custom Function, whose own kernels no mode can see.
        replayable = operator.replayable and torch.is_grad_enabled() and all(map(is_plain, written))
        if replayable:
            self._advance()
            allocations = {
                id(t): self._read(t, filling=any(t is w for w in written)) for t in inputs
            }
        else:
            allocations = {id(tensor): self._memory_of(tensor) for tensor in inputs}
        targets = [allocations[id(tensor)] for tensor in written]
        self._updated.update(memory for memory in targets if memory and memory.birth is None)
        call = None
        if not replayable:
            for memory, tensor in zip(targets, written, strict=True):
                _hold(memory, tensor, for_good=True)
        elif self._recomputed and (operator.allocates or any(m and m.value for m in targets)):
            operands = replace(
                Tensor, lambda t: self._operand(t, allocations[id(t)]), (args, kwargs)
            )
            states = RandomState.of_operator((args, kwargs)) if operator.random else None
            call = OperatorCall(operator, self.position, operands[0], operands[1] or None, states)
        self.protect(written)

        result = operator.function(*args, **kwargs)

        views = [
            self._add_result(tensor, operator.blank, (call, number) if call else None, replayable)
            for number, tensor in enumerate(find(Tensor, result))
        ]
        if call:
            call.views = self._intern(tuple(views))
            for number, memory in enumerate(targets, len(views)):
                if memory and memory.value:
                    memory.value = call, number
                    for saved in alive(memory.saved):
                        saved.recipe.value = memory.value
        return result

    def _add_result(
        self, result: Tensor, blank: bool, value: CallResult | None, replayable: bool
    ) -> StorageView | None:
        """Register a result's storage, and return its view of that; `None` if it is not new."""
        if not is_plain(result):
            self.chainable &= internals.has_own_memory(result)
        elif (storage := result.untyped_storage()) not in self._allocations:
            birth = max(self.position - 1, 0)
            self._allocations[storage] = Allocation(
                storage.nbytes(), birth, value, replayable, blank
            )
            return StorageView.of(result)
        return None

    def _intern(self, view: T) -> T:
        """One object for all equal views, of which a long loop would otherwise keep thousands."""
        return self._interned.setdefault(view, view)

    def _advance(self) -> None:
        """Count one replayable call, and start a segment before it if one is due."""
        # Past the plan's end, segments grow with what is held, so memory goes as a square root.
        full = self._dropped_bytes > self._held_bytes
        if full if self._stop is None else self.position >= self._stop:
            self._begin_segment()
        if self.position and (self.position == self._start or self.position in self._splits):
            # Autograd has already made the node of this call.
            self.cuts.append(max(internals.sequence_number() - 1, self.cuts[-1]))
        self.position += 1
        self.chainable &= internals.pack_hook() == self.pack

    def _begin_segment(self) -> None:
        planned = next(self._planned, None)
        self._stop = None if planned is None else planned.stop
        self._recomputed = planned is None or planned.recomputed
        self._start = self.position
        self._members: list[weakref.ref[SavedTensor]] = []
        for storage, memory in self._dropped:
            for saved in alive(memory.saved) if storage() is None else ():
                saved.drop_version_counter()
        self._dropped, self._dropped_bytes = [], 0

    def _memory_of(self, tensor: Tensor) -> Allocation | None:
        if not internals.has_own_memory(tensor):
            self.chainable &= not tensor.requires_grad
            return None
        storage = tensor.untyped_storage()
        if (memory := self._allocations.get(storage)) is None:
            memory = self._allocations[storage] = Allocation(storage.nbytes())
        return memory

    def _read(self, tensor: Tensor, filling: bool = False) -> Allocation | None:
        """The allocation of a tensor in use, which is held unless this segment can recompute it."""
        memory = self._memory_of(tensor)
        if memory and memory.replayable:
            if (memory.blank and not filling) or _escaped(memory, tensor):
                _hold(memory, tensor, for_good=True)
            elif memory.value and memory.value[0].position <= self._start:
                _hold(memory, tensor, for_good=False)
                self._held_bytes += memory.size
            memory.blank = False
        return memory

    def _operand(self, tensor: Tensor, memory: Allocation | None) -> CallOperand:
        """What a recorded call keeps of an argument: its recipe, or else the tensor."""
        view = self._intern(StorageView.of(tensor)) if memory else None
        if memory and memory.value and view:
            return Recipe(memory.value, view)
        key = view, tensor.is_conj(), tensor.is_neg()
        held = memory.readers[key]() if memory and key in memory.readers else None
        if held is None or not held.is_intact():
            self.store.held.add(held := HeldTensor(tensor))
            if memory:
                memory.readers[key] = weakref.ref(held)
        return held


def _make_private(allocations: Iterable[Allocation | None]) -> None:
    for memory in allocations:
        if memory and memory.readers:
            make_private(alive(memory.readers.values()))
            memory.readers.clear()


def _hold(memory: Allocation | None, tensor: Tensor, *, for_good: bool) -> None:
    """Keep this memory in place of its recipes; `for_good` if no plan could recompute it."""
    if memory:
        if memory.value:
            for saved in alive(memory.saved):
                saved.keep(tensor.untyped_storage())
        memory.value, memory.replayable = None, memory.replayable and not for_good


def _escaped(memory: Allocation, tensor: Tensor) -> bool:
    """Whether the memory may have changed without an operator: by NumPy, or a custom kernel."""
    storage, base = tensor.untyped_storage(), internals.view_base(tensor)
    if internals.is_python((tensor if base is None else base).grad_fn):
        return True
    # Sharing memory with NumPy fixes its size.
    return not (is_plain(tensor) and storage.resizable() and storage.nbytes() == memory.size)
