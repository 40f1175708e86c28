"""Telling a harmless infinite slope from a singularity.

An entry is *steep* if an operation's slope by it is not finite, as at the zeros in
``relu(x).sqrt()``. Operations take such a slope as zero. That is exact if no parameter moves the
entry, because a mask or a dead unit lies between them.

To find out, *marks* go back from the steep entries towards the parameters. They are cotangents
with one seed, random at the marked entries and zero elsewhere. A linear map pulls them like any
other, so they vanish behind a mask and cancel in ``x - x``. Where a slope may be zero at this point
only, as that of ``x²`` is, the mark is made NaN, which no factor of zero removes.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from o2grad.backprop.sweep import connect
from o2grad.internals import ValueType
from o2grad.operations.entrywise import Entrywise
from o2grad.operations.layer import INPUT, Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.normalise import Softmax
from o2grad.operations.operation import Seeded
from o2grad.operations.pointwise import Multiply, Pointwise


def first_singularity(
    instructions: Sequence[Instruction], types: Sequence[ValueType]
) -> int | None:
    """The index of the first bound instruction with a singularity that no sweep would notice."""
    tracer = _MarkTracer(instructions, types)
    steep = [index for index, each in enumerate(instructions) if each.operation.steep]
    singular = [index for index, each in enumerate(instructions) if each.operation.singular]
    for suspects, is_reached in ((steep, tracer.moves), (singular, tracer.moves_without_slope)):
        if suspects and is_reached(suspects):
            return next((index for index in suspects if is_reached([index])), suspects[0])
    return None


class _MarkTracer:
    """Follows marks back through some bound `instructions`, whose slots have these `types`."""

    def __init__(self, instructions: Sequence[Instruction], types: Sequence[ValueType]) -> None:
        self._instructions, self._types = instructions, types
        self._generators: dict[torch.device, torch.Generator] = {}

    def moves(self, steep: list[int]) -> bool:
        """Whether the steep entries of these instructions depend on any parameter."""
        marked: dict[Slot | None, Tensor] = {}
        starts = set(steep)
        for index in range(max(steep), -1, -1):
            operation, inputs, outputs = instruction = self._instructions[index]
            given = [marked.pop(slot, None) for slot in outputs]
            found = [*zip(inputs, self._sources(instruction, given), strict=False)]
            if index in starts:
                found += zip(inputs, self._renewed(operation.steep), strict=True)
            for slot, marks in found:
                if slot is not None and marks is not None and marks.any():
                    marked[slot] = marked.get(slot, 0) + marks
        # No instruction computes what is left, so it belongs to parameters.
        return any(marks.any() for marks in marked.values())

    def moves_without_slope(self, singular: list[int]) -> bool:
        """Whether a level entry with infinite curvature moves, as in ``(x * x).norm()`` at zero.

        A sweep notices only entries that have a tangent. A level one moves if a curved operation
        has made it level, and not if tangents have cancelled, as those of two equal samples do.
        """
        marked: dict[Slot | None, Tensor] = {}
        starts = set(singular)
        for index in range(max(singular), -1, -1):
            operation, inputs, outputs = instruction = self._instructions[index]
            given = [marked.pop(slot, None) for slot in outputs]
            # The backward of a ReLU, in a gradient penalty, masks a unit and does not bend it.
            is_mask = isinstance(operation, Entrywise) and not operation.curved
            bends = not (is_mask or _is_linear(instruction))
            for slot, marks in zip(inputs, self._sources(instruction, given), strict=False):
                if slot is not None and marks is not None:
                    level = marks * self._is_level(slot)
                    if bends and not level.equal(marks):
                        return True
                    marked[slot] = marked.get(slot, 0) + level
            if index in starts and isinstance(operation, Pointwise):
                assert operation.undefined is not None
                noise = self._noise_at(inputs[0]) * operation.undefined
                marked[inputs[0]] = marked.get(inputs[0], 0) + noise * self._is_level(inputs[0])
        return False

    def _sources(self, instruction: Instruction, given: Seeded) -> Seeded:
        """The marks of the inputs, from those `given` for the outputs."""
        operation, inputs, _ = instruction
        if not any(marks is not None and marks.any() for marks in given):
            return []

        def pull(cotangents: Seeded) -> Seeded:
            return operation.pull(cotangents, [None] * len(inputs), [s is not None for s in inputs])

        if _is_linear(instruction):
            if isinstance(operation, Pointwise) and operation.has_kink:
                # A level input may lie on the kink. A ReLU does not keep its value to tell.
                given = _as_nan(given, self._is_level(inputs[0]))
            pulled = pull(given)
            return [m if m is None else m.where(m.isfinite(), self._noise(m)) for m in pulled]
        if isinstance(operation, Multiply):
            # A factor of zero hides the other one, and gets the mark itself.
            return self._renewed(pull(_as_nan(self._renewed(given), operation.both_zero())))
        if type(operation) is Softmax:
            given = [m if m is None else m * (operation.probabilities != 0) for m in given]
        pulled = pull(_as_nan(given))
        if isinstance(operation, Layer):
            # An input of zero hides the weight in the same way.
            pulled = [pulled[INPUT], *pull(self._renewed(given))[INPUT + 1 :]]
        return self._renewed(pulled)

    def _is_level(self, slot: Slot | None) -> Tensor | bool:
        """The entries that have no slope by any parameter, as ``x²`` has none at zero."""
        tangent = self._tangents.get(slot)
        return tangent is None or tangent == 0

    @cached_property
    def _tangents(self) -> dict[Slot | None, Tensor | None]:
        """The tangent of each slot along one random direction of the parameters."""
        tangents: dict[Slot | None, Tensor | None] = {}
        for operation, inputs, outputs in self._instructions:
            for slot in inputs:
                if slot is not None and slot not in tangents:
                    tangents[slot] = self._noise_at(slot)
            given = [None if slot is None else tangents[slot] for slot in inputs]
            moves = any(tangent is not None for tangent in given)
            pushed = operation.push(given) if moves else [None] * len(outputs)
            tangents.update(zip(outputs, pushed, strict=True))
        return tangents

    def _renewed(self, marks: Seeded) -> Seeded:
        """New random values at the marked entries, so that they cancel no other marks."""
        return [m if m is None else self._noise(m) * (m != 0) for m in marks]

    def _noise_at(self, slot: Slot | None) -> Tensor:
        assert slot is not None
        shape, dtype, device = self._types[slot]
        return self._noise(torch.empty(1, *shape, dtype=dtype, device=device))

    def _noise(self, like: Tensor) -> Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(0)
        return like.new_empty(like.shape).uniform_(1, 2, generator=self._generators[like.device])


def _is_linear(instruction: Instruction) -> bool:
    return instruction.operation.linear_unless_curved and not connect(*instruction).curved


def _as_nan(marks: Seeded, entries: Tensor | bool = True) -> Seeded:
    """The marks, with NaN for those among these `entries`."""
    return [m if m is None else m.masked_fill((m != 0) & entries, torch.nan) for m in marks]
