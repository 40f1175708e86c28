"""Telling a harmless infinite slope from a singularity.

An entry is *steep* if an operation's slope by it is not finite, as at the zeros in
``relu(x).sqrt()``. Operations take such a slope as zero. That is exact if no parameter moves the
entry, because a mask or a dead unit lies between them.

To find out, *marks* go back from the steep entries towards the parameters. They are cotangents
with one seed, random at the marked entries and zero elsewhere. A linear map pulls them like any
other, so they vanish behind a mask and cancel in ``x - x``. Where a slope may be zero at this point
only, as that of ``x²`` is, the mark is made NaN, which no factor of zero removes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from o2grad.backprop.sweep import connect
from o2grad.errors import NotFiniteError
from o2grad.internals import ValueType
from o2grad.operations.entrywise import Entrywise
from o2grad.operations.generic import Generic
from o2grad.operations.layer import INPUT, Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.normalise import Softmax
from o2grad.operations.operation import Operation, Seeded
from o2grad.operations.pointwise import Multiply, Pointwise

Marks = dict[Slot | None, Tensor]
"""The marks that have reached each slot."""
Rebind = Callable[[Marks], Iterable[Instruction]]
"""Gives the instructions that lead to some marks anew, with those in place of the loss's ``δ``."""


def hidden_singularities(
    instructions: Sequence[Instruction],
    types: Sequence[ValueType],
    roots: Iterable[Slot],
    rebind: Rebind,
) -> dict[Slot | None, int]:
    """The slots of the parameters that move a singularity which no sweep would notice.

    Each comes with the index of an instruction to blame. `roots` are the slots of the loss.
    """
    tracer = _MarkTracer(instructions, types, rebind)
    operations = dict(enumerate(each.operation for each in instructions))
    steep = {index: each.steep for index, each in operations.items() if each.steep}
    if jumps := [index for index in steep if _is_jump(operations[index])]:
        for index, used in tracer.used_entries(jumps, roots).items():
            steep[index] = [None if marks is None else marks * used for marks in steep[index]]
    found: dict[Slot | None, int] = {}
    if steep and (movers := tracer.movers(steep)):
        first = next((i for i in steep if tracer.movers({i: steep[i]})), min(steep))
        found |= dict.fromkeys(movers, first)
    for are_cones in (False, True):
        undefined = {
            index: each.undefined[None]
            for index, each in operations.items()
            if isinstance(each, Pointwise)
            and each.undefined is not None
            and each.is_cone == are_cones
        }
        if undefined and tracer.moves_without_slope(undefined, are_cones):
            suspects = (
                i for i in undefined if tracer.moves_without_slope({i: undefined[i]}, are_cones)
            )
            movers = tracer.movers({index: [entries] for index, entries in undefined.items()})
            found = dict.fromkeys(movers, next(suspects, min(undefined))) | found
    return found


class _MarkTracer:
    """Follows marks back through some bound `instructions`, whose slots have these `types`."""

    def __init__(
        self, instructions: Sequence[Instruction], types: Sequence[ValueType], rebind: Rebind
    ) -> None:
        self._instructions, self._types, self._rebind = instructions, types, rebind
        self._generators: dict[torch.device, torch.Generator] = {}

    def movers(self, entries: Mapping[int, Seeded]) -> list[Slot | None]:
        """The parameters on which these `entries` of some instructions' inputs depend."""
        marked: Marks = {}
        for index in range(max(entries), -1, -1):
            _, inputs, outputs = instruction = self._instructions[index]
            given = [marked.pop(slot, None) for slot in outputs]
            _collect(marked, inputs, self._sources(instruction, given))
            for slot, start in zip(inputs, entries.get(index, ()), strict=False):
                if slot is not None and start is not None:
                    _collect(marked, [slot], [self._noise_at(slot) * start])
        # No instruction computes what is left, so it belongs to parameters.
        return [slot for slot, marks in marked.items() if marks.any()]

    def used_entries(self, indices: list[int], roots: Iterable[Slot]) -> dict[int, Tensor | bool]:
        """The entries of these instructions' outputs that no fixed mask keeps from the loss."""
        marked: Marks = {slot: self._noise_at(slot) for slot in roots}
        used: dict[int, Tensor | bool] = dict.fromkeys(indices, False)
        for index in range(len(self._instructions) - 1, min(indices) - 1, -1):
            operation, inputs, outputs = instruction = self._instructions[index]
            given = [marked.pop(slot, None) for slot in outputs]
            if not _has_marks(given):
                continue
            if index in used and given[0] is not None:
                used[index] = given[0] != 0
            # A jump may wake a dead unit.
            has_units = _has_kink(operation) or isinstance(operation, Entrywise)
            is_fixed = _is_linear(instruction) and not has_units
            pulled = _pull(instruction, given if is_fixed else _as_nan(given))
            _collect(marked, inputs, self._renewed(pulled))
        return used

    def moves_without_slope(self, entries: Mapping[int, Tensor], are_cones: bool) -> bool:
        """Whether a level one among these `entries`, whose curvature is infinite, moves too fast.

        A sweep notices only entries that have a tangent. A level one may still move like ``|t|``,
        behind a kink, or like ``t²``. The second is harmless under a real power such as ``** 1.5``,
        but not at the tip of a cone, as in ``(x * x).norm()`` at zero.
        """
        marked: Marks = {}
        # The marks of values that have slopes, which cancel later; and the same without signs.
        cancelled: Marks = {}
        sizes: Marks = {}
        for index in range(max(entries), -1, -1):
            operation, inputs, outputs = instruction = self._instructions[index]
            given = [marked.pop(slot, None) for slot in outputs]
            bends = not _is_linear(instruction)
            if bends and not are_cones and _is_smooth(operation):
                sources, bends = _pull(instruction, given), False
            else:
                sources = self._sources(instruction, given)
            for slot, marks in zip(inputs, sources, strict=False):
                if slot is not None and marks is not None:
                    level = marks * self._is_level(slot)
                    if not level.equal(marks):
                        if bends:
                            return True
                        _collect(cancelled, [slot], [marks - level])
                        _collect(sizes, [slot], [(marks - level).abs() * self._noise(marks)])
                    _collect(marked, [slot], [level])
            if index in entries:
                level = entries[index] & self._is_level(inputs[0])
                _collect(marked, inputs, [self._noise_at(inputs[0]) * level])
        return are_cones and self._keeps_curvature(cancelled, sizes)

    def _keeps_curvature(self, cancelled: Marks, sizes: Marks) -> bool:
        """Whether values whose slopes cancel differ in their curvatures.

        Those of ``exp(x) - x`` at zero do, and those of two equal samples do not. If they cancel
        too, the difference moves no faster than ``t³``, and its norm has no curvature.
        """
        if not self._meet_curve(cancelled):
            return False
        try:
            found, scale = self._second_derivative(cancelled)
            scale += self._second_derivative(sizes)[1]
        except NotFiniteError:
            return True
        eps = max(torch.finfo(marks.dtype).eps for marks in cancelled.values())
        return abs(found) > eps ** (2 / 3) * scale

    def _meet_curve(self, marked: Marks) -> bool:
        """Whether these marks reach an operation that is not linear, before they vanish."""
        marked = dict(marked)
        for instruction in reversed(self._instructions if marked else ()):
            if _has_marks(given := [marked.pop(slot, None) for slot in instruction.outputs]):
                if not _is_linear(instruction):
                    return True
                _collect(marked, instruction.inputs, _pull(instruction, given))
        return False

    def _second_derivative(self, weights: Marks) -> tuple[float, float]:
        """That of a weighted sum of values along `_tangents`, and the sum of its terms' sizes."""
        total = scale = 0.0
        for operation, inputs, outputs in self._rebind(weights):
            tangents = [self._tangents.get(slot) for slot in inputs]
            if operation.curved and _has_marks(tangents):
                wanted = [tangent is not None for tangent in tangents]
                products = operation.pull([None] * len(outputs), tangents, wanted)
                for tangent, product in zip(tangents, products, strict=True):
                    if tangent is not None and product is not None:
                        terms = (tangent.conj() * product).real
                        total, scale = total + terms.sum().item(), scale + terms.abs().sum().item()
        return total, scale

    def _sources(self, instruction: Instruction, given: Seeded) -> Seeded:
        """The marks of the inputs, from those `given` for the outputs."""
        operation, inputs, _ = instruction
        if not _has_marks(given):
            return []
        pull = partial(_pull, instruction)
        if _is_linear(instruction):
            if _has_kink(operation):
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


def _pull(instruction: Instruction, given: Seeded) -> Seeded:
    """The marks times the instruction's slopes."""
    operation, inputs, _ = instruction
    if not _has_marks(given):
        return []
    return operation.pull(given, [None] * len(inputs), [slot is not None for slot in inputs])


def _collect(marked: Marks, slots: Iterable[Slot | None], found: Seeded) -> None:
    for slot, marks in zip(slots, found, strict=False):
        if slot is not None and marks is not None and marks.any():
            marked[slot] = marked.get(slot, 0) + marks


def _has_marks(given: Seeded) -> bool:
    return any(marks is not None and marks.any() for marks in given)


def _has_kink(operation: Operation) -> bool:
    return isinstance(operation, Pointwise) and operation.has_kink


def _is_jump(operation: Operation) -> bool:
    return isinstance(operation, Pointwise) and operation.is_jump


def _is_smooth(operation: Operation) -> bool:
    """Whether it is known to have no kink. An operation without a rule may have any."""
    return not (isinstance(operation, Generic) or _has_kink(operation))


def _is_linear(instruction: Instruction) -> bool:
    return instruction.operation.linear_unless_curved and not connect(*instruction).curved


def _as_nan(marks: Seeded, entries: Tensor | bool = True) -> Seeded:
    """The marks, with NaN for those among these `entries`."""
    return [m if m is None else m.masked_fill((m != 0) & entries, torch.nan) for m in marks]
