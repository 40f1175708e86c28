"""What the Krylov methods share. Each works on several vectors at once, as a matrix's rows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from o2grad.errors import O2Error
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
    if rows.shape[1] <= tuning.krylov_sum_terms:
        return norm(rows).to(rows.dtype)
    parts = rows.split(tuning.krylov_sum_terms, dim=1)
    return norm(torch.cat([norm(part) for part in parts], 1)).to(rows.dtype)


def inverse(values: Tensor) -> Tensor:
    """The reciprocals, with zero for zero."""
    return torch.where(values == 0, 0, 1 / values)
