"""Solving a symmetric, indefinite system from products: MINRES (Paige and Saunders, 1975)."""

import torch
from torch import Tensor

from o2grad.linalg.krylov import NotConverged, Times, inverse, lanczos_step, norms

# Products round by up to this many ε, so no residual can be told from a smaller one.
ROUNDING = 64


class Singular(Exception):
    """The matrix cannot be told from a singular one."""


class Minres:
    """Solves for each row of `b`, to a relative residual `tol`; if that is `None`, to rounding."""

    def __init__(self, times: Times, b: Tensor, tol: float | None, max_steps: int) -> None:
        self._times, self._b, self._tol, self._steps_left = times, b, tol, max_steps
        self._sizes = norms(b)
        self._x = torch.zeros_like(b)
        self._norm = b.new_zeros(())
        """A lower bound on the matrix's norm, which soon gets close."""

    def solve(self) -> Tensor:
        """The recurrence's own residual drifts, so it restarts from the true one."""
        residual, errors = self._b, self._sizes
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

    def _rounding(self) -> Tensor:
        return torch.finfo(self._b.dtype).eps * (self._norm * norms(self._x) + self._sizes)

    def _goal(self, slack: float) -> Tensor:
        return slack * self._rounding() if self._tol is None else self._tol * self._sizes

    def _descend(self, residual: Tensor, errors: Tensor) -> None:
        vector = residual * inverse(errors)
        previous = direction = older = torch.zeros_like(vector)
        beta = sine = carried = skipped = torch.zeros_like(errors)
        cosine = beta - 1
        while self._steps_left:
            rounding = self._rounding()
            if not (ROUNDING * rounding <= self._sizes).all():
                raise Singular
            active = errors > (rounding if self._tol is None else rounding.maximum(self._goal(1)))
            if not active.any():
                return
            self._steps_left -= 1
            alpha, beta, following = lanczos_step(self._times, vector, previous, beta)
            self._norm = self._norm.maximum(torch.hypot(alpha, beta).max())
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
