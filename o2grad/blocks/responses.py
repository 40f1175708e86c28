"""Sweeping a block row's seeds in chunks, and collecting what they change at its targets."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from o2grad.blocks.plan import BlockRow
from o2grad.blocks.sites import Region, Site
from o2grad.linalg.tiles import consecutive, length, regions
from o2grad.operations.node_view import Slot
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


Responses = dict[Site, Response]


class Responder:
    """Sweeps `scale` times the seeds of some `block_rows`, which are asked for in that order.

    In a deep, narrow net a sweep's time goes to its calls. So the seeds of small block rows ride
    along in the sweep of an earlier one, and their responses wait until they are asked for.
    """

    def __init__(self, block_rows: Sequence[BlockRow], scale: float) -> None:
        self._block_rows, self._scale = block_rows, scale
        self._waiting: dict[BlockRow, Responses] = {}

    def chunks(self, block_row: BlockRow) -> Iterator[tuple[Region, Responses]]:
        """Each chunk of a block row's seeds, with the responses of its targets.

        A chunk spans some of the source's groups and channels. Its third span is of columns for
        parameter seeds, and of locations for output seeds.
        """
        chunks = _regions(block_row)
        for chunk in progress.track(chunks):
            if block_row not in self._waiting:
                riders = self._riders(block_row) if len(chunks) == 1 else {}
                self._waiting = self._sweep({block_row: chunk} | riders)
            yield chunk, self._waiting.pop(block_row)

    def _riders(self, leader: BlockRow) -> dict[BlockRow, Region]:
        """The next block rows, each with its only chunk, while joining `leader` is cheaper."""
        riders: dict[BlockRow, Region] = {}
        sweep, room = leader.sweep, chunk_size(leader) - leader.seeds
        if sweep.singular or leader.prefers_seed_minor(leader.seeds):
            return riders
        for row in self._block_rows[self._block_rows.index(leader) + 1 :]:
            room -= row.seeds
            pays = row.seeds * (sweep.cost - row.sweep.cost) <= row.sweep.fixed_cost
            if room < 0 or not (pays and leader.covers(row)) or row.prefers_seed_minor(row.seeds):
                break
            if len(chunks := _regions(row)) > 1:
                break
            riders[row] = chunks[0]
        return riders

    def _sweep(self, chunks: dict[BlockRow, Region]) -> dict[BlockRow, Responses]:
        """The responses to a chunk of each block row, from one run of the first row's sweep."""
        leader = next(iter(chunks))
        shares = consecutive([math.prod(map(length, chunk)) for chunk in chunks.values()])
        count, is_shared = shares[-1].stop, len(chunks) > 1
        seeds_innermost = not is_shared and leader.prefers_seed_minor(count)
        seeds: dict[Slot, Tensor] = {}
        for (row, chunk), share in zip(chunks.items(), shares, strict=True):
            own, slot = _seeds(row, chunk, seeds_innermost), row.source.output
            if self._scale != 1:
                own = own * self._scale
            if is_shared:
                if slot not in seeds:
                    seeds[slot] = row.source.layer.from_grid(row.source.layer.zero_grid(count))
                seeds[slot][share] = own
            else:
                seeds[slot] = own
        tangents, cotangents = leader.sweep.run(seeds, seeds_innermost=seeds_innermost)
        found = {}
        for target in leader.targets:
            response = Response(cotangents.get(target.output), tangents.get(target.input))
            found[target] = response.map(target.layer.to_grid)
        return {
            row: {
                site: _own_share(row, site, found[site], share, seeds_innermost)
                for site in row.targets
            }
            for row, share in zip(chunks, shares, strict=True)
        }


def chunk_size(block_row: BlockRow) -> int:
    """The most seeds in a chunk. A parameter seed also makes a cotangent for a whole target."""
    sweep, factor = block_row.sweep, tuning.dense_chunk_factor
    if block_row.samples is not None:
        return sweep.chunk(0, factor)
    largest = max(site.size for site in block_row.targets)
    return sweep.chunk(largest * block_row.source.layer.delta.element_size(), factor)


def _regions(block_row: BlockRow) -> list[Region]:
    """The chunks of a block row's seeds."""
    source, samples, size = block_row.source, block_row.samples, chunk_size(block_row)
    groups, channels = source.grid.groups, source.grid.channels
    if samples is None:
        return [*source.parameter_regions(groups, channels, size)]
    return [*regions((groups, channels, source.locations(samples)), size)]


def _seeds(block_row: BlockRow, chunk: Region, seeds_innermost: bool) -> Tensor:
    if block_row.samples is None:
        return block_row.source.parameter_seeds(chunk, seeds_innermost)
    return block_row.source.output_seeds(chunk, block_row.samples, seeds_innermost)


def _own_share(
    block_row: BlockRow, target: Site, response: Response, share: slice, seeds_innermost: bool
) -> Response:
    """The `response` of a target to a block row's `share` of the seeds."""
    is_source = target is block_row.source
    output = None if response.output is None else response.output[share]
    input = None if response.input is None or is_source else response.input[share]
    # Only another site's weight can do without δ̇, since it has the term δ ȧᵀ too.
    if output is None and (input is None or target.bias or is_source):
        output = target.layer.zero_grid(length(share), seeds_innermost)
    return Response(output, input)
