"""Solving ``(A + damping·I) x = b`` by Cholesky's method, for one matrix and many dampings."""

import math

import torch
from torch import Tensor

from o2grad.errors import require_finite
from o2grad.linalg.frame import Frame
from o2grad.linalg.wide import widened
from o2grad.state import interrupts
from o2grad.timing import progress

# The matrix, its factor, and a copy while either is made.
MATRICES_HELD = 3
MOST_REFINEMENTS = 16
_EPSILON = torch.finfo(torch.float64).eps


class DampedSystem:
    """A symmetric matrix `A`, given as the float64 `matrix` itself or, with a `frame`, as ``V Vᵀ``.

    In the second case `matrix` is ``Vᵀ V``, and the inverse is
    ``(I − V (Vᵀ V + damping·I)⁻¹ Vᵀ) / damping``. Only its lower triangle is read.
    """

    def __init__(self, matrix: Tensor, frame: Frame | None = None) -> None:
        self._matrix, self._frame = matrix, frame
        require_finite(norm := matrix.diagonal().abs().sum())
        self.norm: float = norm.item()
        """A bound on the eigenvalues, if `A` is semidefinite: its trace."""
        self._latest: tuple[float, Tensor] | None = None

    @staticmethod
    def of(frame: Frame, device: torch.device, error: float = 0) -> "DampedSystem":
        """The system of ``V Vᵀ``, over the columns of `V` or over its rows, whichever are fewer.

        The matrix may be off by `error`, where that is faster.
        """
        if frame.rank >= frame.size:
            return DampedSystem(frame.lower_outer(device, error))
        gram = frame.lower_gram(device)
        return DampedSystem(gram, frame.to(gram.dtype, gram.device))

    @staticmethod
    def bytes(size: int) -> int:
        """The memory for a `matrix` with this many rows."""
        return MATRICES_HELD * 8 * size**2

    def solve(self, b: Tensor, damping: float, tol: float = 0) -> Tensor | None:
        """The solution for the columns `b`; `None` unless the damped matrix is positive definite.

        The solution is refined until it has the relative error `tol`, or only rounding is left.
        """
        if (factor := self._factor(damping)) is None:
            return None
        b = widened(b)
        if (frame := self._frame) is None:
            return _substitute(factor, b)

        def inverse(vectors: Tensor) -> tuple[Tensor, Tensor]:
            inner = _substitute(factor, frame.project(vectors))
            return frame.expand(inner).sub_(vectors).div_(-damping), inner

        with progress.aside():
            (solution, inner), sizes = inverse(b), b.new_full(b.shape[1:], math.inf)
            # The rounding of Vᵀ b and of Vᵀ V, as the small system and the division magnify it.
            rounding = self.norm**0.5 * _norms(b) + self.norm * _norms(inner)
            if (_EPSILON * rounding <= tol * damping**1.5 * _norms(solution)).all():
                return solution
            for _ in range(MOST_REFINEMENTS):
                residual = (b - frame.expand(frame.project(solution))).sub_(solution, alpha=damping)
                before, sizes = sizes, _norms(residual)
                # No eigenvalue is below the damping, so that bounds the error.
                enough = tol * damping * _norms(solution)
                if not ((sizes < before / 2) & (sizes > enough)).any():
                    break
                solution += inverse(residual)[0]
        return solution

    def _factor(self, damping: float) -> Tensor | None:
        if self._latest is None or self._latest[0] != damping:
            interrupts.deliver()
            self._latest, damped = None, self._matrix.clone()
            damped.diagonal().add_(damping)
            # LAPACK works on columns, so the transpose needs no further copy.
            columns, failed = damped.T, damped.new_zeros((), dtype=torch.int32)
            torch.linalg.cholesky_ex(columns, upper=True, out=(columns, failed))
            if failed:
                return None
            self._latest = damping, damped
        return self._latest[1]


def _norms(columns: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(columns, dim=0)
    return norms


def _substitute(factor: Tensor, b: Tensor) -> Tensor:
    """`torch.cholesky_solve`, which would copy the factor."""
    half = torch.linalg.solve_triangular(factor, b, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.T, half, upper=True)
    return solution
