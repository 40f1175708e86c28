"""Multiplying a job's responses out into tiles of the Hessian, and their mirror images."""

import math
from functools import cached_property, partial

from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.plan import BlockRow
from o2grad.blocks.responses import Columns, Response, TargetSlice, join
from o2grad.blocks.sinks import Sink
from o2grad.blocks.sites import Box, Site
from o2grad.linalg import fused, kernels, seed_minor
from o2grad.linalg.contract import BatchLayout, mix_seeds
from o2grad.linalg.seed_minor import is_seed_minor, seeds_last
from o2grad.linalg.tiles import boxes, length, spans
from o2grad.linalg.twin import twin_squares, twin_squares_into
from o2grad.memory.limits import budgeted_limit, trim_heap
from o2grad.tuning import tuning

Responses = dict[Site, Response]


class BlockAssembly:
    """`untouched` holds the parameters whose blocks with each other are written only here."""

    def __init__(
        self, block_row: BlockRow, sink: Sink, untouched: set[int], deferred: DeferredBlocks | None
    ) -> None:
        self._deferred = deferred
        self._block_row, self._source, self._sink, self._untouched = (
            block_row,
            block_row.source,
            sink,
            untouched,
        )
        self._first_locations = True
        self._whole_batch = {
            site: BatchLayout.single(site.grid.items) for site in block_row.targets
        }
        self._mixed = {
            s
            for s in block_row.targets
            if block_row.samples is not None and block_row.mixes_first(s)
        }
        self._one_location = (
            block_row.samples is not None and block_row.source.locations(block_row.samples) == 1
        )
        self.checksum = block_row.source.layer.delta.new_zeros(())
        """Not finite if any tile is not."""
        self._columns: list[Columns] = []

    def add(self, chunk: Box, responses: Responses) -> None:
        self._columns = self._columns or self._find_columns(math.prod(map(length, chunk)))
        if self._block_row.samples is None:
            for columns in self._columns:
                self._from_parameter_seeds(chunk, columns, responses)
            return
        self._first_locations = chunk[2].start == 0
        for site in self._block_row.targets:
            if site in self._mixed:
                self._mix_first(chunk, site, responses[site])
            elif not self._one_location:
                responses[site] = responses[site].map(seed_minor.leave)
        for columns in self._columns:
            if columns.sites[0] in self._mixed:
                continue
            if self._one_location and self._halves(columns):
                self._own_squares(chunk, columns, responses[self._source].output)
            else:
                self._contract_first(chunk, columns, responses)

    def _find_columns(self, seeds: int) -> list[Columns]:
        block_row, source = self._block_row, self._source
        members = [
            TargetSlice(site, part)
            for site in block_row.targets
            for part in site.slices
            if any(self._sink.either(own.parameter, part.parameter) for own in source.slices)
        ]
        copies = seeds * (1 if block_row.samples is None else block_row.samples.number)

        def may_join(member: TargetSlice) -> bool:
            site, part = member
            ordinary = site is not source and site not in self._mixed
            return (
                ordinary
                and part.parameter in self._untouched
                and copies * part.size <= budgeted_limit(tuning.joined_entries)
            )

        return join(members, self._sink, may_join, budgeted_limit(tuning.tile_entries) // copies)

    def _from_parameter_seeds(self, chunk: Box, columns: Columns, responses: Responses) -> None:
        halved = self._halves(columns)
        span = slice(chunk[1].start if halved else 0, columns.channels)
        cotangent = columns.cotangent(responses, self._whole_batch, span)
        self.checksum += cotangent.sum().to(self.checksum.device)
        values = flipped = cotangent[0].transpose(0, 1)
        if is_seed_minor(values):
            values = kernels.transposed(seeds_last(flipped).flatten(0, 2)).view(flipped.shape)
        counts = [*map(length, chunk)]
        self._emit(
            chunk, columns, span, values.unflatten(0, counts), flipped.unflatten(0, counts), halved
        )

    def _mix_first(self, chunk: Box, site: Site, response: Response) -> None:
        """Turn the responses into those of per-parameter seeds, which many slots make cheaper."""
        size = max(site.size, *(seeded[0].numel() for seeded in response if seeded is not None))
        for g, o, span in self._sink.steps(
            self._source.parameter_boxes(
                length(chunk[0]), length(chunk[1]), budgeted_limit(tuning.tile_entries) // size
            )
        ):
            groups, channels = _shift(g, chunk[0]), _shift(o, chunk[1])
            weights = self._patches[:, chunk[2], groups, span].to(site.layer.delta)
            mix = partial(mix_seeds, weights=weights, samples=self._block_row.layouts[site])
            mixed = {site: _narrow(response, chunk, g, o).map(mix)}
            for columns in self._columns:
                if columns.sites[0] is site:
                    self._from_parameter_seeds((groups, channels, span), columns, mixed)

    def _contract_first(self, chunk: Box, columns: Columns, responses: Responses) -> None:
        """The twin product ``Jᵀ C J``: the target's side for each sample, then the source's."""
        terms = len(self._patches) * length(chunk[2])
        halved = self._halves(columns) and terms >= tuning.mirror_terms
        per_channel = columns.groups * columns.part.columns
        pairs = budgeted_limit(tuning.tile_entries) // (
            max(terms, self._source.width) * per_channel
        )
        for g, o in self._sink.steps(
            boxes((length(chunk[0]), length(chunk[1])), pairs // columns.channels)
        ):
            place = _shift(g, chunk[0]), _shift(o, chunk[1])
            narrowed = {site: _narrow(responses[site], chunk, g, o) for site in columns.sites}
            left = self._patches[:, chunk[2], place[0]].permute(2, 3, 0, 1).flatten(2)
            first = place[1].start if halved else 0
            for span in self._sink.steps(
                spans(
                    first,
                    columns.channels,
                    budgeted_limit(tuning.tile_entries) // (terms * per_channel),
                )
            ):
                cotangent = columns.cotangent(narrowed, self._block_row.layouts, span)
                right = cotangent.unflatten(2, (-1, length(g), length(o))).permute(
                    3, 0, 2, 4, 1, 5, 6
                )
                self._multiply(place, left, columns, span, right, halved)

    def _multiply(
        self, place: Box, left: Tensor, columns: Columns, span: slice, right: Tensor, halved: bool
    ) -> None:
        """Sum ``left[g, k, term] · right[g, sample, slot, o, ·, ·, ·]`` over samples and slots."""
        source, shape = self._source, right.shape[3:]
        right = right.reshape(len(left), left.shape[2], -1).to(left)
        is_own = columns.sites[0] is source
        bias = columns.part is not source.weight
        for _, _, cut in self._sink.steps(
            source.parameter_boxes(
                1, 1, budgeted_limit(tuning.tile_entries) // (len(left) * right.shape[2]), bias
            )
        ):
            product = kernels.bmm(left[:, cut], right)
            if cut.start == 0:
                # A product spreads any NaN in `right` over each of its own rows.
                self.checksum += product[:, 0].sum()
            values = flipped = product.unflatten(2, shape).transpose(1, 2)
            if len(product) == 1 and (halved or not is_own):
                flipped = kernels.column_major(product[0]).view(1, -1, *shape).transpose(1, 2)
            self._emit((*place, cut), columns, span, values, flipped, halved)

    def _own_squares(self, chunk: Box, columns: Columns, output: Tensor | None) -> None:
        """A weight's own block where each sample has one slot, as in a plain `Linear`."""
        weight = columns.part
        if output is None or not self._sink.wants(weight.parameter, weight.parameter):
            return
        source, count = self._source, len(self._patches)
        curvature = output.reshape(-1, count, columns.channels).mT.contiguous()
        right = self._patches[:, 0, 0, : source.fan_in].contiguous()
        self.checksum += curvature.sum()
        kernel, square = fused.kernel_for(right), self._sink.view(weight, weight)
        if kernel and square is not None and source.column_step == 1 and _alike(square, right):
            add = weight.parameter not in self._untouched
            kernel(square[0, :, :, 0, 0, :, :, 0], curvature, right, chunk[1].start, add)
            return
        if self._deferred and self._deferred.defer(weight, curvature, right):
            return
        left = right.T.contiguous()
        halved = count >= tuning.mirror_terms
        whole = self._sink.view(weight.cut(1, chunk[1]), weight)
        if (
            whole is not None
            and not halved
            and weight.parameter in self._untouched
            and source.column_step == 1
        ):
            out = whole[0, :, :, 0, 0, :, :, 0]
            for o in self._sink.steps(
                spans(0, len(out), 2 * budgeted_limit(tuning.tile_entries) // (weight.size * count))
            ):
                twin_squares_into(
                    out[o], curvature[o], left, right, 2 * budgeted_limit(tuning.tile_entries)
                )
            return
        limit = budgeted_limit(tuning.tile_entries) // (
            max(count, source.fan_in) * columns.channels
        )
        for _, o, cut in self._sink.steps(
            source.parameter_boxes(1, length(chunk[1]), limit, bias=False)
        ):
            channels = _shift(o, chunk[1])
            span = slice(channels.start if halved else 0, columns.channels)
            values = twin_squares(curvature[o, span], left[cut], right)[None, :, :, None]
            self._emit((chunk[0], channels, cut), columns, span, values, values, halved)

    @cached_property
    def _patches(self) -> Tensor:
        self.checksum += self._block_row.patches.sum()
        return self._block_row.patches

    def _halves(self, columns: Columns) -> bool:
        """Whether this is a weight's own block, whose lower channels can mirror the upper ones."""
        return columns.part is self._source.weight and columns.groups == 1

    def _emit(
        self,
        chunk: Box,
        columns: Columns,
        span: slice,
        values: Tensor,
        flipped: Tensor,
        halved: bool,
    ) -> None:
        """Write `values`, whose axes are those of `tile`, then the columns' with only `span`.

        `flipped` is the same tile in the memory order that suits its mirror image.
        """
        trim_heap()
        source, part = self._source, columns.part
        is_own, column = columns.sites[0] is source, part.cut(1, span)
        for row, start, is_weight in source.slices_in(chunk):
            # Within a site, bias against weight is the mirror of weight against bias.
            if not is_weight and part is source.weight:
                continue
            self._write(row, column, _box(values, start, 0, row, column))
            if not is_own or (is_weight and part is source.bias):
                self._write(column, row, _box(flipped, start, 0, row, column, mirror=True))
            elif halved and (first := max(span.start, chunk[1].stop)) < span.stop:
                upper, skipped = slice(first, span.stop), first - span.start
                beyond = part.cut(1, upper)
                if self._one_location:
                    # Two channels then meet in a symmetric square, which needs no transposing.
                    swapped = _box(values, start, skipped, row, beyond).transpose(1, 5)
                    below = source.slices_in((chunk[0], upper, chunk[2]))[0][0]
                    self._write(below, part.cut(1, chunk[1]), swapped)
                else:
                    self._write(
                        beyond, row, _box(flipped, start, skipped, row, beyond, mirror=True)
                    )

    def _write(self, row: ParameterSlice, column: ParameterSlice, values: Tensor) -> None:
        if self._sink.wants(row.parameter, column.parameter):
            untouched = row.parameter in self._untouched and column.parameter in self._untouched
            self._sink.add(row, column, values, untouched and self._first_locations)


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.device, first.dtype) == (second.device, second.dtype)


def _shift(inner: slice, outer: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)


def _narrow(response: Response, chunk: Box, g: slice, o: slice) -> Response:
    """The response to the output seeds of some of a tile's groups and channels."""
    groups, channels, locations = map(length, chunk)
    if (length(g), length(o)) == (groups, channels):
        return response
    return response.map(
        lambda seeded: seeded.unflatten(0, (locations, groups, channels))[:, g, o].flatten(0, 2)
    )


def _box(
    values: Tensor,
    start: int,
    skipped: int,
    row: ParameterSlice,
    column: ParameterSlice,
    mirror: bool = False,
) -> Tensor:
    """The part of a tile from column `start` and target channel `skipped`, in the windows' axes."""
    g, o, k, target_g, target_o, target_k = values.stride()
    down = (g, o, k * row.shape[3], k)
    across = (target_g, target_o, target_k * column.shape[3], target_k)
    offset = values.storage_offset() + start * k + skipped * target_o
    if mirror:
        return values.as_strided(column.shape + row.shape, across + down, offset)
    return values.as_strided(row.shape + column.shape, down + across, offset)
