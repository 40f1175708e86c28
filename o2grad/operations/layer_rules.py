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
    node: NodeView, layer: Layer, input: Operand, weight: Operand, bias: Slot | None
) -> Instruction:
    if weight[0] is not None:
        layer.input = node.tensor(input[1]).contiguous()
    if input[0] is not None:
        layer.weight = node.tensor(weight[1])
    return Instruction(layer, (input[0], weight[0], bias), node.outputs)


def _matmul(node: NodeView, left: Operand, right: Operand, bias: Slot | None = None) -> Instruction:
    fan_in = 1
    if left[0] is not None:
        fan_in = node.shape_of(left[0])[-1]
    elif right[0] is not None:
        fan_in = node.shape_of(right[0])[-2]
    flipped = node.is_parameter(left[0]) and not node.is_parameter(right[0]) and bias is None
    input, weight = (right, left) if flipped else (left, right)
    return _call(node, Linear(node.shape, fan_in, flipped), input, weight, bias)


def _product(node: NodeView) -> list[Instruction]:
    return [_matmul(node, (node.inputs[0], "self"), (node.inputs[1], "mat2"))]


def _product_plus(prefix: str) -> Rule:
    def rule(node: NodeView) -> list[Instruction]:
        shift, *slots = node.inputs
        left, right = (slots[0], prefix + "1"), (slots[1], prefix + "2")
        alpha, beta = node.option("alpha"), node.option("beta")
        is_bias = len(node.shape) == 2 and shift is not None and beta == 1
        if alpha == 1 and (shift is None or (is_bias and node.shape_of(shift) == node.shape[1:])):
            return [_matmul(node, left, right, shift)]
        if slots == [None, None]:
            raise Unsuited
        middle = node.temporary(node.shape)
        shapes = [node.shape, None if shift is None else node.shape_of(shift)]
        return [
            _matmul(node, left, right)._replace(outputs=(middle,)),
            Instruction(
                WeightedSum([alpha, beta], shapes, node.shape), (middle, shift), node.outputs
            ),
        ]

    return rule


def _convolution(node: NodeView) -> list[Instruction]:
    input, weight, bias = node.inputs
    before = tuple(node.option("input").shape) if input is None else node.shape_of(input)
    kernel = (tuple(node.option("weight").shape) if weight is None else node.shape_of(weight))[2:]
    transposed = node.option("transposed")
    wide, narrow = (node.shape, before) if transposed else (before, node.shape)
    options = [node.option(name) for name in ("stride", "padding", "dilation")]
    options = [option * (len(kernel) // len(option)) for option in options]
    geometry = Geometry(wide[2:], narrow[2:], kernel, *options)
    layer = Convolution(before, node.shape, geometry, node.option("groups"), transposed)
    return [_call(node, layer, (input, "input"), (weight, "weight"), bias)]


def _embedding(node: NodeView) -> list[Instruction]:
    (weight,) = node.inputs
    layer = Embedding(node.tensor("indices"), node.shape_of(weight), node.option("padding_idx"))
    return [Instruction(layer, (None, weight, None), node.outputs)]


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


def _multiply(node: NodeView) -> list[Instruction]:
    if (found := _per_channel(node, Scale)) is None:
        return product(node)
    layer, index = found
    names = ("self", "other")
    input, weight = ((node.inputs[i], names[i]) for i in (1 - index, index))
    instruction = _call(node, layer, input, weight, None)
    layer.input = layer.input.expand(node.shape)
    return [instruction]


def _add(node: NodeView) -> list[Instruction]:
    alpha = node.option("alpha")
    if alpha != 1 or (found := _per_channel(node, Shift)) is None:
        return weighted_sum(node, [1, alpha])
    layer, index = found
    return [Instruction(layer, (node.inputs[1 - index], None, node.inputs[index]), node.outputs)]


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
