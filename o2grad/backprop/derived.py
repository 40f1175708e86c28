"""Tapes of other matrices than the Hessian, which share the values of the tape they come from."""

import copy
from collections.abc import Mapping

from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.errors import O2Error
from o2grad.operations.layer import WEIGHT, Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.projected import Projected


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
