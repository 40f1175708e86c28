"""Sweeping a block row's seeds in chunks, and collecting what they change at its targets."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from o2grad.blocks.plan import BlockRow
from o2grad.blocks.sites import Region, Site
from o2grad.linalg.tiles import length, regions
from o2grad.timing import progress
from o2grad.tuning import tuning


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
    source, samples, size = block_row.source, block_row.samples, chunk_size(block_row)
    groups, channels = source.grid.groups, source.grid.channels
    if samples is None:
        chunks = source.parameter_regions(groups, channels, size)
    else:
        chunks = regions((groups, channels, source.locations(samples)), size)
    for chunk in progress.track(chunks):
        yield chunk, _respond(block_row, chunk, scale)


def chunk_size(block_row: BlockRow) -> int:
    """The most seeds in a chunk. A parameter seed also makes a cotangent for a whole target."""
    sweep, factor = block_row.sweep, tuning.dense_chunk_factor
    if block_row.samples is not None:
        return sweep.chunk(0, factor)
    largest = max(site.size for site in block_row.targets)
    return sweep.chunk(largest * block_row.source.layer.delta.element_size(), factor)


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
