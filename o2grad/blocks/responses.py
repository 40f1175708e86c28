"""Running a job's seeds in chunks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from o2grad.blocks.plan import BlockRow
from o2grad.blocks.sites import Site, Tile
from o2grad.linalg.tiles import length, tiles


class Response(NamedTuple):
    """What some seeds did at a target: ``δ̇`` and ``ẋ``, as rows."""

    output: Tensor | None
    input: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Response":
        output, input = self
        return Response(
            None if output is None else function(output), None if input is None else function(input)
        )


def responses(job: BlockRow, scale: float) -> Iterator[tuple[Tile, dict[Site, Response]]]:
    """The targets' responses to each tile of seeds.

    A tile spans the source's groups and channels, and then its columns or, for seeds per output
    entry, its slots.
    """
    source, samples = job.source, job.samples
    groups, channels = source.grid.groups, source.grid.channels
    if samples is None:
        rows_bytes = source.layer.delta.element_size() * max(site.size for site in job.targets)
        boxes = source.column_tiles(groups, channels, job.sweep.chunk(rows_bytes))
    else:
        boxes = tiles((groups, channels, source.slots(samples)), job.sweep.chunk())
    for tile in boxes:
        yield tile, _respond(job, tile, scale)


def _respond(job: BlockRow, tile: Tile, scale: float) -> dict[Site, Response]:
    source, samples = job.source, job.samples
    in_lanes = job.suits_lanes(math.prod(map(length, tile)))
    if samples is None:
        seeds = source.parameter_seeds(tile, in_lanes)
    else:
        seeds = source.output_seeds(tile, samples, in_lanes)
    tangents, cotangents = job.sweep.run(
        {source.output: seeds if scale == 1 else seeds * scale}, in_lanes=in_lanes
    )
    found = {}
    for target in job.targets:
        response = Response(cotangents.get(target.output), tangents.get(target.input))
        response = response.map(target.layer.to_rows)
        # A weight's rows can come from the input alone.
        if response.output is None and (response.input is None or target.bias or target is source):
            response = response._replace(output=target.layer.blank_rows(len(seeds), in_lanes))
        found[target] = response
    return found
