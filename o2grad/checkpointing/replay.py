"""Saved tensors that are recipes: the operators that made them, run again on demand."""

import weakref
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from o2grad import internals
from o2grad.checkpointing import randomness
from o2grad.checkpointing.held import Held, Layout, by_storage, make_private
from o2grad.checkpointing.nested import find, replace
from o2grad.errors import O2Error


@dataclass(eq=False, slots=True)
class Call:
    """One call of an operator, with an `Operand` in place of each tensor."""

    operator: internals.Operator
    position: int
    arguments: Any
    operands: list["Operand"]
    states: randomness.States
    layouts: dict[int, Layout]
    """Those of the results that have memory of their own."""


Value = tuple[Call, int]
"""The memory of a call's result, just after the call. Overwritten arguments follow the results."""


@dataclass(eq=False, slots=True)
class Recipe:
    value: Value
    layout: Layout


@dataclass(eq=False, slots=True)
class Operand:
    source: Recipe | Held


class Saved(Held):
    """A tensor that autograd saved. With a recipe, it keeps only the version counter."""

    __slots__ = ("recipe", "segment", "stamp", "store")

    def __init__(self, tensor: Tensor, store: "Store") -> None:
        super().__init__(tensor)
        self.store = store
        self.recipe: Recipe | None = None
        self.segment: list[weakref.ref[Saved]] = []
        self.stamp = internals.next_node_number()

    def drop(self, value: Value, segment: list[weakref.ref["Saved"]]) -> None:
        self.recipe, self.segment = Recipe(value, Layout.of(self.tensor)), segment
        segment.append(weakref.ref(self))
        internals.set_memory(self.tensor, None)

    def keep(self, storage: UntypedStorage) -> None:
        if self.recipe is not None:
            internals.set_memory(self.tensor, self.recipe.layout.on(storage))
            self.recipe = None

    def unpack(self) -> Tensor:
        self.get()
        return self.store.fetch(self)


class Source(Protocol):
    def unpack(self) -> Tensor: ...


@dataclass(eq=False, slots=True)
class Packed:
    """What a graph node holds. A seal puts a cell of its own in place of the `Saved`."""

    source: Source

    def unpack(self) -> Tensor:
        return self.source.unpack()


class Store:
    """What one forward pass holds, and the one segment that is recomputed at a time."""

    def __init__(self) -> None:
        self.held: weakref.WeakSet[Held] = weakref.WeakSet()
        self.replaying = False
        self._cache: dict[Value, UntypedStorage] = {}
        self._stamps: list[tuple[int, Value]] = []

    def fetch(self, saved: Saved) -> Tensor:
        # A plain backward meets the nodes latest first, and never returns to one.
        sweeping = internals.in_backward() and not torch.is_grad_enabled()
        while sweeping and self._stamps and self._stamps[-1][0] > saved.stamp:
            del self._cache[self._stamps.pop()[1]]
        if (recipe := saved.recipe) is None:
            return saved.tensor
        self.replaying = True
        try:
            with internals.bare_operators():
                if recipe.value not in self._cache:
                    members = (member for ref in saved.segment if (member := ref()) is not None)
                    self._load(m for m in members if not sweeping or m.stamp <= saved.stamp)
                return recipe.layout.on(self._cache[recipe.value])
        finally:
            self.replaying = False

    def _load(self, members: Iterable[Saved]) -> None:
        self._cache, self._stamps = {}, []
        first: dict[Value, int] = {}
        for member in members:
            if member.recipe is not None:
                first.setdefault(member.recipe.value, member.stamp)
        self._cache = _replay(first)
        self._stamps = [(stamp, value) for value, stamp in first.items()]

    def isolate(self) -> None:
        """Copy the held memory that anything else can reach, and so overwrite."""
        for storage, group in by_storage(self.held).items():
            if (
                storage is None
                or not storage.resizable()
                or internals.tensors_sharing(storage) > len(group)
            ):
                make_private(group)


def _replay(targets: Collection[Value]) -> dict[Value, UntypedStorage]:
    """Run what the targets depend on in its first order, so that in-place calls stay in place."""
    readers = dict.fromkeys(targets, 1)
    calls = list({call for call, _ in targets})
    seen = set(calls)
    for call in calls:
        for value in _values_read(call):
            readers[value] = readers.get(value, 0) + 1
            if value[0] not in seen:
                seen.add(value[0])
                calls.append(value[0])
    memory: dict[Value, UntypedStorage] = {}
    for call in sorted(calls, key=lambda call: call.position):
        _run(call, memory, readers)
        for value in _values_read(call):
            readers[value] -= 1
            if not readers[value]:
                del memory[value]
    return memory


def _values_read(call: Call) -> list[Value]:
    return [op.source.value for op in call.operands if isinstance(op.source, Recipe)]


def _run(call: Call, memory: dict[Value, UntypedStorage], wanted: Collection[Value]) -> None:
    overwritten = find(Operand, call.operator.written(*call.arguments))

    def tensor_for(operand: Operand) -> Tensor:
        source = operand.source
        if isinstance(source, Recipe):
            return source.layout.on(memory[source.value])
        if operand in overwritten:
            source = Held(source.get())
            make_private([source])
        return source.get()

    args, kwargs = replace(Operand, tensor_for, call.arguments)
    # Some kernels leave out what only their backward needs unless gradients are on.
    with torch.enable_grad(), randomness.rewound(call.states) if call.states else nullcontext():
        results = find(Tensor, call.operator.function(*args, **kwargs))
    results += find(Tensor, call.operator.written(args, kwargs))
    for number, result in enumerate(results):
        if (call, number) in wanted:
            if number in call.layouts and call.layouts[number] != Layout.of(result):
                raise O2Error(
                    f"{call.operator.function} gave a result of another layout when recomputed. "
                    "Leave torch.backends and the default dtype unchanged until backward()."
                )
            memory[call, number] = result.untyped_storage()
