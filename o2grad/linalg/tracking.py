"""Following the top eigenpairs of a symmetric matrix that changes a little from call to call.

This is Davidson's method without a preconditioner: the search space starts from the last vectors,
and grows by the residuals of those that have moved too far. One more vector, the *guard*, follows
the next eigenvalue, so that one which rises from below is there when it overtakes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.linalg import eigen
from o2grad.linalg.krylov import Times, inner, inverse, norms
from o2grad.linalg.wide import widened

# The search space is cut back to two blocks of vectors when it has this many.
MOST_BLOCKS = 10
# A call returns what it has after this many rounds of products. The residuals then show it.
MOST_ROUNDS = 200
# Before a search, the guard gets a random vector of this length, so that it lacks no direction.
_NOISE = 0.5


class RitzPairs(NamedTuple):
    """Approximate eigenpairs, the largest first, with the norms of ``A v - λ v``."""

    values: list[float]
    residuals: list[float]
    vectors: Tensor
    """As rows."""


def follow(
    times: Times, start: Tensor, count: int, tol: float, patience: int, generator: torch.Generator
) -> RitzPairs:
    """The `count` largest eigenpairs and the guard, from the rows of `start`, which has as many.

    Each residual ends below `tol` times the size of the largest value. The guard gets at least
    `patience` further products, and more while its residual reaches above the last value.
    """
    if (block := len(start)) > count and patience:
        noise = torch.empty_like(start[-1:]).uniform_(-1, 1, generator=generator)
        start = torch.cat([start[:-1], start[-1:] + _NOISE * inverse(norms(noise)) * noise])
    basis = _orthonormal(start, start[:0])
    images = times(basis)
    for round in range(MOST_ROUNDS):
        values, mixtures = eigen.eigh(widened(inner(basis, images)))
        values, mixtures = values.flip(0).to(basis), mixtures.flip(1).T.to(basis)
        vectors = mixtures[:block] @ basis
        errors = (mixtures[:block] @ images).addcmul_(vectors, values[:block, None], value=-1)
        found = RitzPairs(values[:block].tolist(), norms(errors)[:, 0].tolist(), vectors)
        if not (wanted := _unfinished(found, count, tol, round < patience)):
            break
        if len(basis) + len(wanted) > MOST_BLOCKS * block:
            basis, images = mixtures[: 2 * block] @ basis, mixtures[: 2 * block] @ images
        if not len(fresh := _orthonormal(errors[wanted], basis)):
            break
        basis, images = torch.cat([basis, fresh]), torch.cat([images, times(fresh)])
    return found


def _unfinished(found: RitzPairs, count: int, tol: float, is_patient: bool) -> list[int]:
    values, residuals, _ = found
    limit = tol * abs(values[0])
    wanted = [index for index, residual in enumerate(residuals[:count]) if residual > limit]
    if len(values) > count:
        may_overtake = values[count] + residuals[count] > values[count - 1] + limit
        wanted += [count] if is_patient or may_overtake else []
    return wanted


def _orthonormal(rows: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal rows for what `rows` add to the span of `basis`. Mere rounding is left out."""
    least = torch.finfo(rows.dtype).eps ** 0.5
    rows = rows * inverse(norms(rows))
    for _ in range(2):  # The second time removes the rounding of the first.
        rows = rows - inner(rows, basis) @ basis
        squares, mixtures = eigen.eigh(widened(inner(rows, rows)))
        kept = squares > least
        rows = (mixtures[:, kept] * squares[kept].rsqrt()).T.to(rows) @ rows
        if not kept.any() or squares[0] > 1 / 2:
            break
    return rows
