"""Multiplying a job's responses out into tiles of the Hessian, and their mirror images."""

import math
from functools import cached_property, partial

from torch import Tensor

from o2grad.backprop.plan import Job
from o2grad.backprop.responses import Response
from o2grad.backprop.sinks import Sink
from o2grad.backprop.sites import Site, Tile, Window
from o2grad.linalg import kernels
from o2grad.linalg.contract import Samples, mix_seeds, total
from o2grad.linalg.tiles import length, spans, tiles
from o2grad.linalg.twin import twin_squares

# Entries in one tile of the Hessian, or in the weight rows behind it.
TILE = 2**20
# A tile that sums fewer terms than this is computed faster than its mirror image is copied.
MIRROR_TERMS = 24


class BlockAssembly:
    """`untouched` holds the parameters whose blocks with each other are written only here."""

    def __init__(self, job: Job, sink: Sink, untouched: set[int]) -> None:
        self._job, self._source, self._sink, self._untouched = job, job.source, sink, untouched
        self._first_slots = True
        self.checksum = job.source.layer.delta.new_zeros(())
        """Not finite if any tile is not."""

    def add(self, tile: Tile, target: Site, response: Response) -> None:
        if self._job.samples is None:
            self._from_parameter_seeds(tile, target, response)
            return
        self._first_slots = tile[2].start == 0
        counts = length(tile[2]), length(tile[0]), length(tile[1])
        response = response.map(lambda rows: rows.unflatten(0, counts))
        if self._job.mixes_first(target):
            self._mix_first(tile, target, response)
            return
        for operand in self._operands(target):
            if self._halves(target, operand) and self._symmetric_squares:
                self._own_squares(tile, operand, response)
            else:
                self._rows_first(tile, target, operand, response)

    def _from_parameter_seeds(self, tile: Tile, target: Site, response: Response) -> None:
        samples, counts = Samples.single(target.grid.rows), [*map(length, tile)]
        for operand in self._operands(target):
            halved = self._halves(target, operand)
            span = slice(tile[1].start if halved else 0, target.grid.channels)
            if (rows := _rows(target, operand, response, samples, span)) is not None:
                self.checksum += rows.sum()
                values = rows[0].transpose(0, 1).unflatten(0, counts)
                self._emit(tile, target, operand, span, values, values, halved)

    def _mix_first(self, tile: Tile, target: Site, response: Response) -> None:
        """Turn the responses into those of per-parameter seeds, which many slots make cheaper."""
        samples = self._job.layouts[target]
        size = max(target.size, *(math.prod(r.shape[3:]) for r in response if r is not None))
        for g, o, columns in self._source.column_tiles(
            length(tile[0]), length(tile[1]), TILE // size
        ):
            part, groups, channels = _narrow(response, tile, g, o)
            weights = self._patches[:, tile[2], groups, columns]
            mixed = part.map(partial(mix_seeds, weights=weights, samples=samples))
            self._from_parameter_seeds((groups, channels, columns), target, mixed)

    def _rows_first(self, tile: Tile, target: Site, operand: Window, response: Response) -> None:
        """The twin product ``Jᵀ C J``: the target's side for each sample, then the source's."""
        source, samples = self._source, self._job.layouts[target]
        terms = samples.number * length(tile[2])
        halved = self._halves(target, operand) and terms >= MIRROR_TERMS
        width = source.fan_in if target is source and operand is source.weight else source.width
        per_channel = target.grid.groups * operand.columns
        pairs = TILE // (max(terms, width) * per_channel)
        for g, o in tiles((length(tile[0]), length(tile[1])), pairs // target.grid.channels):
            part, groups, channels = _narrow(response, tile, g, o)
            left = self._patches[:, tile[2], groups].permute(2, 3, 0, 1).flatten(2)
            first = channels.start if halved else 0
            for span in spans(first, target.grid.channels, TILE // (terms * per_channel)):
                if (rows := _rows(target, operand, part, samples, span)) is None:
                    return
                split = rows.unflatten(2, (-1, length(g), length(o))).permute(3, 0, 2, 4, 1, 5, 6)
                right = split.reshape(length(g), terms, -1)
                limit = TILE // (length(g) * right.shape[2] * source.step)
                for steps in spans(0, -(-width // source.step), limit):
                    columns = source.column_span(steps)
                    product = flipped = kernels.bmm(left[:, columns], right)
                    if steps.start == 0:
                        # A product spreads any NaN in `right` over each of its own rows.
                        self.checksum += product[:, 0].sum()
                    if len(product) == 1 and self._transposes(target, operand, halved):
                        flipped = kernels.column_major(product[0])[None]
                    values, flipped = (
                        p.unflatten(2, split.shape[3:]).transpose(1, 2) for p in (product, flipped)
                    )
                    self._emit(
                        (groups, channels, columns), target, operand, span, values, flipped, halved
                    )

    def _own_squares(self, tile: Tile, weight: Window, response: Response) -> None:
        """A weight's own block where each sample has one slot, as in a plain `Linear`."""
        source, (groups, own, _) = self._source, tile
        if response.output is None:
            return
        count, fan_in, channels = self._patches.shape[0], source.fan_in, source.grid.channels
        curvature = response.output.reshape(-1, count, channels).mT.contiguous()
        right = self._patches[:, 0, 0, :fan_in].contiguous()
        left = right.T.contiguous()
        self.checksum += curvature.sum()
        halved = count >= MIRROR_TERMS
        squares = max(1, TILE // (max(count, fan_in) * channels))
        for _, o, columns in source.column_tiles(1, length(own), squares, bias=False):
            place = slice(own.start + o.start, own.start + o.stop)
            span = slice(place.start if halved else 0, channels)
            product = twin_squares(curvature[o, span], left[columns], right)
            values = product[None, :, :, None]
            self._emit((groups, place, columns), source, weight, span, values, values, halved)

    @cached_property
    def _patches(self) -> Tensor:
        self.checksum += self._job.patches.sum()
        return self._job.patches

    def _operands(self, target: Site) -> list[Window]:
        return [
            operand
            for operand in target.windows
            if any(self._sink.either(w.parameter, operand.parameter) for w in self._source.windows)
        ]

    def _halves(self, target: Site, operand: Window) -> bool:
        """Whether this is a weight's own block, whose lower channels can mirror the upper ones."""
        return target is self._source and operand is target.weight and target.grid.groups == 1

    @cached_property
    def _symmetric_squares(self) -> bool:
        """With one slot per sample, the weights of two channels meet in a symmetric square."""
        return self._job.samples is not None and self._source.slots(self._job.samples) == 1

    def _transposes(self, target: Site, operand: Window, halved: bool) -> bool:
        if target is self._source:
            return halved
        return operand is target.weight

    def _emit(
        self,
        tile: Tile,
        target: Site,
        operand: Window,
        span: slice,
        values: Tensor,
        flipped: Tensor,
        halved: bool,
    ) -> None:
        """Write `values`, whose axes are those of `tile`, then the target's groups, `span` and columns.

        `flipped` is the same tile in the memory order that suits its mirror image.
        """
        source, column = self._source, operand.cut(1, span)
        for row, start, is_weight in source.parts(tile):
            # Within a site, bias against weight is the mirror of weight against bias.
            if target is source and not is_weight and operand is source.weight:
                continue
            self._write(row, column, _box(values, start, 0, row, column))
            if target is not source or (is_weight and operand is source.bias):
                self._write(column, row, _box(flipped, start, 0, row, column, mirror=True))
            elif halved and (first := max(span.start, tile[1].stop)) < span.stop:
                upper, skipped = slice(first, span.stop), first - span.start
                beyond = operand.cut(1, upper)
                if self._symmetric_squares:
                    swapped = _box(values, start, skipped, row, beyond).transpose(1, 5)
                    below = source.parts((tile[0], upper, tile[2]))[0][0]
                    self._write(below, operand.cut(1, tile[1]), swapped)
                else:
                    self._write(
                        beyond, row, _box(flipped, start, skipped, row, beyond, mirror=True)
                    )

    def _write(self, row: Window, column: Window, values: Tensor) -> None:
        if self._sink.wants(row.parameter, column.parameter):
            untouched = row.parameter in self._untouched and column.parameter in self._untouched
            self._sink.add(row, column, values, untouched and self._first_slots)


def _rows(
    target: Site, operand: Window, response: Response, samples: Samples, channels: slice
) -> Tensor | None:
    """The change of an operand's gradient, as ``[sample, group, seed, channel, column]``."""
    if operand is target.weight:
        return target.layer.weight_rows(*response, samples, channels)
    if response.output is None:
        return None
    return total(response.output[..., channels], samples).unsqueeze(-1)


def _narrow(response: Response, tile: Tile, g: slice, o: slice) -> tuple[Response, slice, slice]:
    """The response to some of a tile's groups and channels, and their place in the source."""
    groups = slice(tile[0].start + g.start, tile[0].start + g.stop)
    channels = slice(tile[1].start + o.start, tile[1].start + o.stop)
    return response.map(lambda rows: rows[:, g, o].flatten(0, 2)), groups, channels


def _box(
    values: Tensor, start: int, skipped: int, row: Window, column: Window, mirror: bool = False
) -> Tensor:
    """The part of a tile from column `start` and target channel `skipped`, in the windows' axes."""
    g, o, k, target_g, target_o, target_k = values.stride()
    down = (g, o, k * row.shape[3], k)
    across = (target_g, target_o, target_k * column.shape[3], target_k)
    offset = values.storage_offset() + start * k + skipped * target_o
    if mirror:
        return values.as_strided(column.shape + row.shape, across + down, offset)
    return values.as_strided(row.shape + column.shape, down + across, offset)
