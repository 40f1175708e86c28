"""Weights that are computed from one parameter entry by entry, as a pruned one is.

If ``W = f(θ)`` in that way, the Hessian by ``θ`` is ``diag(f') H_W diag(f') + diag(∇_W L · f'')``.
`peel` gives the tape of ``H_W``, in which `W` has its layer calls, and those two diagonals.
`rescaled` goes the other way, and puts a factor in front of a parameter.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.calls import ParameterViews
from o2grad.backprop.sweep import Reach, Sweep, activate
from o2grad.backprop.tape import Tape
from o2grad.internals import ValueType
from o2grad.operations.layer import WEIGHT, Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.operation import Operation, Shape
from o2grad.operations.pointwise import Multiply, Pointwise, WeightedSum
from o2grad.operations.shapes import ChangeShape


class Peeled(NamedTuple):
    """A Hessian as ``S H S + diag(diagonals)``, with `H` that of `tape` and ``S = diag(slopes)``.

    Both hold flat vectors by the parameter's number. An absent slope is one, and an absent
    diagonal is zero. `tape` is good for its Hessian alone, and not for a gradient.
    """

    tape: Tape
    slopes: dict[int, Tensor]
    diagonals: dict[int, Tensor]


def entrywise_source(
    instruction: Instruction, sources: Mapping[Slot, int], types: Sequence[ValueType]
) -> int | None:
    """The parameter of which the output is an entrywise function, if there is one.

    `sources` gives that parameter for the earlier slots. Entries keep their row-major order.
    """
    operation, inputs, (output, *_) = instruction
    if output is None or type(operation) not in (Pointwise, Multiply, WeightedSum, ChangeShape):
        return None
    varying = [slot for slot in inputs if slot is not None]
    if len(found := {sources.get(slot) for slot in varying}) != 1:
        return None
    broadcasts = any(types[slot].shape != types[output].shape for slot in varying)
    return None if broadcasts and not operation.rearranges else found.pop()


def peel(tape: Tape, parameters: Collection[int]) -> Peeled:
    """The tape by the computed weights, each of which takes over its parameter's number.

    That is done for those of `parameters` that have no layer call, but would get one by it.
    """
    called = {part.parameter for call in tape.calls for part in (call.weight, call.bias) if part}
    slots = {n: slot for n, slot in tape.parameter_slots if n in parameters and n not in called}
    if not slots:
        return Peeled(tape, {}, {})
    chains, operands = _chains(tape, slots), _layer_operands(tape)
    steps = activate(tape.instructions, [slot for _, slot in tape.parameter_slots])
    curved = Reach(steps, [slot for _, slot in tape.parameter_slots]).cotangents
    singular = any(instruction.operation.singular for instruction in tape.instructions)

    extended, slopes, diagonals = tape, {}, {}
    added: list[Instruction] = []
    removed: set[Operation] = set()
    for number, (links, ends) in chains.items():
        weight = next((end for end in ends if end in operands), None)
        if weight is None or any(link.operation.singular for link in links):
            continue
        # Other values matter only if they meet curvature. A penalty's sum of squares does not.
        ends = [end for end in ends if end in operands or end in curved]
        tangents, diagonal = _differentiate(tape, slots[number], links, ends)
        slope = tangents[weight]
        ratios = {end: _ratio(t, slope) for end, t in tangents.items() if not t.equal(slope)}
        # The weight's seeds also move its masked entries, where a singularity may lie.
        if (singular and not slope.all()) or not all(map(_is_moderate, (slope, *ratios.values()))):
            continue
        value_type = tape.types[slots[number]]
        extended, slots[number] = extended.with_slot(value_type)
        for end in ends:
            source, shape = slots[number], value_type.shape
            if end in ratios:
                extended, source = extended.with_slot(value_type)
                added.append(_times(ratios[end].view(shape), slots[number], source))
            added.append(Instruction(ChangeShape(shape, tape.types[end].shape), (source,), (end,)))
        removed.update(link.operation for link in links)
        slopes[number] = slope
        if diagonal is not None:
            diagonals[number] = diagonal
    if not slopes:
        return Peeled(tape, {}, {})
    kept = (each for each in tape.instructions if each.operation not in removed)
    peeled = _with_parameters(extended, slots, [*added, *kept])
    return Peeled(replace(peeled, derived_from=tape.origin), slopes, diagonals)


def rescaled(tape: Tape, factors: Mapping[int, Tensor]) -> Tape:
    """The tape by new parameters ``φ``, where ``θ = factor · φ`` entry by entry.

    `factors` has flat vectors by the parameter's number, which ``φ`` takes over.
    """
    extended, slots, added = tape, {}, []
    for number, slot in tape.parameter_slots:
        if number in factors and tape.sizes[slot]:
            shape, dtype, device = tape.types[slot]
            extended, slots[number] = extended.with_slot(tape.types[slot])
            added.append(_times(factors[number].to(device, dtype).view(shape), slots[number], slot))
    result = _with_parameters(extended, slots, [*added, *tape.instructions])
    origin = tape.derived_from and rescaled(tape.derived_from, factors)
    return replace(result, derived_from=origin)


class _Chain(NamedTuple):
    """The entrywise instructions behind one parameter, and their values that others read."""

    links: list[Instruction]
    ends: list[Slot]


def _chains(tape: Tape, slots: Mapping[int, Slot]) -> dict[int, _Chain]:
    sources = {slot: number for number, slot in slots.items()}
    chains = {number: _Chain([], []) for number in slots}
    for instruction in tape.instructions:
        if (number := entrywise_source(instruction, sources, tape.types)) is not None:
            sources |= {slot: number for slot in instruction.outputs if slot is not None}
            chains[number].links.append(instruction)
            continue
        for slot in instruction.inputs:
            if slot is not None and slot in sources and slot not in chains[sources[slot]].ends:
                chains[sources[slot]].ends.append(slot)
    return {number: chain for number, chain in chains.items() if chain.links}


def _layer_operands(tape: Tape) -> set[Slot | None]:
    """The slots that become a layer's weight or bias, as they are or rearranged."""
    found: set[Slot | None] = set()
    for operation, inputs, outputs in reversed(tape.instructions):
        if isinstance(operation, Layer):
            found.update(slot for slot in inputs[WEIGHT:] if slot is not None)
        elif operation.rearranges and inputs[0] is not None and not found.isdisjoint(outputs):
            found.add(inputs[0])
    return found


def _differentiate(
    tape: Tape, slot: Slot, links: list[Instruction], ends: list[Slot]
) -> tuple[dict[Slot, Tensor], Tensor | None]:
    """The flat slope at each of `ends`, and the curvature of the `links` themselves.

    Both matrices are diagonal, so one seed of ones gives them.
    """
    shape, dtype, device = tape.types[slot]
    ones = torch.ones(1, *shape, dtype=dtype, device=device)
    sweep = Sweep(tape, Reach(activate(links, [slot]), [slot]), ends, [slot])
    tangents, cotangents = sweep.run({slot: ones})
    slopes = {end: t.flatten().contiguous() for end in ends if (t := tangents[end]) is not None}
    curvature = cotangents.get(slot)
    return slopes, None if curvature is None else curvature.flatten()


def _ratio(tangent: Tensor, slope: Tensor) -> Tensor:
    return (tangent / slope).masked_fill_(tangent == 0, 0)


def _is_moderate(factor: Tensor) -> bool:
    """Whether entries of the Hessian can be multiplied by it twice, far from any overflow."""
    return bool(factor.abs().max() <= torch.finfo(factor.dtype).max ** 0.25)


def _times(factor: Tensor, input: Slot, output: Slot) -> Instruction:
    shape: Shape = tuple(factor.shape)
    return Instruction(Multiply([factor], [shape], shape), (input,), (output,))


def _with_parameters(
    tape: Tape, slots: Mapping[int, Slot], instructions: list[Instruction]
) -> Tape:
    """`tape` with these instructions, new `slots` for some parameters, and the calls they give."""
    parameter_slots = tuple((n, slots.get(n, slot)) for n, slot in tape.parameter_slots)
    views = ParameterViews()
    for number, slot in parameter_slots:
        views.add(number, slot, tape.types[slot].shape)
    for instruction in instructions:
        views.follow(instruction)
    calls = tuple(views.layer_calls(instructions, dict(tape.sequence_numbers)))
    return replace(
        tape, instructions=tuple(instructions), parameter_slots=parameter_slots, calls=calls
    )
