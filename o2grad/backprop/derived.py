"""Tapes of other matrices than the Hessian, which share the values of the tape they come from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.errors import O2Error
from o2grad.linalg import kernels
from o2grad.operations.layer import BIAS, INPUT, WEIGHT, Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.operation import Seeded, add


def gauss_newton(tape: Tape) -> Tape:
    """The tape of the Gauss-Newton part ``Jᵀ Λ J``.

    `J` is the Jacobian of the predictions, and ``Λ`` the loss's Hessian by them. So the network's
    operations lose their curvature, and the loss's operations lose every input that does not come
    from the predictions.
    """
    if not tape.predictions:
        raise O2Error(
            "This read must know where the network ends and the loss begins. Compute the "
            "loss from the network's predictions with model.criterion(output, target). For a "
            "residual r, wrap the net as O2Model(net, nn.MSELoss()), and in place of "
            "model.watch(r.square().mean()) write model.criterion(r, torch.zeros_like(r)). Such "
            "losses can be added."
        )
    network: set[Slot | None] = set(tape.predictions)
    for _, inputs, outputs in reversed(tape.instructions):
        if any(slot is not None and slot in network for slot in outputs):
            network.update(inputs)
    network.discard(None)

    from_predictions: set[Slot | None] = set(tape.predictions)
    instructions = []
    for operation, inputs, outputs in tape.instructions:
        if network.isdisjoint(outputs):
            inputs = tuple(slot if slot in from_predictions else None for slot in inputs)
        elif operation.curved:
            operation = operation.linearised()
        if not from_predictions.isdisjoint(inputs):
            from_predictions.update(s for s in outputs if s is not None and s not in network)
        instructions.append(Instruction(operation, inputs, outputs))

    calls = []
    for call in tape.calls:
        layer, inputs, _ = instructions[call.instruction]
        assert isinstance(layer, Layer)
        weight = None if inputs[WEIGHT] is None else call.weight
        bias = None if inputs[BIAS] is None else call.bias
        if weight or bias:
            calls.append(call._replace(layer=layer, weight=weight, bias=bias))
    return replace(
        tape, instructions=tuple(instructions), calls=tuple(calls), derived_from=tape.origin
    )


def projected(tape: Tape, bases: Mapping[int, Tensor]) -> Tape:
    """The tape by new parameters `C`, where some weights move only by ``C Aᵀ``.

    `bases` gives `A` by the number of each such weight, and `C` takes over that number.
    """
    instructions, calls = list(tape.instructions), list(tape.calls)
    slots: dict[int, Slot] = {}
    extended = tape
    for index, call in enumerate(tape.calls):
        if call.weight is None or (parameter := call.weight.parameter) not in bases:
            continue
        layer = Projected(call.layer, bases[parameter])
        _, (input, weight, bias), outputs = instructions[call.instruction]
        if parameter not in slots:
            assert weight is not None
            value_type = tape.types[weight]._replace(shape=layer.weight_shape)
            extended, slots[parameter] = extended.with_slot(value_type)
        channels, rank = layer.weight_shape
        whole = ParameterSlice(parameter, 0, (1, channels, rank, 1), (channels * rank, rank, 1, 1))
        instructions[call.instruction] = Instruction(
            layer, (input, slots[parameter], bias), outputs
        )
        calls[index] = call._replace(layer=layer, weight=whole)
    others = [(number, slot) for number, slot in tape.parameter_slots if number not in bases]
    return replace(
        extended,
        instructions=tuple(instructions),
        parameter_slots=(*others, *slots.items()),
        calls=tuple(calls),
        derived_from=tape.origin,
    )


class Projected(Layer):
    """The layer call `whole`, whose weight moves by ``C Aᵀ`` for a new parameter `C`.

    `A` is the `basis`, ``fan_in × rank``. So by `C` this is a layer with the patches ``Aᵀ a``. It
    has no curvature, and so stands in only where the weight meets no tangent of the input.
    """

    curved = False

    def __init__(self, whole: Layer, basis: Tensor) -> None:
        grid = whole.grid._replace(fan_in=basis.shape[1])
        super().__init__(
            grid,
            output_shape=whole.output_shape,
            weight_shape=(grid.channels, grid.fan_in),
            bias_shape=whole.bias_shape,
            input=whole.unfold(slice(0, len(basis))) @ basis.to(whole.delta),
            delta=whole.delta,
        )
        self._whole, self.independent_parts = whole, whole.independent_parts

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
