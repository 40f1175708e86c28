"""Choosing each site's seeds, by cost and by what the independence test allows."""

import math
from collections.abc import Callable, Collection
from functools import cached_property

from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach
from o2grad.backprop.tape import Tape
from o2grad.blocks.independence import probe, sweep_to
from o2grad.blocks.network import simplify
from o2grad.blocks.pooled import after_pooling
from o2grad.blocks.recurrence import without_recurrences
from o2grad.blocks.sites import Site, covered_once
from o2grad.linalg.contract import BatchLayout, by_sample
from o2grad.tuning import tuning

Wants = Callable[[int, int], bool]
"""Whether a read needs the block between two parameters, in either order."""


class BlockRow:
    """The blocks between `source` and its `targets`, which are itself and later sites.

    `samples` is `None` for one seed per parameter. Otherwise there is one seed per output entry
    of a sample, and `layouts` says where each target holds each sample.
    """

    def __init__(
        self, tape: Tape, steps: list[ActiveInstruction], sites: list[Site], wants: Wants
    ) -> None:
        self.source = source = sites[0]
        reach = Reach(steps, [source.output])
        self.targets = [
            site
            for site in sites
            if (site.output in reach.cotangents or site.input in reach.tangents)
            and any(wants(a.parameter, b.parameter) for a in source.slices for b in site.slices)
        ]
        self.sweep = sweep_to(tape, reach, self.targets)
        self._input_sizes = {s: 0 if s.input is None else tape.sizes[s.input] for s in self.targets}
        self.samples: BatchLayout | None = None
        self.layouts: dict[Site, BatchLayout] = {}
        self._cost = source.size * (self.sweep.cost + self._seed_cost())
        self._cost += source.size * sum(map(self._contraction_cost, self.targets))
        if self.gains_from(1):
            self.adopt(
                {site: BatchLayout.single(site.grid.items) for site in [source, *self.targets]}
            )

    @property
    def seeds(self) -> int:
        if not self.targets:
            return 0
        source = self.source
        return (
            source.size
            if self.samples is None
            else source.channels * source.locations(self.samples)
        )

    @cached_property
    def patches(self) -> Tensor:
        """The source's patches as ``[sample, slot, group, column]``."""
        assert self.samples is not None
        return by_sample(self.source.patches(slice(0, self.source.width)), self.samples)

    def prefers_seed_minor(self, seeds: int) -> bool:
        """Whether a chunk of this many seeds is fastest with the seeds innermost in memory."""
        if seeds < tuning.seed_minor_least_seeds or not self.source.layer.delta.is_cpu:
            return False
        # With one slot the sweep is light, and the other layout suits the twin product.
        several_locations = self.samples is None or self.source.locations(self.samples) > 1
        return several_locations and self.sweep.gains_from_seed_minor(self.seeds)

    def finish(self) -> None:
        """Free the patches: no later job has this source as a target."""
        vars(self).pop("patches", None)
        self.source.finish()

    def gains_from(self, count: int) -> bool:
        """Whether seeding `count` samples at once would be cheaper than the present choice."""
        # Output seeds also move entries that no parameter does, where a singularity may lie.
        if self.source.generic or not self.targets or self.sweep.singular:
            return False
        if count > 1 and self.sweep.couples_samples:
            return False
        if any(site.grid.items % count for site in [self.source, *self.targets]):
            return False
        if tuning.output_seeds is not None:
            return tuning.output_seeds and (self.samples is None or count > self.samples.number)
        return self._cost_with(count) < self._cost

    def adopt(self, layouts: dict[Site, BatchLayout]) -> None:
        self.samples, self.layouts = layouts[self.source], layouts
        self._cost = self._cost_with(self.samples.number)

    def mixes_first(self, target: Site) -> bool:
        """Whether to combine the responses into per-parameter ones before forming weight rows."""
        assert self.samples is not None
        contract_first, mix_first = self._pair_costs(target, self.samples.number)
        return mix_first < contract_first if tuning.mix_first is None else tuning.mix_first

    def _locations(self, count: int) -> int:
        return self.source.grid.items * self.source.grid.positions // count

    def _seed_cost(self) -> int:
        return tuning.memory_pass_cost * math.prod(self.source.grid[:4])

    def _cost_with(self, count: int) -> int:
        sweeps = (
            self.source.channels * self._locations(count) * (self.sweep.cost + self._seed_cost())
        )
        return sweeps + sum(min(self._pair_costs(target, count)) for target in self.targets)

    def _response_size(self, target: Site) -> int:
        return math.prod(target.grid[:4]) + self._input_sizes[target]

    def _contraction_cost(self, target: Site, count: int = 1) -> int:
        terms = 1 if target.input is None else 2
        flops = 2 * math.prod(target.grid[:4]) * target.width * terms
        return flops + tuning.memory_pass_cost * (
            self._response_size(target) + count * target.size * terms
        )

    def _pair_costs(self, target: Site, count: int) -> tuple[int, int]:
        source, locations = self.source, self._locations(count)
        contract_first = source.channels * locations * self._contraction_cost(target, count)
        contract_first += (
            source.size * target.size * (2 * locations * count + tuning.memory_pass_cost)
        )
        mixing = (2 * locations + 2 * tuning.memory_pass_cost) * self._response_size(target)
        return contract_first, tuning.mixing_cost + source.size * (
            mixing + self._contraction_cost(target)
        )


class SeedPlan:
    """The jobs of one read. `whole` holds the parameters that exactly one site covers."""

    def __init__(self, tape: Tape, parameters: Collection[int], wants: Wants) -> None:
        network = without_recurrences(tape, parameters)
        simplify(network)
        self._tape, self._steps, chains = network.tape, network.steps, network.chains()
        tape, sites = network.tape, [*network.sites, *network.input_sites]
        self.block_rows = [
            BlockRow(
                tape, self._steps, [after_pooling(tape, chains, site), *sites[index + 1 :]], wants
            )
            for index, site in enumerate(network.sites)
        ]
        self.jobs = self.block_rows
        self.whole = covered_once(tape, sites)
        all_pairs = sum(len(block_row.targets) for block_row in self.block_rows) == math.comb(
            len(sites) + 1, 2
        )
        self.fills_everything = all_pairs and self.whole == set(parameters)
        """Whether each entry of the result is written exactly once."""
        counts = {size for site in sites for size in (site.grid.items, *site.item_axes) if size > 1}
        for count in sorted(counts, reverse=True):
            self._separate(count)

    def _separate(self, count: int) -> None:
        """Move to `count` samples the jobs that gain from it and pass the test."""
        pending = [block_row for block_row in self.block_rows if block_row.gains_from(count)]
        if len(pending) > 1 and self._adopt(
            {block_row: block_row.source.layouts(count)[0] for block_row in pending}
        ):
            return
        while pending and (found := self._try(pending[0], count)):
            # The first job showed where the later sites hold their samples: test those together.
            origins = {block_row: block_row.source.origin for block_row in pending[1:]}
            if group := {
                block_row: found[site] for block_row, site in origins.items() if site in found
            }:
                self._adopt(group)
            pending = [block_row for block_row in pending[1:] if block_row.gains_from(count)]
        # What couples the first job's samples may lie before the last ones.
        for block_row in reversed(pending[1:]):
            if not self._try(block_row, count):
                break

    def _try(self, block_row: BlockRow, count: int) -> dict[Site, BatchLayout] | None:
        attempts = (
            self._adopt({block_row: samples}) for samples in block_row.source.layouts(count)
        )
        return next(filter(None, attempts), None)

    def _adopt(self, guesses: dict[BlockRow, BatchLayout]) -> dict[Site, BatchLayout] | None:
        """Test these layouts of the jobs' sources in one sweep, and take them if they hold."""
        sources = {block_row.source: samples for block_row, samples in guesses.items()}
        targets = dict.fromkeys(site for block_row in guesses for site in block_row.targets)
        if (layouts := probe(self._tape, self._steps, sources, targets)) is None:
            return None
        layouts |= sources
        for block_row in guesses:
            block_row.adopt(layouts)
        return layouts
