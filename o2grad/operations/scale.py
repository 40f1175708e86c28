"""A gain and a shift per channel: the learned part of every normalisation layer."""

import math
from collections.abc import Sequence

from torch import Tensor

from o2grad.linalg import seed_minor
from o2grad.operations.layer import BIAS, INPUT, Grid, Layer, layer_call
from o2grad.operations.node_view import Instruction, NodeView
from o2grad.operations.operation import Seeded, Shape, add
from o2grad.operations.pointwise import product, weighted_sum


class Scale(Layer):
    """``input * weight + bias``, where both span the axes ``start:stop`` of the output."""

    def __init__(self, output_shape: Shape, start: int, stop: int, operand_shape: Shape) -> None:
        items, positions = math.prod(output_shape[:start]), math.prod(output_shape[stop:])
        self.grid = Grid(items, positions, math.prod(output_shape[start:stop]), 1, 1)
        self.independent_parts, self.output_shape = items, output_shape
        self.weight_shape = self.bias_shape = operand_shape
        self._spread = (*[1] * start, *output_shape[start:stop], *[1] * len(output_shape[stop:]))

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        return input * weight.reshape(len(weight), *self._spread)

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        return self.forward(cotangent, weight)

    def to_grid(self, seeded: Tensor) -> Tensor:
        items, positions, groups, _, _ = self.grid
        return seed_minor.reshape(seeded, (items, groups, positions, 1)).transpose(2, 3)

    def from_grid(self, seeded: Tensor) -> Tensor:
        return seed_minor.reshape(seeded.transpose(2, 3), self.output_shape)

    def arrange(self, weight: Tensor) -> Tensor:
        return weight.reshape(len(weight), -1, 1, 1, 1)


class Shift(Scale):
    """``input + bias``: a scale whose weight is one."""

    def push(self, tangents: Seeded) -> Seeded:
        return [add(tangents[INPUT], super().push([None, None, tangents[BIAS]])[0])]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return [
            cotangents[0],
            *super().pull(cotangents, tangents, [False, False, wanted[BIAS]])[1:],
        ]


def _per_channel(node: NodeView, family: type[Scale]) -> tuple[Scale, int] | None:
    """The layer that an entrywise node is, if it repeats a parameter over a larger value."""
    for index, slot in enumerate(node.inputs):
        other = node.inputs[1 - index]
        if node.is_parameter(slot) and (other is None or node.shape_of(other) == node.shape):
            shape = node.shape_of(slot)
            if (axes := _spanned_axes(shape, node.shape)) is not None:
                return family(node.shape, *axes, shape), index
    return None


def _spanned_axes(operand: Shape, shape: Shape) -> tuple[int, int] | None:
    padded = (1,) * (len(shape) - len(operand)) + operand
    axes = [axis for axis, size in enumerate(padded) if size > 1]
    start, stop = (axes[0], axes[-1] + 1) if axes else (1, 1)
    repeated = math.prod(operand) < math.prod(shape)
    return (start, stop) if repeated and padded[start:stop] == shape[start:stop] else None


def multiply_rule(node: NodeView) -> list[Instruction]:
    if (found := _per_channel(node, Scale)) is None:
        return product(node)
    layer, index = found
    names = ("self", "other")
    input, weight = ((node.inputs[i], names[i]) for i in (1 - index, index))
    instruction = layer_call(node, layer, input, weight, None)
    layer.input = layer.input.expand(node.shape)
    return [instruction]


def add_rule(node: NodeView) -> list[Instruction]:
    alpha = node.option("alpha")
    if alpha != 1 or (found := _per_channel(node, Shift)) is None:
        return weighted_sum(node, [1, alpha])
    layer, index = found
    return [Instruction(layer, (node.inputs[1 - index], None, node.inputs[index]), node.outputs)]
