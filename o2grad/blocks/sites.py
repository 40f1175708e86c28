"""Sites: the places where parameters enter the loss. The Hessian is a sum over pairs of them."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, activate
from o2grad.backprop.tape import LayerCall, ParameterSlice, Tape
from o2grad.linalg.contract import BatchLayout, total
from o2grad.linalg.tiles import length, regions
from o2grad.operations.layer import INPUT, Layer
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Operation, Shape
from o2grad.operations.scale import Scale

Region = tuple[slice, ...]
"""Spans of a site's groups, of its channels, and of either its columns or its locations."""


class Site:
    """One layer call or, if `generic`, all the other uses of one parameter.

    Its parameters form an array ``[group, channel, column]``, or ``[g, o, k]`` for short. The
    `width` columns of a channel are its `fan_in` weights, then its bias. `slices` says where they
    lie in the model's parameters.
    """

    def __init__(
        self,
        layer: Layer,
        output: Slot,
        weight: ParameterSlice | None,
        bias: ParameterSlice | None,
        *,
        input: Slot | None = None,
        item_axes: Shape = (),
        generic: bool = False,
    ) -> None:
        self.layer, self.grid, self.generic = layer, layer.grid, generic
        self.output, self.weight, self.bias = output, weight, bias
        self.input = input
        """The call's input, if it varies and meets a weight in the term ``δ ȧᵀ``."""
        self.item_axes = item_axes or (self.grid.items,)
        """The axes that were flattened into the items, as in `LayerCall`."""
        self.slices = [part for part in (weight, bias) if part]
        """No other site of a read has these same objects, so `is` tells whose a slice is."""
        self.fan_in = self.grid.fan_in if weight else 0
        self.width = self.fan_in + (bias is not None)
        self.column_multiple = weight.shape[3] if weight else 1
        """The first column of a region is a multiple of this, so that the region stays strided."""
        self.channels = self.grid.groups * self.grid.channels
        self.size = self.channels * self.width
        self.outputs = math.prod(self.grid[:4])
        """The number of entries of its output, over the whole batch."""

    @property
    def origin(self) -> "Site":
        """The site that stands for this one among the targets of earlier sources."""
        return self

    def with_slices(self, weight: ParameterSlice | None, bias: ParameterSlice | None) -> "Site":
        """A site at the same layer call, with another weight or bias."""
        input = self.input if weight else None
        return Site(self.layer, self.output, weight, bias, input=input, item_axes=self.item_axes)

    def locations(self, samples: BatchLayout) -> int:
        return samples.locations(self.grid.positions)

    def layouts(self, count: int) -> list[BatchLayout]:
        """The ways in which the items might hold `count` samples, the likeliest first."""
        items = self.grid.items
        if items % count:
            return []
        axes = self.item_axes
        outers = [math.prod(axes[:i]) for i, size in enumerate(axes) if size == count]
        outers = list(dict.fromkeys([*outers, 1, items // count]))
        return [BatchLayout(outer, count, items // count // outer) for outer in outers]

    def patches(self, span: slice) -> Tensor:
        """Some columns of the patches, ``[item, position, group, k]``, with ones for the bias."""
        parts = []
        if span.start < self.fan_in:
            parts.append(self.layer.some_patches(slice(span.start, min(span.stop, self.fan_in))))
        if span.stop > self.fan_in:
            parts.append(self.layer.delta.new_ones(*self.grid[:3], 1))
        return torch.cat(parts, 3)

    def cotangent(
        self,
        part: ParameterSlice,
        output: Tensor | None,
        input: Tensor | None,
        samples: BatchLayout,
        channels: slice,
    ) -> Tensor:
        """The change of the gradient by `part`, as ``[sample, group, seed, channel, k]``.

        `part` is the site's own weight or bias, and `output` and `input` are its `Response`.
        """
        if part is not self.weight:
            assert output is not None
            return total(output, samples, channels).unsqueeze(-1)
        cotangent = self.layer.weight_cotangent(output, input, samples, channels)
        assert cotangent is not None
        return cotangent

    def finish(self) -> None:
        """Free the cached patches."""
        self.layer.drop_patches()

    def parameter_regions(
        self, groups: int, channels: int, limit: int, bias: bool = True
    ) -> Iterator[Region]:
        """Cover this many groups and channels with regions of at most `limit` parameters.

        A region has at least `column_multiple` columns. Without `bias`, they omit the bias column.
        """
        multiple = self.column_multiple
        runs = self.fan_in // multiple + (bias and self.bias is not None)
        for g, o, span in regions((groups, channels, runs), limit // multiple):
            yield g, o, slice(span.start * multiple, min(span.stop * multiple, self.width))

    def slices_in(self, region: Region) -> list[tuple[ParameterSlice, int, bool]]:
        """The slices in a region, each with its first column there and whether it is the weight."""
        groups, channels, columns = region
        found = []
        weights = max(min(columns.stop, self.fan_in) - columns.start, 0)
        if self.weight and weights:
            multiple = self.column_multiple
            runs = slice(columns.start // multiple, (columns.start + weights) // multiple)
            found.append((self.weight.cut(2, runs), 0, True))
        if self.bias and columns.stop > self.fan_in:
            found.append((self.bias, weights, False))
        return [(part.cut(0, groups).cut(1, channels), start, flag) for part, start, flag in found]

    def seed_values(self, groups: slice, columns: slice) -> Tensor:
        """What a column's seed puts in its own channel, as ``[k, item, position, g, 1]``."""
        return self.patches(columns)[:, :, groups].permute(3, 0, 1, 2).unsqueeze(-1)

    def parameter_seeds(self, region: Region, seeds_innermost: bool) -> Tensor:
        """The output's tangent for each parameter in a region. The seeds run over ``(g, o, k)``."""
        groups, channels, columns = region
        counts = length(groups), length(channels), length(columns)
        seeds = self.layer.zero_grid(math.prod(counts), seeds_innermost)
        own = own_channel(seeds.unflatten(0, counts), groups, channels)
        own.copy_(self.seed_values(groups, columns))
        return self.layer.from_grid(seeds)

    def output_seeds(self, region: Region, samples: BatchLayout, seeds_innermost: bool) -> Tensor:
        """A one at the same output entry of each sample. Seeds run over ``(location, g, o)``."""
        groups, channels, locations = region
        if isinstance(self.layer, Linear) and self.layer.is_plain and self.locations(samples) == 1:
            # The same in far fewer calls.
            units = self.layer.delta.new_zeros(samples.number, length(channels), self.channels)
            units.diagonal(channels.start, 1, 2).fill_(1)
            return units.transpose(0, 1)
        counts = length(locations), length(groups), length(channels)
        seeds = self.layer.zero_grid(math.prod(counts), seeds_innermost)
        own = own_channel(seeds.unflatten(0, counts).movedim(0, 2), groups, channels)
        number = torch.arange(self.locations(samples), device=seeds.device)
        hits = number[locations].unsqueeze(1) == number
        pattern = hits.view(-1, samples.outer, 1, samples.inner, self.grid.positions, 1, 1)
        own.unflatten(1, samples).copy_(pattern)
        return self.layer.from_grid(seeds)


class SiteSlice(NamedTuple):
    """The weight or the bias of a site."""

    site: Site
    part: ParameterSlice


def own_channel(seeds: Tensor, groups: slice, channels: slice) -> Tensor:
    """The view in which each seed meets its own channel.

    `seeds` is ``[g, o, k, item, position, group, channel]``, where `g` and `o` run over the spans
    `groups` and `channels`. The view is ``[k, item, position, g, o]``.
    """
    return seeds[..., groups, channels].diagonal(0, 0, 5).diagonal(0, 0, 4)


def find_sites(
    tape: Tape, parameters: Collection[int], generic: Collection[int]
) -> tuple[list[Site], list[ActiveInstruction]]:
    """The sites of `parameters`, none before one that feeds it, and the steps between them.

    The parameters in `generic` get one generic site each, in place of their layer calls.
    """
    by_layer = set(parameters) - set(generic)
    calls: dict[Operation, LayerCall] = {}
    for call in tape.calls:
        weight = call.weight if call.weight and call.weight.parameter in by_layer else None
        bias = call.bias if call.bias and call.bias.parameter in by_layer else None
        if weight or bias:
            calls[call.layer] = call._replace(weight=weight, bias=bias)

    def is_cut(operation: Operation, index: int) -> bool:
        # A call's site accounts for its parameters, so no generic site may reach them too.
        call = calls.get(operation)
        return call is not None and (None, call.weight, call.bias)[index] is not None

    leaves = {slot: number for number, slot in tape.parameter_slots if number in parameters}
    steps = activate(tape.instructions, [*leaves, *(c.output for c in calls.values())], is_cut)
    leads_to_loss, kept = set(tape.roots), []
    for step in reversed(steps):
        if not leads_to_loss.isdisjoint(step.writes):
            leads_to_loss |= step.reads
            kept.append(step)
    kept.reverse()
    others = [_generic_site(tape, p, slot) for slot, p in leaves.items() if slot in leads_to_loss]
    return [*others, *_call_sites(calls.values(), kept)], kept


def covered_once(tape: Tape, sites: list[Site]) -> set[int]:
    """The parameters that lie whole in one site, and in no other."""
    slices = [part for site in sites for part in site.slices]
    slots = dict(tape.parameter_slots)
    uses = Counter(part.parameter for part in slices)
    return {
        part.parameter
        for part in slices
        if uses[part.parameter] == 1 and part.size == tape.sizes[slots[part.parameter]]
    }


def _call_sites(calls: Collection[LayerCall], steps: list[ActiveInstruction]) -> list[Site]:
    """The sites of some layer calls, ordered by how many of the others lie before each."""
    by_output = {call.output: call for call in calls}
    depth = dict.fromkeys(by_output, 1)
    inputs = {}
    for step in steps:
        before = max(depth.get(slot, 0) for slot in step.reads)
        for slot in step.writes:
            depth[slot] = before + (slot in by_output)
            if (call := by_output.get(slot)) and call.weight and call.layer.curved:
                inputs[slot] = step.inputs[INPUT]
    sites = [
        Site(c.layer, c.output, c.weight, c.bias, input=inputs.get(c.output), item_axes=c.item_axes)
        for c in calls
    ]
    # At equal depth, a call that the whole batch shares, like a table of positions, comes first.
    # As a target of the others, it would keep them from being seeded sample by sample.
    return sorted(sites, key=lambda site: (depth[site.output], site.grid.items))


def _generic_site(tape: Tape, parameter: int, slot: Slot) -> Site:
    """A parameter as the bias of a layer with one item, whose output is the parameter itself."""
    shape, dtype, device = tape.types[slot]
    layer = Scale(shape, 0, len(shape), shape, delta=torch.empty(0, dtype=dtype, device=device))
    part = ParameterSlice(parameter, 0, (tape.sizes[slot], 1, 1, 1), (1, 1, 1, 1))
    return Site(layer, slot, None, part, generic=True)
