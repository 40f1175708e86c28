"""What a rule sees of one graph node, and how it puts operations on the tape."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.internals import Node, ValueType
from o2grad.operations.operation import Operation, Shape

Slot = int
"""The number of one value of the forward pass."""


class Instruction(NamedTuple):
    """An operation with its place in the network. An input is `None` where it is constant."""

    operation: Operation
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot | None, ...]


class NodeView:
    def __init__(
        self,
        grad_fn: Node,
        inputs: Sequence[Slot | None],
        outputs: Sequence[Slot | None],
        types: list[ValueType],
        parameter_views: Collection[Slot],
    ) -> None:
        self.grad_fn = grad_fn
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self._types = types
        self._parameter_views = parameter_views
        self.type = next(types[slot] for slot in outputs if slot is not None)
        self.shape = self.type.shape
        """The shape of the first output that the loss depends on."""

    @property
    def uniform(self) -> bool:
        """Whether all values that vary are real and share a dtype and a device, as rules assume."""
        slots = [slot for slot in (*self.inputs, *self.outputs) if slot is not None]
        kinds = [self._types[slot] for slot in slots]
        same = all(kind[1:] == self.type[1:] and 0 not in kind.shape for kind in kinds)
        return same and self.type.dtype.is_floating_point

    def shape_of(self, slot: Slot | None) -> Shape:
        assert slot is not None
        return self._types[slot].shape

    def is_parameter(self, slot: Slot | None) -> bool:
        return slot in self._parameter_views

    def option(self, name: str) -> Any:
        return internals.saved(self.grad_fn, name)

    def axis(self, name: str, ndim: int) -> int:
        """A saved axis of a value with `ndim` axes, numbered as in its seeded form."""
        return int(self.option(name)) % ndim + 1

    def tensor(self, name: str) -> Tensor:
        """A private copy of a saved tensor."""
        value: Tensor = self.option(name).detach()
        if value.layout != torch.strided:
            raise Unsuited
        dtype = self.type.dtype if value.is_floating_point() else value.dtype
        return value.to(self.type.device, dtype, copy=True)

    def temporary(self, shape: Shape) -> Slot:
        """A slot for a value inside the node, where it becomes several operations."""
        self._types.append(self.type._replace(shape=shape))
        return len(self._types) - 1

    def just(self, operation: Operation) -> list[Instruction]:
        return [Instruction(operation, self.inputs, self.outputs)]


class Unsuited(Exception):
    """Raised by a rule to leave this node to the generic operation."""


Rule = Callable[[NodeView], list[Instruction]]
