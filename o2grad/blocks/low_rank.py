"""Splitting a dense read into ``V S Vᵀ`` and a remainder, where that is cheaper than the whole.

The remainder has the other curved steps, and the terms ``δ ȧᵀ`` between two layers. In a ReLU net
only the latter are left, and they need tangents forward and no sweep back.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.curvature_seeds import CurvatureSeeds, CurvedSteps
from o2grad.blocks.plan import SeedPlan, Wants
from o2grad.blocks.sinks import Sink
from o2grad.errors import require_finite
from o2grad.linalg import kernels
from o2grad.linalg.outer_sums import OuterSums
from o2grad.linalg.tiles import length, regions, spans
from o2grad.memory.limits import budgeted_limit, trim_heap
from o2grad.operations.operation import Operation
from o2grad.state import interrupts
from o2grad.tuning import tuning


class LowRankPart:
    """The blocks of ``V S Vᵀ`` that a read `wants`."""

    def __init__(self, seeds: CurvatureSeeds, wants: Wants) -> None:
        self._seeds, self._wants = seeds, wants

    @property
    def seeds(self) -> int:
        """The most seeds that it takes."""
        return self._seeds.passes

    @property
    def cost(self) -> int:
        sizes = self._seeds.backward.sizes
        entries = sum(sizes[a] * sizes[b] for a in sizes for b in sizes if self._wants(a, b))
        return self._seeds.cost + entries * (2 * self._seeds.rank + tuning.memory_pass_cost)

    def add(self, sink: Sink, scale: float, advance: Callable[[int], object]) -> None:
        """Add `scale` times these blocks to `sink`, and tell `advance` of the finished seeds."""
        root, signs = self._seeds.root(sink.iterate)
        group = budgeted_limit(tuning.held_rows_bytes) // max(self._seeds.backward.bytes(1), 1)
        for span in sink.iterate(spans(0, root.shape[1], group)):
            rows = self._seeds.rows(root[:, span], sink.iterate)
            add_products(sink, rows, signs[:, span] * scale)
            del rows
            advance(length(span))
        advance(self.seeds - root.shape[1])


def plan_read(
    tape: Tape, parameters: Collection[int], wants: Wants
) -> tuple[LowRankPart | None, SeedPlan]:
    """The cheapest way to the blocks that `wants` selects: any low-rank part, and the rest."""
    whole, is_forced = SeedPlan(tape, parameters, wants), tuning.curvature_seeds
    # Looking for other seeds takes a few plans, and some calls for each instruction.
    search = tuning.dense_planning_cost + 3 * tuning.call_cost * len(tape.instructions)
    if is_forced is False or not (is_forced or whole.cost > 10 * search):
        return None, whole
    # The estimates are rough, so a split must promise a clear gain.
    limit = float("inf") if is_forced else 0.75 * whole.cost
    best: tuple[LowRankPart | None, SeedPlan] = None, whole
    curved = CurvedSteps(tape, parameters)
    for chosen in filter(None, dict.fromkeys([curved.of_the_loss, curved.after_a_layer])):
        part = LowRankPart(seeds := CurvatureSeeds(curved, chosen), wants)
        if seeds.is_singular or part.cost >= limit:
            continue
        rest = SeedPlan(_linearised(tape, chosen), parameters, wants)
        if part.cost + rest.cost < limit:
            seeds.prepare()
            if (cost := part.cost + rest.cost) < limit:
                best, limit = (part, rest), cost
    return best


def add_products(sink: Sink, rows: Mapping[int, OuterSums], weights: Tensor) -> None:
    """Add ``V diag(weights) Vᵀ`` to `sink`, from the `rows` of ``Vᵀ`` by each parameter.

    It raises `NotFiniteError` if any entry is not finite.
    """
    if not rows:
        return
    weights = weights.reshape(next(iter(rows.values())).left.shape[:2])
    each = sum(part.size * part.left.element_size() for part in rows.values()) * weights.shape[1]
    limit = budgeted_limit(tuning.held_rows_bytes) // max(each, 1)
    for samples in sink.iterate(spans(0, len(weights), limit)):
        entries = {
            p: part.of_samples(samples).entries(slice(0, part.size)) for p, part in rows.items()
        }
        for first, left in entries.items():
            left = left.T * weights[samples].flatten().to(left)
            # No entry of a Gram matrix is larger than all those on its diagonal.
            require_finite((left.T * entries[first]).abs_().sum(0).max())
            for second, right in entries.items():
                if sink.wants(first, second):
                    _add_block(sink, (first, second), left.contiguous(), right.to(left))


def _add_block(sink: Sink, parameters: tuple[int, int], left: Tensor, right: Tensor) -> None:
    shape = len(left), right.shape[1]
    for region in sink.iterate(regions(shape, budgeted_limit(tuning.tile_entries))):
        interrupts.deliver()
        trim_heap()
        row, column = (
            ParameterSlice(parameter, span.start, (1, 1, length(span), 1), (1, 1, 1, 1))
            for parameter, span in zip(parameters, region, strict=True)
        )
        tile = kernels.bmm(left[None, region[0]], right[None, :, region[1]])
        sink.add(row, column, tile.view(row.shape + column.shape), untouched=False)


def _linearised(tape: Tape, operations: Collection[Operation]) -> Tape:
    """The tape without the curvature of some `operations`."""
    twins: dict[Operation, Any] = {operation: operation.linearised() for operation in operations}
    instructions = [
        i._replace(operation=twins.get(i.operation, i.operation)) for i in tape.instructions
    ]
    calls = [call._replace(layer=twins.get(call.layer, call.layer)) for call in tape.calls]
    return replace(
        tape, instructions=tuple(instructions), calls=tuple(calls), derived_from=tape.origin
    )
