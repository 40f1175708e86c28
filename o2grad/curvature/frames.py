"""Finding ``H = V S Vᵀ`` over all tapes of an operator, for one Hessian or for several layers."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.entrywise import peel
from o2grad.backprop.tape import Tape
from o2grad.blocks.assemble import row_costs
from o2grad.blocks.curvature_seeds import CurvatureSeeds, CurvedSteps, Partition
from o2grad.blocks.independence import guessing
from o2grad.blocks.plan import SeedPlan
from o2grad.blocks.sample_backward import Iterate
from o2grad.blocks.sample_groups import prepared_groups
from o2grad.blocks.sinks import DryRunDiagonal, first_two
from o2grad.curvature.gram import GramFactors
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator
from o2grad.errors import require_finite
from o2grad.linalg.frame import Frame
from o2grad.linalg.outer_sums import OuterSums, RowShape, gram_cost
from o2grad.memory import allocation
from o2grad.memory.budget import DryRun
from o2grad.memory.limits import Limits
from o2grad.operations.operation import Operation
from o2grad.timing import progress
from o2grad.tuning import tuning

_WHAT = "The factor V of this Hessian, which has a gradient for each output of each sample,"
_REMEDY = (
    "Use h.top(k) or h.density(), restrict the Hessian to fewer layers, or take fewer samples."
)


class FramePlan(NamedTuple):
    """What finding the frames would take."""

    layouts: list[Layout]
    """Those whose Hessian has no other terms than ``V S Vᵀ``."""
    rank: int = 0
    passes: int = 0
    cost: int = 0
    bytes: int = 0
    shapes: Mapping[int, RowShape] = {}
    """By parameter, the shape of one tape's rows of ``Vᵀ``."""

    separate_costs: Mapping[int, float] = {}
    """By parameter, the cost of its diagonal from its own seeds, for several layouts."""

    def gram_cost(self, layout: Layout) -> float:
        """The cost of the Gram matrix for one of the `layouts`, if all tapes are alike."""
        shapes = (self.shapes[number] for number in layout.offsets if number in self.shapes)
        return sum(gram_cost([s._replace(samples=-(-self.rank // s.seeds))]) for s in shapes)


class _TapeRows(NamedTuple):
    """The rows of ``Vᵀ`` for one group of a tape's samples, and their squared rounding error."""

    rows: dict[int, OuterSums]
    square_errors: dict[int, float]
    signs: Tensor


class _Seeds(CurvatureSeeds):
    """The seeds of a peeled tape, whose rows are by the parameters behind the computed weights."""

    def __init__(
        self,
        curved: CurvedSteps,
        chosen: Collection[Operation],
        slopes: Mapping[int, Tensor],
        partition: Partition | None = None,
    ) -> None:
        super().__init__(curved, chosen, partition)
        self._curved, self._chosen, self._slopes = curved, chosen, slopes

    def groups(self) -> list["_Seeds"]:
        """Prepared seeds for each group of samples, in place of these."""
        make = partial(_Seeds, self._curved, self._chosen, self._slopes)
        return prepared_groups(self._curved, self, make)

    def rows(self, seeds: Tensor, iterate: Iterate = iter) -> dict[int, OuterSums]:
        found = super().rows(seeds, iterate)
        return {p: replace(part, scale=self._slopes.get(p)) for p, part in found.items()}

    def shapes(self) -> dict[int, RowShape]:
        found = self.backward.shapes(self.passes)
        return {p: shape._replace(is_scaled=p in self._slopes) for p, shape in found.items()}


class Frames:
    """The frames of an operator's own blocks for disjoint `layouts`, from the same backward passes.

    All are found when the first is asked for. Frames of `too_many` columns are not planned.
    Unless `measures_noise` is off, one more seed finds their rounding error.
    """

    def __init__(
        self,
        operator: Operator,
        layouts: Sequence[Layout],
        too_many: float = math.inf,
        *,
        measures_noise: bool = True,
    ) -> None:
        self._measures_noise = measures_noise
        self._planned: dict[Tape, list[_Seeds]] = {}
        """The seeds that `plan` has prepared for certain, for the tapes that are kept anyway."""
        self._operator, self.layouts, self._too_many = operator, layouts, too_many
        self._found: tuple[list[_TapeRows], Limits] | None = None

    @property
    def are_found(self) -> bool:
        return self._found is not None

    @cached_property
    def plan(self) -> FramePlan:
        operator, plan = self._operator, FramePlan(list(self.layouts))
        # Each rank would have only its own rows, and a Gram matrix needs every pair.
        if operator.ranks.size > 1 or tuning.curvature_seeds is False:
            return FramePlan([])

        def add(tape: Tape, plan: FramePlan) -> FramePlan:
            if tape.refused and len(self.layouts) > 1:  # Each layer is read, or refused, alone.
                return FramePlan([])
            layouts, seeds = self._seeds(tape, plan.layouts)
            if not seeds:
                return plan._replace(layouts=layouts)
            times = operator.repeats.get(tape, 1)
            if plan.rank + times * seeds.rank >= self._too_many:
                return FramePlan([])
            # Samples that interact make it far larger, which a budget must know for certain.
            is_limited = operator.budget.limit is not None
            with ExitStack() as stack:
                may_guess = not is_limited or operator.repeats
                guesses = stack.enter_context(guessing()) if may_guess else []
                groups = seeds.groups()
                if not (guesses or is_limited or operator.replays) and len(self.layouts) == 1:
                    self._planned[tape] = groups
                separate = Counter(plan.separate_costs)
                if len(self.layouts) > 1:
                    separate.update(_separate_costs(tape, _parameters(layouts), times))
            return FramePlan(
                layouts,
                plan.rank + times * sum(group.rank for group in groups),
                plan.passes + times * sum(group.passes for group in groups),
                plan.cost + times * sum(group.cost for group in groups),
                plan.bytes + times * sum(group.bytes for group in groups),
                plan.shapes or max(groups, key=lambda group: group.rank).shapes(),
                separate,
            )

        by = () if len(self.layouts) > 1 else None
        dry_run = DryRun(object(), partial(add, plan=plan), binding=False, parameters=by)
        with progress.aside(), operator.tapes(dry_run) as tapes:
            for tape, _ in tapes:
                if not (plan := add(tape, plan)).layouts:
                    return FramePlan([])
                del tape
        return plan

    def covers(self, layout: Layout) -> bool:
        return any(layout.entries == each.entries for each in self.plan.layouts)

    def fit(self) -> bool:
        """Whether the frames take at most half of the free memory, and a quarter of a budget."""
        count, operator = self.plan.bytes, self._operator
        return self.are_found or (
            4 * count <= operator.budget.spare
            and allocation.fits(2 * count, operator.layout.device)
        )

    def factors(self, layout: Layout, beside: int = 0) -> GramFactors:
        """The factors for a `layout` that is covered, with room for some bytes `beside` them."""
        tapes, limits = found = self._found or self._collect(beside)
        if not self._operator.budget.frugal:
            self._found = found
        offsets, bands, signs, error = layout.offsets, [], [self._operator.zeros(0)], 0.0
        for each in tapes:
            if own := [number for number in offsets if number in each.rows]:
                bands.append({offsets[number]: each.rows[number] for number in own})
                signs.append(each.signs)
                error += sum(each.square_errors[number] for number in own)
        return GramFactors(Frame(layout.size, bands), torch.cat(signs), error**0.5, limits)

    def _seeds(self, tape: Tape, layouts: Sequence[Layout]) -> tuple[list[Layout], _Seeds | None]:
        """Those `layouts` that have a frame on this tape, and its seeds unless it is zero."""
        parameters = _parameters(self.layouts)
        if (peeled := peel(tape, parameters)).diagonals:  # A diagonal is not of low rank.
            peeled = peel(tape, parameters - peeled.diagonals.keys())
        curved = CurvedSteps(peeled.tape, parameters)
        # One cut must serve all, so the layers before a smooth activation are left to themselves.
        chosen = curved.all if len(self.layouts) == 1 else curved.of_the_loss
        flat = curved.are_flat([layout.offsets for layout in layouts], chosen)
        layouts = [layout for layout, is_flat in zip(layouts, flat, strict=True) if is_flat]
        if 0 < len(layouts) < len(self.layouts):
            curved = CurvedSteps(peeled.tape, _parameters(layouts))
        if not (layouts and (chosen := chosen & curved.all)):
            return layouts, None
        seeds = _Seeds(curved, chosen, peeled.slopes)
        return (layouts, seeds) if seeds.are_valid else ([], None)

    def _prepared(self, tape: Tape) -> list[_Seeds]:
        if groups := self._planned.pop(tape, None):
            return groups
        seeds = self._seeds(tape, self.plan.layouts)[1]
        return seeds.groups() if seeds else []

    def _collect(self, beside: int) -> tuple[list[_TapeRows], Limits]:
        layout = self._operator.layout
        rows = partial(_rows, layout=layout, measures_noise=self._measures_noise)

        def first_chunks(tape: Tape) -> None:
            for seeds in self._prepared(tape):
                rows(seeds, 1, iterate=first_two, most=2 * seeds.backward.chunk)

        dry_run = DryRun(object(), first_chunks)
        operator, found = self._operator.reserving(self.plan.bytes + beside, _WHAT, _REMEDY), []
        with operator.tapes(dry_run) as tapes:
            for tape, weight in tapes:
                groups = self._prepared(tape)
                allocation.require(sum(s.bytes for s in groups), layout.device, _WHAT, _REMEDY)
                progress.expect(sum(costs := [s.cost for s in groups]), layout.dtype, layout.device)
                found += [rows(seeds, weight) for seeds in progress.track(groups, costs)]
                del tape, groups
        return found, operator.budget.latest


def _parameters(layouts: Sequence[Layout]) -> set[int]:
    return {entry.number for layout in layouts for entry in layout.entries}


def _separate_costs(tape: Tape, parameters: set[int], times: int) -> dict[int, float]:
    sink = DryRunDiagonal(torch.empty(0), dict.fromkeys(parameters, 0))
    plan = SeedPlan(peel(tape, parameters).tape, parameters, sink.either)
    costs: dict[int, float] = dict.fromkeys(parameters, 0)
    for row, cost in row_costs(plan, sink).items():
        costs[row.source.slices[0].parameter] += times * cost
    return costs


def _rows(
    seeds: CurvatureSeeds,
    weight: float,
    layout: Layout,
    measures_noise: bool,
    iterate: Iterate = iter,
    most: int | None = None,
) -> _TapeRows:
    """The rows for `weight` times a tape, from at `most` so many seeds."""
    root, signs = (part[:, :most] for part in seeds.root(iterate))
    signs = (-signs if weight < 0 else signs).to(layout.device, layout.dtype)
    if not signs.numel():
        return _TapeRows({}, {}, signs.flatten())
    root = root * abs(weight) ** 0.5
    # One more seed is a combination of the others. Only rounding makes its rows differ from theirs.
    mixture = torch.linspace(0.6, 0.8, root.shape[1], dtype=root.dtype, device=root.device)
    if measures_noise:
        root = torch.cat([root, (mixture @ root).unsqueeze(1)], 1)
    difference = torch.cat([mixture, -mixture.new_ones(1)])
    rows, errors = {}, dict.fromkeys(seeds.backward.sizes, 0.0)
    for parameter, part in seeds.rows(root, iterate).items():
        if measures_noise:
            part, noise = seeds.backward.split_last(parameter, part, difference)
            require_finite(error := noise.square_norm())
            errors[parameter] = error.item()
        rows[parameter] = part.to(layout.dtype, layout.device)
    return _TapeRows(rows, errors, signs.flatten())
