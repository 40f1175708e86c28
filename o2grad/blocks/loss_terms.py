"""The end of a loss, where it adds up its samples' terms, and which entries are whose."""

import math
from collections import Counter
from collections.abc import Iterator

from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep, activate
from o2grad.backprop.tape import LayerCall, Tape
from o2grad.blocks.independence import probe
from o2grad.blocks.sample_axes import of_parameters_alone
from o2grad.blocks.sample_backward import value_site
from o2grad.linalg.contract import BatchLayout
from o2grad.operations.layer import Layer
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Shape
from o2grad.operations.scale import Scale
from o2grad.operations.shapes import Join, Reduce

Layouts = dict[Slot, BatchLayout]
"""Where the samples lie among the entries of some values."""


class LossTerms:
    """A loss as a sum of *terms*, which hold the samples, and of *penalties*, which do not.

    The `reduction` is the last steps of the tape: those that give a scalar, and the linear ones
    before them. A value that enters it is a penalty if it is a function of the parameters alone.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._steps = steps = activate(tape.instructions, dict(tape.parameter_slots).values())
        self.reduction = reduction = _reduction(tape, steps)
        inner = {slot for step in reduction for slot in step.writes}
        entering = {*tape.roots, *(slot for step in reduction for slot in step.reads)} - inner
        roots = dict(zip(tape.roots, tape.root_deltas, strict=True))
        # Keeping the inner values too shows each step's factor to `averages`.
        sweep = Sweep(tape, Reach(reduction, (), roots), (), entering | inner)
        self._deltas = {s: d for s, d in sweep.run({}, roots)[1].items() if d is not None}
        found = {slot: self._deltas[slot] for slot in sorted(entering) if slot in self._deltas}
        self._alone = alone = of_parameters_alone(tape)
        self.terms = {slot: delta for slot, delta in found.items() if slot not in alone} or found
        """The loss's gradient by each term, with one seed. Likewise for `penalties`."""
        self.penalties = {slot: delta for slot, delta in found.items() if slot not in self.terms}

    def penalty_gradients(self, parameters: dict[int, Slot]) -> dict[int, Tensor]:
        """The penalties' gradient by those of the `parameters` that they depend on."""
        reach = Reach([s for s in self._steps if s not in self.reduction], (), self.penalties)
        found = Sweep(self._tape, reach, (), parameters.values()).run({}, self.penalties)[1]
        return {p: g for p, slot in parameters.items() if (g := found.get(slot)) is not None}

    def guesses(self) -> Iterator[tuple[Layouts, bool]]:
        """Where the samples may lie: along the batch's first axis, or else along its second.

        With each guess comes whether the terms' own shape shows that axis.
        """
        types = self._tape.types
        largest = max(self.terms, key=self._tape.sizes.__getitem__)
        calls = self._calls_before(largest)
        axes = calls[-1].item_axes if calls else types[largest].shape[:1] or (1,)
        shapes = {slot: types[slot].shape or (1,) for slot in self.terms}
        if all(call.layer.grid.items > 1 for call in calls) and len(shapes[largest]) == 2:
            shapes = {slot: _without_a_leading_one(shape, axes) for slot, shape in shapes.items()}
        first, *later = shapes[largest]
        is_whole = first == math.prod(axes)
        found: dict[tuple[int, int], bool] = {}
        # The axes may have been flattened, after a shift of the tokens by one.
        if is_whole or (first not in axes and (first > max(axes) or axes[0] == 1)):
            found = {(count, axis): is_whole for axis, count in enumerate(axes[:2])}
        if len(axes) == 2 and axes[0] == 1 and _recurs_on(calls, axes[1]):
            found = {(axes[1], 1): False} | found  # A recurrent net's last state has that axis.
        second = {(later[0], 1): True} if later and later[0] > 1 and later[0] in axes else {}
        if first not in axes and not is_whole and self._stacks_heads(calls, first):
            found |= second
        found |= {(first, 0): True} | second
        options = [(*place, axes, is_shown) for place, is_shown in found.items()]
        if axes == (first,) and first > 1:
            options += [(*each, False) for each in _before_flattening(calls, first)]
        for count, axis, among, is_shown in options:
            layouts = {slot: _layout(shape, count, axis, among) for slot, shape in shapes.items()}
            if None not in layouts.values():
                yield {slot: layout for slot, layout in layouts.items() if layout}, is_shown
        if axes == (first,) and later[:-1] == [1] and self._may_be_one_sequence(calls, first):
            yield {slot: BatchLayout.single(self._tape.sizes[slot]) for slot in shapes}, False

    def is_sum_over(self, layouts: Layouts) -> bool:
        """Whether the gradient by each sample's terms depends on that sample alone."""
        from_terms = Reach(self.reduction, self.terms).tangents
        curved = [s for s in self.reduction if s.curved and not from_terms.isdisjoint(s.reads)]
        from_penalties = Reach(self.reduction, self.penalties).tangents
        if any(not from_penalties.isdisjoint(step.reads) for step in curved):
            return False
        sites = {value_site(self._tape, slot): layout for slot, layout in layouts.items()}
        return not curved or probe(self._tape, self.reduction, sites, sites) is not None

    def averages(self, layouts: Layouts) -> bool:
        """Whether the loss is a mean over the samples.

        A sum counts as a mean if it is then divided by their number or more.
        """
        if self._tape.averages is not None:
            return self._tape.averages
        summed = set(self.terms)
        for step in self.reduction:
            if not all(self._divides(step, slot, layouts) for slot in step.reads & summed):
                summed |= step.writes
        return summed.isdisjoint(self._tape.roots)

    def _divides(self, step: ActiveInstruction, before: Slot, layouts: Layouts) -> bool:
        """Whether a step takes the mean of one input over the samples, or divides as much."""
        sizes, after = self._tape.sizes, min(step.writes)
        count = next(iter(layouts.values())).number
        if sizes[before] > 1:
            kept = sizes[after]
            if isinstance(step.operation, Reduce) and layouts.get(before, (0,))[0] == 1:
                kept = step.operation.independent_parts  # The samples lie along the first axis.
            return after in self._tape.means and (count == 1 or kept % count != 0)
        if sizes[after] > 1 or not {before, after} <= self._deltas.keys():
            return False
        return (
            count * self._deltas[before].abs().item() <= 1.0001 * self._deltas[after].abs().item()
        )

    def _stacks_heads(self, calls: list[LayerCall], count: int) -> bool:
        """Whether the first axis may be that of `count` stacked outputs of different layers."""
        stacks = any(
            isinstance(step.operation, Join)
            and (step.operation.axis, len(step.reads)) == (1, count)
            for step in self._steps
        )
        is_own = sum(call.weight == calls[-1].weight for call in calls) == 1
        return count > 1 and stacks and is_own

    def _may_be_one_sequence(self, calls: list[LayerCall], steps: int) -> bool:
        """Whether terms of the shape ``[steps, 1, ·]`` may be one sample with time first."""
        if not calls or not isinstance(calls[-1].layer, Linear):
            return False
        if any(step.operation.couples_samples for step in self._steps):
            return False
        sizes = self._tape.sizes
        by_step = {slot: BatchLayout(1, steps, sizes[slot] // steps) for slot in self.terms}
        return not any(sizes[slot] % steps for slot in self.terms) and self.is_sum_over(by_step)

    def _calls_before(self, slot: Slot) -> list[LayerCall]:
        """The layer calls before a value whose `LayerCall.item_axes` may show the batch."""
        before = Reach(self._steps, (), [slot]).cotangents
        before = before - self._alone or before
        calls = [
            call
            for call in self._tape.calls
            if call.output in before
            and not (call.weight and call.weight.parameter in self._tape.inputs)
        ]
        # What a gain is repeated over need not be the batch.
        layers = [call for call in calls if not isinstance(call.layer, Scale)]
        return layers or [call for call in calls if call.layer.grid.items > 1]


def _recurs_on(calls: list[LayerCall], count: int) -> bool:
    """Whether some weight is called several times on a plain batch of `count` rows."""
    weights = [call.weight for call in calls if call.weight and call.item_axes == (count,)]
    return len(set(weights)) < len(weights)


def _before_flattening(calls: list[LayerCall], items: int) -> list[tuple[int, int, Shape]]:
    """The samples' number, their axis and the batch's axes, as calls saw some flattened `items`."""
    whole = [call.item_axes for call in calls if call.layer.grid.items == items]
    found = [(n, axis, axes) for axes in whole if len(axes) > 1 for axis, n in enumerate(axes[:2])]
    # A recurrent net calls a weight once for each step.
    for (_, count), steps in Counter((c.weight, c.layer.grid.items) for c in calls).items():
        if steps > 1 and steps * count == items:
            found += [(count, 0, (count, steps)), (count, 1, (steps, count))]
    return [*dict.fromkeys(found)]


def _reduction(tape: Tape, steps: list[ActiveInstruction]) -> list[ActiveInstruction]:
    calls = {call.layer for call in tape.calls}
    reduced, feeds_others, found = set(tape.roots), set[Slot](), []
    for step in reversed(steps):
        size = sum(tape.sizes[slot] for slot in step.writes)
        sizes = [tape.sizes[slot] for slot in step.reads]
        is_linear = not (step.curved or isinstance(step.operation, Layer))
        only_adds_up = is_linear and (max(sizes) == 1 or len(sizes) == 1) and size <= sum(sizes)
        if not feeds_others.isdisjoint(step.writes):
            feeds_others |= step.reads
        elif reduced.isdisjoint(step.writes):
            continue
        elif only_adds_up or (size == 1 and step.operation not in calls):
            found.append(step)
            reduced |= step.reads
        else:
            feeds_others |= step.reads
    return found[::-1]


def _without_a_leading_one(shape: Shape, axes: Shape) -> Shape:
    is_row = len(shape) > 1 and shape[0] == 1 and 1 not in axes and shape[1] in axes
    return shape[1:] if is_row else shape


def _layout(shape: Shape, count: int, axis: int, axes: Shape) -> BatchLayout | None:
    """The layout of a value with `count` samples along the first or second of the batch's axes."""
    size = math.prod(shape)
    if axis == 1 and shape[1:2] == (count,) and (len(axes) == 1 or shape[0] != math.prod(axes)):
        return BatchLayout(shape[0], count, size // shape[0] // count)
    if not count or shape[0] % count:
        return None
    outer = shape[0] // count if axis == 1 else 1
    return BatchLayout(outer, count, size // outer // count)
