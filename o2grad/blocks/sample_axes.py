"""Proving that samples do not interact, by following their axis back through a net's steps.

A value's entries are ``outer × sample × inner``, so the number `outer` says where its samples lie.
Unlike `Operation.independent_parts` alone, this follows attention's transposes and products.
"""

import math
from collections.abc import Collection, Mapping

from o2grad.backprop.sweep import ActiveInstruction, activate
from o2grad.backprop.tape import Tape
from o2grad.blocks.sites import Site
from o2grad.linalg.contract import BatchLayout
from o2grad.operations.generic import Generic
from o2grad.operations.layer import BIAS, INPUT, Layer
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Shape
from o2grad.operations.pointwise import Multiply, WeightedSum
from o2grad.operations.shapes import Join, Permute, Split


def trace_samples(
    tape: Tape,
    pulls: list[ActiveInstruction],
    roots: Mapping[Site, BatchLayout],
    targets: Collection[Site],
) -> dict[Site, BatchLayout] | None:
    """Where each target holds each sample of the `roots`, or `None` if that is not proved.

    The `pulls` are the steps from the roots to the targets, the last one first.
    """
    count = next(iter(roots.values())).number
    if any(site.layer.independent_parts != site.grid.items for site in roots):
        return None
    outers: dict[Slot, int] = {site.output: layout.outer for site, layout in roots.items()}
    for step in pulls:
        for output in step.writes & outers.keys():
            for input in step.reads:
                outer = _outer_before(tape, step, input, output, outers[output], count)
                if not outer or outers.setdefault(input, outer) != outer:
                    return None
    found = {}
    for site in targets:
        outer = outers.get(site.output, 1)
        # Only then do its items come first among its output's entries.
        if site.layer.independent_parts % (outer * count):
            return None
        found[site] = BatchLayout(outer, count, site.grid.items // outer // count)
    return found


def of_parameters_alone(tape: Tape) -> set[Slot]:
    """The values that are sure to hold no samples: no step on their way repeats a parameter."""
    alone = {slot for number, slot in tape.parameter_slots if number not in tape.inputs}
    for step in activate(tape.instructions, dict(tape.parameter_slots).values()):
        size = sum(tape.sizes[slot] for slot in step.writes)
        before = sum(tape.sizes[slot] for slot in step.reads)
        if isinstance(step.operation, Layer):
            meets_data = step.inputs[INPUT] is None
        elif isinstance(step.operation, Generic):  # It may look up rows, or multiply by a batch.
            shapes = {tape.types[slot].shape for slot in step.reads | step.writes}
            meets_data = size > 1 and len(shapes) > 1
        else:
            meets_data = size > before
        if step.reads <= alone and not meets_data:
            alone |= step.writes
    return alone


def _outer_before(
    tape: Tape, step: ActiveInstruction, input: Slot, output: Slot, outer: int, count: int
) -> int | None:
    """The `outer` of one input of a step, if that of one output leads to it."""
    operation, before, after = step.operation, tape.types[input].shape, tape.types[output].shape
    if isinstance(operation, Permute | Split | Join):
        return _moved(operation, before, after, outer, count)
    if isinstance(operation, WeightedSum | Multiply):
        return outer if before == after else None
    if isinstance(operation, Linear) and len(after) == 3:  # Both operands hold its groups.
        return outer if step.inputs[BIAS] is None and after[0] % (outer * count) == 0 else None
    return outer if step.separates(outer * count) else None


def _moved(
    operation: Permute | Split | Join, before: Shape, after: Shape, outer: int, count: int
) -> int | None:
    """`_outer_before` for an operation that moves whole axes."""
    for axis, size in enumerate(after):
        within, rest = divmod(outer, math.prod(after[:axis]))
        if rest or size % (within * count):
            continue
        if isinstance(operation, Permute):
            axis = operation.input_axis(axis)
        elif axis == operation.axis - 1 and len(before) <= len(after):
            return None  # The samples themselves are cut, or joined.
        elif axis >= operation.axis - 1:
            axis += len(before) - len(after)
        return math.prod(before[:axis]) * within
    return None
