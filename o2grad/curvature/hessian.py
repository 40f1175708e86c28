"""The lazy Hessian."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from o2grad.backprop import derived
from o2grad.blocks import sinks
from o2grad.curvature import explain, inverse, iterative, outputs, spectrum
from o2grad.curvature.arguments import (
    as_columns,
    check_out,
    check_shape,
    fill_flat,
    finite,
    one_of,
    real,
    whole_number,
)
from o2grad.curvature.dataset.sharded import by_rows
from o2grad.curvature.exact import FactorisationCache
from o2grad.curvature.operator import Operator
from o2grad.curvature.spectrum import Spectrum
from o2grad.errors import O2Error
from o2grad.state.modes import exact_arithmetic


class Hessian:
    """The exact Hessian of a loss, of which each method computes only what it needs.

    It comes from `O2Model.hessian`, and stays at the parameters of that moment. Rows follow the
    trainable entries of ``net.parameters()``, each flattened row-major.
    """

    # Makes NumPy's scalars defer to `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, operator: Operator) -> None:
        self._operator, self._layout = operator, operator.layout
        self._exact = FactorisationCache(operator)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self._layout.size] * 2)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that own its parameters, in the order of the rows."""
        return list(self._layout.by_layer())

    def __repr__(self) -> str:
        layout = self._layout
        return f"Hessian({layout.size} × {layout.size}, {len(self.layers)} layers, {layout.dtype})"

    def to_dense(self, out: Tensor | None = None, *, sharded: bool = False) -> Tensor:
        """The P × P matrix, written into `out` if that is given, or as a `DTensor` if `sharded`."""
        layout = self._layout
        if sharded:
            if out is not None:
                raise O2Error("A sharded result cannot be written into `out`. Leave `out` out.")
            return by_rows(self._operator)
        if out is None:
            return self._operator.block(layout, layout)
        check_out(out, layout)
        self._operator.fill(sinks.Matrix(out, layout.offsets, layout.offsets, is_zero=False))
        return out

    def block(self, a: str, b: str | None = None) -> Tensor:
        """The rows of `a` and the columns of `b`, each a layer, a container or a parameter."""
        rows, columns = self._layout.select([a]), self._layout.select([a if b is None else b])
        compute = partial(self._operator.block, rows, columns)
        if self._operator.ranks.size > 1:
            return compute()  # Each rank has other room to spare, and none may skip a read.
        return self._operator.budget.cached((rows.entries, columns.entries), compute)

    def restrict(self, *names: str) -> "Hessian":
        """The Hessian by the named parameters alone, which keep their order."""
        if not names:
            raise O2Error("restrict() needs at least one name. Pass some of h.layers.")
        return Hessian(self._operator.replace(layout=self._layout.select(names)))

    def diagonal(self) -> Tensor:
        """The exact diagonal, without the matrix."""
        return self._operator.diagonal()

    def trace(self) -> Tensor:
        return self.diagonal().sum()

    @property
    def gradient(self) -> Tensor:
        """The loss's gradient as a flat vector, whatever has happened to ``.grad``."""
        return self._operator.gradient()

    def __matmul__(self, v: Tensor) -> Tensor:
        columns = as_columns(v, self._layout.size, "h @ v")
        return self._exact.times(columns).reshape(v.shape)

    def eigvalsh(self) -> Tensor:
        """All P eigenvalues, ascending. Those within the tolerance of zero are exactly zero."""
        with exact_arithmetic(self._layout.device):
            return spectrum.padded(*self._exact.eigenvalues, self._layout.size)

    def eigh(self) -> Spectrum:
        """All eigenpairs, exactly, from ``H = U K Uᵀ``. Refused at once if `K` cannot fit."""
        return spectrum.without_noise(self._exact.eigenpairs)

    def top(
        self,
        k: int,
        which: str = "largest",
        *,
        tol: float | None = None,
        start: Tensor | None = None,
        max_steps: int = 1000,
        seed: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """`k` eigenvalues, the most extreme first, and their P × k vectors, from products alone.

        `which` may be ``"smallest"`` or ``"magnitude"``. It raises unless each residual falls to
        `tol` times the Hessian's norm. `start` holds the vectors of an earlier result.
        """
        return iterative.top(self._operator, k, which, tol, start, max_steps, seed)

    def density(self, steps: int = 80, probes: int = 10, *, seed: int = 0) -> iterative.Density:
        """An estimate of the spectral density, by stochastic Lanczos quadrature."""
        return iterative.density(self._operator, steps, probes, seed)

    def solve(
        self,
        b: Tensor,
        damping: float = 0,
        *,
        method: str = "auto",
        tol: float | None = None,
        max_steps: int = 2000,
    ) -> Tensor:
        """``(H + damping·I)⁻¹ b``, by the ``"exact"`` or the ``"iterative"`` `method`.

        The iterative one goes on until only rounding is left, or to a relative residual `tol`.
        Both raise if the matrix is singular.
        """
        columns, damping = as_columns(b, self._layout.size, "solve(b)"), finite(damping, "damping")
        method = one_of(method, "method", ("auto", "exact", "iterative"))
        tol = None if tol is None else finite(tol, "tol", least=0)
        max_steps = whole_number(max_steps, "max_steps")
        return self._exact.solve(columns, damping, method, tol, max_steps).reshape(b.shape)

    def slogdet(self, damping: float = 0) -> inverse.SignedLog:
        """``(sign, logabsdet)`` of ``H + damping·I``; ``(0, -inf)`` if that is singular."""
        damping = finite(damping, "damping")
        with exact_arithmetic(self._layout.device):
            values, tolerance = self._exact.eigenvalues
            return inverse.slogdet(values, self._layout.size - len(values), tolerance, damping)

    def gauss_newton(self) -> "Hessian":
        """``Jᵀ Λ J``, with the Jacobian of the criterion's arguments and the Hessian by them.

        A term that bypasses the criterion's arguments, such as a weight penalty, is left out.
        """
        return Hessian(self._operator.derive(derived.gauss_newton))

    def output_block(self, a: str) -> Tensor:
        """The Hessian by the flattened output of the layer `a`; by all of them, if it ran often."""
        return outputs.output_block(self._operator, a)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`."""
        return iterative.to_scipy(self.__matmul__, self._layout)

    def __add__(self, other: "Hessian") -> "Hessian":
        if not isinstance(other, Hessian):
            return NotImplemented
        mine, theirs = self._layout, other._layout
        if (mine.entries, mine.dtype, mine.device) != (theirs.entries, theirs.dtype, theirs.device):
            raise O2Error(
                f"Cannot add {self} and {other}: their parameters differ in name, shape, dtype or "
                "device. Take both from one model, and restrict them alike."
            )
        first, second = self._operator, other._operator
        if len({first.ranks.group, second.ranks.group} - {None}) > 1:
            raise O2Error("Cannot add Hessians over two process groups. Use one for both.")
        ranks = second.ranks if first.ranks.group is None else first.ranks
        return Hessian(replace(first.replace([*first.terms, *second.terms]), ranks=ranks))

    def __radd__(self, other: int) -> "Hessian":
        """Lets `sum` start from its zero."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Hessian") -> "Hessian":
        return self + -other if isinstance(other, Hessian) else NotImplemented

    def __mul__(self, factor: float | Tensor) -> "Hessian":
        if (scale := real(factor)) is None:
            return NotImplemented
        if not math.isfinite(scale):
            raise O2Error(f"Cannot scale a Hessian by {scale}. Use a finite factor.")
        terms = [term._replace(scale=scale * term.scale) for term in self._operator.terms]
        return Hessian(self._operator.replace(terms))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> "Hessian":
        if (scale := real(divisor)) is None:
            return NotImplemented
        return self * (1 / scale if scale else math.inf)

    def __neg__(self) -> "Hessian":
        return self * -1

    def flatten(self, tensors: Mapping[str, Tensor | None] | Iterable[Tensor | None]) -> Tensor:
        """One vector from a tensor per parameter, by name or in order. `None` stands for zeros."""
        return fill_flat(self._operator.zeros(self._layout.size), tensors, self._layout)

    def unflatten(self, v: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector by parameter name. The columns of a P × k matrix stay last."""
        check_shape(v, self._layout.size, "unflatten(v)")
        spans = self._layout.spans.items()
        return {entry.name: v[span].reshape(entry.shape + v.shape[1:]) for entry, span in spans}

    def explain(self) -> str:
        """A table of each layer's path, seeds and bytes in a dense read, and that read's peak."""
        return explain.describe(self._operator)

    def _by_layer(self) -> dict[str, "Hessian"]:
        """Each layer's own block, without those beneath it."""
        layers = self._layout.by_layer().items()
        return {name: Hessian(self._operator.replace(layout=owned)) for name, owned in layers}
