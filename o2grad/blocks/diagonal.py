"""The diagonal of a site whose parameters have no other use, without the rest of its block."""

import torch
from torch import Tensor

from o2grad.blocks.plan import BlockRow
from o2grad.blocks.responses import Response
from o2grad.blocks.sinks import Diagonal
from o2grad.blocks.sites import Site, Tile, own_channel
from o2grad.linalg.tiles import length


class DiagonalAssembly:
    def __init__(self, job: BlockRow, sink: Diagonal) -> None:
        self._job, self._source, self._sink = job, job.source, sink
        self.checksum = job.source.layer.delta.new_zeros(())

    def add(self, tile: Tile, responses: dict[Site, Response]) -> None:
        output = responses[self._source].output
        assert output is not None
        if self._job.samples is None:
            values = self._from_parameter_seeds(tile, output)
        else:
            values = self._from_output_seeds(tile, output)
            tile = (tile[0], tile[1], slice(0, self._source.width))
        self.checksum += values.sum()
        for window, start, _ in self._source.parts(tile):
            self._sink.add_entries(window, values.narrow(2, start, window.columns))

    def _from_parameter_seeds(self, tile: Tile, rows: Tensor) -> Tensor:
        groups, channels, columns = tile
        own = own_channel(rows.unflatten(0, [*map(length, tile)]), groups, channels)
        return (own * self._source.seed_values(groups, columns)).sum((1, 2)).permute(1, 2, 0)

    def _from_output_seeds(self, tile: Tile, rows: Tensor) -> Tensor:
        groups, channels, slots = tile
        samples, patches = self._job.layouts[self._source], self._job.patches[:, :, groups]
        seeded = rows.unflatten(0, (length(slots), length(groups), length(channels)))
        own = own_channel(seeded.movedim(0, 2), groups, channels)
        curvature = own.unflatten(1, samples).movedim(2, 0).flatten(2, 4)
        if patches.shape[1] == 1:
            return torch.einsum("ngo,ngk->gok", curvature[:, 0, 0], patches[:, 0].square())
        half = torch.einsum("nstgo,ntgk->nsgok", curvature, patches)
        return (half * patches[:, slots].unsqueeze(3)).sum((0, 1))
