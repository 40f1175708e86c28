"""Splitting a dense read into ``V S Vᵀ`` and a remainder, where that is cheaper than the whole.

The remainder has the other curved steps, and the terms ``δ ȧᵀ`` between two layers. In a ReLU net
only the latter are left, and they need tangents forward and no sweep back.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.assemble import row_costs
from o2grad.blocks.curvature_seeds import CurvatureSeeds, CurvedSteps
from o2grad.blocks.plan import SeedPlan
from o2grad.blocks.sinks import Diagonal, Sink
from o2grad.errors import require_finite
from o2grad.linalg import kernels
from o2grad.linalg.outer_sums import OuterSums
from o2grad.linalg.tiles import regions, spans
from o2grad.memory.limits import budgeted_limit, trim_heap
from o2grad.operations.layer import Layer
from o2grad.operations.operation import Operation
from o2grad.state import interrupts
from o2grad.timing import progress
from o2grad.tuning import tuning


class LowRankPart:
    """What a `sink` wants of the terms ``V S Vᵀ`` that some `seeds` give."""

    def __init__(self, seeds: CurvatureSeeds, sink: Sink) -> None:
        self.seeds, self._sink = seeds, sink

    @property
    def cost(self) -> int:
        return self.seeds.cost + sum(self.assembly_costs().values())

    @property
    def bytes(self) -> int:
        """About the most memory that it holds."""
        backward, group = self.seeds.backward, min(self._group, self.seeds.passes)
        return backward.chunk_bytes + 2 * backward.bytes(group)

    def assembly_costs(self) -> dict[int, int]:
        """For each parameter, the cost of turning its rows of ``Vᵀ`` into entries."""
        shapes = self.seeds.backward.shapes(self.seeds.passes)
        if isinstance(self._sink, Diagonal):
            return {parameter: shape.squares_cost for parameter, shape in shapes.items()}
        groups = -(-self.seeds.passes // self._group)
        each = 2 * self.seeds.rank + 2 * groups * tuning.memory_pass_cost
        return {
            a: shape.entries_cost
            + each * shape.size * sum(shapes[b].size for b in shapes if self._sink.wants(a, b))
            for a, shape in shapes.items()
        }

    def add(self, scale: float, untouched: bool) -> None:
        """Add `scale` times these terms to the sink. If it is `untouched`, it holds only zeros."""
        sink, share = self._sink, self.seeds.cost / max(self.cost, 1)
        root, signs = self.seeds.root(sink.iterate)
        for span in sink.iterate(progress.track(spans(0, root.shape[1], self._group))):
            with progress.part(share):
                rows = self.seeds.rows(root[:, span], sink.iterate)
            if isinstance(sink, Diagonal):
                _add_squares(sink, rows, signs[:, span] * scale)
            else:
                add_products(sink, rows, signs[:, span] * scale, untouched and not span.start)
            del rows

    @property
    def _group(self) -> int:
        """The number of seeds whose rows are held at one time."""
        one = max(self.seeds.backward.bytes(1), 1)
        return max(budgeted_limit(tuning.held_rows_bytes) // one, 1)


def plan_read(tape: Tape, sink: Sink) -> tuple[LowRankPart | None, SeedPlan]:
    """The cheapest way to the entries that `sink` wants: any low-rank part, and the rest."""
    parameters, is_forced = sink.parameters, tuning.curvature_seeds
    whole = SeedPlan(tape, parameters, sink.either)
    best: tuple[LowRankPart | None, SeedPlan] = None, whole
    cost = sum(row_costs(whole, sink).values())
    # Looking for other seeds takes a few plans, and each curved step makes it less likely to pay.
    operations = (instruction.operation for instruction in tape.instructions)
    curved_steps = sum(each.curved and not isinstance(each, Layer) for each in operations)
    worth_a_search = cost > (8 + 2 * curved_steps) * tuning.dense_planning_cost
    if is_forced is False or not (is_forced or worth_a_search):
        return best
    # The estimates are rough, so a split must promise a clear gain.
    limit = float("inf") if is_forced else 0.75 * cost
    curved = CurvedSteps(tape, parameters)
    for chosen in filter(None, dict.fromkeys([curved.of_the_loss, curved.after_a_layer])):
        if not is_forced and curved.share_left(chosen) > 0.8:
            continue  # The remainder would need much the same sweeps as the whole.
        part = LowRankPart(seeds := CurvatureSeeds(curved, chosen), sink)
        if not seeds.are_valid or part.cost >= limit:
            continue
        rest = SeedPlan(_linearised(tape, chosen), parameters, sink.either)
        if part.cost + (rest_cost := sum(row_costs(rest, sink).values())) < limit:
            seeds.prepare()
            if (cost := part.cost + rest_cost) < limit:
                best, limit = (part, rest), cost
    return best


def add_products(
    sink: Sink, rows: Mapping[int, OuterSums], weights: Tensor, untouched: bool
) -> None:
    """Add ``V diag(weights) Vᵀ`` to `sink`, from the `rows` of ``Vᵀ`` by each parameter.

    An `untouched` sink is overwritten, since reading a fresh page before writing it faults twice.
    It raises `NotFiniteError` if any entry is not finite.
    """
    if not rows:
        return
    weights = weights.reshape(next(iter(rows.values())).left.shape[:2])
    each = sum(part.size * part.left.element_size() for part in rows.values()) * weights.shape[1]
    limit = budgeted_limit(tuning.held_rows_bytes) // max(each, 1)
    for samples in sink.iterate(progress.track(spans(0, len(weights), limit))):
        entries = {
            p: part.of_samples(samples).entries(slice(0, part.size)) for p, part in rows.items()
        }
        for first, left in progress.track(entries.items(), [part.size for part in rows.values()]):
            left = (left.T * weights[samples].flatten().to(left)).contiguous()
            # No entry of a Gram matrix is larger than all those on its diagonal.
            require_finite((left.T * entries[first]).abs_().sum(0).max())
            for second, right in entries.items():
                if sink.wants(first, second):
                    _add_block(sink, (first, second), left, right.to(left), untouched)
        untouched = False


def _add_squares(sink: Diagonal, rows: Mapping[int, OuterSums], weights: Tensor) -> None:
    """`add_products` for a diagonal."""
    for parameter, part in rows.items():
        squares = part.left.new_zeros(part.size)
        part.add_squares(squares, weights.flatten().to(squares))
        sink.add_entries(ParameterSlice.run(parameter, slice(0, part.size)), squares)
    require_finite(sink.vector.sum())


def _add_block(
    sink: Sink, parameters: tuple[int, int], left: Tensor, right: Tensor, untouched: bool
) -> None:
    shape = len(left), right.shape[1]
    for region in sink.iterate(regions(shape, budgeted_limit(tuning.tile_entries))):
        interrupts.deliver()
        trim_heap()
        row, column = map(ParameterSlice.run, parameters, region)
        tile = kernels.bmm(left[None, region[0]], right[None, :, region[1]])
        sink.add(row, column, tile.view(row.shape + column.shape), untouched)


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
