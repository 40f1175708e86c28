"""Running a job's seeds in chunks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from o2grad.backprop.plan import Job
from o2grad.backprop.sites import Site, Tile
from o2grad.linalg.tiles import tiles


class Response(NamedTuple):
    """What some seeds did at a target: ``δ̇`` and ``ẋ``, as rows."""

    output: Tensor | None
    input: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Response":
        output, input = self
        return Response(
            None if output is None else function(output), None if input is None else function(input)
        )


def responses(
    job: Job, scale: float, advance: Callable[[int], object]
) -> Iterator[tuple[Tile, Site, Response]]:
    """Each target's response to each tile of seeds.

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
        seeds = (
            source.parameter_seeds(tile) if samples is None else source.output_seeds(tile, samples)
        )
        tangents, cotangents = job.sweep.run(
            {source.output: seeds if scale == 1 else seeds * scale}
        )
        for target in job.targets:
            response = Response(cotangents.pop(target.output, None), tangents.get(target.input))
            if any(rows is not None for rows in response):
                yield tile, target, response.map(target.layer.to_rows)
        advance(len(seeds))
        del tangents, cotangents
