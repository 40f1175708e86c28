"""One backward pass that gives every sample's gradient apart from the others'.

At a layer call that is ``Σ_location δ aᵀ``, where the sum runs over one sample alone. A value that
all samples share, such as a table of positions or a computed weight, has only the sum of their
cotangents. So the pass stops where such a value is broadcast, and goes on from there once for each
sample.

A weight that is also used transposed, as in a loss that differentiates the net, gets ``a δᵀ`` from
those calls. There the right factor depends on the seed, so each seed has locations of its own.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep, Values, connect
from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.independence import probe, shares_no_item
from o2grad.blocks.sample_axes import of_parameters_alone, trace_samples
from o2grad.blocks.sites import Site, SiteSlice
from o2grad.linalg.contract import BatchLayout, by_sample
from o2grad.linalg.outer_sums import OuterSums, RowShape
from o2grad.linalg.tiles import consecutive, length, spans
from o2grad.operations.embedding import Embedding
from o2grad.operations.layer import WEIGHT, Layer
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import add
from o2grad.operations.pointwise import Multiply, WeightedSum
from o2grad.operations.scale import Scale
from o2grad.operations.shapes import Join
from o2grad.timing import progress
from o2grad.tuning import tuning

Iterate = Callable[[Iterable[slice]], Iterable[slice]]
"""Takes the chunks of a loop, and in a dry run cuts it short, as `Sink.iterate` does."""
Observe = Callable[[Site, Tensor], None]
"""Takes the cotangent at a site's output in grid form, for some of the seeds."""


def value_site(tape: Tape, slot: Slot) -> Site:
    """A site without parameters, by which the probe finds the samples among a value's entries."""
    shape, dtype, device = tape.types[slot]
    delta = torch.empty(0, dtype=dtype, device=device)
    layer = Scale(shape, len(shape), len(shape), (), delta=delta)
    return Site(layer, slot, None, None, item_axes=shape)


class _Factoring(NamedTuple):
    """How the calls of one weight make up the two factors of its `OuterSums`."""

    plain: list[Site]
    """The calls that give ``δ aᵀ``. Their locations come first."""
    swapped: list[Site]
    """Those that give ``a δᵀ``. Their locations follow once for each seed."""
    transposed: bool
    plain_locations: int
    swapped_locations: int
    """Each over all samples."""

    def shape(self, count: int, seeds: int) -> RowShape:
        locations = (self.plain_locations + seeds * self.swapped_locations) // count
        return RowShape(count, seeds, self.plain[0].channels, locations, self.plain[0].fan_in)


class SampleBackward:
    """The backward pass along `steps` from the slots `roots` to `sites`, for `count` samples.

    Its costs are known at once, in the units of `tuning`. It can run after `separates` has found
    that the samples do not interact. With a `count` of one, the whole batch is one sample.
    """

    def __init__(
        self,
        tape: Tape,
        steps: list[ActiveInstruction],
        sites: Collection[Site],
        roots: Collection[Slot],
        count: int,
    ) -> None:
        self._tape, self.count = tape, count
        reached = Reach(steps, (), roots).cotangents
        steps = [step for step in steps if not reached.isdisjoint(step.writes)]
        parts = _separated(tape, steps, sites, roots, count) if count > 1 else (steps, [], False)
        self._steps, self._broadcasts = parts[:2]
        self.has_guessed = parts[2]
        """Whether a broadcast value was taken for the samples' own by its length alone."""
        own = Reach(self._steps, (), roots)
        self._broadcasts = [b for b in self._broadcasts if b.writes <= own.cotangents]
        self._sites = [site for site in sites if site.size and site.output in own.cotangents]
        self._borders = {
            slot: value_site(tape, slot) for b in self._broadcasts for slot in b.writes
        }
        self._sweep = Sweep(tape, own, (), [*(s.output for s in self._sites), *self._borders])

        shared = Reach(steps, (), [slot for step in self._broadcasts for slot in step.reads])
        self._shared_sites = [s for s in sites if s.size and s.output in shared.cotangents]
        self._meets_shared = not shared.cotangents.isdisjoint(
            [*self._borders, *(site.output for site in self._sites)]
        )
        self._shared_sweep = Sweep(tape, shared, (), [s.output for s in self._shared_sites])
        self.singular = any(step.operation.singular for step in steps)
        self._layouts: dict[Site, BatchLayout] = {}

        self._uses: dict[int, list[SiteSlice]] = {}
        for site in self.sites:
            for part in site.slices:
                self._uses.setdefault(part.parameter, []).append(SiteSlice(site, part))
        slots = dict(tape.parameter_slots)
        self._slots = {parameter: slots[parameter] for parameter in self._uses}
        self.sizes = {parameter: tape.sizes[slot] for parameter, slot in self._slots.items()}
        """The number of entries of each parameter that the pass reaches."""

    def cost(self, seeds: int) -> int:
        """The cost of `rows` for this many seeds."""
        borders = sum(
            step.operation.extra_flops + 3 * tuning.memory_pass_cost * self._tape.sizes[slot]
            for step in self._broadcasts
            for slot in step.writes
        )
        shared = borders + self._shared_sweep.cost + sum(map(_forming_cost, self._shared_sites))
        factored = {p for p in self._factorings if self._factoring(p, seeds)}
        forming = sum(
            _forming_cost(site)
            for site in self._sites
            if not (site.weight and site.weight.parameter in factored)
        )
        writing = 2 * tuning.memory_pass_cost * sum(self._entries(p, seeds) for p in self._uses)
        calls = -(-seeds // self.chunk) * self._sweep.fixed_cost
        return seeds * (self._sweep.cost + forming + self.count * shared) + writing + calls

    @property
    def sites(self) -> list[Site]:
        """The sites that the backward pass reaches, including those that all samples share."""
        return [*dict.fromkeys([*self._sites, *self._shared_sites])]

    @property
    def chunk(self) -> int:
        """How many seeds one sweep takes."""
        return self._sweep.chunk()

    @property
    def chunk_bytes(self) -> int:
        """The memory that one sweep holds."""
        return self.chunk * self._sweep.bytes_per_seed

    def bytes(self, seeds: int) -> int:
        """The size of what `rows` returns for this many seeds."""
        types = self._tape.types
        return sum(
            self._entries(p, seeds) * types[s].dtype.itemsize for p, s in self._slots.items()
        )

    def shapes(self, seeds: int) -> dict[int, RowShape]:
        """The shapes of what `rows` returns for this many seeds."""

        def shape(parameter: int) -> RowShape:
            if factoring := self._factoring(parameter, seeds):
                return factoring.shape(self.count, seeds)
            return RowShape(self.count, seeds, self.sizes[parameter], 1, 1)

        return {parameter: shape(parameter) for parameter in self._uses}

    @property
    def may_separate(self) -> bool:
        """Whether shapes alone leave it open that `separates` holds."""
        targets = [*self._sites, *self._borders.values()]
        return self.count == 1 or not (
            self._sweep.couples_samples or any(site.grid.items % self.count for site in targets)
        )

    def separates(self, roots: Mapping[Site, BatchLayout]) -> bool:
        """Whether each sample of `roots`, which are `value_site`s, reaches only itself."""
        targets = [*self._sites, *self._borders.values()]
        if self.count == 1:
            self._layouts = {site: BatchLayout.single(site.grid.items) for site in targets}
            return True
        if not self.may_separate:
            return False
        found = probe(self._tape, self._steps, roots, targets, backward=True)
        self._layouts = found or {}
        return found is not None

    def surely_separates(self, roots: Mapping[Site, BatchLayout]) -> bool:
        """Whether the operations alone show that `separates` holds, which then takes no probe."""
        targets = [*self._sites, *self._borders.values()]
        return self.may_separate and (
            trace_samples(self._tape, self._sweep.steps, roots, targets) is not None
        )

    @property
    def broadcasts_samples(self) -> bool:
        """Whether a matrix that all samples share comes from the batch, as contrastive keys do."""
        return bool(_on_the_batch(self._tape, self._shared_sites, self._sites, self.count))

    def own_cotangents(self) -> Values | None:
        """What the sweep would give for the loss's own gradient, if the tape has kept all that."""
        if self._meets_shared:  # Then the tape's cotangents include the way through a broadcast.
            return None
        found: Values = {s.output: None if s.generic else s.layer.delta for s in self._sites}
        for operation, _, (output, *_), *_ in self._broadcasts:
            found[output] = (
                operation.delta if isinstance(operation, Layer) else operation.broadcast_delta
            )
        return None if any(delta is None for delta in found.values()) else found

    def shares_no_item(self, roots: Mapping[Site, BatchLayout]) -> bool:
        """Whether each item of a layer call belongs to one sample of `roots`, in whatever order.

        So must each entry of a broadcast's result, which is all that shows of a soft prompt.
        """
        calls = [*self._borders.values()]
        for site in self._sites:
            if any(part.parameter in self._tape.inputs for part in site.slices):
                calls.append(value_site(self._tape, site.output))  # The batch may be its weight.
            elif not site.generic:
                calls.append(site)
        if self._sweep.couples_samples:
            return False
        return shares_no_item(self._tape, self._steps, roots, calls)

    def rows(
        self,
        roots: Mapping[Slot, Tensor],
        iterate: Iterate = iter,
        parameters: Collection[int] | None = None,
        observe: Observe = lambda site, delta: None,
        known: Values | None = None,
    ) -> dict[int, OuterSums]:
        """Each sample's gradient by each parameter, for each seed of the cotangents `roots`.

        It forms those of the `parameters` alone, if they are given. `observe` sees every site.
        For a single seed, cotangents that are `known` spare the sweep.
        """
        seeds = len(next(iter(roots.values())))
        wanted = [p for p in self._uses if parameters is None or p in parameters]
        rows = {parameter: self._empty_rows(parameter, seeds) for parameter in wanted}
        for span in iterate(progress.track(spans(0, seeds, self.chunk))):
            cotangents = known or self._sweep.run({}, {s: c[span] for s, c in roots.items()})[1]
            for parameter, each in rows.items():
                self._write(parameter, each, span, cotangents)
            for site in self._sites:
                if (cotangent := cotangents.get(site.output)) is not None:
                    observe(site, site.layer.to_grid(cotangent))
            if self._broadcasts:
                self._add_shared(rows, span, cotangents, iterate, observe)
            del cotangents
        for site in (*self._sites, *self._shared_sites):
            site.finish()
        return rows

    def split_last(
        self, parameter: int, rows: OuterSums, weights: Tensor
    ) -> tuple[OuterSums, OuterSums]:
        """A result of `rows` without its last seed, and the sum of all its seeds times `weights`.

        What cancels in that sum does so within the factors, so that its norm keeps its digits.
        """
        seeds, left, right = len(weights), rows.left, rows.right
        if not ((factoring := self._factoring(parameter, seeds)) and factoring.swapped):
            return replace(rows, left=left[:, :-1]), rows.mixed(weights[None])
        start = factoring.plain_locations // self.count
        each = factoring.swapped_locations // self.count
        first = replace(rows, left=left[..., : start + each], right=right[:, : start + each])
        mixed = first.mixed(weights[None]).left
        mixed[..., start:] = left[:, :1, :, start : start + each]
        deltas = weights.to(right) @ right[:, start:].unflatten(1, (seeds, each)).flatten(2)
        total = torch.cat([right[:, :start], deltas.unflatten(1, (each, -1))], 1)
        others = replace(rows, left=left[:, :-1, :, :-each], right=right[:, :-each])
        return others, replace(rows, left=mixed, right=total)

    @cached_property
    def _factorings(self) -> dict[int, _Factoring]:
        """For each parameter that is the whole weight of all its calls, transposed or not."""
        found = {}
        for parameter, uses in self._uses.items():
            if not all(
                part is site.weight
                and part.size == self.sizes[parameter]
                and _is_matrix(part)
                and site not in self._shared_sites
                for site, part in uses
            ):
                continue
            first = next((use for use in uses if use.part.is_row_major), uses[0])
            order, shape = first.part.is_row_major, (first.site.channels, first.site.fan_in)
            plain = [site for site, part in uses if part.is_row_major == order]
            swapped = [site for site, part in uses if part.is_row_major != order]
            shapes = {(s.channels, s.fan_in) for s in plain}
            if shapes | {(s.fan_in, s.channels) for s in swapped} == {shape}:
                locations = _locations(plain), _locations(swapped)
                found[parameter] = _Factoring(plain, swapped, not order, *locations)
        return found

    def _factor_entries(self, parameter: int, seeds: int) -> float:
        """The entries of both factors; infinite unless the parameter is a plain weight."""
        if not (factoring := self._factorings.get(parameter)):
            return math.inf
        shape = factoring.shape(1, seeds)
        return shape.locations * (seeds * shape.channels + shape.columns)

    def _entries(self, parameter: int, seeds: int) -> int:
        """The entries that a parameter's rows hold, as factors or multiplied out."""
        whole = self.count * seeds * self.sizes[parameter]
        return int(min(self._factor_entries(parameter, seeds), whole))

    def _factoring(self, parameter: int, seeds: int) -> _Factoring | None:
        """The form of a parameter's factors, if they are smaller than its rows multiplied out."""
        pays = self._factor_entries(parameter, seeds) < self.count * seeds * self.sizes[parameter]
        return self._factorings[parameter] if pays else None

    def _empty_rows(self, parameter: int, seeds: int) -> OuterSums:
        if not (factoring := self._factoring(parameter, seeds)):
            _, dtype, device = self._tape.types[self._slots[parameter]]
            shape = self.count, seeds, self.sizes[parameter]
            return OuterSums.of_entries(torch.zeros(shape, dtype=dtype, device=device))
        count, _, channels, locations, columns, _ = factoring.shape(self.count, seeds)
        patches = [self._patches(site) for site in factoring.plain]
        left = patches[0].new_zeros(count, seeds, channels, locations)
        if factoring.swapped:
            if seeds == 1:  # With the channels innermost, as they come, nothing is transposed.
                left = left.view(count, seeds, locations, channels).mT
            inputs = torch.cat([self._patches(site) for site in factoring.swapped], 1)
            own = seeds * inputs.shape[1]
            blocks = left[..., locations - own :].unflatten(3, (seeds, -1))
            blocks.diagonal(0, 1, 3).copy_(inputs.mT.unsqueeze(3))
            patches.append(left.new_zeros(count, own, columns))
        right = torch.cat(patches, 1) if len(patches) > 1 else patches[0].contiguous()
        return OuterSums(left, right, factoring.transposed)

    def _patches(self, site: Site) -> Tensor:
        """A call's input as ``[sample, location, column]``."""
        return by_sample(site.layer.unfold(slice(0, site.fan_in)), self._layouts[site])[:, :, 0]

    def _write(self, parameter: int, rows: OuterSums, span: slice, cotangents: Values) -> None:
        """Enter what the seeds in `span` gave at a parameter's layer calls."""
        if factoring := self._factoring(parameter, seeds := rows.left.shape[1]):
            start = factoring.plain_locations // self.count
            self._write_deltas(factoring.plain, rows.left[:, span], cotangents)
            if factoring.swapped:
                own = rows.right[:, start:].unflatten(1, (seeds, -1))
                self._write_deltas(factoring.swapped, own[:, span].mT, cotangents)
            return
        for site, part in self._uses[parameter]:
            if site in self._layouts and (cotangent := cotangents.get(site.output)) is not None:
                delta = site.layer.to_grid(cotangent)
                gradients = site.cotangent(part, delta, None, self._layouts[site], slice(None))
                _add_entries(rows.left[:, span], part, gradients.transpose(1, 2))

    def _write_deltas(self, sites: list[Site], out: Tensor, cotangents: Values) -> None:
        """Write the calls' ``δ`` side by side to `out`, ``[sample, seed, channel, location]``."""
        places = consecutive([site.locations(self._layouts[site]) for site in sites])
        for site, place in zip(sites, places, strict=True):
            if (cotangent := cotangents.get(site.output)) is not None:
                delta = site.layer.to_grid(cotangent)[:, :, :, 0]
                moved = delta.unflatten(1, self._layouts[site]).permute(2, 0, 5, 1, 3, 4)
                out[..., place].unflatten(3, moved.shape[3:]).copy_(moved)

    def _add_shared(
        self,
        rows: dict[int, OuterSums],
        span: slice,
        cotangents: Values,
        iterate: Iterate,
        observe: Observe,
    ) -> None:
        """Go on through the broadcasts, with a seed for each sample and each seed in `span`."""
        largest = max(
            self._tape.sizes[slot] * self._tape.types[slot].dtype.itemsize for slot in self._borders
        )
        chunk = self._shared_sweep.chunk(largest) // length(span)
        for samples in iterate(spans(0, self.count, chunk)):
            roots: dict[Slot, Tensor] = {}
            for operation, inputs, (output,), *_ in self._broadcasts:
                if output is None or (cotangent := cotangents.get(output)) is None:
                    continue
                each = apart(cotangent, self._layouts[self._borders[output]], samples)
                wanted = [slot is not None for slot in inputs]
                pulled = operation.pull([each], [None] * len(inputs), wanted)
                for slot, term in zip(inputs, pulled, strict=True):
                    if slot is not None and (total := add(roots.get(slot), term)) is not None:
                        roots[slot] = total
            found = self._shared_sweep.run({}, roots)[1]
            for site in self._shared_sites:
                if (cotangent := found.get(site.output)) is None:
                    continue
                whole, delta = BatchLayout.single(site.grid.items), site.layer.to_grid(cotangent)
                observe(site, delta)
                for part in (part for part in site.slices if part.parameter in rows):
                    gradients = site.cotangent(part, delta, None, whole, slice(None))[0]
                    _add_entries(
                        rows[part.parameter].left[samples, span], part, gradients.transpose(0, 1)
                    )


def _locations(sites: list[Site]) -> int:
    """The locations of all samples in all these calls."""
    return sum(site.grid.items * site.grid.positions for site in sites)


def _forming_cost(site: Site) -> int:
    """The cost of multiplying ``δ`` by the patches, for one seed."""
    return math.prod(site.grid[:4]) * (2 * site.width + tuning.memory_pass_cost)


def _on_the_batch(
    tape: Tape, shared: Collection[Site], own: Collection[Site], count: int
) -> list[Site]:
    """Those layer calls among the `shared` ones that seem to work on the `count` samples."""
    found = [
        site
        for site in shared
        if not site.generic
        # A table of positions may be as long as the batch by chance.
        and (site in own or (site.item_axes[0] == count and not isinstance(site.layer, Embedding)))
    ]
    alone = of_parameters_alone(tape) if found else ()
    return [site for site in found if site.output not in alone]


def _separated(
    tape: Tape,
    steps: list[ActiveInstruction],
    sites: Collection[Site],
    roots: Collection[Slot],
    count: int,
) -> tuple[list[ActiveInstruction], list[ActiveInstruction], bool]:
    """`_split` at the values that all samples share, and `SampleBackward.has_guessed`.

    Shapes alone do not tell those from a sample's own value that is broadcast over its tokens, such
    as its condition or its mean. But that one comes from the batch.
    """
    layers = [s.output for s in sites if not (s.generic or isinstance(s.layer, Embedding))]
    computed = Reach(steps, layers).tangents
    own, broadcasts = _split(tape, steps, computed, ())
    if not (starts := [slot for step in broadcasts for slot in step.reads]):
        return own, broadcasts, False
    shared, direct = Reach(steps, (), starts).cotangents, Reach(own, (), roots).cotangents
    both = [s for s in sites if s.output in shared], {s for s in sites if s.output in direct}
    if not (found := _on_the_batch(tape, *both, count)):
        return own, broadcasts, False
    from_batch = Reach(steps, [site.output for site in found]).tangents
    return *_split(tape, steps, computed, from_batch), not both[1].issuperset(found)


def _split(
    tape: Tape,
    steps: list[ActiveInstruction],
    computed: Collection[Slot],
    from_batch: Collection[Slot],
) -> tuple[list[ActiveInstruction], list[ActiveInstruction]]:
    """The steps without the inputs that they broadcast over the batch, and with only those."""
    own: list[ActiveInstruction] = []
    broadcasts: list[ActiveInstruction] = []
    for step in steps:
        excluded = () if isinstance(step.operation, Linear) else from_batch
        if not isinstance(step.operation, Layer | WeightedSum | Multiply):
            excluded = computed  # By its shapes, stacking a net's states looks like a broadcast.
        shared = [
            slot not in excluded and _is_broadcast(tape, step, index)
            for index, slot in enumerate(step.inputs)
        ]
        if not any(shared):
            own.append(step)
            continue
        for found, wanted in ((own, False), (broadcasts, True)):
            inputs = tuple(
                s if b == wanted else None for s, b in zip(step.inputs, shared, strict=True)
            )
            found.append(connect(step.operation, inputs, step.outputs))
    return own, broadcasts


def _is_broadcast(tape: Tape, step: ActiveInstruction, index: int) -> bool:
    """Whether all samples seem to share an input. Either answer gives the right gradients."""
    operation, slot = step.operation, step.inputs[index]
    if slot is None or len(step.outputs) > 1 or isinstance(operation, Join):
        return False
    before, after = tape.types[slot].shape, tape.types[min(step.writes)].shape
    if isinstance(operation, Layer):
        is_batched = isinstance(operation, Linear) and len(after) > 2  # As in attention.
        return index >= WEIGHT and not is_batched
    padded = (1,) * (len(after) - len(before)) + before
    if not isinstance(operation, WeightedSum | Multiply):  # Such as `where`, `div` or `repeat`.
        fits = len(padded) == len(after) and all(
            size in (1, full) for size, full in zip(padded, after, strict=True)
        )
        return fits and padded[:1] != after[:1]
    # The batch is the first axis, or the second if time comes first.
    return padded[:1] != after[:1] or (len(after) == 3 and padded[1] != after[1] and padded[2] > 1)


def apart(seeded: Tensor, layout: BatchLayout, samples: slice) -> Tensor:
    """A copy of each seed for each of some `samples`, in which all others are zero."""
    split = seeded.reshape(len(seeded), *layout)
    result = split.new_zeros(length(samples), *split.shape)
    result[:, :, :, samples].diagonal(0, 0, 3).copy_(split[:, :, samples].transpose(2, 3))
    return result.view(-1, *seeded.shape[1:])


def _is_matrix(part: ParameterSlice) -> bool:
    """Whether a weight lies as ``[channel, column]`` or as ``[column, channel]``."""
    groups, channels, _, multiple = part.shape
    transposed = multiple == 1 and part.strides[1:3] == (1, channels)
    return groups == 1 and (part.is_row_major or transposed)


def _add_entries(rows: Tensor, part: ParameterSlice, gradients: Tensor) -> None:
    """Add the `gradients` by `part`, ``[n, c, g, o, k]``, to `rows`, ``[n, c, entry, 1]``."""
    shape, strides = (*rows.shape[:2], *part.shape), (*rows.stride()[:2], *part.strides)
    view = rows.as_strided(shape, strides, rows.storage_offset() + part.offset)
    view.add_(gradients.reshape(shape).to(view.device))
