"""The reads that need only products: extreme eigenpairs, the density, solves, and SciPy's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.curvature import inverse
from o2grad.curvature.arguments import as_columns, finite, one_of, whole_number
from o2grad.curvature.kronecker import Kronecker
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator
from o2grad.errors import O2Error
from o2grad.linalg import lanczos
from o2grad.linalg.eigen import all_finite
from o2grad.linalg.krylov import Times
from o2grad.linalg.minres import Minres, Singular
from o2grad.linalg.quadrature import gauss_rules
from o2grad.linalg.tiles import length, spans
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress
from o2grad.tuning import tuning

KEYS: dict[str, lanczos.Key] = {
    "largest": torch.positive,
    "smallest": torch.neg,
    "magnitude": torch.abs,
}
# The most vectors in a block of Lanczos.
WIDEST = 10
# How many vectors each method holds for one right-hand side, or for one probe.
VECTORS_IN_MINRES = 14
VECTORS_IN_QUADRATURE = 4


@dataclass(frozen=True, eq=False)
class Density:
    """An estimate of how the P eigenvalues are distributed, from `Hessian.density`.

    Attributes:
        nodes: The positions of point masses, with a row per random probe and a column per step.
        weights: The masses, in the same shape. All of them together sum to one.
    """

    nodes: Tensor
    weights: Tensor

    def __repr__(self) -> str:
        return f"Density(an estimate from {len(self.nodes)} probes of {self.nodes.shape[1]} steps)"

    def mean(self, f: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """An estimate of the mean of ``f(λ)`` over the eigenvalues, which is ``tr f(H) / P``.

        Args:
            f: Maps a tensor of eigenvalues, entry by entry.

        Returns:
            The estimate, and its standard error over the probes.

        Raises:
            O2Error: If `f` is not finite at a node.
        """
        count = len(self.nodes)
        terms = torch.where(self.weights > 0, self.weights * f(self.nodes), 0)
        each = terms.sum(1) * count
        if not all_finite(each):
            raise O2Error(
                "f is not finite at some nodes. Define it from nodes.min() to nodes.max()."
            )
        return each.mean(), each.std() / count**0.5


def top(
    operator: Operator,
    k: Any,
    which: Any,
    tol: Any,
    start: Any,
    max_steps: Any,
    seed: Any,
    exhaustive: bool,
) -> tuple[Tensor, Tensor]:
    """`Hessian.top`, with its arguments not yet checked."""
    size, dtype = operator.layout.size, operator.layout.dtype
    default = 1e-10 if dtype == torch.float64 else 1e-5
    goal = lanczos.Goal(
        whole_number(k, "k", most=size),
        KEYS[one_of(which, "which", KEYS)],
        default if tol is None else finite(tol, "tol", least=0),
        whole_number(max_steps, "max_steps"),
        operator.budget.limit is None and not operator.budget.frugal,
        bool(exhaustive),
    )
    generator = _generator(operator, seed)

    def provide(count: int) -> Times:
        remedy = "Ask for fewer, or restrict the Hessian to fewer layers."
        return _by_rows(operator.reserving(count, f"The search for {k:,} eigenvectors", remedy))

    with exact_arithmetic(operator.layout.device), progress.aside():
        rows = operator.zeros(0, size)
        if start is not None:
            rows = as_columns(start, size, "top(start=...)").T.to(rows)
        width = min(_width(operator, goal.k, goal.exhaustive and not len(rows)), goal.k)
        values, vectors = lanczos.extreme_pairs(provide, goal, rows, width, generator, _report)
    return values, vectors.T


def density(operator: Operator, steps: Any, probes: Any, seed: Any) -> Density:
    """`Hessian.density`, with its arguments not yet checked."""
    layout = operator.layout
    steps, probes = whole_number(steps, "steps"), whole_number(probes, "probes", least=2)
    generator = _generator(operator, seed)
    steps = min(steps, layout.size)
    together = min(
        max(tuning.lanczos_most_entries // (VECTORS_IN_QUADRATURE * layout.size), 1), probes
    )
    count = together * (VECTORS_IN_QUADRATURE * layout.size * layout.dtype.itemsize + 32 * steps**2)
    operator = operator.reserving(count, "This density", "Take fewer probes or steps.")

    def rules(number: int) -> tuple[Tensor, Tensor]:
        signs = operator.zeros(number, layout.size).bernoulli_(0.5, generator=generator).sub_(0.5)
        return gauss_rules(_by_rows(operator), signs, steps)

    with exact_arithmetic(layout.device):
        groups = [rules(length(group)) for group in progress.track(spans(0, probes, together))]
        nodes, weights = map(torch.cat, zip(*groups, strict=True))
        return Density(nodes, weights / probes)


def solve(
    operator: Operator,
    b: Tensor,
    damping: float,
    tol: float | None,
    max_steps: int,
    preconditioner: Kronecker | None = None,
) -> Tensor:
    """MINRES on the columns of `b`, P × k. It raises if the damped matrix is singular."""
    count = VECTORS_IN_MINRES * (b.shape[1] + 1) * len(b) * operator.layout.dtype.itemsize
    times = _by_rows(operator.reserving(count, "This solve", "Pass fewer columns at a time."))
    with exact_arithmetic(operator.layout.device), progress.aside():
        # A `b` such as the gradient may lie in the range of a singular Hessian, and hide that it is
        # singular. A random right-hand side shows it.
        probe = operator.zeros(0 if damping else 1, len(b))
        rows = torch.cat([b.T.to(probe), probe.normal_(generator=_generator(operator, 0))])
        solver = Minres(lambda v: times(v).add_(v, alpha=damping), rows, tol, max_steps, _report)
        try:
            root = preconditioner._inverse_root(damping, probe) if preconditioner else None
            return solver.solve(root)[: b.shape[1]].T
        except Singular:
            raise inverse.singular(
                damping, "the solution grows past what rounding allows"
            ) from None


def _report(residual: float) -> None:
    progress.note("residual", f"{residual:.1e}")


def _by_rows(operator: Operator) -> Times:
    """The product for the Krylov methods, which keep their vectors as the rows of a matrix."""
    return lambda rows: operator.times(rows.T).T


def _width(operator: Operator, k: int, finds_copies: bool) -> int:
    """How many vectors a Lanczos step takes: more where a product is cheap beside the step."""
    # One vector takes the fewest products, but cannot tell that an eigenvalue is repeated.
    least = 2 if finds_copies else 1
    if operator.replays:
        # The same whether or not the tapes are kept, so that the result is.
        return min(max(least, k // 2), WIDEST // 2)
    sweeps = [
        operator.products(term.source) for term in operator.terms if isinstance(term.source, Tape)
    ]
    overhead = tuning.lanczos_step_cost * sum(sweep.calls for sweep in sweeps)
    return min(max(1 + overhead // max(sum(sweep.cost for sweep in sweeps), 1), least), WIDEST)


def _generator(operator: Operator, seed: Any) -> torch.Generator:
    number = whole_number(seed, "seed", least=0, most=2**63 - 1)
    return torch.Generator(operator.layout.device).manual_seed(number)


def to_scipy(
    times: Callable[[Tensor], Tensor],
    layout: Layout,
    transposed: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """The `LinearOperator` with these products. It is symmetric unless `transposed` is given."""
    # Imported late, because it adds a third of a second to `import o2grad`.
    from scipy.sparse.linalg import LinearOperator

    dtype = torch.empty(0, dtype=layout.dtype, device="cpu").numpy().dtype

    def multiply(times: Callable[[Tensor], Tensor], array: Any) -> Any:
        if np.iscomplexobj(array):
            return multiply(times, array.real) + 1j * multiply(times, array.imag)
        return times(torch.from_numpy(np.array(array, dtype)).to(layout.device)).cpu().numpy()

    shape = (layout.size, layout.size)
    right, left = partial(multiply, times), partial(multiply, transposed or times)
    return LinearOperator(shape, right, left, right, dtype=dtype, rmatmat=left)
