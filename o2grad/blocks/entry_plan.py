"""The whole plan for one tape's entries: by inputs, or a low-rank part and block rows."""

from functools import cached_property
from typing import NamedTuple

from o2grad.backprop.tape import Tape
from o2grad.blocks.assemble import assemble, row_costs
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.low_rank import LowRankPart, plan_read
from o2grad.blocks.plan import BlockRow
from o2grad.blocks.responses import chunk_size
from o2grad.blocks.samplewise import Samplewise
from o2grad.blocks.sinks import Sink
from o2grad.timing import progress

AT_THE_CURVATURE = "at the curvature"


class SeedGroup(NamedTuple):
    """The seeds of one kind that a plan sends through the net for the same parameters."""

    path: str
    seeds: int
    costs: dict[int, float]
    """The cost of the seeds and of what is made from them, shared out among the parameters."""
    bytes: int
    """About the most memory that their sweep holds."""


class EntryPlan:
    """How the entries that a `sink` wants are got from a `tape`, which has been peeled."""

    def __init__(self, tape: Tape, sink: Sink) -> None:
        self._sink = sink
        self._plan = Samplewise.of(tape, sink.parameters) or plan_read(tape, sink)

    @cached_property
    def groups(self) -> list[SeedGroup]:
        if isinstance(plan := self._plan, Samplewise):
            return _by_inputs(plan, self._sink)
        low_rank, rest = plan
        groups = [_of_block_row(row, cost) for row, cost in row_costs(rest, self._sink).items()]
        return [*groups, _at_the_curvature(low_rank)] if low_rank else groups

    @property
    def cost(self) -> float:
        """The cost of `add`, in the units of `tuning`."""
        if isinstance(plan := self._plan, Samplewise):
            return sum(sum(group.costs.values()) for group in self.groups)
        low_rank, rest = plan
        return sum(row_costs(rest, self._sink).values()) + (low_rank.cost if low_rank else 0)

    def add(self, scale: float, deferred: DeferredBlocks | None) -> None:
        """Add `scale` times the entries. Only the first tape of a sum has nothing `deferred`."""
        if isinstance(plan := self._plan, Samplewise):
            return plan.add(self._sink, scale, is_first_tape=deferred is None)
        low_rank, rest = plan
        with progress.part(1 - low_rank.cost / max(self.cost, 1) if low_rank else 1):
            assemble(rest, self._sink, scale, deferred, is_first_tape=deferred is None)
        if low_rank:
            low_rank.add(
                scale, deferred is None and not any(row.targets for row in rest.block_rows)
            )


def _by_inputs(plan: Samplewise, sink: Sink) -> list[SeedGroup]:
    groups = []
    for slot, sweep in plan.sweeps(sink).items():
        seeds = plan.seeds(slot)
        chunk = min(sweep.chunk(), seeds)
        chunks = -(-seeds // chunk)
        costs = {plan.parts[slot].parameter: seeds * sweep.cost + chunks * sweep.fixed_cost + 0.0}
        groups.append(SeedGroup("per sample", seeds, costs, chunk * sweep.bytes_per_seed))
    return groups


def _of_block_row(row: BlockRow, cost: int) -> SeedGroup:
    if row.source.generic:
        path = "generic"
    elif row.samples is None:
        path = "per parameter"
    else:
        path = "per sample" if row.samples.number > 1 else "per output"
    size, chunk = sum(part.size for part in row.source.slices), min(chunk_size(row), row.seeds)
    costs = {part.parameter: cost * part.size / max(size, 1) for part in row.source.slices}
    held = chunk * row.sweep.bytes_per_seed
    return SeedGroup(path, row.seeds, costs, held)


def _at_the_curvature(part: LowRankPart) -> SeedGroup:
    own = part.assembly_costs()
    costs = {parameter: cost + part.seeds.cost / len(own) for parameter, cost in own.items()}
    return SeedGroup(AT_THE_CURVATURE, part.seeds.passes, costs, part.bytes)
