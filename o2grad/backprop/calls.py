"""Finding a tape's layer calls: layers whose weight or bias is a parameter, or a view of one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.tape import LayerCall, ParameterSlice
from o2grad.operations.layer import BIAS, WEIGHT, Layer
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.operation import Shape
from o2grad.operations.shapes import ChangeShape


class _ParameterView(NamedTuple):
    """A value that only rearranges a parameter, such as the transpose of a weight."""

    parameter: int
    dummy: Tensor
    """The same view of an uninitialised tensor, with one seed. Only its strides are read."""


class ParameterViews(dict[Slot, _ParameterView]):
    """The slots that hold a parameter or a view of one."""

    def add(self, parameter: int, slot: Slot, shape: Shape) -> None:
        """Note the slot of a parameter itself."""
        dummy = torch.empty(1, *shape, dtype=torch.uint8, device="cpu")
        self[slot] = _ParameterView(parameter, dummy)

    def follow(self, instruction: Instruction) -> None:
        """Note those outputs of `instruction` that are views of a parameter."""
        operation, inputs, outputs = instruction
        if operation.rearranges and inputs[0] is not None and (view := self.get(inputs[0])):
            for slot, dummy in zip(outputs, operation.push([view.dummy]), strict=True):
                if slot is not None and dummy is not None and _shares_memory(dummy, view.dummy):
                    self[slot] = _ParameterView(view.parameter, dummy)

    def layer_calls(
        self, instructions: Sequence[Instruction], sequence_numbers: Mapping[Slot, int]
    ) -> Iterator[LayerCall]:
        """The calls among `instructions`, all of which have been followed."""
        # `nn.Linear` flattens its leading axes. They show in the reshape that restores them.
        reshapes: dict[Slot | None, list[Shape]] = {}
        for operation, inputs, _ in instructions:
            if isinstance(operation, ChangeShape):
                reshapes.setdefault(inputs[0], []).append(operation.after)
        for index, (layer, inputs, (output, *_)) in enumerate(instructions):
            if not isinstance(layer, Layer) or output is None:
                continue
            weight = self._slice(layer, inputs[WEIGHT], is_weight=True)
            bias = self._slice(layer, inputs[BIAS], is_weight=False)
            if weight or bias:
                shapes = [layer.output_shape, *reshapes.get(output, ())]
                if isinstance(layer, Linear) and shapes[1:] and shapes[0][:-2] == (1,):
                    del shapes[0]  # The single group of an `einsum` is no batch of one.
                axes = _item_axes(shapes, layer.grid.items)
                yield LayerCall(layer, index, output, weight, bias, axes, sequence_numbers[output])

    def _slice(self, layer: Layer, slot: Slot | None, is_weight: bool) -> ParameterSlice | None:
        """Where a layer's weight or bias lies in a parameter, if it is a strided view of one."""
        if slot is None or (view := self.get(slot)) is None:
            return None
        if is_weight:
            arranged = layer.arrange(view.dummy)
        else:
            arranged = view.dummy.reshape(1, layer.grid.groups, layer.grid.channels, 1, 1)
        if not _shares_memory(arranged, view.dummy):
            return None
        offset = int(arranged.storage_offset())
        return ParameterSlice(
            view.parameter, offset, tuple(arranged.shape)[1:], arranged.stride()[1:]
        )


def _item_axes(shapes: list[Shape], items: int) -> Shape:
    """The most leading axes into which any of an output's `shapes` splits its `items`."""
    found: Shape = (items,)
    for shape in shapes:
        leading = (shape[:n] for n in range(1, len(shape) + 1) if math.prod(shape[:n]) == items)
        found = max(found, next(leading, ()), key=len)
    return found


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
