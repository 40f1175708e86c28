"""Solving a symmetric, indefinite system from products: MINRES (Paige and Saunders, 1975)."""

from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.linalg.krylov import NotConverged, Report, Times, inverse, lanczos_step, norms

# A product's rounding error is up to this many ε, so no smaller residual can be confirmed.
ROUNDING = 64


class Singular(Exception):
    """Raised if the matrix is singular to working precision."""


class InverseRoot(NamedTuple):
    """A preconditioner ``R Rᵀ ≈ A⁻¹``, as the products with `R` and its transpose."""

    times: Times
    transposed_times: Times


class Minres:
    """Solves ``A x = b`` for each row of `b`, to a relative residual `tol`, or to rounding."""

    def __init__(
        self,
        times: Times,
        b: Tensor,
        tol: float | None,
        max_steps: int,
        report: Report | None = None,
    ) -> None:
        self._times, self._b, self._tol, self._steps_left = times, b, tol, max_steps
        self._report = report
        self._sizes = norms(b)
        self._x = torch.zeros_like(b)
        self._norm = b.new_zeros(())
        """A lower bound on the matrix's norm, which soon gets close."""

    def solve(self, root: InverseRoot | None = None) -> Tensor:
        """The solutions as rows. Raises `Singular` or `NotConverged`.

        The recurrence's own residual drifts from the true one, so it restarts from that.
        """
        residual, errors = self._approach(root) if root else (self._b, self._sizes)
        while self._steps_left and (errors > self._goal(1)).any():
            self._descend(residual, errors)
            residual = self._b - self._times(self._x)
            before, errors = errors, norms(residual)
            if ((errors <= self._goal(ROUNDING / 8)) | (errors > before / 2)).all():
                break
        if not (errors <= self._goal(ROUNDING)).all():
            raise NotConverged.of(
                "The iterative solve did not converge",
                (errors * inverse(self._sizes))[:, 0],
                "The matrix may be singular. Raise damping, tol or max_steps, or use float64.",
            )
        return self._x

    def _approach(self, root: InverseRoot) -> tuple[Tensor, Tensor]:
        """Solve with ``Rᵀ A R`` while that lowers the true residual. Return it and its norms."""

        def times(rows: Tensor) -> Tensor:
            product = self._times(vectors := root.times(rows))
            self._norm = self._norm.maximum((norms(product) * inverse(norms(vectors))).max())
            return root.transposed_times(product)

        residual, errors = self._b, self._sizes
        if self._tol is None and len(residual):
            # The vectors above avoid the largest eigenvalues, so they would miss the norm.
            self._norm = (norms(self._times(residual)) * inverse(errors)).max()
        while self._steps_left and (errors > (goal := self._goal(ROUNDING / 8))).any():
            # That system measures the residual in another norm, so it aims a little lower.
            tol = (goal / errors)[errors > goal].min().item() / 4
            inner = Minres(
                times, root.transposed_times(residual), tol, self._steps_left, self._report
            )
            inner._descend(inner._b, inner._sizes)
            self._steps_left = inner._steps_left
            self._x += root.times(inner._x)
            residual = self._b - self._times(self._x)
            before, errors = errors, norms(residual)
            if ((errors <= goal) | (errors > before / 2)).all():
                break
        if not (ROUNDING * self._rounding() <= self._sizes).all():
            raise Singular
        return residual, errors

    def _rounding(self) -> Tensor:
        """For each row, the rounding error that computing its residual has."""
        return torch.finfo(self._b.dtype).eps * (self._norm * norms(self._x) + self._sizes)

    def _goal(self, slack: float) -> Tensor:
        """The residual norms to reach. Without `tol`, they are `slack` times the rounding."""
        return slack * self._rounding() if self._tol is None else self._tol * self._sizes

    def _descend(self, residual: Tensor, errors: Tensor) -> None:
        """Run the recurrence from `residual`, whose norms are `errors`, and add to the solution."""
        vector = residual * inverse(errors)
        previous = direction = older = torch.zeros_like(vector)
        beta = sine = carried = skipped = torch.zeros_like(errors)
        cosine = beta - 1
        while self._steps_left:
            rounding = self._rounding()
            if not (ROUNDING * rounding <= self._sizes).all():
                raise Singular
            active = errors > (rounding if self._tol is None else rounding.maximum(self._goal(1)))
            worst = (errors * inverse(self._sizes)).max()
            goes_on, worst = torch.stack([active.any(), worst]).tolist()  # One wait for both.
            if self._report:
                self._report(worst)
            if not goes_on:
                return
            self._steps_left -= 1
            alpha, beta, following = lanczos_step(self._times, vector, previous, beta)
            self._norm = self._norm.maximum(torch.hypot(alpha, beta).max())
            # Givens rotations keep the tridiagonal matrix in QR form, a column at a time.
            above, pivot = cosine * carried + sine * alpha, sine * carried - cosine * alpha
            scale = inverse(torch.hypot(pivot, beta))
            if (active & (scale == 0)).any():
                raise Singular
            step = (vector - skipped * older).addcmul_(above, direction, value=-1).mul_(scale)
            skipped, carried = sine * beta, -cosine * beta
            cosine, sine = pivot * scale, beta * scale
            self._x.addcmul_(step, cosine * errors * active)
            errors = sine * errors * active
            previous, vector = vector, following * active
            older, direction = direction * active, step * active
