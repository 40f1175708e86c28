"""Carrying out a plan."""

import math
from collections.abc import Callable

import torch

from o2grad.blocks.block_assembly import BlockAssembly
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.diagonal import DiagonalAssembly
from o2grad.blocks.plan import SeedPlan
from o2grad.blocks.responses import responses
from o2grad.blocks.sinks import Diagonal, Sink
from o2grad.errors import require_finite
from o2grad.linalg.tiles import length


def assemble(
    plan: SeedPlan,
    sink: Sink,
    scale: float,
    deferred: DeferredBlocks | None,
    advance: Callable[[int], object],
    *,
    is_first_tape: bool,
) -> None:
    """Add `scale` times the Hessian to `sink`. The first tape of a sum may overwrite it instead."""
    if is_first_tape:
        sink.begin(overwritten=plan.fills_everything)
    checksums = []
    for block_row in plan.block_rows:
        if not block_row.targets:
            continue
        assembly: BlockAssembly | DiagonalAssembly
        if isinstance(sink, Diagonal) and all(
            w.parameter in plan.whole for w in block_row.source.slices
        ):
            assembly = DiagonalAssembly(block_row, sink)
        else:
            assembly = BlockAssembly(
                block_row, sink, plan.whole if is_first_tape else set(), deferred
            )
        for chunk, found in sink.steps(responses(block_row, scale)):
            assembly.add(chunk, found)
            found.clear()
            advance(math.prod(map(length, chunk)))
        checksums.append(assembly.checksum)
        block_row.finish()
    if checksums:
        require_finite(torch.stack([each.to(checksums[0]) for each in checksums]).sum())
