"""A gain and a shift per channel, as in a normalisation layer or any broadcast parameter."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from o2grad.linalg import seed_minor
from o2grad.operations.channels import in_order_of
from o2grad.operations.layer import BIAS, INPUT, Grid, Layer, saved_operands
from o2grad.operations.node_view import Instruction, NodeView
from o2grad.operations.operation import Seeded, Shape, add
from o2grad.operations.pointwise import product, weighted_sum


class Scale(Layer):
    """``input * weight + bias``, where the weight and bias span the output's axes ``start:stop``.

    Both have `operand_shape`. Each of their entries is a group with one channel. The axes before
    `start` are the items, and those from `stop` on are the positions.
    """

    def __init__(
        self,
        output_shape: Shape,
        start: int,
        stop: int,
        operand_shape: Shape,
        *,
        input: Tensor | None = None,
        weight: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> None:
        items, positions = math.prod(output_shape[:start]), math.prod(output_shape[stop:])
        super().__init__(
            Grid(items, positions, math.prod(output_shape[start:stop]), 1, 1),
            output_shape=output_shape,
            weight_shape=operand_shape,
            bias_shape=operand_shape,
            input=input,
            weight=weight,
            delta=delta,
        )
        self.independent_parts = items
        self._spread = (*[1] * start, *output_shape[start:stop], *[1] * len(output_shape[stop:]))
        """The shape in which the weight broadcasts against the output."""

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        return input * self._spread_out(weight)

    def push(self, tangents: Seeded) -> Seeded:
        input, weight, bias = tangents
        if input is None or weight is None:
            return super().push(tangents)
        output = self.forward(in_order_of(self.input, input), self.weight[None])
        output.addcmul_(self.input, self._spread_out(weight))
        return [output if bias is None else output.add_(self._spread_out(bias))]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        (output,), (input, weight, _) = cotangents, tangents
        if output is None or input is None or weight is None or not all(wanted[:BIAS]):
            return super().pull(cotangents, tangents, wanted)
        # With all terms present, as in a product, each pair needs only one temporary.
        output, input = (in_order_of(self.input, seeded) for seeded in (output, input))
        by_weight = self._sum(torch.mul(output, self.input).addcmul_(input, self.delta))
        by_input = self.forward(output, self.weight[None])
        by_input.addcmul_(self.delta, self._spread_out(weight))
        return [by_input, by_weight, self._sum(output) if wanted[BIAS] else None]

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        if self._input is not None and deltas[0] is not None:
            deltas = [in_order_of(self.input, deltas[0])]
        return super().bind(deltas, wanted)

    def _spread_out(self, operand: Tensor) -> Tensor:
        return operand.reshape(len(operand), *self._spread)

    def _sum(self, seeded: Tensor) -> Tensor:
        """The sum over items and positions, in the shape of the weight."""
        axes = [axis for axis, size in enumerate(self._spread, 1) if size == 1]
        summed = seed_minor.add_up(seeded, axes) if axes else seeded
        return summed.reshape(len(seeded), *self.weight_shape)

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


def multiply_rule(node: NodeView) -> list[Instruction]:
    """A `Scale` if one factor is a parameter that is repeated, and else a `Multiply`."""
    if (found := _repeated_parameter(node)) is None:
        return product(node)
    index, start, stop = found
    names = ("self", "other")
    input, weight = ((node.inputs[i], names[i]) for i in (1 - index, index))
    x, gain = saved_operands(node, input, weight)
    assert x is not None
    shape = node.shape_of(weight[0])
    layer = Scale(node.shape, start, stop, shape, input=x.expand(node.shape), weight=gain)
    return [Instruction(layer, (input[0], weight[0], None), node.outputs)]


def add_rule(node: NodeView) -> list[Instruction]:
    """A `Shift` if one term is a parameter that is repeated, and else a `WeightedSum`."""
    alpha = node.option("alpha")
    if alpha != 1 or (found := _repeated_parameter(node)) is None:
        return weighted_sum(node, [1, alpha])
    index, start, stop = found
    input, bias = node.inputs[1 - index], node.inputs[index]
    layer = Shift(node.shape, start, stop, node.shape_of(bias))
    return [Instruction(layer, (input, None, bias), node.outputs)]


def _repeated_parameter(node: NodeView) -> tuple[int, int, int] | None:
    """Which of a node's two inputs is a parameter that is broadcast over the other, if any.

    The result is that input's index, then the `start` and `stop` of the axes that it spans.
    """
    for index, slot in enumerate(node.inputs):
        other = node.inputs[1 - index]
        fits = node.is_parameter(slot) and (other is None or node.shape_of(other) == node.shape)
        if fits and (axes := _spanned_axes(node.shape_of(slot), node.shape)):
            return index, *axes
    return None


def _spanned_axes(operand: Shape, shape: Shape) -> tuple[int, int] | None:
    """The run of axes of `shape` that `operand` fills, if it is repeated along all others."""
    padded = (1,) * (len(shape) - len(operand)) + operand
    axes = [axis for axis, size in enumerate(padded) if size > 1]
    start, stop = (axes[0], axes[-1] + 1) if axes else (1, 1)
    repeated = math.prod(operand) < math.prod(shape)
    return (start, stop) if repeated and padded[start:stop] == shape[start:stop] else None
