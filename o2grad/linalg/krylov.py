"""What the Krylov methods share. Each works on several vectors at once, as a matrix's rows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.linalg.tiles import spans
from o2grad.linalg.wide import wide_device
from o2grad.tuning import tuning

Times = Callable[[Tensor], Tensor]
"""Multiplies each row of its argument by a symmetric matrix."""
Report = Callable[[float], None]
"""Hears the largest relative residual, whenever a method checks its convergence."""


class NotConverged(O2Error):
    """An iterative method missed its tolerance. `residuals` has each result's residual norm."""

    residuals: Tensor

    @classmethod
    def of(cls, what: str, residuals: Tensor, remedy: str) -> "NotConverged":
        listed = ", ".join(f"{residual:.1e}" for residual in residuals[:20].tolist())
        more = ", ..." if len(residuals) > 20 else ""
        error = cls(f"{what}. The residuals are {listed}{more}. {remedy}")
        error.residuals = residuals
        return error


def lanczos_step(
    times: Times, current: Tensor, previous: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of the Lanczos recurrence: the next ``(alpha, beta, vector)`` of each row.

    Once a row's Krylov space is exhausted, its `beta` and its vector are zero.
    """
    following = times(current).addcmul_(previous, beta, value=-1)
    alpha = (following * current).sum(1, keepdim=True)
    size = torch.hypot(alpha, beta)
    beta = norms(following.addcmul_(current, alpha, value=-1))
    beta = beta * (beta > 4 * torch.finfo(beta.dtype).eps * size)
    return alpha, beta, following.mul_(inverse(beta))


def norms(rows: Tensor) -> Tensor:
    """The rows' norms as a column, summed in float64 so that no square overflows or vanishes."""
    norm = partial(torch.linalg.vector_norm, dim=1, keepdim=True, dtype=torch.float64)
    if not rows.is_cpu:
        return norm(rows.to(wide_device(rows.device))).to(rows)
    if rows.shape[1] <= tuning.krylov_sum_terms:
        return norm(rows).to(rows.dtype)
    parts = rows.split(tuning.krylov_sum_terms, dim=1)
    return norm(torch.cat([norm(part) for part in parts], 1)).to(rows.dtype)


def inner(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``, with the sums of long rows taken in parts."""
    size, terms = left.shape[1], tuning.krylov_sum_terms
    if size <= terms:
        return left @ right.T
    if left.is_cpu:
        total = left.new_zeros(len(left), len(right), dtype=torch.float64)
        for part in spans(0, size, terms):
            total += left[:, part] @ right[:, part].T
        return total.to(left.dtype)
    # A GPU takes all whole parts in one launch.
    cut = size - size % terms
    first, second = (
        rows[:, :cut].unflatten(1, (-1, terms)).transpose(0, 1) for rows in (left, right)
    )
    return torch.bmm(first, second.mT).sum(0).addmm_(left[:, cut:], right[:, cut:].T)


def inverse(values: Tensor) -> Tensor:
    """The reciprocals, with zero for zero."""
    return torch.where(values == 0, 0, 1 / values)
