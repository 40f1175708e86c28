"""The CPU's fused LSTM layer, unrolled into the operations that it stands for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from o2grad.linalg.tiles import consecutive
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Instruction, NodeView, Slot, Unsuited
from o2grad.operations.operation import Operation, Seeded, Shape
from o2grad.operations.pointwise import Factor, Multiply, WeightedSum
from o2grad.operations.shapes import ChangeShape, Join, Permute, Split

# oneDNN's number for this kind of cell.
LSTM = 2

Value = tuple[Slot | None, Tensor]
"""A value of the forward pass, with its slot if it varies."""


class GateActivation(Operation):
    """An entrywise function with given first and second derivatives: a sigmoid or a tanh."""

    curved = True
    independent_parts = 0

    def __init__(self, slope: Tensor, second: Tensor) -> None:
        self._slope, self._curvature = Factor(slope), Factor(second)

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        assert deltas[0] is not None
        self._curvature = Factor(self._curvature.value * deltas[0][0])
        return super().bind(deltas, wanted)

    def push(self, tangents: Seeded) -> Seeded:
        return [self._slope.add_product(None, tangents[0])]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return [self._curvature.add_product(self.push(cotangents)[0], tangents[0])]


class _Unroller:
    """Repeats a node's forward pass, and lists the instructions for the values that vary."""

    def __init__(self, node: NodeView) -> None:
        self._node = node
        self.instructions: list[Instruction] = []

    def append(
        self, operation: Operation, inputs: Sequence[Value], *results: Tensor
    ) -> list[Value]:
        """List `operation` unless its `inputs` are all constant, and return its `results`."""
        slots = tuple(slot for slot, _ in inputs)
        if all(slot is None for slot in slots):
            return [(None, result) for result in results]
        outputs = tuple(self._node.temporary(_shape(result)) for result in results)
        self.instructions.append(Instruction(operation, slots, outputs))
        return list(zip(outputs, results, strict=True))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.append(ChangeShape(_shape(x[1]), shape), [x], x[1].reshape(shape))[0]

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        parts = x[1].chunk(count, axis)
        spans = consecutive([part.shape[axis] for part in parts])
        return self.append(Split(_shape(x[1]), axis + 1, spans), [x], *parts)

    def linear(self, x: Value, weight: Value, bias: Value) -> Value:
        result = torch.addmm(bias[1], x[1], weight[1])
        layer = Linear(_shape(result), len(weight[1]), x[1], weight[1])
        return self.append(layer, [x, weight, bias], result)[0]

    def add(self, a: Value, b: Value) -> Value:
        shape = _shape(a[1])
        return self.append(WeightedSum([1, 1], [shape, shape], shape), [a, b], a[1] + b[1])[0]

    def multiply(self, a: Value, b: Value) -> Value:
        shape = _shape(a[1])
        partners = [None if own[0] is None else other[1] for own, other in ((a, b), (b, a))]
        return self.append(Multiply(partners, [shape, shape], shape), [a, b], a[1] * b[1])[0]

    def activate(self, x: Value, by_tanh: Tensor) -> Value:
        """`tanh` where `by_tanh` holds, and `sigmoid` elsewhere."""
        t, s = x[1].tanh(), x[1].sigmoid()
        slope = torch.where(by_tanh, 1 - t * t, s * (1 - s))
        second = slope * torch.where(by_tanh, -2 * t, 1 - 2 * s)
        return self.append(GateActivation(slope, second), [x], torch.where(by_tanh, t, s))[0]

    def end(self, x: Value, slot: Slot | None) -> None:
        """Make `x` the node's output in `slot`, if the loss uses that."""
        if slot is not None and x[0] is not None:
            reshape = ChangeShape(_shape(x[1]), self._node.shape_of(slot))
            self.instructions.append(Instruction(reshape, (x[0],), (slot,)))


def _shape(value: Tensor) -> Shape:
    return tuple(value.shape)


def lstm_rule(node: NodeView) -> list[Instruction]:
    """One layer and direction of an LSTM, as oneDNN runs it in float32."""
    if node.option("mode") != LSTM or node.option("batch_sizes"):
        raise Unsuited
    names = ("input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_")
    x, *parameters, h, c = zip(node.inputs, map(node.tensor, names), strict=True)
    (length, batch, features), width = x[1].shape, node.option("hidden_size")
    run = _Unroller(node)
    weight_ih, weight_hh = (run.append(Permute([0, 2, 1]), [w], w[1].T)[0] for w in parameters[:2])
    biases = parameters[2:] if node.option("has_biases") else [(None, x[1].new_zeros(()))] * 2
    projections = run.linear(run.reshape(x, length * batch, features), weight_ih, biases[0])
    is_candidate = torch.arange(4 * width, device=x[1].device) // width == 2
    order = slice(None, None, -1 if node.option("reverse") else 1)
    states = []
    for projection in run.split(projections, 0, length)[order]:
        gates = run.activate(run.add(projection, run.linear(h, weight_hh, biases[1])), is_candidate)
        input_gate, forget_gate, candidate, output_gate = run.split(gates, 1, 4)
        c = run.add(run.multiply(forget_gate, c), run.multiply(input_gate, candidate))
        h = run.multiply(output_gate, run.activate(c, is_candidate.any()))
        states.append(h)
    if node.outputs[0] is not None:
        sequence = torch.stack([value for _, value in states[order]])
        join = Join(Split(_shape(sequence), 1, range(length)))
        run.end(run.append(join, states[order], sequence)[0], node.outputs[0])
    run.end(h, node.outputs[1])
    run.end(c, node.outputs[2])
    return run.instructions
