"""Solves and determinants of ``H + damping·I``, from the eigenvalues of ``H``."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.curvature.spectrum import Spectrum
from o2grad.errors import O2Error
from o2grad.linalg.wide import widened
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress

# Each step gains a digit at least, since a damping below the tolerance is refused.
MOST_REFINEMENTS = 16


class SignedLog(NamedTuple):
    """A determinant as ``sign * exp(logabsdet)``, from `Hessian.slogdet`.

    Attributes:
        sign: A scalar tensor: 1, -1, or 0 if the matrix is singular.
        logabsdet: The logarithm of the absolute value; ``-inf`` if the matrix is singular.
    """

    sign: Tensor
    logabsdet: Tensor


def singular(damping: float, detail: str) -> O2Error:
    return O2Error(
        f"H + damping·I is singular at damping={damping:g}: {detail}. Use a larger damping, or the "
        "pseudo-inverse: h.eigh().apply(lambda x: torch.where(x == 0, 0, 1 / x), b)."
    )


def solve(raw: Spectrum, b: Tensor, damping: float) -> Tensor:
    """Solve with a raw spectrum, whose smallest eigenvalues are closer to the truth than zero."""
    if count := _vanishing(raw.values, raw.nullity, raw.tolerance, damping):
        raise singular(damping, f"{count:,} eigenvalues are within {raw.tolerance:.1e} of zero")
    return raw.apply(lambda values: 1 / (values + damping), b)


def refined_solve(
    raw: Spectrum, times: Callable[[Tensor], Tensor], b: Tensor, damping: float
) -> Tensor:
    """`solve` with iterative refinement, for eigenvectors that are not quite orthogonal.

    `times` is the product with the matrix.
    """
    with exact_arithmetic(raw.values.device), progress.aside():
        b = b.to(raw.values)
        solution, sizes = solve(raw, b, damping), b.new_full(b.shape[1:], math.inf)
        for _ in range(MOST_REFINEMENTS):
            residual = (b - times(solution)).sub_(solution, alpha=damping)
            before, sizes = sizes, torch.linalg.vector_norm(residual, math.inf, 0)
            if not (sizes < before / 2).any():  # Only rounding is left.
                break
            solution += solve(raw, residual, damping)
        return solution


def slogdet(values: Tensor, nullity: int, tolerance: float, damping: float) -> SignedLog:
    """The determinant for the eigenvalues `values`, and `nullity` more that are exactly zero."""
    if _vanishing(values, nullity, tolerance, damping):
        if 0 < abs(damping) <= tolerance:
            raise O2Error(
                f"damping={damping:g} is below the eigenvalues' rounding error of {tolerance:.1e}, "
                "which would decide the determinant. Use a larger damping, or float64."
            )
        return SignedLog(values.new_zeros(()), values.new_full((), -math.inf))
    shifted = widened(values) + damping
    negative = int((shifted < 0).sum()) + nullity * (damping < 0)
    total = shifted.abs().log().sum() + (nullity * math.log(abs(damping)) if nullity else 0)
    return SignedLog(values.new_full((), (-1) ** negative), total.to(values))


def _vanishing(values: Tensor, nullity: int, tolerance: float, damping: float) -> int:
    """How many eigenvalues of the damped matrix are within `tolerance` of zero."""
    count = int(((values + damping).abs() <= tolerance).sum())
    return count + (nullity if abs(damping) <= tolerance else 0)
