"""Running a job's seeds in chunks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from o2grad.blocks.plan import BlockRow
from o2grad.blocks.sites import Box, Site
from o2grad.linalg.tiles import boxes, length


class Response(NamedTuple):
    """What some seeds did at a target: ``δ̇`` and ``ẋ``, as rows."""

    output: Tensor | None
    input: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Response":
        output, input = self
        return Response(
            None if output is None else function(output), None if input is None else function(input)
        )


def responses(block_row: BlockRow, scale: float) -> Iterator[tuple[Box, dict[Site, Response]]]:
    """The targets' responses to each tile of seeds.

    A tile spans the source's groups and channels, and then its columns or, for seeds per output
    entry, its slots.
    """
    source, samples = block_row.source, block_row.samples
    groups, channels = source.grid.groups, source.grid.channels
    if samples is None:
        cotangent_bytes = source.layer.delta.element_size() * max(
            site.size for site in block_row.targets
        )
        chunks = source.parameter_boxes(groups, channels, block_row.sweep.chunk(cotangent_bytes))
    else:
        chunks = boxes((groups, channels, source.locations(samples)), block_row.sweep.chunk())
    for chunk in chunks:
        yield chunk, _respond(block_row, chunk, scale)


def _respond(block_row: BlockRow, chunk: Box, scale: float) -> dict[Site, Response]:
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
        # A weight's rows can come from the input alone.
        if response.output is None and (response.input is None or target.bias or target is source):
            response = response._replace(output=target.layer.zero_grid(len(seeds), seeds_innermost))
        found[target] = response
    return found
