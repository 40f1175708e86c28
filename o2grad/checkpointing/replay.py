"""Recomputing saved tensors on demand, by replaying the operator calls that made them."""

import threading
import weakref
from collections import Counter
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from o2grad import internals
from o2grad.checkpointing.held import CallOperand, HeldTensor, StorageView, by_storage, make_private
from o2grad.errors import O2Error
from o2grad.state.containers import alive, find, replace
from o2grad.state.rng import RandomState

_NO_MEMORY = torch.empty(0, device="cpu")


@dataclass(eq=False, slots=True)
class OperatorCall:
    """One call of an operator, with a `CallOperand` in place of each tensor."""

    operator: internals.OperatorInfo
    position: int
    args: Any
    kwargs: dict[str, Any] | None
    states: RandomState | None
    """The states of the generators before the call, if it is random."""
    views: tuple[StorageView | None, ...] = ()
    """For each result, its view of its new storage, or `None` if it has none."""


CallResult = tuple[OperatorCall, int]
"""A call and the number of a result, standing for that result's storage just after the call.

The arguments that the call overwrites are numbered on from its results.
"""


@dataclass(eq=False, slots=True)
class Recipe(CallOperand):
    """How to get a tensor again: replay a call, and take this view of its result's storage."""

    value: CallResult
    view: StorageView


class SavedTensor(HeldTensor):
    """A tensor that autograd saved. While it has a recipe, it keeps only the version counter."""

    __slots__ = ("recipe", "segment", "stamp", "store")

    def __init__(
        self, tensor: Tensor, store: "ReplayStore", segment: list[weakref.ref["SavedTensor"]]
    ) -> None:
        super().__init__(tensor)
        self.store = store
        self.segment = segment
        """The saved tensors that are recomputed together with this one."""
        self.recipe: Recipe | None = None
        self.stamp = internals.sequence_number()
        """A number that is the same for the tensors that one node saves, and for no others."""
        store.held.add(self)

    def drop(self, recipe: Recipe) -> None:
        """Let go of the memory, which `recipe` gives again."""
        self.recipe = recipe
        self.segment.append(weakref.ref(self))
        internals.set_memory(self.tensor, None)

    def keep(self, storage: UntypedStorage) -> None:
        """Hold the memory after all, in place of the recipe."""
        if self.recipe is not None:
            internals.set_memory(self.tensor, self.recipe.view.on(storage))
            self.recipe = None

    def drop_version_counter(self) -> None:
        """Drop the counter of freed memory, which nothing can overwrite. A long loop has many."""
        if self.recipe is not None and self.is_intact():
            self.tensor, self.version = _NO_MEMORY, 0
            self.store.held.discard(self)

    def unpack(self) -> Tensor:
        self.get()
        return self.store.fetch(self)


class Unpackable(Protocol):
    """A `SavedTensor`, or the box that a seal has put around one."""

    def unpack(self) -> Tensor: ...


@dataclass(eq=False, slots=True)
class PackedTensor:
    """What a graph node holds for a saved tensor. A seal replaces the `source` by its box."""

    source: Unpackable

    def unpack(self) -> Tensor:
        return self.source.unpack()


class ReplayStore:
    """The tensors that one forward pass holds, and a cache of one recomputed segment."""

    def __init__(self) -> None:
        self.held: weakref.WeakSet[HeldTensor] = weakref.WeakSet()
        self.replaying = False
        self._lock = threading.Lock()
        self._cache: dict[CallResult, UntypedStorage] = {}
        self._awaited: dict[CallResult, set[int]] = {}
        """For each cached value, the ids of the saved tensors that a backward has yet to use."""
        self._finished: set[CallResult] = set()
        self._stamp = -1

    def fetch(self, saved: SavedTensor) -> Tensor:
        """The saved tensor's value, for which its segment is replayed unless it is cached."""
        # The engine has a thread for each device.
        with self._lock:
            # A node may ask twice, so what it has used goes only when the next node asks.
            if saved.stamp != self._stamp:
                for value in self._finished:
                    del self._cache[value], self._awaited[value]
                self._stamp, self._finished = saved.stamp, set()
            if (recipe := saved.recipe) is None:
                return saved.tensor
            self.replaying = True
            try:
                if recipe.value not in self._cache:
                    self._load(alive(saved.segment))
                tensor = recipe.view.on(self._cache[recipe.value])
            finally:
                self.replaying = False
            # A read of the Hessian, or a backward that builds a graph, comes back for more.
            if internals.in_backward() and not torch.is_grad_enabled():
                self._awaited[recipe.value].discard(id(saved))
                if not self._awaited[recipe.value]:
                    self._finished.add(recipe.value)
            return tensor

    def _load(self, members: list[SavedTensor]) -> None:
        """Replace the cache by the recomputed tensors of one segment."""
        self._cache, self._awaited, self._finished = {}, {}, set()
        for member in members:
            if member.recipe is not None:
                self._awaited.setdefault(member.recipe.value, set()).add(id(member))
        # Some kernels leave out what only their backward needs unless gradients are on.
        with internals.bare_operators(), torch.enable_grad():
            self._cache = _replay(self._awaited)

    def isolate(self) -> None:
        """Copy the held memory that anything else can reach, and so overwrite."""
        for storage, group in by_storage(self.held).items():
            if (
                storage is None
                or not storage.resizable()
                or internals.tensors_sharing(storage) > len(group)
            ):
                make_private(group)


def _replay(targets: Collection[CallResult]) -> dict[CallResult, UntypedStorage]:
    """Run the calls that `targets` need in their original order, which in-place calls rely on."""
    readers = Counter(iter(targets))
    reads: dict[OperatorCall, list[CallResult]] = {}
    calls = [call for call, _ in targets]
    for call in calls:
        if call not in reads:
            operands = find(CallOperand, (call.args, call.kwargs))
            reads[call] = [operand.value for operand in operands if isinstance(operand, Recipe)]
            readers.update(reads[call])
            calls += [source for source, _ in reads[call]]
    memory: dict[CallResult, UntypedStorage] = {}
    for call in sorted(reads, key=lambda call: call.position):
        _run(call, memory, readers)
        for value in reads[call]:
            readers[value] -= 1
            if not readers[value]:
                del memory[value]
    return memory


def _run(
    call: OperatorCall, memory: dict[CallResult, UntypedStorage], wanted: Collection[CallResult]
) -> None:
    """Replay one call from `memory`, and put the `wanted` results there."""
    operator, arguments = call.operator, (call.args, call.kwargs or {})
    overwritten = find(CallOperand, operator.written(*arguments))

    def tensor_for(operand: Any) -> Tensor:
        if isinstance(operand, Recipe):
            return operand.view.on(memory[operand.value])
        if operand in overwritten:
            operand = HeldTensor(operand.get())
            make_private([operand])
        return operand.get()

    args, kwargs = replace(CallOperand, tensor_for, arguments)
    with call.states.rewound() if call.states else nullcontext():
        results = find(Tensor, operator.function(*args, **kwargs))
    if len(results) != len(call.views) or any(
        view and view != StorageView.of(result)
        for view, result in zip(call.views, results, strict=True)
    ):
        raise O2Error(
            f"{operator.function} gave a result of another layout when it was recomputed. Leave "
            "torch.backends and the default dtype unchanged until backward()."
        )
    for number, result in enumerate(results + find(Tensor, operator.written(args, kwargs))):
        if (call, number) in wanted:
            memory[call, number] = result.untyped_storage()
