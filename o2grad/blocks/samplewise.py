"""The Hessian by inputs or activations whose samples do not interact.

Each sample then has entries of its own, and the blocks between two samples are zero. So one seed
for each entry of a sample will do, placed in all samples at once.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep, activate
from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.independence import probe
from o2grad.blocks.sinks import Diagonal, Sink
from o2grad.blocks.sites import Site
from o2grad.errors import require_finite
from o2grad.linalg import seed_minor
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.tiles import length, regions
from o2grad.operations.node_view import Slot
from o2grad.operations.scale import Scale
from o2grad.timing import progress
from o2grad.tuning import tuning


class Samplewise(NamedTuple):
    """The plan of such a read. `of` makes one."""

    tape: Tape
    steps: list[ActiveInstruction]
    parts: dict[Slot, ParameterSlice]
    """Each tensor's entries as ``[sample, the axes before the samples', those after, 1]``."""

    @staticmethod
    def of(tape: Tape, parameters: Collection[int]) -> "Samplewise | None":
        """`None` unless all `parameters` are inputs that keep their samples apart.

        The samples may lie along the first axis, or along the second as in a time-first sequence.
        """
        slots = {slot: number for number, slot in tape.parameter_slots if number in parameters}
        if not slots or not all(n in tape.inputs and tape.sizes[s] for s, n in slots.items()):
            return None
        steps = activate(tape.instructions, slots)
        if any(step.operation.singular or step.operation.couples_samples for step in steps):
            return None
        for axis in range(min(2, *(len(tape.types[slot].shape) for slot in slots))):
            count, *others = {tape.types[slot].shape[axis] for slot in slots}
            if count == 1 or others:
                continue
            sources = dict(_site(tape, slot, axis) for slot in slots)
            if probe(tape, steps, sources, sources) is not None:
                parts = {slot: _part(tape, slot, number, axis) for slot, number in slots.items()}
                return Samplewise(tape, steps, parts)
        return None

    def sweeps(self, sink: Sink) -> dict[Slot, Sweep]:
        """The sweep from each tensor that has a block which `sink` wants."""
        return {
            slot: Sweep(self.tape, Reach(self.steps, [slot]), (), targets)
            for slot, part in self.parts.items()
            if (targets := self._targets(part, sink))
        }

    def seeds(self, slot: Slot) -> int:
        """The number of seeds at one of the tensors."""
        return math.prod(self.parts[slot].shape[1:])

    def add(self, sink: Sink, scale: float, *, is_first_tape: bool) -> None:
        """Add `scale` times the Hessian to `sink`."""
        if is_first_tape:
            sink.begin(overwritten=False)
        sweeps = self.sweeps(sink)
        costs = [self.seeds(slot) * sweep.cost for slot, sweep in sweeps.items()]
        for slot, sweep in progress.track(sweeps.items(), costs):
            targets = self._targets(part := self.parts[slot], sink)
            chunks = regions(part.shape[1:3], sweep.chunk())
            for outer, inner in sink.iterate(progress.track(chunks)):
                seeds = self._seeds(slot, outer, inner, scale)
                minor = seeds.is_cpu and len(seeds) >= tuning.seed_minor_least_seeds
                minor = minor and seeds.ndim > 3 and sweep.gains_from_seed_minor(len(seeds))
                seeds = seed_minor.enter(seeds) if minor else seeds
                cotangents = sweep.run({slot: seeds}, seeds_innermost=minor)[1]
                for target in targets:
                    if (response := cotangents.get(target)) is not None:
                        require_finite(response.sum())
                        _write(
                            sink, part, outer, inner, self.parts[target], response, is_first_tape
                        )
                del cotangents, response  # Or they would stay alive during the next sweep.

    def _targets(self, row: ParameterSlice, sink: Sink) -> list[Slot]:
        return [s for s, part in self.parts.items() if sink.wants(row.parameter, part.parameter)]

    def _seeds(self, slot: Slot, outer: slice, inner: slice, scale: float) -> Tensor:
        """For each entry of a sample in these spans, `scale` at that entry of all samples."""
        shape, dtype, device = self.tape.types[slot]
        count, before, after, _ = self.parts[slot].shape
        counts = length(outer), length(inner)
        seeds = torch.zeros(*counts, before, count, after, dtype=dtype, device=device)
        seeds[:, :, outer, :, inner].diagonal(0, 0, 2).diagonal(0, 0, 2).fill_(scale)
        return seeds.view(math.prod(counts), *shape)


def _site(tape: Tape, slot: Slot, axis: int) -> tuple[Site, BatchLayout]:
    """A tensor as the output of a layer whose items end with the samples' `axis`, for the probe."""
    shape, dtype, device = tape.types[slot]
    delta = torch.empty(0, dtype=dtype, device=device)
    layer = Scale(shape, axis + 1, len(shape), shape[axis + 1 :], delta=delta)
    return Site(layer, slot, None, None), BatchLayout(math.prod(shape[:axis]), shape[axis], 1)


def _part(tape: Tape, slot: Slot, parameter: int, axis: int) -> ParameterSlice:
    shape = tape.types[slot].shape
    before, count, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    return ParameterSlice(parameter, 0, (count, before, after, 1), (after, count * after, 1, 1))


def _write(
    sink: Sink,
    source: ParameterSlice,
    outer: slice,
    inner: slice,
    column: ParameterSlice,
    response: Tensor,
    untouched: bool,
) -> None:
    """Add each sample's own block, in the rows that these spans select from `source`."""
    row, (count, before, after, _) = source.cut(1, outer).cut(2, inner), column.shape
    # [sample, the row's outer and inner, the column's outer and inner]
    blocks = response.reshape(*row.shape[1:3], before, count, after).movedim(3, 0)
    if isinstance(sink, Diagonal):
        sink.add_entries(row, blocks[..., outer, inner].diagonal(0, 1, 3).diagonal(0, 1, 2))
    elif (view := sink.view(row, column)) is not None:
        own = view[:, :, :, 0, :, :, :, 0].diagonal(0, 0, 3).movedim(-1, 0)
        # Reading a fresh page before writing it would fault twice.
        (own.copy_ if untouched else own.add_)(blocks.to(view.device))
    else:
        for sample in sink.iterate(range(count)):
            rows, columns = (part.cut(0, slice(sample, sample + 1)) for part in (row, column))
            tile = blocks[sample].reshape(rows.shape + columns.shape)
            sink.add(rows, columns, tile, untouched)
