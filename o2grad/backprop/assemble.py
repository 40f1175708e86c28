"""Running a plan's sweeps, and multiplying their responses out into tiles of the Hessian."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.plan import Job, Plan
from o2grad.backprop.sinks import Diagonal, Sink
from o2grad.backprop.sites import Site, Tile, Window, own_channel
from o2grad.errors import O2Error
from o2grad.linalg.contract import Samples, by_sample, mix_seeds, total
from o2grad.linalg.tiles import length, spans, tiles

# Entries in one tile of the Hessian, or in the weight rows behind it.
TILE = 2**20


class Response(NamedTuple):
    """What some seeds did at a target: ``δ̇`` and ``ẋ``, as rows."""

    output: Tensor | None
    input: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Response":
        return Response(*(None if rows is None else function(rows) for rows in self))


def require_finite(checksums: list[Tensor]) -> None:
    if checksums and not torch.stack([c.to(checksums[0]) for c in checksums]).isfinite().all():
        raise O2Error(
            "The loss is finite, but its derivatives are not. Look for sqrt, log, norm or a "
            "division at zero, or for an exp that overflows, and add an epsilon or use float64."
        )


def assemble(
    plan: Plan, sink: Sink, scale: float, first: bool, advance: Callable[[int], object]
) -> None:
    """Add `scale` times the Hessian to `sink`; `first` says that nothing has been added before."""
    checksums: list[Tensor] = []
    for job in plan.jobs:
        if job.targets:
            assembly = _Assembly(job, sink, scale, plan.whole, first)
            for count in assembly.run():
                advance(count)
            checksums.append(assembly.checksum)
    require_finite(checksums)


class _Assembly:
    def __init__(self, job: Job, sink: Sink, scale: float, whole: set[int], first: bool) -> None:
        self._job, self._source, self._sink, self._scale = job, job.source, sink, scale
        self._whole, self._first = whole, first
        self._first_slots = True
        self.checksum = job.source.layer.delta.new_zeros(())
        """Not finite if any tile is not."""
        alone = all(window.parameter in whole for window in job.source.windows)
        self._diagonal = sink if isinstance(sink, Diagonal) and alone else None

    def run(self) -> Iterator[int]:
        """Work through the seeds in chunks, and yield the size of each."""
        source, samples = self._source, self._job.samples
        groups, channels = source.grid.groups, source.grid.channels
        width = source.layer.delta.element_size()
        if samples is None:
            chunk = self._job.sweep.chunk(width * max(site.size for site in self._job.targets))
            for g, o, steps in tiles((groups, channels, source.column_steps), chunk // source.step):
                tile = (g, o, source.column_span(steps))
                seeds = source.parameter_seeds(*tile)
                for target, response in self._respond(seeds):
                    self._from_parameter_seeds(tile, target, response)
                yield len(seeds)
            return
        for g, o, slots in tiles(
            (groups, channels, source.slots(samples)), self._job.sweep.chunk()
        ):
            self._first_slots = slots.start == 0
            seeds = source.output_seeds(g, o, slots, samples)
            for target, response in self._respond(seeds):
                self._from_output_seeds((g, o, slots), target, response)
            yield len(seeds)

    def _respond(self, seeds: Tensor) -> Iterator[tuple[Site, Response]]:
        scaled = seeds if self._scale == 1 else seeds * self._scale
        tangents, cotangents = self._job.sweep.run({self._source.output: scaled})
        for target in self._job.targets:
            response = Response(cotangents.get(target.output), tangents.get(target.input))
            if any(rows is not None for rows in response):
                yield target, response.map(target.layer.to_rows)

    @cached_property
    def _patches(self) -> Tensor:
        """The source's patches as ``[sample, slot, group, column]``."""
        assert self._job.samples is not None
        patches = self._source.columns(slice(0, self._source.width))
        self.checksum += patches.sum()
        return by_sample(patches, self._job.samples)

    def _from_parameter_seeds(self, tile: Tile, target: Site, response: Response) -> None:
        counts = [length(span) for span in tile]
        if self._diagonal:
            self._diagonal_from_parameter_seeds(tile, response)
            return
        samples = Samples.single(target.grid.rows)
        for channels, mirrored in self._target_spans(tile[1], target, target.grid.channels):
            for window, rows in self._weight_rows(target, response, samples, channels):
                self.checksum += rows.sum().to(self.checksum)
                self._emit(tile, window, rows[0].transpose(0, 1).unflatten(0, counts), mirrored)

    def _from_output_seeds(self, tile: Tile, target: Site, response: Response) -> None:
        source, samples = self._source, self._job.layouts[target]
        groups, channels, slots = tile
        counts = length(slots), length(groups), length(channels)
        response = response.map(lambda rows: rows.unflatten(0, counts))
        if self._diagonal:
            self._diagonal_from_output_seeds(tile, response)
            return

        def narrowed(g: slice, o: slice) -> tuple[Response, Tile, Tensor]:
            place = _shift(g, groups.start), _shift(o, channels.start)
            part = response.map(lambda rows: rows[:, g, o].flatten(0, 2))
            return part, place, self._patches[:, slots, place[0]]

        if self._job.mixes_first(target):
            size = max(target.size, *(r[0, 0, 0].numel() for r in response if r is not None))
            for g, o, steps in tiles(
                (*counts[1:], source.column_steps), TILE // size // source.step
            ):
                part, place, patches = narrowed(g, o)
                columns = source.column_span(steps)
                weights = patches[..., columns]
                mixed = part.map(lambda rows, w=weights: mix_seeds(rows, w, samples))  # type: ignore[misc]
                self._from_parameter_seeds((*place, columns), target, mixed)
            return

        # How many pairs of a source channel and a target channel fit in a tile.
        height = max(samples.number * counts[0], source.width)
        pairs = TILE // (height * target.grid.groups * target.width)
        for g, o in tiles(counts[1:], pairs // target.grid.channels):
            part, place, patches = narrowed(g, o)
            for span, mirrored in self._target_spans(place[1], target, pairs):
                for window, rows in self._weight_rows(target, part, samples, span):
                    self._twin_product(place, patches, window, rows, mirrored, target)

    def _twin_product(
        self,
        place: Tile,
        patches: Tensor,
        window: Window,
        rows: Tensor,
        mirrored: bool,
        target: Site,
    ) -> None:
        """``Σ_{sample, slot} patches · rows``: the source's side of ``Jᵀ C J``."""
        source = self._source
        count, slots, groups, _ = patches.shape
        left = patches.permute(2, 3, 0, 1).reshape(groups, -1, count * slots)
        split = rows.unflatten(2, (slots, groups, -1)).permute(3, 0, 2, 4, 1, 5, 6)
        right = split.reshape(groups, count * slots, -1)
        # With one slot per sample, each channel pair's square is symmetric by itself.
        symmetric = (
            target is source and window.parameter in self._whole and self._patches.shape[1] == 1
        )
        limit = 4 * TILE // (groups * right.shape[2] * source.step)
        for steps in spans(0, source.column_steps, limit):
            columns = source.column_span(steps)
            product = torch.bmm(left[:, columns], right)
            if steps.start == 0:
                # A product spreads any NaN among the rows over each of its own rows.
                self.checksum += product[:, 0].sum()
            values = product.unflatten(2, split.shape[3:]).transpose(1, 2)
            self._emit((*place, columns), window, values, mirrored, symmetric)

    def _target_spans(self, own: slice, target: Site, limit: int) -> list[tuple[slice, bool]]:
        """Spans of the target's channels, and whether each also fills the mirrored tile."""
        channels = target.grid.channels
        if target is not self._source:
            return [(span, True) for span in spans(0, channels, limit)]
        if target.grid.groups > 1:
            return [(span, False) for span in spans(0, channels, limit)]
        return [(own, False), *((span, True) for span in spans(own.stop, channels, limit))]

    def _weight_rows(
        self, target: Site, response: Response, samples: Samples, channels: slice
    ) -> Iterator[tuple[Window, Tensor]]:
        """The change of the target's gradients, as ``[sample, group, seed, channel, column]``."""
        if target.weight and self._needs(target.weight):
            rows = target.layer.weight_rows(*response, samples, channels)
            if rows is not None:
                yield target.weight.cut(1, channels), rows
        if target.bias and response.output is not None and self._needs(target.bias):
            rows = total(response.output[..., channels], samples).unsqueeze(-1)
            yield target.bias.cut(1, channels), rows

    def _needs(self, window: Window) -> bool:
        wants, other = self._sink.wants, window.parameter
        return any(
            wants(w.parameter, other) or wants(other, w.parameter) for w in self._source.windows
        )

    def _emit(
        self, tile: Tile, column: Window, values: Tensor, mirrored: bool, symmetric: bool = False
    ) -> None:
        """Hand over `values`, whose axes are those of `tile` and then those of `column`."""
        values = values.unflatten(5, column.shape[2:])
        for row, place in self._source.parts(*tile):
            part = values[:, :, place].unflatten(2, row.shape[2:])
            once = row.parameter in self._whole and column.parameter in self._whole
            untouched = once and self._first and self._first_slots
            if self._sink.wants(row.parameter, column.parameter):
                self._sink.add(row, column, part, untouched)
            if mirrored and self._sink.wants(column.parameter, row.parameter):
                if (
                    symmetric
                    and row.parameter == column.parameter
                    and row.shape[2:] == column.shape[2:]
                ):
                    self._sink.add(column, row, part.transpose(1, 5), untouched)
                else:
                    self._sink.add(column, row, part.permute(4, 5, 6, 7, 0, 1, 2, 3), untouched)

    def _diagonal_from_parameter_seeds(self, tile: Tile, response: Response) -> None:
        if response.output is not None:
            groups, channels, columns = tile
            own = own_channel(response.output.unflatten(0, [*map(length, tile)]), groups, channels)
            patches = self._source.columns(columns)[:, :, groups].permute(3, 0, 1, 2).unsqueeze(-1)
            self._emit_diagonal(tile, (own * patches).sum((1, 2)).permute(1, 2, 0))

    def _diagonal_from_output_seeds(self, tile: Tile, response: Response) -> None:
        if response.output is not None:
            groups, channels, slots = tile
            samples, patches = self._job.layouts[self._source], self._patches[:, :, groups]
            own = own_channel(response.output.movedim(0, 2), groups, channels)
            curvature = own.unflatten(1, samples).movedim(2, 0).flatten(2, 4)
            if patches.shape[1] == 1:
                values = torch.einsum("ngo,ngk->gok", curvature[:, 0, 0], patches[:, 0].square())
            else:
                half = torch.einsum("nstgo,ntgk->nsgok", curvature, patches)
                values = (half * patches[:, slots].unsqueeze(3)).sum((0, 1))
            self._emit_diagonal((groups, channels, slice(0, self._source.width)), values)

    def _emit_diagonal(self, tile: Tile, values: Tensor) -> None:
        assert self._diagonal is not None
        self.checksum += values.sum()
        for window, place in self._source.parts(*tile):
            self._diagonal.add_entries(window, values[:, :, place])


def _shift(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)
