"""Choosing each site's seeds, by their cost and by what the independence probe allows.

*Parameter seeds* are one for each parameter of a site. *Output seeds* are one for each output entry
of a sample, and each is placed in all samples at once. Costs are in the units of `tuning`.
"""

import math
from collections.abc import Callable, Collection
from functools import cached_property

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach
from o2grad.backprop.tape import Tape
from o2grad.blocks.independence import probe, sweep_to
from o2grad.blocks.network import simplify
from o2grad.blocks.pooled import after_pooling
from o2grad.blocks.recurrence import without_recurrences
from o2grad.blocks.sites import Site, covered_once
from o2grad.linalg.contract import BatchLayout, by_sample
from o2grad.operations.shapes import Join
from o2grad.tuning import tuning

Wants = Callable[[int, int], bool]
"""Whether a read needs the block between two parameters, in either order."""


class BlockRow:
    """The blocks of the Hessian between a `source` site and its `targets`, with their seeds.

    The source is the first of `sites`. The targets are those of `sites`, itself included, that its
    seeds reach and that the read `wants`. `samples` is `None` for parameter seeds. For output seeds
    it says where the source holds each sample, and `layouts` says so for each target.
    """

    def __init__(
        self, tape: Tape, steps: list[ActiveInstruction], sites: list[Site], wants: Wants
    ) -> None:
        self.source = source = sites[0]
        self._reach = reach = Reach(steps, [source.output])
        self.targets = [
            site
            for site in sites
            if (site.output in reach.cotangents or site.input in reach.tangents)
            and any(wants(a.parameter, b.parameter) for a in source.slices for b in site.slices)
        ]
        self.sweep = sweep_to(tape, reach, self.targets)
        if self._may_join_batches():
            self.targets = self._responding_targets()
            self.sweep = sweep_to(tape, reach, self.targets)
        self._response_sizes = {
            site: site.outputs + (0 if site.input is None else tape.sizes[site.input])
            for site in self.targets
        }
        self.samples: BatchLayout | None = None
        self.layouts: dict[Site, BatchLayout] = {}
        # One seed per parameter is always exact, so the choice starts there.
        self._fixed_cost = self.sweep.fixed_cost + tuning.target_cost * len(self.targets)
        self._costs: dict[int, tuple[int, set[Site]]] = {}
        each_seed = self.sweep.cost + self._seed_cost()
        each_seed += sum(map(self._contraction_cost, self.targets))
        self.cost = self._fixed_cost + source.size * each_seed if self.targets else 0
        """The cost of sweeping the chosen seeds and assembling the blocks."""
        # Taking the whole batch as one sample needs no test either.
        if self.gains_from(1):
            self.adopt(
                {site: BatchLayout.single(site.grid.items) for site in [source, *self.targets]}
            )

    @property
    def seeds(self) -> int:
        """The number of seeds."""
        if not self.targets:
            return 0
        if self.samples is None:
            return self.source.size
        return self.source.channels * self.source.locations(self.samples)

    @cached_property
    def patches(self) -> Tensor:
        """The source's patches as ``[sample, location, group, column]``."""
        assert self.samples is not None
        return by_sample(self.source.patches(slice(0, self.source.width)), self.samples)

    def prefers_seed_minor(self, seeds: int) -> bool:
        """Whether a chunk of this many seeds is fastest with the seeds innermost in memory."""
        if seeds < tuning.seed_minor_least_seeds or not self.source.layer.delta.is_cpu:
            return False
        # With one location the sweep is light, and assembly is faster with the seeds outside.
        several_locations = self.samples is None or self.source.locations(self.samples) > 1
        return several_locations and self.sweep.gains_from_seed_minor(self.seeds)

    def covers(self, other: "BlockRow") -> bool:
        """Whether this row's sweep would also give the responses to another's seeds."""
        return other.source.output in self._reach.tangents and {*other.targets} <= {*self.targets}

    def finish(self) -> None:
        """Free the source's patches, which no later block row needs."""
        vars(self).pop("patches", None)
        self.source.finish()

    def gains_from(self, count: int) -> bool:
        """Whether output seeds in `count` samples at once would beat the present choice."""
        # Output seeds also move entries that no parameter does, where a singularity may lie.
        if self.source.generic or not self.targets or self.sweep.singular:
            return False
        if count > 1 and self.sweep.couples_samples:
            return False
        if any(site.grid.items % count for site in [self.source, *self.targets]):
            return False
        if tuning.output_seeds is not None:
            return tuning.output_seeds and (self.samples is None or count > self.samples.number)
        return self._with_output_seeds(count)[0] < self.cost

    def adopt(self, layouts: dict[Site, BatchLayout]) -> None:
        """Switch to output seeds, with `layouts` under which the samples do not interact."""
        self.samples, self.layouts = layouts[self.source], layouts
        self.cost = self._with_output_seeds(self.samples.number)[0]

    def mixes_first(self, target: Site) -> bool:
        """Whether to sum over the source's locations before forming the target's gradients."""
        assert self.samples is not None
        _, mixed = self._with_output_seeds(self.samples.number)
        return target in mixed if tuning.mix_first is None else tuning.mix_first

    def _may_join_batches(self) -> bool:
        """Whether some targets may belong to another batch, and the row is worth a test of that.

        A loss that concatenates the residuals of two batches links them in the graph alone.
        """
        sweep, source = self.sweep, self.source
        return (
            source.size * sweep.cost > tuning.unlinking_factor * sweep.fixed_cost
            and not sweep.singular
            and any(site.grid.items != source.grid.items for site in self.targets)
            and any(isinstance(each, Join) and each.axis == 1 for each in sweep.pulled)
        )

    def _responding_targets(self) -> list[Site]:
        """The targets that a seed of noise changes. A linear map that sends it to zero is zero."""
        source = self.source
        noise = source.layer.zero_grid(1)
        noise.uniform_(-1, 1, generator=torch.Generator(noise.device).manual_seed(0))
        tangents, cotangents = self.sweep.run({source.output: source.layer.from_grid(noise)})

        def responds(site: Site) -> bool:
            found = tangents.get(site.input), cotangents.get(site.output)
            return site is source or any(each is not None and each.any() for each in found)

        return [*filter(responds, self.targets)]

    def _seed_cost(self) -> int:
        """The cost of writing one seed."""
        return tuning.memory_pass_cost * self.source.outputs

    def _contraction_cost(self, target: Site, count: int = 1) -> int:
        """The cost of turning one seed's response into the change of `count` samples' gradients."""
        terms = 1 if target.input is None else 2
        entries = self._response_sizes[target] + count * target.size * terms
        return 2 * target.outputs * target.width * terms + tuning.memory_pass_cost * entries

    def _with_output_seeds(self, count: int) -> tuple[int, set[Site]]:
        """The cost of seeding `count` samples at once, and the targets that then mix first."""
        if count in self._costs:
            return self._costs[count]
        source, one_pass = self.source, tuning.memory_pass_cost
        seeds = source.outputs // count
        locations, mixed = seeds // source.channels, set()
        cost = self._fixed_cost + seeds * (self.sweep.cost + self._seed_cost())
        for target in self.targets:
            response = self._response_sizes[target]
            contract_first = seeds * self._contraction_cost(target, count)
            contract_first += source.size * target.size * (2 * locations * count + one_pass)
            if locations > 1:  # The responses are reordered, and the gradients read once more.
                contract_first += seeds * one_pass * (response + count * target.size)
            each_parameter = 2 * (locations + one_pass) * response + self._contraction_cost(target)
            mix_first = tuning.mixing_cost + source.size * each_parameter
            cost += min(contract_first, mix_first)
            if mix_first < contract_first:
                mixed.add(target)
        return self._costs.setdefault(count, (cost, mixed))


class SeedPlan:
    """The block rows of one dense read of a tape, each with its cheapest exact seeds.

    `whole` holds the parameters that lie whole in one site, and in no other.
    """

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
        self.whole = covered_once(tape, sites)
        pairs = sum(len(block_row.targets) for block_row in self.block_rows)
        all_pairs = pairs == math.comb(len(sites) + 1, 2)
        self.fills_everything = all_pairs and self.whole == set(parameters)
        """Whether each entry of the result is written exactly once."""
        # The graph does not say how many samples there are, so each plausible size is tried.
        counts = {size for site in sites for size in (site.grid.items, *site.item_axes) if size > 1}
        for count in sorted(counts, reverse=True):
            self._seed_per_sample(count)

    @property
    def cost(self) -> int:
        """The cost of carrying out the plan."""
        return sum(block_row.cost for block_row in self.block_rows)

    def _seed_per_sample(self, count: int) -> None:
        """Seed `count` samples at once in the block rows that gain from it and pass the probe."""
        pending = [each for each in self.block_rows if each.gains_from(count)]
        if len(pending) > 1 and self._test_and_adopt(
            {each: each.source.layouts(count)[0] for each in pending}
        ):
            return
        while pending and (found := self._try_layouts(pending[0], count)):
            # That probe found where the later sources hold their samples: test those together.
            origins = {each: each.source.origin for each in pending[1:]}
            if group := {each: found[site] for each, site in origins.items() if site in found}:
                self._test_and_adopt(group)
            pending = [each for each in pending[1:] if each.gains_from(count)]
        # Whatever couples the samples may lie before the last sources, so try from the end.
        for each in reversed(pending[1:]):
            if not self._try_layouts(each, count):
                break

    def _try_layouts(self, block_row: BlockRow, count: int) -> dict[Site, BatchLayout] | None:
        """Adopt the source's first batch layout that passes the probe; return those found."""
        attempts = (
            self._test_and_adopt({block_row: samples})
            for samples in block_row.source.layouts(count)
        )
        return next(filter(None, attempts), None)

    def _test_and_adopt(
        self, guesses: dict[BlockRow, BatchLayout]
    ) -> dict[Site, BatchLayout] | None:
        """Probe the batch layouts of several sources in one sweep, and adopt them if all pass."""
        sources = {block_row.source: samples for block_row, samples in guesses.items()}
        targets = dict.fromkeys(site for block_row in guesses for site in block_row.targets)
        if (layouts := probe(self._tape, self._steps, sources, targets)) is None:
            return None
        layouts |= sources
        for block_row in guesses:
            block_row.adopt(layouts)
        return layouts
