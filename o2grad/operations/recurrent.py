"""The CPU's fused LSTM layer and CUDA's fused cells, unrolled into what they stand for."""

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


class _Identity(Operation):
    """Hands on each of several values as it is."""

    independent_parts = 0

    def push(self, tangents: Seeded) -> Seeded:
        return tangents

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return cotangents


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

    def shift(self, x: Value, bias: Value | None) -> Value:
        """Add a bias, as a `Linear` without a weight, since only the calls of those are stacked."""
        if bias is None:
            return x
        layer, nothing = Linear(_shape(x[1]), 1, None, None), (None, x[1])
        return self.add(x, self.append(layer, [nothing, nothing, bias], bias[1].expand_as(x[1]))[0])

    def add(self, a: Value, b: Value, factor: float = 1) -> Value:
        """``a + factor · b``"""
        shape, result = _shape(a[1]), a[1].add(b[1], alpha=factor)
        return self.append(WeightedSum([1, factor], [shape, shape], shape), [a, b], result)[0]

    def multiply(self, a: Value, b: Value) -> Value:
        shape = _shape(a[1])
        partners = [None if own[0] is None else other[1] for own, other in ((a, b), (b, a))]
        return self.append(Multiply(partners, [shape, shape], shape), [a, b], a[1] * b[1])[0]

    def activate(self, x: Value, by_tanh: Tensor | bool) -> Value:
        """`tanh` where `by_tanh` holds, and `sigmoid` elsewhere."""
        if isinstance(by_tanh, bool):
            result, slope, ratio = _activation(x[1], by_tanh)
        else:
            both = zip(_activation(x[1], True), _activation(x[1], False), strict=True)
            result, slope, ratio = (torch.where(by_tanh, *pair) for pair in both)
        return self.append(GateActivation(slope, slope * ratio), [x], result)[0]

    def lstm_step(self, gates: Value, c: Value, is_candidate: Tensor) -> tuple[Value, Value]:
        """The next ``(h, c)``, from the gates before their activation."""
        entry, forget, candidate, output = self.split(self.activate(gates, is_candidate), 1, 4)
        c = self.add(self.multiply(forget, c), self.multiply(entry, candidate))
        return self.multiply(output, self.activate(c, True)), c

    def end(self, x: Value, slot: Slot | None) -> None:
        """Make `x` the node's output in `slot`, if the loss uses that."""
        if slot is not None and x[0] is not None:
            reshape = ChangeShape(_shape(x[1]), self._node.shape_of(slot))
            self.instructions.append(Instruction(reshape, (x[0],), (slot,)))


def _activation(x: Tensor, is_tanh: bool) -> tuple[Tensor, Tensor, Tensor]:
    """``f``, ``f'`` and ``f'' / f'`` for a tanh or a sigmoid."""
    y = x.tanh() if is_tanh else x.sigmoid()
    return (y, 1 - y * y, -2 * y) if is_tanh else (y, y * (1 - y), 1 - 2 * y)


def _is_candidate(gates: Tensor) -> Tensor:
    """Which of an LSTM's gates take a tanh: the third quarter."""
    count = gates.shape[1]
    return torch.arange(count, device=gates.device) // (count // 4) == 2


def _shape(value: Tensor) -> Shape:
    return tuple(value.shape)


def lstm_rule(node: NodeView) -> list[Instruction]:
    """One layer and direction of an LSTM, as oneDNN runs it in float32."""
    if node.option("mode") != LSTM or node.option("batch_sizes"):
        raise Unsuited
    names = ("input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_")
    x, *parameters, h, c = zip(node.inputs, map(node.tensor, names), strict=True)
    length, batch, features = x[1].shape
    run = _Unroller(node)
    weight_ih, weight_hh = (run.append(Permute([0, 2, 1]), [w], w[1].T)[0] for w in parameters[:2])
    biases = parameters[2:] if node.option("has_biases") else [(None, x[1].new_zeros(()))] * 2
    projections = run.linear(run.reshape(x, length * batch, features), weight_ih, biases[0])
    is_candidate = _is_candidate(projections[1])
    order = slice(None, None, -1 if node.option("reverse") else 1)
    states = []
    for projection in run.split(projections, 0, length)[order]:
        gates = run.add(projection, run.linear(h, weight_hh, biases[1]))
        h, c = run.lstm_step(gates, c, is_candidate)
        states.append(h)
    if node.outputs[0] is not None:
        sequence = torch.stack([value for _, value in states[order]])
        join = Join(Split(_shape(sequence), 1, range(length)))
        run.end(run.append(join, states[order], sequence)[0], node.outputs[0])
    run.end(h, node.outputs[1])
    run.end(c, node.outputs[2])
    return run.instructions


def _cell_inputs(run: _Unroller, node: NodeView, state: str) -> tuple[Value, Value, Value]:
    """A fused cell's gates from the input and from `h`, each with its bias, and its `state`."""
    names = ("input_gates", "hidden_gates", state)
    from_input, from_hidden, before = zip(node.inputs[:3], map(node.tensor, names), strict=True)
    input_bias, hidden_bias = (
        None if node.option(name) is None else (slot, node.tensor(name))
        for slot, name in zip(node.inputs[3:], ("input_bias", "hidden_bias"), strict=True)
    )
    return run.shift(from_input, input_bias), run.shift(from_hidden, hidden_bias), before


def lstm_cell_rule(node: NodeView) -> list[Instruction]:
    """One step of an LSTM on CUDA, after its two matrix products."""
    run = _Unroller(node)
    from_input, from_hidden, c = _cell_inputs(run, node, "cx")
    h, c = run.lstm_step(run.add(from_input, from_hidden), c, _is_candidate(from_input[1]))
    # A node's gradients are looked for at its last instruction, so that has both outputs.
    return [*run.instructions, Instruction(_Identity(), (h[0], c[0]), node.outputs[:2])]


def gru_cell_rule(node: NodeView) -> list[Instruction]:
    """One step of a GRU on CUDA, after its two matrix products."""
    run = _Unroller(node)
    *both, h = _cell_inputs(run, node, "hx")
    for_reset, for_update, for_candidate = zip(*(run.split(g, 1, 3) for g in both), strict=True)
    reset, update = (run.activate(run.add(*pair), False) for pair in (for_reset, for_update))
    recalled = run.multiply(reset, for_candidate[1])
    candidate = run.activate(run.add(for_candidate[0], recalled), True)
    run.end(run.add(candidate, run.multiply(update, run.add(h, candidate, -1))), node.outputs[0])
    return run.instructions
