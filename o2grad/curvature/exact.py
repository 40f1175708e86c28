"""The reads that go through the factorisation ``H = U K Uᵀ``, and what they share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor

from o2grad.curvature import inverse, iterative, spectrum
from o2grad.curvature.factors import Factors, factorise, find_rank, has_room
from o2grad.curvature.operator import Operator
from o2grad.curvature.spectrum import Spectrum
from o2grad.linalg.krylov import NotConverged
from o2grad.state.modes import exact_arithmetic
from o2grad.tuning import tuning

T = TypeVar("T")


class FactorisationCache:
    """One Hessian's factors and eigenpairs, each computed at first use and then kept.

    A frugal budget keeps only the eigenvalues. Where products alone could answer too, the methods
    take the cheaper route.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator, self._layout = operator, operator.layout
        self._kept: dict[str, Any] = {}

    @cached_property
    def rank(self) -> int:
        """The size of the core."""
        return find_rank(self._operator)

    @property
    def factors(self) -> Factors:
        return self._remember("factors", lambda: factorise(self._operator))

    @property
    def eigenpairs(self) -> Spectrum:
        """The raw spectrum, with the eigenvalues that are only rounding still in it."""
        return self._remember("eigenpairs", lambda: spectrum.decompose(self.factors))

    @cached_property
    def eigenvalues(self) -> tuple[Tensor, float]:
        """The raw spectrum's values and tolerance, without the cost of its vectors."""
        if known := self._kept.get("eigenpairs"):
            return known.values, known.tolerance
        values = spectrum.eigenvalues(factors := self.factors)
        return values, spectrum.tolerance_of(factors, values)

    def times(self, columns: Tensor) -> Tensor:
        """``H @ columns``, through the core if that has far fewer rows than there are columns."""
        layout = self._layout
        few = min(columns.shape[1] // 2, layout.size // 8)
        if not (few >= 64 and self.rank <= few and has_room(self.rank, self._operator)):
            return self._operator.times(columns)
        with exact_arithmetic(layout.device):
            return self.factors.times(columns.to(layout.device, layout.dtype))

    def solve(
        self, columns: Tensor, damping: float, method: str, tol: float | None, max_steps: int
    ) -> Tensor:
        """`Hessian.solve`, with its arguments checked."""
        if not damping and (nullity := self._layout.size - self.rank):
            raise inverse.singular(damping, f"at least {nullity:,} eigenvalues are zero")
        may_be_exact = method == "auto" and has_room(self.rank, self._operator)
        cheap = may_be_exact and (
            self.rank <= tuning.direct_solve_rank or "eigenpairs" in self._kept
        )
        if method != "exact" and not cheap:
            try:
                return iterative.solve(self._operator, columns, damping, tol, max_steps)
            except NotConverged:
                if not may_be_exact:
                    raise
        return inverse.solve(self.eigenpairs, columns, damping)

    def _remember(self, name: str, compute: Callable[[], T]) -> T:
        found: T = self._kept[name] if name in self._kept else compute()
        if not self._operator.budget.frugal:
            self._kept[name] = found
        return found
