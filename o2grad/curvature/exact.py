"""The reads that go through a factorisation of the Hessian, and what they share.

There are two. ``H = U K Uᵀ`` (`factors`) exists for any Hessian. ``H = V S Vᵀ`` (`frames`, `gram`)
exists where all curvature lies behind a few outputs, and is then far smaller.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from o2grad.blocks.sinks import Matrix
from o2grad.curvature import inverse, iterative, spectrum
from o2grad.curvature.factors import (
    Factors,
    eigh_bytes,
    factorise,
    find_rank,
    has_room,
    require_room,
)
from o2grad.curvature.frames import Frames
from o2grad.curvature.gram import GramFactors
from o2grad.curvature.operator import Operator
from o2grad.curvature.spectrum import Spectrum
from o2grad.linalg import eigen
from o2grad.linalg.krylov import NotConverged
from o2grad.linalg.outer_sums import WIDENING
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress
from o2grad.tuning import tuning

T = TypeVar("T")


class FactorisationCache:
    """One Hessian's factors and eigenpairs, each computed at first use and then kept.

    A frugal budget keeps only the eigenvalues. Where several routes could answer, the methods take
    the cheapest. `shared` has the frames of all layers, if this Hessian is one layer's.
    """

    def __init__(self, operator: Operator, shared: Frames | None = None) -> None:
        self._operator, self._layout, self._shared = operator, operator.layout, shared
        self._kept: dict[str, Any] = {}

    @cached_property
    def rank(self) -> int:
        """The size of the core `K`."""
        return find_rank(self._operator)

    @cached_property
    def frames(self) -> Frames | None:
        """Where to get ``V S Vᵀ``, if that is the cheaper way to the spectrum."""
        if shared := self.sharing(lambda: eigen.cost(self.rank, vectors=True)):
            plan, size = shared.plan, self._layout.size
            small, large = sorted((plan.rank, size))
            own_work = small**2 * (2 * large + tuning.eigh_cost * small)
            if own_work <= plan.cost or plan.rank < self.rank or tuning.curvature_seeds:
                return shared
        too_many = math.inf if tuning.curvature_seeds else self.rank
        alone = Frames(self._operator, [self._layout], too_many)
        if not alone.plan.layouts or alone.plan.rank >= too_many:
            return None
        # A core that is quickly found has the more accurate eigenvectors.
        products = self.rank * alone.plan.cost // max(alone.plan.passes, 1)
        is_quick = products + tuning.eigh_cost * self.rank**3 < tuning.dense_planning_cost
        if (is_quick and not tuning.curvature_seeds) or not self._has_room(alone):
            # If neither has room to spare, the smaller one may still fit.
            frame = alone.plan.bytes + eigh_bytes(alone.plan.rank, torch.float64)
            is_smaller = eigh_bytes(self.rank, self._layout.dtype) <= frame
            return None if is_smaller or has_room(self.rank, self._operator) else alone
        return alone

    @property
    def factors(self) -> Factors:
        return self._remember("factors", lambda: factorise(self._operator))

    @property
    def eigenpairs(self) -> Spectrum:
        """The raw spectrum, with the eigenvalues that are only rounding still in it."""

        def decompose() -> Spectrum:
            found = self._before_the_eigensolver(vectors=True)
            return (
                found.decompose() if isinstance(found, GramFactors) else spectrum.decompose(found)
            )

        return self._remember("eigenpairs", decompose)

    @cached_property
    def eigenvalues(self) -> tuple[Tensor, float]:
        """The raw spectrum's values and tolerance, without the cost of its vectors."""
        if known := self._kept.get("eigenpairs"):
            return known.values, known.tolerance
        if isinstance(factors := self._before_the_eigensolver(vectors=False), GramFactors):
            return factors.eigenvalues()
        values = spectrum.eigenvalues(factors)
        return values, spectrum.tolerance_of(factors, values)

    def fill(self, sink: Matrix) -> None:
        """Write the whole matrix to `sink`, from the shared frame if the passes are what costs."""
        if shared := self.sharing_for_the_matrix():
            shared.factors(self._layout).fill(sink, self._layout)
        else:
            self._operator.fill(sink)

    def diagonal(self) -> Tensor:
        """The exact diagonal, from the shared frame if there is one."""
        if shared := self.sharing():
            return shared.factors(self._layout).diagonal()
        return self._operator.diagonal()

    def times(self, columns: Tensor) -> Tensor:
        """``H @ columns``, through the core if that has far fewer rows than there are columns."""
        layout = self._layout
        few = min(columns.shape[1] // 2, layout.size // 8)
        if not (few >= 64 and self.size <= few and self._has_room(self.frames)):
            return self._operator.times(columns)
        with exact_arithmetic(layout.device):
            return self._cheapest().times(columns.to(layout.device, layout.dtype))

    def solve(
        self, columns: Tensor, damping: float, method: str, tol: float | None, max_steps: int
    ) -> Tensor:
        """`Hessian.solve`, with its arguments checked."""
        if not damping and (nullity := self._layout.size - min(self.size, self.rank)):
            raise inverse.singular(damping, f"at least {nullity:,} eigenvalues are zero")
        may_be_exact = method == "auto" and self._has_room(self.frames)
        if method == "iterative" or (method == "auto" and not self.solves_directly):
            try:
                return iterative.solve(self._operator, columns, damping, tol, max_steps)
            except NotConverged:
                if not may_be_exact:
                    raise
        if not isinstance(factors := self._before_the_eigensolver(vectors=True), GramFactors):
            raw = self._remember("eigenpairs", lambda: spectrum.decompose(factors))
            return inverse.solve(raw, columns, damping)
        if "eigenpairs" not in self._kept and (x := factors.solve(columns, damping)) is not None:
            return x
        raw = self._remember("eigenpairs", factors.decompose)
        return inverse.refined_solve(raw, factors.times, columns, damping)

    @property
    def size(self) -> int:
        """The size of the eigenproblem that the spectrum takes."""
        return min(self.frames.plan.rank, self._layout.size) if self.frames else self.rank

    @property
    def solves_directly(self) -> bool:
        """Whether `solve` takes the eigenvectors by choice, and does not iterate."""
        is_cheap = self.size <= tuning.direct_solve_rank or "eigenpairs" in self._kept
        return is_cheap and self._has_room(self.frames)

    def finishing_cost(self, vectors: bool) -> float:
        """The cost of the eigenvalues, and their `vectors` if so, once the factors are known."""
        cost, layout = eigen.cost(self.size, vectors), self._layout
        if self.frames is None:
            return cost
        if (plan := self.frames.plan).rank >= layout.size:
            return cost + 2 * plan.rank * layout.size**2
        # In float64 already, nothing is widened.
        return (WIDENING * cost + plan.gram_cost(layout)) * 4 / layout.dtype.itemsize

    def _before_the_eigensolver(self, vectors: bool) -> Factors | GramFactors:
        """The cheapest factors. The bar learns of the eigensolver, which cannot report."""
        is_due = "eigenpairs" not in self._kept and self._has_room(self.frames)
        cost = self.finishing_cost(vectors) if is_due else 0
        with progress.before(cost, self._layout.dtype, self._layout.device):
            return self._cheapest()

    def sharing(self, saving: Callable[[], float] = float) -> Frames | None:
        """The shared frames, if they serve this layer, fit, and cost less than they save.

        They save all layers' own seeds, and for this layer's read a further `saving`.
        """
        shared = self._shared
        if not shared or self._operator.budget.frugal or not shared.covers(self._layout):
            return None
        cost = (
            0 if shared.are_found else shared.plan.cost - sum(shared.plan.separate_costs.values())
        )
        pays = cost <= 0 or tuning.curvature_seeds or cost <= saving()
        return shared if pays and self._has_room(shared) else None

    def sharing_for_the_matrix(self) -> Frames | None:
        """`sharing`, unless multiplying the frame out costs more than finding it."""
        shared = self.sharing()
        is_small = shared and 2 * shared.plan.rank * self._layout.size**2 <= shared.plan.cost
        return shared if is_small or tuning.curvature_seeds else None

    def _has_room(self, frames: Frames | None) -> bool:
        if frames is None:
            return has_room(self.rank, self._operator)
        size = min(frames.plan.rank, self._layout.size)
        return frames.fit() and has_room(size, self._operator, torch.float64)

    def _cheapest(self) -> Factors | GramFactors:
        if (frames := self.frames) is None:
            return self.factors

        def find() -> Factors | GramFactors:
            require_room(self.size, torch.float64, self._layout.device)
            found = frames.factors(self._layout, eigh_bytes(self.size, torch.float64))
            return found if found.frame.rank < self._layout.size else found.with_core()

        return self._remember("frame", find)

    def _remember(self, name: str, compute: Callable[[], T]) -> T:
        found: T = self._kept[name] if name in self._kept else compute()
        if not self._operator.budget.frugal:
            self._kept[name] = found
        return found
