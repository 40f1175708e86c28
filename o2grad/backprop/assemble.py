"""Carrying out a plan."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from o2grad.backprop.blocks import BlockAssembly
from o2grad.backprop.diagonal import DiagonalAssembly
from o2grad.backprop.plan import Plan
from o2grad.backprop.responses import responses
from o2grad.backprop.sinks import Diagonal, Sink
from o2grad.backprop.squares import Squares
from o2grad.errors import NOT_FINITE, O2Error
from o2grad.linalg.tiles import length


def require_finite(checksum: Tensor) -> None:
    if not math.isfinite(checksum.item()):
        raise O2Error(NOT_FINITE)


def assemble(
    plan: Plan, sink: Sink, scale: float, squares: Squares | None, advance: Callable[[int], object]
) -> None:
    """Add `scale` times the Hessian to `sink`. Only the first to do so has no `squares`."""
    if first := squares is None:
        sink.begin(overwritten=plan.fills_everything)
    checksums = []
    for job in plan.jobs:
        if not job.targets:
            continue
        assembly: BlockAssembly | DiagonalAssembly
        if isinstance(sink, Diagonal) and all(
            w.parameter in plan.whole for w in job.source.windows
        ):
            assembly = DiagonalAssembly(job, sink)
        else:
            assembly = BlockAssembly(job, sink, plan.whole if first else set(), squares)
        for tile, found in sink.steps(responses(job, scale)):
            assembly.add(tile, found)
            found.clear()
            advance(math.prod(map(length, tile)))
        checksums.append(assembly.checksum)
        job.finish()
    if checksums:
        require_finite(torch.stack([part.to(checksums[0]) for part in checksums]).sum())
