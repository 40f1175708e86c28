"""Carrying out a plan: each block row's seeds are swept, and its tiles are written to a sink."""

import math

import torch
from torch import Tensor

from o2grad.blocks.block_assembly import BlockAssembly
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.plan import BlockRow, SeedPlan
from o2grad.blocks.responses import Responder, Response, chunk_size
from o2grad.blocks.sinks import Diagonal, Sink
from o2grad.blocks.sites import Region, Site, own_channel
from o2grad.errors import require_finite
from o2grad.linalg.tiles import length
from o2grad.timing import progress
from o2grad.tuning import tuning


def assemble(
    plan: SeedPlan,
    sink: Sink,
    scale: float,
    deferred: DeferredBlocks | None,
    *,
    is_first_tape: bool,
) -> None:
    """Add `scale` times the Hessian to `sink`. The first tape of a sum may overwrite it instead.

    `deferred` may keep some blocks back until it is flushed. Raises `NotFiniteError` if any entry
    is not finite.
    """
    if is_first_tape:
        sink.begin(overwritten=plan.fills_everything)
    untouched = plan.whole if is_first_tape else set()
    checksums = []
    costs = row_costs(plan, sink)
    responder = Responder(list(costs), scale)
    for block_row in progress.track(costs, list(costs.values())):
        assembly: BlockAssembly | DiagonalAssembly
        if isinstance(sink, Diagonal) and _has_no_other_use(block_row, plan):
            assembly = DiagonalAssembly(block_row, sink)
        else:
            assembly = BlockAssembly(block_row, sink, untouched, deferred)
        for chunk, found in sink.iterate(responder.chunks(block_row)):
            assembly.add(chunk, found)
            found.clear()  # Or the responses would stay alive during the next sweep.
        checksums.append(assembly.checksum)
        block_row.finish()
    if checksums:
        require_finite(torch.stack([each.to(checksums[0]) for each in checksums]).sum())


def row_costs(plan: SeedPlan, sink: Sink) -> dict[BlockRow, int]:
    """The block rows that have any work to do for `sink`, each with the cost of that."""

    def cost(row: BlockRow) -> int:
        calls = (row.seeds - 1) // chunk_size(row) * row.sweep.fixed_cost  # After the first chunk
        if not (isinstance(sink, Diagonal) and _has_no_other_use(row, plan)):
            return calls + row.cost
        writing = 2 * tuning.memory_pass_cost * math.prod(row.source.grid[:4])
        return calls + min(row.cost, row.seeds * (row.sweep.cost + writing) + row.sweep.fixed_cost)

    return {row: cost(row) for row in plan.block_rows if row.targets}


def _has_no_other_use(block_row: BlockRow, plan: SeedPlan) -> bool:
    return all(part.parameter in plan.whole for part in block_row.source.slices)


class DiagonalAssembly:
    """Writes the diagonal of a site whose parameters have no other use, without its whole block.

    It has the interface of `BlockAssembly`, and uses the same letters for axes.
    """

    def __init__(self, block_row: BlockRow, sink: Diagonal) -> None:
        self._block_row, self._source, self._sink = block_row, block_row.source, sink
        self.checksum = block_row.source.layer.delta.new_zeros(())

    def add(self, chunk: Region, responses: dict[Site, Response]) -> None:
        output = responses[self._source].output
        assert output is not None
        if self._block_row.samples is None:
            values = self._from_parameter_seeds(chunk, output)
        else:
            values = self._from_output_seeds(chunk, output)
            chunk = (chunk[0], chunk[1], slice(0, self._source.width))
        self.checksum += values.sum()
        for part, start, _ in self._source.slices_in(chunk):
            self._sink.add_entries(part, values.narrow(2, start, part.columns))

    def _from_parameter_seeds(self, chunk: Region, output: Tensor) -> Tensor:
        """Each seed times its own response `output`, as ``[g, o, k]``."""
        groups, channels, columns = chunk
        own = own_channel(output.unflatten(0, [*map(length, chunk)]), groups, channels)
        return (own * self._source.seed_values(groups, columns)).sum((1, 2)).permute(1, 2, 0)

    def _from_output_seeds(self, chunk: Region, output: Tensor) -> Tensor:
        """``Σ a[n, s, g, k] · C[n, s, t, g, o] · a[n, t, g, k]``, as ``[g, o, k]``.

        `C` is the response `output` at location `t` to the seed at location `s` of the same
        channel.
        """
        groups, channels, locations = chunk
        samples = self._block_row.layouts[self._source]
        patches = self._block_row.patches[:, :, groups]  # [n, t, g, k]
        seeded = output.unflatten(0, (length(locations), length(groups), length(channels)))
        own = own_channel(seeded.movedim(0, 2), groups, channels)
        curvature = own.unflatten(1, samples).movedim(2, 0).flatten(2, 4)  # [n, s, t, g, o]
        if patches.shape[1] == 1:
            return torch.einsum("ngo,ngk->gok", curvature[:, 0, 0], patches[:, 0].square())
        half = torch.einsum("nstgo,ntgk->nsgok", curvature, patches)
        return (half * patches[:, locations].unsqueeze(3)).sum((0, 1))
