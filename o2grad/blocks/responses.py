"""Sweeping a block row's seeds in chunks, and turning the responses into changes of gradients."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.plan import BlockRow
from o2grad.blocks.sinks import Sink
from o2grad.blocks.sites import Region, Site
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.seed_minor import is_seed_minor
from o2grad.linalg.tiles import length, regions


class Response(NamedTuple):
    """What a chunk of seeds changed at one target: ``δ̇`` at its output, and ``ẋ`` at its input.

    Both are in grid form, ``[seed, item, position, group, channel]``. `None` stands for zero.
    """

    output: Tensor | None
    input: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Response":
        output, input = self
        return Response(
            None if output is None else function(output), None if input is None else function(input)
        )


def responses(block_row: BlockRow, scale: float) -> Iterator[tuple[Region, dict[Site, Response]]]:
    """Each chunk of a block row's seeds, with the targets' responses to `scale` times those seeds.

    A chunk spans some of the source's groups and channels. Its third span is of columns for
    parameter seeds, and of locations for output seeds.
    """
    source, samples = block_row.source, block_row.samples
    groups, channels = source.grid.groups, source.grid.channels
    if samples is None:
        largest = max(site.size for site in block_row.targets)
        cotangent_bytes = largest * source.layer.delta.element_size()
        chunks = source.parameter_regions(groups, channels, block_row.sweep.chunk(cotangent_bytes))
    else:
        chunks = regions((groups, channels, source.locations(samples)), block_row.sweep.chunk())
    for chunk in chunks:
        yield chunk, _respond(block_row, chunk, scale)


def _respond(block_row: BlockRow, chunk: Region, scale: float) -> dict[Site, Response]:
    source, samples = block_row.source, block_row.samples
    seeds_innermost = block_row.prefers_seed_minor(math.prod(map(length, chunk)))
    if samples is None:
        seeds = source.parameter_seeds(chunk, seeds_innermost)
    else:
        seeds = source.output_seeds(chunk, samples, seeds_innermost)
    tangents, cotangents = block_row.sweep.run(
        {source.output: seeds if scale == 1 else seeds * scale}, seeds_innermost=seeds_innermost
    )
    found = {}
    for target in block_row.targets:
        response = Response(cotangents.get(target.output), tangents.get(target.input))
        response = response.map(target.layer.to_grid)
        # Only another site's weight can do without δ̇, since it has the term δ ȧᵀ too.
        if response.output is None and (response.input is None or target.bias or target is source):
            response = response._replace(output=target.layer.zero_grid(len(seeds), seeds_innermost))
        found[target] = response
    return found


class TargetSlice(NamedTuple):
    """The weight or the bias of one target."""

    site: Site
    part: ParameterSlice


class Columns:
    """Columns of the Hessian that are assembled together: one `TargetSlice`, or several.

    Several lie side by side in the result, and `part` then spans them as a single channel. Joining
    saves a product and four writes for each, which counts in deep, narrow nets.
    """

    def __init__(self, members: list[TargetSlice]) -> None:
        self.members = members
        self.sites = list(dict.fromkeys(member.site for member in members))
        self.part = part = members[0].part
        if len(members) > 1:
            size = sum(member.part.size for member in members)
            self.part = ParameterSlice(part.parameter, 0, (1, 1, size, 1), (1, 1, 1, 1))
        self.groups, self.channels = self.part.shape[:2]

    def cotangent(
        self,
        responses: Mapping[Site, Response],
        layouts: Mapping[Site, BatchLayout],
        channels: slice,
    ) -> Tensor:
        """The change of the gradient by `part`, as ``[sample, group, seed, channel, column]``."""
        if len(self.members) == 1:
            ((site, part),) = self.members
            return site.cotangent(part, *responses[site], layouts[site], channels)
        cotangents = [
            site.cotangent(part, *responses[site], layouts[site], slice(None))
            for site, part in self.members
        ]
        if len(cotangents[0]) == 1 and is_seed_minor(cotangents[0][0, 0]):
            joined = torch.cat([each[0].permute(0, 2, 3, 1).flatten(0, 2) for each in cotangents])
            return joined.T[None, None, :, None]
        joined = torch.cat([each.transpose(1, 2).flatten(2) for each in cotangents], 2)
        return joined[:, None, :, None]


def join(
    members: list[TargetSlice], sink: Sink, may_join: Callable[[TargetSlice], bool], limit: int
) -> list[Columns]:
    """Group the slices into runs of at most `limit` entries that are consecutive in the result."""
    runs: list[list[TargetSlice]] = []
    size = math.inf  # Of the last run. It is infinite if that run can take no more.
    for member in sorted(members, key=lambda member: member.part.parameter):
        part = member.part
        if not (part.is_row_major and may_join(member)):
            runs.append([member])
            size = math.inf
        elif size + part.size <= limit and sink.follows(runs[-1][-1].part, part):
            runs[-1].append(member)
            size += part.size
        else:
            runs.append([member])
            size = part.size
    return [Columns(run) for run in runs]
