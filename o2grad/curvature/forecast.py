"""What a read would do, and how long it would take, from its plan alone.

A loader is judged by its first batch. Only short work is run, so dear probes are skipped.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch

from o2grad.backprop.entrywise import peel
from o2grad.backprop.tape import Tape
from o2grad.blocks import sinks
from o2grad.blocks.entry_plan import AT_THE_CURVATURE, EntryPlan
from o2grad.blocks.independence import guessing
from o2grad.blocks.sites import find_sites
from o2grad.curvature import factors, iterative
from o2grad.curvature.entries import dense_dry_run, diagonal_dry_run
from o2grad.curvature.exact import FactorisationCache
from o2grad.curvature.frames import Frames
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, Term
from o2grad.memory.budget import PREPARATION, DryRun
from o2grad.memory.limits import applying, budgeted_limit
from o2grad.memory.meter import bytes_held
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import pace
from o2grad.tuning import tuning

# The tiles, and the operands of that size, that a read of entries holds at one time.
TILES_HELD = 6
# The passes over a loader that choose a factorisation, before the one that computes it.
PLANNING_PASSES = 2


@dataclass
class Line:
    """One line of a forecast: a layer, or a stage of the read."""

    paths: dict[str, None] = field(default_factory=dict)
    """The kinds of seeds, in order of appearance."""
    seeds: int = 0
    cost: float = 0


class Forecast(NamedTuple):
    lines: dict[str, Line]
    seeds: int
    """The seeds of all lines together. Layers may share seeds."""
    peak: int
    """The most bytes besides the result."""
    passes: int = 1
    """How often the read goes through the tapes."""
    refusal: str = ""
    """Why the read would be refused."""

    @property
    def cost(self) -> float:
        return sum(line.cost for line in self.lines.values())


class Forecaster:
    """Forecasts the reads of an `operator`. Use it through `forecast`.

    `shared` has the frames of all layers, if the operator is one layer's.
    """

    def __init__(self, operator: Operator, shared: Frames | None) -> None:
        self._whole, self.layout = operator, operator.layout
        self._firsts: list[tuple[Term, Tape]] = []
        self._building: list[tuple[Term, float]] = []
        """The loaders, each with the seconds that its first tape took."""
        for term in operator.terms:
            start = time.perf_counter()
            if tape := _first_tape(operator, term):
                self._firsts.append((term, tape))
                if not isinstance(term.source, Tape) and len(term.source.shelf) < term.tape_count:
                    self._building.append((term, time.perf_counter() - start))
        repeats: Counter[Tape] = Counter()
        for term, tape in self._firsts:
            repeats[tape] += term.tape_count
        terms = [Term(1, tape) for tape in repeats]
        self.operator = replace(operator.replace(), terms=terms, repeats=repeats)
        """An operator with only the first tapes, each of which stands for all of its term's."""
        frames = shared and Frames(self.operator, shared.layouts)
        self._cache = FactorisationCache(self.operator, frames)
        self._free = frames if shared and shared.are_found else None
        """The frames whose passes an earlier read has paid for."""
        self._held = max((tape.graph_bytes + bytes_held([tape]) for tape in repeats), default=0)
        self.limits = operator.budget.latest
        for tape in repeats:
            self.limits = operator.budget.limits(tape, PREPARATION)

    def seconds(self, forecast: Forecast) -> float:
        """The time of a whole read, with that for making a loader's tapes."""
        room, total = self._whole.budget.room_to_keep(self.layout.device), 0.0
        for term, each in self._building:
            are_kept = 2 * self._held * term.tape_count <= room
            total += each * term.tape_count * (1 if are_kept else forecast.passes)
        # Each pass also does Python's work for each tape, which decides the time of a small read.
        steps = sum(n * (len(t.instructions) + 8) for t, n in self.operator.repeats.items())
        return total + self.seconds_for(
            forecast.cost + 2 * forecast.passes * steps * tuning.call_cost
        )

    def seconds_for(self, cost: float) -> float:
        return pace.seconds(cost, self.layout.dtype, self.layout.device)

    def product_cost(self, vectors: int = 1, layout: Layout | None = None) -> int:
        """The cost of the product with this many vectors, over all tapes."""
        operator = self.operator.replace(layout=layout) if layout else self.operator
        return sum(
            count * operator.products(tape).total_cost(vectors)
            for tape, count in operator.repeats.items()
        )

    def dense(self, layout: Layout | None = None) -> Forecast:
        """`Hessian.to_dense`, or only the block of a `layout`. It has a line for each layer."""
        if not layout and (frames := self._cache.sharing_for_the_matrix()):
            return self._from_frames(frames, 2 * self.layout.size)
        parameters = set((layout or self.layout).offsets)
        sink = sinks.DryRunSink(parameters, lambda row, column: True)
        return self._entries(sink, None if layout else dense_dry_run(parameters, sink.wants))

    def diagonal(self) -> Forecast:
        """The exact `Hessian.diagonal`, with a line for each layer."""
        if frames := self._cache.sharing():
            return self._from_frames(frames, tuning.memory_pass_cost)
        sink = sinks.DryRunDiagonal(torch.empty(0), self.layout.offsets)
        return self._entries(sink, diagonal_dry_run(self.layout))

    def blocks(self) -> Forecast:
        """`Hessian.block` of each layer in turn."""
        return _in_turn({name: self.dense(own) for name, own in self.layout.by_layer().items()})

    def spectra(self) -> Forecast:
        """`Hessian.eigvalsh` of each of `Hessian.by_layer`."""
        layers = self.layout.by_layer()
        shared = Frames(self.operator, list(layers.values()))
        caches = {
            name: FactorisationCache(self.operator.replace(layout=own), shared)
            for name, own in layers.items()
        }
        sharing = sum(cache.frames is shared for cache in caches.values())
        found = {}
        for name, cache in caches.items():
            own = self._spectrum(cache, layers[name], vectors=False)
            first, *others = own.lines.values()
            first.cost /= sharing if cache.frames is shared else 1
            line = replace(first, cost=first.cost + sum(other.cost for other in others))
            found[name] = own._replace(
                lines={name: line}, seeds=own.seeds * (cache.frames is not shared)
            )
        total = _in_turn(found)
        return total._replace(seeds=total.seeds + (shared.plan.passes if sharing else 0))

    def spectrum(self, vectors: bool) -> Forecast:
        """`Hessian.eigh` or, without `vectors`, `Hessian.eigvalsh`. Its lines are the stages."""
        return self._spectrum(self._cache, self.layout, vectors)

    def solve(self, steps: int) -> Forecast:
        """`Hessian.solve`. If it iterates, it is taken to need this many `steps`."""
        if self._cache.solves_directly:
            return self._spectrum(self._cache, self.layout, vectors=True)
        return self.products(steps, held=iterative.VECTORS_IN_MINRES, is_guess=True)

    def products(
        self, steps: int, width: int = 1, held: int = 0, is_guess: bool = False
    ) -> Forecast:
        """`steps` products with `width` vectors, for each of which `held` vectors are kept."""
        tapes, size = self.operator.repeats, self.layout.size
        cost = (
            self._measured_product_cost(width) + tuning.memory_pass_cost * width * (held + 2) * size
        )
        name = "one product" if steps * width == 1 else f"{steps * width:,} products"
        name += ", or as many as the spectrum takes" if is_guess else ""
        seeds = steps * width * sum(tapes.values())
        peak = self._product_peak(width) + held * width * size * self.layout.dtype.itemsize
        return Forecast({name: Line({}, seeds, steps * cost)}, seeds, self._capped(peak), steps)

    def gradient(self) -> Forecast:
        product = self.products(1)
        return product._replace(
            lines={"one backward pass": Line({}, product.seeds, product.cost / 2)}
        )

    def _spectrum(self, cache: FactorisationCache, layout: Layout, vectors: bool) -> Forecast:
        size, tapes = cache.size, sum(self.operator.repeats.values())
        finishing = cache.finishing_cost(vectors)
        if frames := cache.frames:
            plan, dtype = frames.plan, torch.float64
            name, matrix = f"the {plan.rank:,} columns of V", "Gram matrix"
            line = self._finding(frames)
            peak = plan.bytes + self._product_peak(1)
        else:
            name, matrix, dtype = "the core K", "core", layout.dtype
            finishing *= max(1 - self._idle_rows(layout) / max(size, 1), 0) ** 3
            if tuning.dense_gain * size > layout.size:
                dense = self.dense(layout)
                paths = {path: None for line in dense.lines.values() for path in line.paths}
                line, peak = Line(paths, dense.seeds, dense.cost), dense.peak
                peak += layout.size**2 * dtype.itemsize * (size < layout.size)
            else:
                line = Line({"products": None}, size * tapes, self.product_cost(size, layout))
                peak = self._product_peak(size)
        lines = {
            name: line,
            f"the spectrum of a {size:,} × {size:,} {matrix}": Line(cost=finishing),
        }
        peak = self._capped(peak + factors.eigh_bytes(size, dtype))
        refusal = factors.lack_of_room(size, dtype, layout.device)
        return Forecast(lines, line.seeds, peak, 1 + PLANNING_PASSES, refusal)

    def _finding(self, frames: Frames) -> Line:
        is_due = frames is not self._free
        return Line(
            {AT_THE_CURVATURE: None}, is_due * frames.plan.passes, is_due * frames.plan.cost
        )

    def _from_frames(self, frames: Frames, each: int) -> Forecast:
        """One layer's entries from the shared frames, at a cost of `each` for each entry of `V`."""
        line, (layer,) = self._finding(frames), self.layout.by_layer()
        line.cost += each * frames.plan.rank * self.layout.size
        peak = self._capped(frames.plan.bytes + self._product_peak(1))
        return Forecast({layer: line}, line.seeds, peak)

    def _product_peak(self, width: int) -> int:
        sweeps = (self.operator.products(tape).bytes(width) for tape in self.operator.repeats)
        return self._held + max(sweeps, default=0)

    def _measured_product_cost(self, width: int) -> float:
        """`product_cost`, by the clock if that is quick: in small kernels, shapes tell little."""
        cost = 0.0
        for tape, count in self.operator.repeats.items():
            alone = self.operator.replace([Term(1, tape)])
            own: float = alone.products(tape).total_cost(width)
            if 30 * own <= tuning.forecast_dry_run_cost:
                vectors = alone.zeros(width, self.layout.size).add_(1).T
                own = pace.measured_cost(
                    partial(alone.times, vectors), vectors.dtype, vectors.device
                )
            cost += count * own
        return cost

    def _idle_rows(self, layout: Layout) -> int:
        """About how many rows `NullSpaceDeflation` drops: a first layer's inactive units."""
        return sum(
            count * int((site.layer.delta == 0).sum())
            for tape, count in self.operator.repeats.items()
            for site in find_sites(tape, layout.offsets, generic=())[0]
            if site.input is None and count * site.layer.spanning_count() < site.fan_in
        )

    def _entries(self, sink: sinks.Sink, dry_run: DryRun | None) -> Forecast:
        """A read of entries. Its peak is measured by the `dry_run`, if that is quick."""
        layers = {entry.number: entry.layer for entry in self.layout.entries}
        lines = {layer: Line() for number, layer in layers.items() if number in sink.parameters}
        seeds, sweep, once = 0, 0, 0.0
        with guessing() as guesses:
            for tape, count in self.operator.repeats.items():
                for group in EntryPlan(peel(tape, sink.parameters).tape, sink).groups:
                    seeds += count * group.seeds
                    sweep, once = max(sweep, group.bytes), once + sum(group.costs.values())
                    for parameter, cost in group.costs.items():
                        lines[layers[parameter]].cost += count * cost
                    for layer in {layers[parameter] for parameter in group.costs}:
                        lines[layer].paths[group.path] = None
                        lines[layer].seeds += count * group.seeds
        if dry_run and not guesses and once <= tuning.forecast_dry_run_cost:
            return Forecast(lines, seeds, self._measured(dry_run))
        tiles = TILES_HELD * budgeted_limit(tuning.tile_entries) * self.layout.dtype.itemsize
        return Forecast(lines, seeds, self._capped(self._held + sweep + tiles))

    def _measured(self, dry_run: DryRun) -> int:
        peak = 0
        for term, tape in self._firsts:
            # A batch of a loader that does not fit would be split.
            binding = isinstance(term.source, Tape)
            peak = max(peak, self._whole.budget.forecast(tape, dry_run._replace(binding=binding)))
        return self._capped(peak)

    def _capped(self, peak: int) -> int:
        return int(min(peak, self._whole.budget.spare))


def forecast(
    operator: Operator, shared: Frames | None, of: Callable[[Forecaster], Forecast]
) -> tuple[Forecaster, Forecast]:
    """The forecast that `of` makes, in the modes and within the limits of a read."""
    with exact_arithmetic(operator.layout.device):
        forecaster = Forecaster(operator, shared)
        with applying(forecaster.limits):
            return forecaster, of(forecaster)


def _first_tape(operator: Operator, term: Term) -> Tape | None:
    with closing(term.tapes(operator.budget, PREPARATION)) as tapes:
        return next((tape for tape, _ in tapes), None)


def _in_turn(layers: dict[str, Forecast]) -> Forecast:
    """One read for each layer."""
    each = layers.values()
    refused = [f"For {name!r}: {own.refusal}" for name, own in layers.items() if own.refusal]
    return Forecast(
        {name: own.lines[name] for name, own in layers.items()},
        sum(own.seeds for own in each),
        max(own.peak for own in each),
        sum(own.passes for own in each),
        next(iter(refused), ""),
    )
