"""Tapes of other matrices than the Hessian, which share the values of the tape they come from."""

import copy
from collections.abc import Mapping, Sequence

from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.errors import O2Error
from o2grad.linalg import kernels
from o2grad.operations.layer import BIAS, INPUT, WEIGHT, Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.operation import Seeded, add


def gauss_newton(tape: Tape) -> Tape:
    """``Jᵀ Λ J``: the network has no curvature, and the loss sees nothing but its outputs."""
    if not tape.predictions:
        raise O2Error(
            "gauss_newton() must know where the network ends and the loss begins. Compute the "
            "loss from the network's predictions with model.criterion(output, target)."
        )
    network: set[Slot | None] = set(tape.predictions)
    for _, inputs, outputs in reversed(tape.instructions):
        if any(slot is not None and slot in network for slot in outputs):
            network.update(inputs)
    network.discard(None)
    seen: set[Slot | None] = set(tape.predictions)
    derived = tape.derive()
    for index, (operation, inputs, outputs) in enumerate(tape.instructions):
        if network.isdisjoint(outputs):
            inputs = tuple(slot if slot in seen else None for slot in inputs)
        elif operation.curved:
            operation = copy.copy(operation)
            operation.curved = operation.singular = False
        if not seen.isdisjoint(inputs):
            seen.update(slot for slot in outputs if slot is not None and slot not in network)
        derived.instructions[index] = Instruction(operation, inputs, outputs)
    return derived


def projected(tape: Tape, bases: Mapping[int, Tensor]) -> Tape:
    """The tape with each weight in `bases` replaced by the parameter of a `Projected` layer."""
    derived = tape.derive()
    slots: dict[int, Slot] = {}
    for parameter in bases:
        derived.parameter_slots.pop(parameter, None)
    for index, (whole, inputs, outputs) in enumerate(tape.instructions):
        if not isinstance(whole, Layer) or (weight := inputs[WEIGHT]) is None:
            continue
        if (view := tape.views.get(weight)) and (parameter := view.parameter) in bases:
            layer = Projected(whole, bases[parameter])
            if parameter not in slots:
                kind = tape.types[weight]._replace(shape=layer.weight_shape)
                slots[parameter] = derived.new_parameter(parameter, kind)
            rewired = (*inputs[:WEIGHT], slots[parameter], *inputs[WEIGHT + 1 :])
            derived.instructions[index] = Instruction(layer, rewired, outputs)
    return derived


class Projected(Layer):
    """`whole`, with the weight ``C Aᵀ`` and `C` as its parameter. `A` is ``fan_in × n``.

    It stands in only where the weight meets no tangent of the input.
    """

    curved = False

    def __init__(self, whole: Layer, basis: Tensor) -> None:
        self._whole = whole
        self.grid = whole.grid._replace(fan_in=basis.shape[1])
        self.input = whole.unfold(slice(0, len(basis))) @ basis.to(whole.delta)
        self.delta, self.output_shape, self.independent_parts = (
            whole.delta,
            whole.output_shape,
            whole.independent_parts,
        )
        self.weight_shape = (self.grid.channels, self.grid.fan_in)

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        product = kernels.bmm(input.flatten(1, 3), weight.flatten(0, 1).T[None])
        return self.from_grid(product.view(*self.grid[:3], len(weight), -1).movedim(3, 0))

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        raise AssertionError("the whole layer pulls to the input")

    def to_grid(self, seeded: Tensor) -> Tensor:
        return self._whole.to_grid(seeded)

    def from_grid(self, seeded: Tensor) -> Tensor:
        return self._whole.from_grid(seeded)

    def arrange(self, weight: Tensor) -> Tensor:
        return weight[:, None, :, :, None]

    def unfold(self, columns: slice) -> Tensor:
        return self.input[..., columns]

    def push(self, tangents: Seeded) -> Seeded:
        input, weight, bias = tangents
        (output,) = self._whole.push([input, None, bias])
        return [add(output, None if weight is None else self.forward(self.input[None], weight))]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        others = self._whole.pull(cotangents, [None] * 3, [wanted[INPUT], False, wanted[BIAS]])
        weight = self.pull_weight(cotangents[0], None) if wanted[WEIGHT] else None
        return [others[INPUT], weight, others[BIAS]]
