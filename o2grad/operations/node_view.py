"""What a rule sees of one autograd node, and the instructions that it returns."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.internals import Node, ValueType
from o2grad.operations.operation import Operation, Shape

Slot = int
"""The number of one value of the forward pass on the tape."""


class Instruction(NamedTuple):
    """An operation with its slots. An input is `None` if constant, an output if unused."""

    operation: Operation
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot | None, ...]


class NodeView:
    """One autograd node, with the slots of its forward operation's `inputs` and `outputs`.

    `types` is the builder's list of the slots' types, which `temporary` extends. `parameter_views`
    holds the slots that are a parameter or a view of one.
    """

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
        value_types = [self._types[slot] for slot in slots]
        same = all(
            value_type[1:] == self.type[1:] and 0 not in value_type.shape
            for value_type in value_types
        )
        return same and self.type.dtype.is_floating_point

    def shape_of(self, slot: Slot | None) -> Shape:
        assert slot is not None
        return self._types[slot].shape

    def is_parameter(self, slot: Slot | None) -> bool:
        """Whether the slot holds a parameter or a view of one."""
        return slot in self._parameter_views

    def option(self, name: str) -> Any:
        """An argument of the forward operation that the node saved, such as ``"dim"``."""
        return internals.saved(self.grad_fn, name)

    def axis(self, name: str, ndim: int) -> int:
        """A saved axis of a value with `ndim` axes, plus one for the leading axis of seeds."""
        return int(self.option(name)) % ndim + 1

    def tensor(self, name: str) -> Tensor:
        """A private copy of a saved tensor, with the output's device and floating-point type.

        A NaN, as in the softmax of a row that is all padding, becomes zero. A finite loss cannot
        depend on such an entry, but a NaN would spread to other entries in the sums of a sweep.
        """
        value: Tensor = self.option(name).detach()
        if value.layout != torch.strided:
            raise Unsuited
        if not value.is_floating_point():
            return value.to(self.type.device, copy=True)
        return value.to(self.type.device, self.type.dtype).nan_to_num(0, math.inf, -math.inf)

    def temporary(self, shape: Shape) -> Slot:
        """A new slot, for a value between the operations that the node becomes."""
        self._types.append(self.type._replace(shape=shape))
        return len(self._types) - 1

    def just(self, operation: Operation) -> list[Instruction]:
        """The instructions of a node that becomes a single operation."""
        return [Instruction(operation, self.inputs, self.outputs)]


class Unsuited(Exception):
    """Raised by a rule to leave a node to the `Generic` operation."""


Rule = Callable[[NodeView], list[Instruction]]
"""Turns one autograd node into instructions, or raises `Unsuited`."""
