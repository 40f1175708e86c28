"""Recognising layer calls in the graph, whichever module or function made them."""

import math

from o2grad.operations.convolution import Convolution
from o2grad.operations.embedding import Embedding
from o2grad.operations.geometry import Geometry
from o2grad.operations.layer import Layer
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Instruction, NodeView, Rule, Slot, Unsuited
from o2grad.operations.operation import Shape
from o2grad.operations.pointwise import WeightedSum, product, weighted_sum
from o2grad.operations.scale import Scale, Shift

Operand = tuple[Slot | None, str]
"""An input of a node, and the name under which the node saves its value."""


def _call(
    step: NodeView, layer: Layer, input: Operand, weight: Operand, bias: Slot | None
) -> Instruction:
    if weight[0] is not None:
        layer.input = step.tensor(input[1]).contiguous()
    if input[0] is not None:
        layer.weight = step.tensor(weight[1])
    return Instruction(layer, (input[0], weight[0], bias), step.outputs)


def _matmul(step: NodeView, left: Operand, right: Operand, bias: Slot | None = None) -> Instruction:
    fan_in = 1
    if left[0] is not None:
        fan_in = step.shape_of(left[0])[-1]
    elif right[0] is not None:
        fan_in = step.shape_of(right[0])[-2]
    flipped = step.is_parameter(left[0]) and not step.is_parameter(right[0]) and bias is None
    input, weight = (right, left) if flipped else (left, right)
    return _call(step, Linear(step.shape, fan_in, flipped), input, weight, bias)


def _product(step: NodeView) -> list[Instruction]:
    return [_matmul(step, (step.inputs[0], "self"), (step.inputs[1], "mat2"))]


def _product_plus(prefix: str) -> Rule:
    def rule(step: NodeView) -> list[Instruction]:
        shift, *slots = step.inputs
        left, right = (slots[0], prefix + "1"), (slots[1], prefix + "2")
        alpha, beta = step.option("alpha"), step.option("beta")
        is_bias = len(step.shape) == 2 and shift is not None and beta == 1
        if alpha == 1 and (shift is None or (is_bias and step.shape_of(shift) == step.shape[1:])):
            return [_matmul(step, left, right, shift)]
        if slots == [None, None]:
            raise Unsuited
        middle = step.temporary(step.shape)
        shapes = [step.shape, None if shift is None else step.shape_of(shift)]
        return [
            _matmul(step, left, right)._replace(outputs=(middle,)),
            Instruction(
                WeightedSum([alpha, beta], shapes, step.shape), (middle, shift), step.outputs
            ),
        ]

    return rule


def _convolution(step: NodeView) -> list[Instruction]:
    input, weight, bias = step.inputs
    before = tuple(step.option("input").shape) if input is None else step.shape_of(input)
    kernel = (tuple(step.option("weight").shape) if weight is None else step.shape_of(weight))[2:]
    transposed = step.option("transposed")
    wide, narrow = (step.shape, before) if transposed else (before, step.shape)
    options = [step.option(name) for name in ("stride", "padding", "dilation")]
    options = [option * (len(kernel) // len(option)) for option in options]
    geometry = Geometry(wide[2:], narrow[2:], kernel, *options)
    layer = Convolution(before, step.shape, geometry, step.option("groups"), transposed)
    return [_call(step, layer, (input, "input"), (weight, "weight"), bias)]


def _embedding(step: NodeView) -> list[Instruction]:
    (weight,) = step.inputs
    layer = Embedding(step.tensor("indices"), step.shape_of(weight), step.option("padding_idx"))
    return [Instruction(layer, (None, weight, None), step.outputs)]


def _per_channel(step: NodeView, family: type[Scale]) -> tuple[Scale, int] | None:
    """The layer that an entrywise node is, if it repeats a parameter over a larger value."""
    for index, slot in enumerate(step.inputs):
        other = step.inputs[1 - index]
        if step.is_parameter(slot) and (other is None or step.shape_of(other) == step.shape):
            shape = step.shape_of(slot)
            if (axes := _spanned_axes(shape, step.shape)) is not None:
                return family(step.shape, *axes, shape), index
    return None


def _spanned_axes(operand: Shape, shape: Shape) -> tuple[int, int] | None:
    padded = (1,) * (len(shape) - len(operand)) + operand
    axes = [axis for axis, size in enumerate(padded) if size > 1]
    start, stop = (axes[0], axes[-1] + 1) if axes else (1, 1)
    repeated = math.prod(operand) < math.prod(shape)
    return (start, stop) if repeated and padded[start:stop] == shape[start:stop] else None


def _multiply(step: NodeView) -> list[Instruction]:
    if (found := _per_channel(step, Scale)) is None:
        return product(step)
    layer, index = found
    names = ("self", "other")
    input, weight = ((step.inputs[i], names[i]) for i in (1 - index, index))
    instruction = _call(step, layer, input, weight, None)
    layer.input = layer.input.expand(step.shape)
    return [instruction]


def _add(step: NodeView) -> list[Instruction]:
    alpha = step.option("alpha")
    if alpha != 1 or (found := _per_channel(step, Shift)) is None:
        return weighted_sum(step, [1, alpha])
    layer, index = found
    return [Instruction(layer, (step.inputs[1 - index], None, step.inputs[index]), step.outputs)]


RULES: dict[str, Rule] = {
    "MmBackward0": _product,
    "BmmBackward0": _product,
    "AddmmBackward0": _product_plus("mat"),
    "BaddbmmBackward0": _product_plus("batch"),
    "ConvolutionBackward0": _convolution,
    "EmbeddingBackward0": _embedding,
    "MulBackward0": _multiply,
    "AddBackward0": _add,
}
