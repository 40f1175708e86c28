"""Multiplying a block row's responses out into tiles of the Hessian, and their mirror images.

Shapes use these letters. Capitals belong to the target, and the others to the source.

    g, G    group
    o, O    output channel within a group
    k, K    column: an entry of a channel's weights, or its bias
    n       sample
    t       location within a sample

A tile is ``[g, o, k, G, O, K]``. One seed per parameter gives it directly, as the change of the
target's gradient. A seed per output entry ``(t, g, o)`` gives that change sample by sample, and the
source's patches ``a`` then turn it into the tile:

    H[g, o, k, G, O, K] = Σ_n Σ_t a[n, t, g, k] · change[n, t, g, o, G, O, K]
"""

import math
from functools import cached_property, partial

from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.columns import Columns, OuterColumns, join, share
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.plan import BlockRow
from o2grad.blocks.responses import Response, Responses
from o2grad.blocks.sinks import Sink
from o2grad.blocks.sites import Region, Site, SiteSlice
from o2grad.linalg import fused, kernels, seed_minor
from o2grad.linalg.contract import BatchLayout, mix_seeds
from o2grad.linalg.seed_minor import is_seed_minor, seeds_last
from o2grad.linalg.tiles import length, regions, spans
from o2grad.linalg.twin import twin_squares, twin_squares_into, twin_triangles_into
from o2grad.memory.limits import budgeted_limit, trim_heap
from o2grad.state import interrupts
from o2grad.timing import progress
from o2grad.tuning import tuning


class BlockAssembly:
    """Writes the tiles of one block row to a sink, from the responses to each chunk of its seeds.

    The blocks between two parameters in `untouched` get no other term, so they are overwritten and
    not added to. `deferred` may take over a weight's own block.
    """

    def __init__(
        self, block_row: BlockRow, sink: Sink, untouched: set[int], deferred: DeferredBlocks | None
    ) -> None:
        source, targets, samples = block_row.source, block_row.targets, block_row.samples
        self._block_row, self._source = block_row, source
        self._sink, self._untouched, self._deferred = sink, untouched, deferred
        self._tile_entries = budgeted_limit(tuning.tile_entries)
        self._whole_batch = {site: BatchLayout.single(site.grid.items) for site in targets}
        self._mixed = {site for site in targets if samples and block_row.mixes_first(site)}
        self._one_location = samples is not None and source.locations(samples) == 1
        self._first_locations = True
        """Whether this chunk starts the sum over locations. The later ones add to its tiles."""
        self._columns: list[Columns] = []
        self._own: Site | None = source
        """The target whose block is symmetric, and so needs no mirror image. There is none if the
        source's own block is summed with others: half of it is then computed, and mirrored."""
        self.checksum = source.layer.delta.new_zeros(())
        """Not finite if any tile is not. Reading it only at the end spares waiting for a GPU."""

    def add(self, chunk: Region, responses: Responses) -> None:
        """Write the tiles of one `chunk`: a region ``(g, o, k)`` or ``(g, o, t)`` of seeds."""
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
        if self._own is None:
            responses[self._source] = responses[self._source].map(lambda seeded: seeded / 2)
        for columns in self._columns:
            if columns.sites[0] in self._mixed:
                continue
            if self._one_location and self._is_own_weight(columns):
                self._own_squares(chunk, columns, responses[self._source].output)
            else:
                self._contract_first(chunk, columns, responses)

    def _find_columns(self, seeds: int) -> list[Columns]:
        """The targets' slices that the sink wants, joined as far as this many seeds allow."""
        block_row, source = self._block_row, self._source
        members = [
            SiteSlice(site, part)
            for site in block_row.targets
            for part in site.slices
            if any(self._sink.either(own.parameter, part.parameter) for own in source.slices)
        ]
        shared = []
        if block_row.samples is not None:
            shared = share([member for member in members if member.site not in self._mixed])
        for columns in shared:
            members = [member for member in members if member not in columns.members]
            if source in columns.sites:
                self._own = None
                self._untouched = self._untouched - {part.parameter for part in source.slices}
        copies = seeds * (1 if block_row.samples is None else block_row.samples.number)

        overwrites = self._one_location and all(
            part.parameter in self._untouched for part in source.slices
        )

        def may_join(member: SiteSlice) -> bool:
            site, part = member
            # A joined block of the source's own meets its mirror image, so both must overwrite.
            return (
                (site is not source or overwrites)
                and site not in self._mixed
                and site.layer.delta.device == source.layer.delta.device
                and part.parameter in self._untouched
                and copies * part.size <= budgeted_limit(tuning.joined_entries)
            )

        runs = join(members, self._sink, may_join, self._tile_entries // copies)
        if self._one_location and source.grid.groups == 1:
            layouts = block_row.layouts
            runs = [OuterColumns(r.members) if OuterColumns.suits(r, layouts) else r for r in runs]
        return [*shared, *runs]

    def _from_parameter_seeds(self, region: Region, columns: Columns, responses: Responses) -> None:
        """Write the tile of the parameters in `region`, each of which had a seed of its own."""
        halved = self._is_own_weight(columns)
        span = slice(region[1].start if halved else 0, columns.channels)
        cotangent = columns.cotangent(responses, self._whole_batch, span)  # [1, G, seed, O, K]
        self.checksum += cotangent.sum().to(self.checksum.device)
        values = flipped = cotangent[0].transpose(0, 1)  # [seed, G, O, K]
        if is_seed_minor(values):
            values = kernels.transposed(seeds_last(flipped).flatten(0, 2)).view(flipped.shape)
        counts = [*map(length, region)]
        values, flipped = values.unflatten(0, counts), flipped.unflatten(0, counts)
        self._emit(region, columns, span, values, flipped, halved)

    def _mix_first(self, chunk: Region, site: Site, response: Response) -> None:
        """Combine a target's responses into those of one seed per parameter, and go on with these.

        That is the cheaper order where a sample has many locations.
        """
        size = max(site.size, *(seeded[0].numel() for seeded in response if seeded is not None))
        limit = self._tile_entries // size
        parts = self._source.parameter_regions(length(chunk[0]), length(chunk[1]), limit)
        for g, o, k in self._sink.iterate(parts):
            groups, channels = _shift(g, chunk[0]), _shift(o, chunk[1])
            weights = self._patches[:, chunk[2], groups, k].to(site.layer.delta)  # [n, t, g, k]
            mix = partial(mix_seeds, weights=weights, samples=self._block_row.layouts[site])
            mixed = {site: _narrow(response, chunk, g, o).map(mix)}
            for columns in self._columns:
                if columns.sites[0] is site:
                    self._from_parameter_seeds((groups, channels, k), columns, mixed)

    def _contract_first(self, chunk: Region, columns: Columns, responses: Responses) -> None:
        """Form the change of the target's gradient for each sample, then apply the patches."""
        terms = len(self._patches) * length(chunk[2])  # The pairs (n, t) that an entry sums.
        halved = self._is_own_weight(columns) and terms >= tuning.mirror_terms
        per_channel = columns.groups * columns.part.columns
        # How many pairs of a source channel and a target channel fit a tile.
        pairs = self._tile_entries // (max(terms, self._source.width) * per_channel)
        parts = regions((length(chunk[0]), length(chunk[1])), pairs // columns.channels)
        for g, o in self._sink.iterate(parts):
            place = _shift(g, chunk[0]), _shift(o, chunk[1])
            narrowed = {site: _narrow(responses[site], chunk, g, o) for site in columns.sites}
            patches = self._patches[:, chunk[2], place[0]]  # [n, t, g, k]
            left = patches.flatten(0, 1).permute(1, 2, 0)  # [g, k, n·t]
            first = place[1].start if halved else 0
            cuts = spans(first, columns.channels, self._tile_entries // (terms * per_channel))
            for span in self._sink.iterate(cuts):
                right = columns.cotangent(narrowed, self._block_row.layouts, span)
                right = right.unflatten(2, (-1, length(g), length(o)))  # [n, G, t, g, o, O, K]
                right = right.permute(3, 0, 2, 4, 1, 5, 6)
                self._multiply(place, left, columns, span, right, halved)

    def _multiply(
        self,
        place: Region,
        left: Tensor,
        columns: Columns,
        span: slice,
        right: Tensor,
        halved: bool,
    ) -> None:
        """Write ``left[g, k, n·t] · right[g, n, t, o, G, O, K]``, summed over `n` and `t`.

        `place` holds the spans of `g` and `o`, and `span` that of `O`.
        """
        source, shape = self._source, right.shape[3:]
        right = right.reshape(len(left), left.shape[2], shape[0], -1).to(left)  # [g, n·t, o, G·O·K]
        is_own = self._is_own(columns)
        bias = not is_own or columns.part is not source.weight
        limit = self._tile_entries // (len(left) * math.prod(shape))
        for _, _, k in self._sink.iterate(source.parameter_regions(1, 1, limit, bias)):
            product = kernels.bmm_by_parts(left[:, k], right)  # [g, o, k, G·O·K]
            if k.start == 0:
                # Any NaN in `right` shows in every row of the product, so one row is enough.
                self.checksum += product[:, :, 0].sum()
            values = flipped = product.unflatten(3, shape[1:])
            if len(product) == 1 and product.stride(3) > product.stride(1):
                values = kernels.columns_innermost(product[0]).unflatten(2, shape[1:])[None]
            elif len(product) == 1 and (halved or not is_own):
                flipped = kernels.rows_innermost(product[0]).unflatten(2, shape[1:])[None]
            self._emit((*place, k), columns, span, values, flipped, halved)

    def _own_squares(self, chunk: Region, columns: Columns, output: Tensor | None) -> None:
        """Write a weight's own block where each sample has one location, as in a plain `Linear`.

        `output` is the source's own response ``δ̇``. The block is `twin_squares` of that and the
        patches, by the first of five routes that applies.
        """
        # These tiles need hardly any operands, so they may be larger.
        weight, tile_entries = columns.part, 2 * self._tile_entries
        if output is None or not self._sink.wants(weight.parameter, weight.parameter):
            return
        source, count = self._source, len(self._patches)
        curvature = output.reshape(-1, count, columns.channels).mT.contiguous()  # [o, O, n]
        right = self._patches[:, 0, 0, : source.fan_in].contiguous()  # [n, K]
        self.checksum += curvature.sum()
        is_matrix, untouched = source.column_multiple == 1, weight.parameter in self._untouched

        # On a GPU, one kernel writes the tiles and their mirror images.
        kernel, block = fused.kernel_for(right), self._sink.view(weight, weight)
        if kernel and block is not None and is_matrix and _alike(block, right):
            kernel(_by_channel(block), curvature, right, chunk[1].start, not untouched)
            return

        # A small batch of a loader waits for others.
        if self._deferred and self._deferred.defer(weight, curvature, right):
            return

        halved, rows = count >= tuning.mirror_terms, tuning.triangle_rows
        limit = tile_entries // (max(count, source.fan_in) * columns.channels)
        if block is not None and untouched and is_matrix and _alike(block, right):
            # With few samples, computing both triangles beats mirroring one.
            if not halved:
                twin_squares_into(_by_channel(block)[chunk[1]], curvature, right, tile_entries)
                return
            # With many, even the symmetry within each square is worth a copy.
            is_wide = 3 * rows <= source.fan_in and rows <= limit
            if count >= tuning.triangle_terms and is_wide and right.is_cpu:
                twin_triangles_into(_by_channel(block), chunk[1].start, curvature, right, rows)
                return

        left = right.T.contiguous()  # [k, n]
        parts = source.parameter_regions(1, length(chunk[1]), limit, bias=False)
        for _, o, k in self._sink.iterate(progress.track(parts)):
            channels = _shift(o, chunk[1])
            span = slice(channels.start if halved else 0, columns.channels)
            values = twin_squares(curvature[o, span], left[k], right)[None, :, :, None]
            self._emit((chunk[0], channels, k), columns, span, values, values, halved)

    @cached_property
    def _patches(self) -> Tensor:
        """The source's patches ``[n, t, g, k]``, which enter the checksum at their first use."""
        self.checksum += self._block_row.patches.sum()
        return self._block_row.patches

    def _is_own(self, columns: Columns) -> bool:
        """Whether these columns lie in the source's own block, which needs no mirror image."""
        return len(columns.members) == 1 and columns.sites[0] is self._own

    def _is_own_weight(self, columns: Columns) -> bool:
        """Whether this is an ungrouped weight's block with itself, of which half is enough."""
        return self._is_own(columns) and columns.part is self._source.weight and columns.groups == 1

    def _emit(
        self,
        region: Region,
        columns: Columns,
        span: slice,
        values: Tensor,
        flipped: Tensor,
        halved: bool,
    ) -> None:
        """Write the tile `values`, ``[g, o, k, G, O, K]``, and its mirror image.

        `region` holds the spans of `g`, `o` and `k`, and `span` that of `O`. `flipped` is the same
        tile in the memory order that suits the mirror image. A site's own block needs none, unless
        it is `halved`: computed only for the channels `O` from `o` on.
        """
        interrupts.deliver()
        trim_heap()
        source, part = self._source, columns.part
        is_own, column = self._is_own(columns), part.cut(1, span)
        for row, start, is_weight in source.slices_in(region):
            # Within a site, bias against weight is the mirror of weight against bias.
            if is_own and not is_weight and part is source.weight:
                continue
            self._write(row, column, _view(values, start, 0, row, column))
            if not is_own or (is_weight and part is source.bias):
                self._write(column, row, _view(flipped, start, 0, row, column, mirror=True))
            elif halved and (first := max(span.start, region[1].stop)) < span.stop:
                # Only the channels past the region's own have a mirror image that is not computed.
                upper, skipped = slice(first, span.stop), first - span.start
                beyond = part.cut(1, upper)
                if self._one_location:
                    # The square of two channels is then symmetric, so only `o` and `O` swap.
                    swapped = _view(values, start, skipped, row, beyond).transpose(1, 5)
                    below = source.slices_in((region[0], upper, region[2]))[0][0]
                    self._write(below, part.cut(1, region[1]), swapped)
                else:
                    mirrored = _view(flipped, start, skipped, row, beyond, mirror=True)
                    self._write(beyond, row, mirrored)

    def _write(self, row: ParameterSlice, column: ParameterSlice, values: Tensor) -> None:
        if self._sink.wants(row.parameter, column.parameter):
            untouched = row.parameter in self._untouched and column.parameter in self._untouched
            self._sink.add(row, column, values, untouched and self._first_locations)


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.device, first.dtype) == (second.device, second.dtype)


def _by_channel(tile: Tensor) -> Tensor:
    """A sink's view of an ungrouped weight matrix's own block, as ``[o, k, O, K]``."""
    return tile[0, :, :, 0, 0, :, :, 0]


def _shift(inner: slice, outer: slice) -> slice:
    """The span `inner`, which counts from the start of `outer`, counted from zero."""
    return slice(outer.start + inner.start, outer.start + inner.stop)


def _narrow(response: Response, chunk: Region, g: slice, o: slice) -> Response:
    """The response to some of a chunk's output seeds, which run over ``(t, g, o)``."""
    groups, channels, locations = map(length, chunk)
    if (length(g), length(o)) == (groups, channels):
        return response

    def narrowed(seeded: Tensor) -> Tensor:
        part = seeded.unflatten(0, (locations, groups, channels))[:, g, o]
        # Where `flatten` would copy, it would also lose the memory order.
        return (part.clone() if locations > 1 else part).flatten(0, 2)

    return response.map(narrowed)


def _view(
    values: Tensor,
    start: int,
    skipped: int,
    row: ParameterSlice,
    column: ParameterSlice,
    mirror: bool = False,
) -> Tensor:
    """Part of a tile ``[g, o, k, G, O, K]``, in the eight axes of the slices `row` and `column`.

    It begins at `start` along `k` and at `skipped` along `O`. With `mirror`, the axes of `column`
    come first.
    """
    g, o, k, target_g, target_o, target_k = values.stride()
    down = (g, o, k * row.shape[3], k)
    across = (target_g, target_o, target_k * column.shape[3], target_k)
    offset = values.storage_offset() + start * k + skipped * target_o
    if mirror:
        return values.as_strided(column.shape + row.shape, across + down, offset)
    return values.as_strided(row.shape + column.shape, down + across, offset)
