"""Products with a run's tangent map or its transpose, kept in range however far they grow."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.dynamics.estimators import SLACK, VANISHED, cholesky_pivots
from o2grad.dynamics.recording import Recording
from o2grad.dynamics.step import Tangents, TangentStep
from o2grad.dynamics.updates import THETA
from o2grad.errors import O2Error


class ScaledColumns(NamedTuple):
    """The matrix ``exp(log) · columns``."""

    columns: Tensor
    log: float


def product(run: Recording, columns: Tensor, backward: bool) -> Tensor:
    """``Y @ columns``, or ``Yᵀ @ columns`` if `backward`. Entries beyond float64 are infinite."""
    tangents = _start(columns)
    logs = columns.new_zeros(columns.shape[1])

    def rescale() -> None:
        parts = _parts(tangents)
        sizes = torch.stack([part.abs().amax(0) for part in parts]).amax(0)
        _require_finite(sizes)
        sizes.masked_fill_(sizes == 0, 1)
        logs.add_(sizes.log())
        for part in parts:
            part /= sizes

    def move(step: TangentStep) -> None:
        (step.pull if backward else step.push)(tangents)
        rescale()

    rescale()
    run.visit(move, backward)
    result = tangents.blocks[THETA]
    root = (logs / 2).exp()
    return torch.where(result == 0, 0, result * root * root)


def deflated_product(
    run: Recording, known: Tensor, columns: Tensor, backward: bool
) -> ScaledColumns:
    """The part of `product` that is orthogonal to the product of the `known` columns.

    Those go along, and are projected out at every QR. So the result is accurate even if they
    outgrow it by any factor. Its `log` is −inf if nothing but rounding is left of it.
    """
    count = known.shape[1]
    tangents = _start(torch.cat([known, columns], 1))
    # The product is what the last columns have become, times `factor` and `exp(log)`.
    factor = torch.eye(columns.shape[1], dtype=columns.dtype, device=columns.device)
    log = 0.0

    def move(step: TangentStep) -> None:
        nonlocal factor, log
        (step.pull if backward else step.push)(tangents)
        first, *others = parts = _parts(tangents)
        pivots, longest = cholesky_pivots(sum((p.T @ p for p in others), first.T @ first))
        if min(pivots) > 1 / SLACK and longest < SLACK:
            return
        q, r = torch.linalg.qr(torch.cat(parts) if others else first)
        _require_finite(r)
        for part, rows in zip(parts, q.chunk(len(parts)), strict=True):
            part.copy_(rows)
        factor = r[count:, count:] @ factor
        if (size := factor.abs().max().item()) < VANISHED:
            log = -math.inf
        else:
            factor, log = factor / size, log + math.log(size)

    run.visit(move, backward)
    moved, result = tangents.blocks[THETA].tensor_split([count], 1)
    basis = torch.linalg.qr(moved).Q
    return ScaledColumns((result - basis @ (basis.T @ result)) @ factor, log)


def _start(columns: Tensor) -> Tangents:
    # Hessian products take and give each column contiguously.
    return Tangents({THETA: columns.T.clone(memory_format=torch.contiguous_format).T})


def _parts(tangents: Tangents) -> list[Tensor]:
    return [*tangents.blocks.values(), *tangents.products.values()]


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise O2Error("The tangent of a step is not finite. Pass the optimizer an eps above 0.")
